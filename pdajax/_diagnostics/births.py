"""Wells that no particle has visited. Scouts roll down `V` from far and wide, and mass is offered to the lowest.

Each offer is a real distribution, so its fall in energy is real.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pdajax._base.random import normal_like, subkey
from pdajax._base.trees import rounding
from pdajax._diagnostics.cloud import Cloud
from pdajax._exchange.listing import listed, rechosen
from pdajax._exchange.program import values_of
from pdajax._objectives.objective import Objective, Potential

SCOUTS, SCOUT_STEPS = 32, 16
OCTAVES = 12  # above the particles' spread, that the scouts' spreads cover. Half of them are in the first three
FIRST_STEP = 0.2  # of a scout's distance
FASTER, SLOWER = 1.4, 0.5  # Rprop's factors, a little bolder than usual for so few steps
OFFERS = 3.0 ** -np.arange(1, 6)  # shares of all the mass


def _descend(objective: Objective, potential: Potential, scouts: Array, steps: Array) -> tuple[Array, Array]:
    """The lowest point that each scout meets, and `V` there.

    Rprop (Riedmiller and Braun, 1993) heeds only the gradient's signs, so it crosses flat ground and has no units.
    """

    def advance(_: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        at, moves, best, lowest = carry
        value, gradient = potential(at)
        downhill = -jnp.sign(jnp.nan_to_num(objective.space.downhill(at, gradient)))
        moves = jnp.where(moves * downhill < 0, -SLOWER, FASTER) * moves
        is_lower = value < lowest
        best, lowest = jnp.where(is_lower[:, None], at, best), jnp.where(is_lower, value, lowest)
        return objective.space.project(at + ~objective.space.discrete[None] * moves), moves, best, lowest

    return lax.fori_loop(0, SCOUT_STEPS, advance, (scouts, steps, scouts, jnp.full_like(scouts[:, 0], jnp.inf)))[2:]


def _lowest_scout(cloud: Cloud, theta: Array, key: Array) -> Array:
    """Scouts are spread as the particles are, but wider. So neither the origin nor a far wall matters to them."""
    spreads = cloud.size * np.exp2(OCTAVES * np.linspace(0, 1, SCOUTS) ** 2).astype(theta.dtype)[:, None]
    scouts = cloud.space.project(cloud.centre + spreads * normal_like(key, spreads))
    potential = cloud.guide.first_variation(theta, cloud.masses)
    if cloud.space.choices:  # half of them are particles, each with its best change
        is_particle = (jnp.arange(SCOUTS) % 2 == 0)[:, None]
        changed = rechosen(cloud.space, values_of(potential), jnp.resize(theta, scouts.shape), subkey(key, 0))
        scouts = jnp.where(
            is_particle, changed, listed(cloud.space, values_of(potential), scouts[1::2], subkey(key, 1)).repeat(2, 0)
        )
    scouts, values = _descend(cloud.guide, potential, scouts, FIRST_STEP * spreads)
    return scouts[values.argmin()]


def gain_by_births(cloud: Cloud, quenched: Array, key: Array) -> Array:
    """The most that an offer gains, beyond what heat lets an empty well be lower by."""
    theta, masses = cloud.space.project(quenched), cloud.masses
    is_scout = jnp.arange(len(theta) + 1) == len(theta)  # a concatenation would gather sharded particles
    pool = jnp.where(is_scout[:, None], _lowest_scout(cloud, theta, key)[None], jnp.pad(theta, ((0, 1), (0, 0))))
    masses = jnp.pad(masses, (0, 1))
    offers = np.r_[0, OFFERS].astype(theta.dtype)
    energies = jax.vmap(lambda offer: cloud.judge.energy(pool, jnp.where(is_scout, offer, (1 - offer) * masses)))(
        offers
    )
    price = cloud.guide.lambda2 * cloud.space.thermal_range(len(theta))
    gains = energies[0] - energies - price * offers - rounding(energies[0], cloud.floor)
    return jnp.where(jnp.isfinite(gains), gains, 0).max(initial=0)
