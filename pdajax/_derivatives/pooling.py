"""More draws of the optimum at a temperature: the particles of some further steps, on every example."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import register_dataclass

from pdajax._base.compile import compiled
from pdajax._base.random import Purpose, key_for
from pdajax._base.status import is_frozen
from pdajax._base.trees import flatten, select
from pdajax._derivatives.conditions import Support
from pdajax._objectives.objective import Objective
from pdajax._objectives.prepare import objective_of
from pdajax._objectives.statement import Statement
from pdajax._samplers.target import start_chain
from pdajax._solvers.augmented.solver import AugmentedPDA, Sampling
from pdajax._solvers.mfld import MFLD
from pdajax._solvers.solver import Solver, start, take_step
from pdajax._solvers.state import State

BURN_IN = 16  # outer steps, after a warm-up or another kind of solver


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class _NeverCold(Sampling):
    def _warms_up(self, objective: Objective) -> bool:
        return False


def _going_on(problem: Statement, solver: Any, state: State) -> tuple[Solver, State, Array]:
    """A solver and its state, and the steps that it needs to settle. A run that samples exactly just goes on."""
    objective: Any = objective_of(problem, state.particles)
    theta, key = flatten(state.particles), key_for(state.seed, Purpose.RESTART, state.step)
    if isinstance(solver, MFLD) and solver.batch_size is None:
        return replace(solver, birth_death=False), state, jnp.int32(0)
    if isinstance(solver, AugmentedPDA) and solver.batch_size is None:
        chain = select(state.is_warming_up, start_chain(objective.space, theta, objective.lambda2, key), state.chain)
        solver = replace(Sampling(**vars(solver)), birth_death=False)
        return solver, replace(state, chain=chain), BURN_IN * state.is_warming_up
    solver = _NeverCold(birth_death=False) if objective.offers.dual else MFLD()
    new = start(state.particles, problem, solver, key)
    dual = objective.outer.slopes(new.outputs) if objective.offers.dual else None
    return solver, replace(new, dual=dual, multipliers=state.multipliers or new.multipliers), jnp.int32(BURN_IN)


def multipliers_in(state: State) -> Array:
    return jnp.zeros(0, state.offset.dtype) if state.multipliers is None else state.multipliers.values


@compiled
def pooled(problem: Statement, solver: Any, state: State, *, steps: int) -> tuple[Support, Array]:
    """With the mean of their multipliers; and whether every step could be taken."""
    solver, state, settling = _going_on(problem, solver, state)

    def step(index: Array, carry: tuple[State, Any]) -> tuple[State, Any]:
        state = take_step(carry[0], problem, solver)
        kept = flatten(state.particles), multipliers_in(state)
        return state, jax.tree.map(lambda rows, row: rows.at[jnp.maximum(index, 0)].set(row), carry[1], kept)

    rows = [jnp.zeros((steps, *row.shape), row.dtype) for row in (flatten(state.particles), multipliers_in(state))]
    state, (theta, multipliers) = lax.fori_loop(-settling, jnp.int32(steps), step, (state, tuple(rows)))
    theta = lax.collapse(theta, 0, 2)
    return Support(theta, jnp.full_like(theta[:, 0], 1 / len(theta)), multipliers.mean(axis=0)), ~is_frozen(
        state.status
    )
