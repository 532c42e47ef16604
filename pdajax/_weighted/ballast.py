"""An optimum on the edge of the loss's domain, such as a design whose information matrix is singular.

The loss has no slope there, and its value is rounding error. So a small share of the mass, the *ballast*, is held at
fixed points that are spread widely, and that share falls as the gap does.
"""

import jax.numpy as jnp
from jax import Array, lax

from pdajax._objectives.objective import Objective
from pdajax._weighted.multipliers import nearby
from pdajax._weighted.network import Weighted
from pdajax._weighted.search import Found

HEAVIEST = 1e-3  # share. The optimum under it is then near enough to show the right atoms
BELOW_GAP = 30  # the relative gap, over the next ballast's share. Newton's method can follow so large a change
RISE = 2  # the most that the share grows by in a step
LIGHTER, STEEPER = 100, 10  # on an edge, the curvature goes as 1 over the share. Elsewhere it hardly changes


def ballast_points(objective: Objective, network: Weighted, key: Array) -> Array:
    """Half as many as the particles, which leaves the other half for the atoms."""
    return nearby(objective, network.theta, network.weights, max(len(network.theta) // 2, 1), key)


def ballast_share(last: Array, network: Weighted, found: Found) -> Array:
    """It is 0 if the last was. A gap that opens again is mended at about the same share, or all would begin anew."""
    gap = -found.excess.min() / (jnp.abs(network.energy) + jnp.abs(found.level))
    wanted = jnp.maximum(jnp.fmin(gap / BELOW_GAP, HEAVIEST), jnp.finfo(gap.dtype).eps ** 0.75)
    return jnp.minimum(wanted, RISE * last)


def is_on_edge(objective: Objective, network: Weighted, points: Array, share: Array | float = 0.0) -> Array:
    """Whether it is only ballast of this share, or of a trifle, that would keep the loss's curvature in bounds."""
    pool, share = jnp.concatenate([network.theta, points]), jnp.maximum(share, jnp.finfo(points.dtype).eps ** 0.5)

    def curvature(share: Array) -> Array:
        masses = jnp.concatenate([(1 - share) * network.weights, jnp.full(len(points), share / len(points))])
        return jnp.abs(jnp.trace(objective.second_variation(points, objective.measure(pool, masses)[1])))

    heavy, light = lax.map(curvature, jnp.stack([share, share / LIGHTER]))
    return jnp.isfinite(heavy) & ~(light <= STEEPER * heavy)


def loaded(network: Weighted, points: Array, share: Array) -> tuple[Array, Array]:
    """The particles and their masses, with the ballast in the places of as many as have no mass."""
    rows = jnp.argsort(network.weights)[: len(points)]
    is_spare = network.weights[rows] == 0
    theta = network.theta.at[rows].set(jnp.where(is_spare[:, None], points, network.theta[rows]))
    weights = ((1 - share) * network.weights).at[rows].add(is_spare * share / len(points))
    return theta, weights / weights.sum()


def unloaded(weights: Array, points: Array, share: Array) -> Array:
    """The masses without a ballast of that share, whose particles are known by their mass."""
    weights = jnp.where(jnp.abs(weights * len(points) - share) <= 2 * HEAVIEST * share, 0, weights)
    return weights / weights.sum()
