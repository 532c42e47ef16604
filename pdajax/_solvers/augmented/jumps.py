"""Birth–death in the warm-up.

On a table of some thousand rows, many particles may settle early in shallow wells that fit only the rows' noise, and no
small move takes them out. A jump jolts the predictions, by more than can be weighed beforehand. So the outer step that
follows is its test. Jumps go on from step to step, until `V` is about level or one such step fails to lower the energy.
"""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from pdajax._base.trees import choose, flatten, only_if
from pdajax._objectives.objective import Objective
from pdajax._solvers.augmented.warm_up import CALMING, Plan
from pdajax._solvers.birth_death import after_jumps, choose_pairs, pair_count
from pdajax._solvers.state import State

GROUP_SIZE = 64  # particles to each pair that jumps. One outer step can't absorb the jolt of more
UNEVEN = 0.4  # of the scale: the deviation of V over the particles. Some hundred of them may keep this at their best


def _is_due(state: State, plan: Plan) -> Array:
    """At first the particles' heights say nothing of their wells. And just after a swing, a step may fail anyway."""
    is_steady = state.chain.velocity.any()
    return (state.record.acceptance > 0) & ((plan.t - 1) * plan.moves >= CALMING) & is_steady


def with_jumps(objective: Objective, state: State, plan: Plan, scale: Array) -> tuple[Array, Array, Array]:
    """The particles and their offsets, once the highest have jumped onto the lowest; and whether they have."""

    def jumped(now: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (theta, offset, _), heights = now, lax.stop_gradient(objective.field(now[0]).value)
        count, is_uneven = pair_count(theta, GROUP_SIZE), heights.std() > UNEVEN * scale
        pairs = choose_pairs(objective, theta, heights, count, plan.t)
        theta, offset = after_jumps(objective, pairs, jnp.full(count, is_uneven), theta, offset)
        return theta, offset, is_uneven

    return only_if(_is_due(state, plan), jumped, (flatten(state.particles), state.chain.velocity, jnp.bool_(False)))


def tested(objective: Objective, old: State, new: State, plan: Plan, has_jumped: Array) -> State:
    """The state after an outer step, which is undone if it began with jumps and gained nothing."""
    has_gained = new.energy(objective) < old.energy(objective)
    goes_on = jnp.where(_is_due(old, plan), has_jumped & has_gained, old.record.acceptance)
    new = choose(has_jumped & ~has_gained, old, new)
    return replace(new, record=new.record._replace(acceptance=goes_on))
