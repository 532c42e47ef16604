"""The figures behind a solution's status."""

from dataclasses import replace

import jax
import numpy as np

from pdajax._base.compile import compiled_in_haste
from pdajax._diagnostics.snapshot import as_state, verdict
from pdajax._diagnostics.status import Diagnosis
from pdajax._objectives.prepare import offers_of, prepare, prepare_dual
from pdajax._objectives.statement import Statement
from pdajax._solvers.solution import Solution

_verdict = compiled_in_haste(verdict)


def diagnose(problem: Statement, solution: Solution) -> Diagnosis:
    """The figures that a run's status was decided from, all in units of the objective.

    The status is `OK` if `unsettled + trapped` is at most 5% of `scale`. Both come from short descents that start at
    the particles, or not far from them, so they mostly understate what is left.

    Args:
        problem: The problem that was solved. For a sweep, `lambda1` and `lambda2` may have the sweep's shape. If
            anything else was swept, call this inside `jax.vmap` too.
        solution: From `solve`, `resume` or `load`. The axes of a sweep come first in each figure.

    Returns:
        `.unsettled`, what moving the particles a little further gains; `.trapped`, what passing mass from high wells
        to low or empty ones then gains; `.particle_noise`, what the particles' randomness adds, which the status
        excuses up to a quarter of the scale; and `.scale`, the size of the objective.

    Example:
        ```python
        solution = pdajax.solve(problem, pdajax.MFLD(), particles, num_steps=50, key=jax.random.key(0))
        figures = pdajax.diagnose(problem, solution)
        print(figures.unsettled / figures.scale)
        ```
    """
    offers_of(problem)
    if not isinstance(solution, Solution):
        raise TypeError(
            "diagnose needs a Solution, from solve, resume or load(path, like=solution); "
            f"got {type(solution).__name__}."
        )
    if sweep := np.shape(solution.status):
        swept = {name: value for name in ("lambda1", "lambda2") if np.shape(value := getattr(problem, name)) == sweep}
        return jax.vmap(lambda swept, member: diagnose(replace(problem, **swept), member))(swept, solution)
    problem, particles = prepare(problem, solution.particles)
    state = as_state(problem, solution.state)
    if state.dual is not None and problem._offers.finite:
        prepare_dual(problem, particles, state.dual)
    return _verdict(state, problem)[1]
