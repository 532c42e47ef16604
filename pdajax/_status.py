"""How a run ended, and what to do about it."""

import enum
import warnings

from jax import Array

from pdajax._checks import concrete


class Status(enum.IntEnum):
    """How a run ended.

    Attributes:
        OK: No failure was detected.
        DIVERGED: A step turned non-finite. The run is frozen at its last finite state.
        NOT_CONVERGED: The predictions have not settled.
        NOT_MIXED: Particles sit far above the lowest part of their potential.
        HISTORY_FULL: A run on a stream used up its `history`, and is frozen there.
    """

    OK = 0
    DIVERGED = 1
    NOT_CONVERGED = 2
    NOT_MIXED = 3
    HISTORY_FULL = 4


class ConvergenceWarning(UserWarning):
    """A run ended with a status other than `OK`. The message says what to change."""


SCALING = "If the features or targets are far from unit size, standardise them first: scaling matters."
ADVICE = {
    Status.DIVERGED: (
        "step {next} was not finite, so the run stopped at the state before it. Use a smaller step_size, or "
        "step_size=None and offset=None to have them measured. " + SCALING
    ),
    Status.NOT_CONVERGED: (
        "the predictions had not settled after {done} steps. Run more outer steps: resume() goes on from here. "
        "With PDA, leave offset=None and the default sampler, or raise lambda2. " + SCALING
    ),
    Status.NOT_MIXED: (
        "after {done} steps, particles sit far above the lowest part of their potential, so the result may be "
        "a local optimum. Start again with more outer steps and fewer inner steps, as the default PDA() takes, "
        "or use MFLD() with anneal, or raise lambda2. " + SCALING
    ),
    Status.HISTORY_FULL: (
        "the history holds {done} batches and is full, so the run stopped there. "
        "Start again with history at least num_steps."
    ),
}


def is_frozen(status: Array) -> Array:
    return (status == Status.DIVERGED) | (status == Status.HISTORY_FULL)


def explain(status: Status, steps_done: int) -> str:
    return f"{status.name}: " + ADVICE[status].format(done=steps_done, next=steps_done + 1)


def warn_of(status: Array, steps_done: Array) -> None:
    """Warn the caller of `solve` or `resume`, unless the status is being traced."""
    known = concrete(status)
    if known is not None and known != Status.OK:
        warnings.warn(explain(Status(int(known)), int(steps_done)), ConvergenceWarning, stacklevel=4)
