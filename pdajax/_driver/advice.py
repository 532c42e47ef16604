"""Warning the caller of `solve` of a failed run, and saying what to change."""

import warnings
from typing import Any

import numpy as np

from pdajax._base.checks import concrete
from pdajax._base.status import ConvergenceWarning, Status, explain, is_frozen
from pdajax._diagnostics.diagnose import diagnose
from pdajax._driver.closing import why_open
from pdajax._objectives.statement import Offers, Statement
from pdajax._solvers.state import State

BAD_START = (
    "DIVERGED: the risk is {risk} at the starting particles, so no step could be taken. Start them where the loss is "
    "finite."
)
UNDERFLOW = "If it is the log of a density that underflows, state the problem as a Mixture, which works in logarithms."
SCALING = "If the features or targets are far from unit size, standardise them first."
FOR_ANY_SOLVER = {
    Status.DIVERGED: "Check that your functions and their gradients are finite, and the objective bounded below.",
    Status.NOT_CONVERGED: "Run more outer steps: resume() goes on from here.",
    Status.NOT_MIXED: "",
}


def advice_for(solver: Any, offers: Offers) -> dict[Status, str]:
    """What a caller can do. Each of our solvers says which of its own settings might help."""
    own = solver._advice(offers) if hasattr(solver, "_advice") else []
    general = [*FOR_ANY_SOLVER.items(), *((status, SCALING) for status in FOR_ANY_SOLVER if offers.rows)]
    return {status: " ".join(words for to, words in own + general if to == status and words) for status in Status}


def at_fault(state: State, problem: Statement) -> str:
    names = [
        f"constraints[{index}]" + f" at entries {np.argwhere(entries).squeeze().tolist()}" * (entries.size > 1)
        for index, entries in enumerate(map(np.asarray, diagnose(problem, state)._at_fault))
        if entries.any()
    ]
    return f"At fault: {' and '.join(names)}."


def warn_of(state: State, solver: Any, problem: Statement, gap: Any) -> None:
    """Unless the status is being traced."""
    status, offers = concrete(state.status), problem._offers
    if status is None or status == Status.OK:
        return
    if status == Status.DIVERGED and int(state.step) == 0 and not np.isfinite(risk := float(state.info["risk"])):
        message = f"{BAD_START.format(risk=risk)} {UNDERFLOW * offers.rows}".strip()
    elif status == Status.INFEASIBLE:
        message = f"{explain(Status.INFEASIBLE, int(state.step))} {at_fault(state, problem)}"
    elif gap is not None and not is_frozen(status):
        message = why_open(state, problem, gap)
    else:
        message = explain(Status(int(status)), int(state.step), advice_for(solver, offers))
        if problem.constraints and status == Status.NOT_CONVERGED:
            message += f" The constraints are missed by up to {diagnose(problem, state).violation:.2g}."
    warnings.warn(message, ConvergenceWarning, stacklevel=4)
