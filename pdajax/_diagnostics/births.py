"""Wells that no particle has visited.

Scouts make the exchange method's descents of `V`, from far and wide, and mass is offered to the lowest.
Each offer is a real distribution, so its fall in energy is real.
"""

import functools
from typing import Any

import jax
import numpy as np

from pdajax._base.arrays import Array
from pdajax._base.random import normal_like, subkey
from pdajax._base.trees import rounding
from pdajax._diagnostics.descents import Cloud
from pdajax._exchange.region import region_of
from pdajax._exchange.search import descend_and_choose
from pdajax._objectives.evaluator import kernel
from pdajax._objectives.objective import Objective

SCOUTS, SCOUT_STEPS = 32, 12  # a scout need only get into a well, and not to its floor
OCTAVES = 12  # above the particles' spread, that the scouts' spreads cover. Half of them are in the first three
OFFERS = 3.0 ** -np.arange(1, 6)  # shares of all the mass


@kernel
def _potential(objective: Objective, theta: Array, weights: Array, outputs: Any, points: Array) -> tuple[Array, Array]:
    return objective.first_variation(theta, weights, outputs)(points)


@kernel
def _energies(objective: Objective, points: Array, weightings: Array) -> Array:
    return jax.vmap(functools.partial(objective.energy, points))(weightings)


def _lowest_scout(cloud: Cloud, theta: Array, key: Array) -> Array:
    """Scouts are spread as the particles are, but wider. So neither the origin nor a far wall matters to them."""
    space, outputs = cloud.space, cloud.guide.field(theta, cloud.masses)[0].outputs
    spreads = cloud.size * np.exp2(OCTAVES * np.linspace(0, 1, SCOUTS) ** 2).astype(theta.dtype)[:, None]
    scouts = space.project(cloud.centre + spreads * normal_like(key, spreads))
    potential = cloud.guide.of_points(_potential, theta, cloud.masses, outputs, batch=SCOUTS)
    ends = descend_and_choose(potential, region_of(space, spreads), scouts, SCOUT_STEPS, subkey(key, 0))
    return ends.points[ends.values.argmin()]


def gain_by_births(cloud: Cloud, quenched: Array, key: Array) -> Array:
    """The most that an offer gains, beyond what heat lets an empty well be lower by."""
    xp, theta = cloud.xp, cloud.space.project(quenched)
    is_scout = xp.arange(len(theta) + 1) == len(theta)  # a concatenation would gather sharded particles
    pool = xp.where(is_scout[:, None], _lowest_scout(cloud, theta, key)[None], xp.pad(theta, ((0, 1), (0, 0))))
    offers = np.r_[0, OFFERS].astype(theta.dtype)
    weightings = xp.where(is_scout[None], offers[:, None], (1 - offers[:, None]) * xp.pad(cloud.masses, (0, 1))[None])
    energies = cloud.judge.call(_energies, pool, weightings)
    price = cloud.guide.lambda2 * cloud.space.thermal_range(len(theta))
    gains = energies[0] - energies - price * offers - rounding(energies[0], cloud.floor)
    return xp.where(xp.isfinite(gains), gains, 0).max(initial=0)
