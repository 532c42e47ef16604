"""Births at the data's own best points, for a start that is hopelessly far from them.

From there a mixture's risk has a kink wherever the nearest particle changes, which leaves only tiny steps. A jump can't
help, as it lands on a particle.
"""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pdajax._base.checks import concrete
from pdajax._base.compile import compiled
from pdajax._base.random import Purpose, key_for, subkey
from pdajax._base.trees import flatten
from pdajax._objectives.prepare import objective_of
from pdajax._objectives.statement import Statement
from pdajax._solvers.state import State
from pdajax._weighted.region import column_lengths, region_of
from pdajax._weighted.search import follow_leads

ROWS = 4096  # that births are chosen among. To rank them all would gather them from their devices
HOPELESS = 1000.0  # nats for each row: 45 standard deviations. From nearer, the particles get there by themselves


def may_be_hopeless(problem: Statement, state: State) -> bool:
    """Outside `jit` it is known, so `with_births` is compiled only when it is needed."""
    if not problem._offers.leads:
        return False
    risk = concrete(state.info["risk"])
    return risk is None or bool(risk > HOPELESS)


@compiled
def with_births(state: State, problem: Statement) -> State:
    """With every second particle at one row's best point, if the rows would gain that much."""
    objective, theta = objective_of(lax.stop_gradient(problem), state.particles), flatten(state.particles)
    held, masses = lax.stop_gradient(theta), jnp.full_like(theta[:, 0], 1 / len(theta))
    key = key_for(state.seed, Purpose.RESTART)
    leads: Any = objective.sample(ROWS, subkey(key, 0)).leads(held, masses, len(theta), key)
    births = follow_leads(leads, region_of(objective.space, column_lengths(objective.space, held, masses)), held)
    is_hopeless: Array = state.info["risk"] - jnp.maximum(births.values, 0) > HOPELESS
    is_born = is_hopeless & (jnp.arange(len(theta)) % 2 == 0)
    return replace(state, particles=objective.particles(jnp.where(is_born[:, None], births.points, theta)))
