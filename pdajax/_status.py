"""How a run ended, and what to do about it."""

import enum
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax import Array

from pdajax._checks import concrete
from pdajax._problem import Functional, Mixture, Problem


class Status(enum.IntEnum):
    """How a run ended.

    Attributes:
        OK: No failure was detected.
        DIVERGED: A step turned non-finite, or the start was. The run is frozen at its last finite state.
        NOT_CONVERGED: Moving the particles a little further would lower the objective.
        NOT_MIXED: Passing mass from particles in high wells to those in low ones would lower it.
        HISTORY_FULL: A run on a stream used up its `history`, and is frozen there.
    """

    OK = 0
    DIVERGED = 1
    NOT_CONVERGED = 2
    NOT_MIXED = 3
    HISTORY_FULL = 4


class ConvergenceWarning(UserWarning):
    """A run ended with a status other than `OK`. The message says what to change."""


CAUSES = {
    Status.DIVERGED: "step {next} was not finite, so the run stopped at the state before it.",
    Status.NOT_CONVERGED: "the particles had not settled after {done} steps.",
    Status.NOT_MIXED: (
        "after {done} steps, particles sit in wells far above the lowest, so the result may be a local optimum."
    ),
    Status.HISTORY_FULL: "the history holds {done} batches and is full, so the run stopped there.",
}
BAD_START = (
    "the risk is {risk} at the starting particles, so no step could be taken. Start them where the loss is finite."
)
UNDERFLOW = "If it is the log of a density that underflows, state the problem as a Mixture, which works in logarithms."
SCALING = "If the features or targets are far from unit size, standardise them first."


def is_frozen(status: Any) -> Any:
    return (status == Status.DIVERGED) | (status == Status.HISTORY_FULL)


def explain(status: Status, steps_done: int, advice: Mapping[Status, str] | None = None) -> str:
    """What happened, and then the caller's own `advice` for that status: only it knows what its user can change."""
    cause = CAUSES[status].format(done=steps_done, next=steps_done + 1)
    return f"{status.name}: {cause} {(advice or {}).get(status, '')}".strip()


def _sentences(*parts: Any) -> str:
    return " ".join(part for part in parts if part)


def advice_for(solver: Any, problem: Any) -> dict[Status, str]:
    """What a caller of `solve` can do, going by the settings that this solver has. A user's solver may have none."""
    name, sampler = type(solver).__name__, getattr(solver, "sampler", None)
    sampler_is_fixed = getattr(sampler, "step_size", None) is not None
    offset_is_fixed = getattr(solver, "offset", None) is not None
    could_jump = not getattr(solver, "birth_death", False) and not isinstance(problem, Functional)
    scaling = isinstance(problem, Problem | Mixture) and SCALING
    return {
        Status.DIVERGED: _sentences(
            sampler_is_fixed and "Give the sampler a smaller step_size, or step_size=None to have it measured.",
            name == "GradientDescent" and "Use a smaller step_size.",
            offset_is_fixed and "Leave offset=None to have it measured.",
            "Check that your functions and their gradients are finite, and that the objective is bounded below.",
            scaling,
        ),
        Status.NOT_CONVERGED: _sentences(
            "Run more outer steps: resume() goes on from here.",
            getattr(solver, "anneal", None) is not None and "The anneal schedule must have reached 1 by the end.",
            sampler_is_fixed and "Leave the sampler's step_size=None to have it measured.",
            name == "GradientDescent" and "If the risk is not falling steadily, change step_size.",
            offset_is_fixed and "Leave offset=None to have it measured.",
            scaling,
        ),
        Status.NOT_MIXED: _sentences(
            name == "PDA" and "Start again with more outer steps and fewer inner steps, as the default PDA() takes.",
            could_jump and "MFLD(birth_death=True) moves particles between wells.",
            name not in ("GradientDescent", "ConicDescent") and "A larger lambda2 helps particles to cross.",
            name == "MFLD" and isinstance(problem, Functional) and "So does an anneal schedule that starts hot.",
            scaling,
        ),
        Status.HISTORY_FULL: "Start again with history at least num_steps.",
    }


def warn_of(status: Array, steps_done: Array, *, solver: Any, problem: Any, risk: Array) -> None:
    """Warn the caller of `solve` or `resume`, unless the status is being traced. `risk` is that of the last state."""
    known = concrete(status)
    if known is None or known == Status.OK:
        return
    if known == Status.DIVERGED and int(steps_done) == 0 and not np.isfinite(risk):
        message = _sentences(
            "DIVERGED:", BAD_START.format(risk=float(risk)), isinstance(problem, Problem) and UNDERFLOW
        )
    else:
        message = explain(Status(int(known)), int(steps_done), advice_for(solver, problem))
    warnings.warn(message, ConvergenceWarning, stacklevel=4)
