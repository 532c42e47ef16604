"""When a run with a `gap` stops, and why it didn't."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from pdajax._base.compile import compiled
from pdajax._base.status import is_frozen
from pdajax._base.trees import flatten
from pdajax._exchange.rounds import NOT_CONVEX
from pdajax._exchange.tiled import is_concave
from pdajax._objectives.lagrangian import Constraints
from pdajax._objectives.prepare import objective_of
from pdajax._objectives.statement import Statement
from pdajax._solvers.state import State

FINEST = 1000  # roundings of the energy. `V` is first order in the error of its slopes, so a gap can stall this high


@compiled
def is_closed(state: State, problem: Statement, gap: Array) -> Array:
    is_near = (state.info["gap"] <= gap) & ~is_frozen(state.status)
    if not problem.constraints:
        return is_near
    constraints = Constraints(objective_of(problem, state.particles))
    return is_near & ~constraints.beyond_rounding(flatten(state.particles), state.weights).any()


@compiled
def _is_concave(state: State, problem: Statement) -> Array:
    return is_concave(problem, state.particles, flatten(state.particles), state.memory.weights)


def why_open(state: State, problem: Statement, gap: Array) -> str:
    """For a run outside `jit` that ended with its gap open."""
    found, count, floats = float(state.info["gap"]), len(state.memory.weights), jnp.finfo(state.offset.dtype)
    said = f"NOT_CONVERGED: after {int(state.step)} steps the gap is {np.inf if found == floats.max else found:.2g}"
    said += f", and {float(gap):.2g} was asked for."
    if _is_concave(state, problem):
        return f"{said} {NOT_CONVEX}"
    size = abs(float(state.info["risk"])) + float(problem.lambda1 * abs(state.info["regularizer"]))
    if found <= gap:
        return f"{said} But the constraints are not met yet. Run more outer steps: resume() goes on from here."
    if int(state.info["support"]) == count and found > FINEST * floats.eps * size:
        return f"{said} All {count} particles have mass, so the optimum may need more: start again with more."
    if gap < FINEST * floats.eps * max(size, found):
        wider = "ask for a wider gap" + ", or enable float64" * (floats.bits < 64)
        return f"{said} Rounding in {floats.dtype} forbids so fine a gap: {wider}."
    return f"{said} Run more outer steps: resume() goes on from here. A loss with kinks may never close it."
