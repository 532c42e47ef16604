"""Births at the data's own best points, for a start that is hopelessly far from them.

From there a mixture's risk has a kink wherever the nearest particle changes, which leaves only tiny steps. A jump can't
help, as it lands on a particle.
"""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pdajax._base.checks import concrete
from pdajax._base.compile import compiled
from pdajax._base.random import Purpose, key_for, normal_like, subkey
from pdajax._base.trees import PyTree, flatten, only_if
from pdajax._exchange.region import column_lengths, region_of
from pdajax._exchange.rows import fit_rows
from pdajax._objectives.evaluator import Evaluator
from pdajax._objectives.prepare import composite_of, objective_of
from pdajax._objectives.statement import Statement
from pdajax._solvers.state import State

ROWS = 4096  # that births are chosen among. To rank them all would gather them from their devices
STARTS, DECADES = 256, 3  # that are tried for a finite energy, at scales so far on either side of the particles' own
HOPELESS = 1000.0  # nats for each row: 45 standard deviations. From nearer, the particles get there by themselves


def may_be_hopeless(problem: Statement, state: State) -> bool:
    """Outside `jit` it is known, so `with_births` is compiled only when it is needed."""
    if not problem._offers.mixture:
        return False
    risk = concrete(state.info["risk"])
    return risk is None or bool(risk > HOPELESS)


@compiled
def with_births(state: State, problem: Statement) -> State:
    """With every second particle at one row's best point, if the rows would gain that much."""
    problem, particles = lax.stop_gradient((problem, state.particles))
    objective, theta = composite_of(problem, particles), flatten(state.particles)
    fixed, masses = flatten(particles), jnp.full_like(theta[:, 0], 1 / len(theta))
    key = key_for(state.seed, Purpose.RESTART)
    sample = Evaluator(jnp, problem, particles).with_parts(rows=objective.draw(ROWS, subkey(key, 0)).data)
    region = region_of(objective.space, column_lengths(objective.space, fixed, masses))
    births = fit_rows(sample, region, fixed, masses, fixed, normal_like(key, fixed[:, :1])[:, 0])
    is_hopeless: Array = state.info["risk"] - jnp.maximum(births.values, 0) > HOPELESS
    is_born = is_hopeless & (jnp.arange(len(theta)) % 2 == 0)
    return replace(state, particles=objective.particles(jnp.where(is_born[:, None], births.points, theta)))


def may_be_infinite(state: State) -> bool:
    risk = concrete(state.info["risk"])
    return risk is None or not np.isfinite(risk)


@compiled
def with_finite_energy(state: State, problem: Statement) -> PyTree:
    """The particles; or if their energy isn't finite, the best of many random starts.

    Half of those are spread out, as `−log det` needs, and half are at one point, as a loss with a narrow domain may.
    """
    objective, theta = objective_of(lax.stop_gradient(problem), state.particles), flatten(state.particles)
    lengths = column_lengths(objective.space, theta, jnp.full_like(theta[:, 0], 1 / len(theta)))

    def drawn(index: Array) -> Array:
        normal = normal_like(key_for(state.seed, Purpose.RESTART, index + 1), theta)
        normal = jnp.where(index % 2 == 0, normal, normal[:1])
        scale = 10 ** (DECADES * (2 * index.astype(theta.dtype) / STARTS - 1))
        return objective.space.scatter(normal, 1) * jnp.where(objective.space.free[None], scale * lengths, 1)

    def best(theta: Array) -> Array:
        energies = lax.map(lambda index: objective.energy(drawn(index)), jnp.arange(STARTS))
        is_finite = jnp.isfinite(energies)
        return jnp.where(is_finite.any(), drawn(jnp.where(is_finite, energies, jnp.inf).argmin()), theta)

    return objective.particles(only_if(~jnp.isfinite(state.info["risk"]), best, theta))
