"""How a run ended."""

import enum
from collections.abc import Mapping
from typing import Any


class Status(enum.IntEnum):
    """How a run ended.

    Attributes:
        OK: No failure was detected.
        DIVERGED: A step turned non-finite, or the start was. The run is frozen at its last finite state.
        NOT_CONVERGED: Moving the particles a little further would lower the objective.
        NOT_MIXED: Passing mass from particles in high wells to those in low ones would lower it.
        HISTORY_FULL: A run on a stream used up its `history`, and is frozen there.
        INVALID: Under `jit`, `vmap` or `grad`, a value would have raised an error outside. No step was taken.
        INFEASIBLE: No distribution meets the constraints.
    """

    OK = 0
    DIVERGED = 1
    NOT_CONVERGED = 2
    NOT_MIXED = 3
    HISTORY_FULL = 4
    INVALID = 5
    INFEASIBLE = 6


class ConvergenceWarning(UserWarning):
    """A run ended with a status other than `OK`. The message says what to change."""


CAUSES = {
    Status.DIVERGED: "step {next} was not finite, so the run stopped at the state before it.",
    Status.NOT_CONVERGED: "the particles had not settled after {done} steps.",
    Status.NOT_MIXED: (
        "after {done} steps, particles sit in wells far above the lowest, so the result may be a local optimum."
    ),
    Status.HISTORY_FULL: "the history holds {done} batches and is full, so the run stopped there.",
    Status.INVALID: "a traced value was not allowed. Run it outside jit and vmap for an error that names it.",
    Status.INFEASIBLE: "a search finds no distribution in the domain that could meet the constraints.",
}


def is_frozen(status: Any) -> Any:
    return (status == Status.DIVERGED) | (status == Status.HISTORY_FULL) | (status == Status.INVALID)


def explain(status: Status, steps_done: int, advice: Mapping[Status, str] | None = None) -> str:
    """What happened, and then the caller's own `advice` for that status: only it knows what its user can change."""
    cause = CAUSES[status].format(done=steps_done, next=steps_done + 1)
    return f"{status.name}: {cause} {(advice or {}).get(status, '')}".strip()
