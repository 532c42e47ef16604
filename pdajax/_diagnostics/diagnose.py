"""The status of whatever a user holds, and the figures behind it."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from pdajax._base.checks import validating
from pdajax._base.derivatives import detached, with_undefined_derivative
from pdajax._base.status import is_frozen
from pdajax._diagnostics.ensemble import Ensemble, ensemble_of, multipliers_of, takes_sweeps
from pdajax._diagnostics.status import Diagnosis, as_state, verdict
from pdajax._objectives.particles import masses
from pdajax._objectives.prepare import prepare, prepare_dual
from pdajax._objectives.statement import Statement
from pdajax._solvers.memories import ConicMemory
from pdajax._solvers.solution import Solution
from pdajax._solvers.solver import marked
from pdajax._solvers.state import State


@takes_sweeps
def diagnose(problem: Statement, solution: Any) -> Diagnosis:
    """A run's status, and the figures that it is decided from, all in units of the objective.

    The status is `OK` if `unsettled + trapped` is at most 5% of `scale`. Both come from short descents that start at
    the particles, or not far from them, so they mostly understate what is left.

    Args:
        problem: The problem that was solved. For a sweep, `lambda1` and `lambda2` may have the sweep's shape. If
            anything else was swept, take one member, or call this inside `jax.vmap` too.
        solution: A `Solution`; the state of a solver or of `optax.transform`; `optax.Params`, which are judged as
            PDA's; or bare particles, which are judged as MFLD's, at the problem's λ₂.

    Returns:
        `.status`; `.unsettled`, what moving the particles a little further gains; `.trapped`, what passing mass from
            high wells to low or empty ones then gains; `.particle_noise`, what the particles' randomness adds, which
            the status excuses up to a quarter of the scale; `.scale`, the size of the objective; and for constraints,
            `.multipliers` and `.violation`. The axes of a sweep come first in each.

    Example:
        ```python
        solution = pdajax.solve(problem, pdajax.MFLD(), particles, num_steps=50, key=jax.random.key(0))
        figures = pdajax.diagnose(problem, solution)
        print(figures.status, figures.unsettled / figures.scale)
        ```
    """
    given = ensemble_of(solution)
    with validating() as is_valid:
        problem, particles = prepare(problem, given.particles, constrained=True)
        state = _judged_state(problem, given._replace(particles=particles))
    state = replace(state, multipliers=multipliers_of(solution, problem))
    if isinstance(solution, Solution):  # the state of a user's solver doesn't say that it froze
        state = replace(state, status=jnp.where(is_frozen(solution.status), solution.status, state.status))
    figures = verdict(*detached((marked(state, is_valid()), problem)))
    return with_undefined_derivative(figures, (problem, particles))


def _judged_state(problem: Statement, given: Ensemble) -> State:
    state = as_state(problem, given.state, given.particles)
    if state.dual is not None and problem._offers.finite:
        prepare_dual(problem, given.particles, state.dual)
    if given.weights is None or state.weights is not None:
        return state
    memory = ConicMemory(masses(given.weights, given.particles), jnp.zeros(0))
    return replace(state, memory=memory, record=state.record._replace(entropic=jnp.bool_(False)))
