"""Wells that no particle has visited. Scouts roll down `V` from far and wide, and mass is offered to the lowest.

Each offer is a real distribution, so its fall in energy is real.
"""

import functools
from typing import Any

import jax
import numpy as np

from pdajax._base.arrays import Array, fori_loop
from pdajax._base.random import normal_like, subkey
from pdajax._base.trees import rounding
from pdajax._diagnostics.descents import Cloud
from pdajax._diagnostics.sample import kernel
from pdajax._exchange.listing import listed, rechosen
from pdajax._exchange.program import values_of
from pdajax._objectives.objective import Objective, Potential

SCOUTS, SCOUT_STEPS = 32, 16
OCTAVES = 12  # above the particles' spread, that the scouts' spreads cover. Half of them are in the first three
FIRST_STEP = 0.2  # of a scout's distance
FASTER, SLOWER = 1.4, 0.5  # Rprop's factors, a little bolder than usual for so few steps
OFFERS = 3.0 ** -np.arange(1, 6)  # shares of all the mass


@kernel
def _potential(objective: Objective, theta: Array, weights: Array, outputs: Any, points: Array) -> tuple[Array, Array]:
    return objective.first_variation(theta, weights, outputs)(points)


@kernel
def _energies(objective: Objective, points: Array, weightings: Array) -> Array:
    return jax.vmap(functools.partial(objective.energy, points))(weightings)


def _descend(cloud: Cloud, potential: Potential, scouts: Array, steps: Array) -> tuple[Array, Array]:
    """The lowest point that each scout meets, and `V` there.

    Rprop (Riedmiller and Braun, 1993) heeds only the gradient's signs, so it crosses flat ground and has no units.
    """
    xp, space = cloud.xp, cloud.space

    def advance(_: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        at, moves, best, lowest = carry
        value, gradient = potential(at)
        downhill = -xp.sign(xp.nan_to_num(space.downhill(at, gradient)))
        moves = xp.where(moves * downhill < 0, -SLOWER * moves, FASTER * moves)
        is_lower = value < lowest
        best, lowest = xp.where(is_lower[:, None], at, best), xp.where(is_lower, value, lowest)
        return space.project(at + ~space.discrete[None] * moves), moves, best, lowest

    return fori_loop(xp, SCOUT_STEPS, advance, (scouts, steps, scouts, xp.full_like(scouts[:, 0], np.inf)))[2:]


def _lowest_scout(cloud: Cloud, theta: Array, key: Array) -> Array:
    """Scouts are spread as the particles are, but wider. So neither the origin nor a far wall matters to them."""
    xp, space, outputs = cloud.xp, cloud.space, cloud.guide.field(theta, cloud.masses)[0].outputs
    spreads = cloud.size * np.exp2(OCTAVES * np.linspace(0, 1, SCOUTS) ** 2).astype(theta.dtype)[:, None]
    scouts = space.project(cloud.centre + spreads * normal_like(key, spreads))
    potential = functools.partial(cloud.guide.call, _potential, theta, cloud.masses, outputs)
    if space.choices:  # half of them are particles, each with its best change
        changed = rechosen(space, values_of(potential), xp.resize(theta, scouts.shape), subkey(key, 0))
        others = listed(space, values_of(potential), scouts[1::2], subkey(key, 1)).repeat(2, 0)
        scouts = xp.where((np.arange(SCOUTS) % 2 == 0)[:, None], changed, others)
    scouts, values = _descend(cloud, potential, scouts, FIRST_STEP * spreads)
    return scouts[values.argmin()]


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
