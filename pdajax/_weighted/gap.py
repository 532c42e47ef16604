"""From the lowest point of `V` to a lower bound on every distribution's energy, which convexity allows."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pdajax._base.trees import rounding
from pdajax._objectives.objective import Objective
from pdajax._weighted.multipliers import nearby
from pdajax._weighted.network import Weighted

NOT_CONVEX = "The loss was found not to be convex, which voids the bound: the result may be a local optimum."
TESTED = 8  # points, towards which the energy is held against its tangent


def _bound_with_free_mass(objective: Any, smooth: Any, network: Weighted, excess: Array) -> Array:
    """Shrink the dual until `V ≥ 0` everywhere. The bound is then `−mean ℓ*(g)`."""
    z = objective.outputs(network.theta, network.weights)
    slopes = smooth.outer.subgradient(z, smooth.spread_outputs)[0]
    wanted = slopes / (1 - excess)
    _, u, dual = objective.outer.supporting(objective.outer.tangent(wanted, z)[0], objective.spread_outputs)
    terms = objective.outer.mean(objective.outer.losses(u)), -objective.outer.mean(dual * u)
    reached = objective.outer.mean((dual - wanted) ** 2) <= jnp.finfo(z.dtype).eps * objective.outer.mean(slopes**2)
    return jnp.where(reached, jnp.minimum(terms[0] + terms[1], network.energy) - 2 * rounding(*terms), -jnp.inf)


def lower_bound(objective: Objective, smooth: Objective, network: Weighted, excess: Array, level: Array) -> Array:
    """`smooth` is never above the objective where the constraints are met. The other figures are a search's, on it."""
    excess = jnp.minimum(excess, 0)
    if objective.free_mass:
        return _bound_with_free_mass(objective, smooth, network, excess)
    below = smooth.minorant(network.theta, network.weights)[1]
    bound = network.energy - below - smooth.largest_fall(-excess) - 2 * rounding(network.energy, level)
    return jnp.where(jnp.isnan(below), -jnp.inf, bound)


def is_seen_concave(objective: Objective, theta: Array, weights: Array, key: Array) -> Array:
    """Whether the energy dips below its tangent, halfway to one of a few points."""
    points = nearby(objective, theta, weights, TESTED, key)
    pool, masses = jnp.concatenate([theta, points]), jnp.pad(weights, (0, TESTED))
    potential, below = objective.minorant(pool, masses)
    values = potential(pool)[0]
    energy, level = objective.energy(pool, masses) - jnp.nan_to_num(below), masses @ values

    def dips(row: Array) -> Array:
        halfway = objective.energy(pool, (masses / 2).at[row].add(weights.sum() / 2))
        promised = objective.largest_fall(level - weights.sum() * values[row])
        sizes = jnp.abs(energy) + jnp.abs(halfway) + jnp.abs(level) + jnp.abs(values[row])
        tangent = energy + (weights.sum() * values[row] - level) / 2
        return jnp.isfinite(promised) & (halfway < tangent - jnp.finfo(theta.dtype).eps ** 0.5 * sizes)

    return lax.map(dips, len(theta) + jnp.arange(TESTED)).any()
