"""The entropy of the law that particles were drawn from, by each one's nearest neighbour (Kozachenko and Leonenko).

The ball that reaches a particle's nearest neighbour holds a share of the mass whose logarithm has the mean
`ψ(1) − ψ(M)`. That share is about `q·volume`, so the entropy is `ψ(M) − ψ(1) + mean log volume`.

Any shape of ball will do. Here it is a product of each domain's own, whose volume inside the domain is exact, so
walls add no bias. Finite leaves must match. If there are no others, the share is told by how many particles do.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import digamma

from pdajax._geometry.space import Space
from pdajax._objectives.tiles import TILE_ENTRIES, map_tiles


def entropy(theta: Array, space: Space, weights: Array | None = None) -> Array:
    """Relative to the space's volume, in bounded memory and `O(M²p)` time. A mass `w` makes `q` `M·w` times denser."""
    count, factors, labels = len(theta), space.balls(theta), theta[:, space.discrete]

    def nearest(rows: Array) -> tuple[Array, Array]:
        """The squared distance to the nearest with the same finite leaves, or else of all; and how many have them."""
        is_alike, is_self = (
            jnp.all(labels[rows][:, None] == labels[None], axis=2),
            rows[:, None] == jnp.arange(count)[None],
        )
        alike = is_alike.sum(axis=1, dtype=theta.dtype)
        apart = [f.squared_distance(f.points[rows][:, None] - f.points[None]) for f in factors]
        squares = jnp.stack(apart).max(axis=0) if apart else 0
        return jnp.where(is_self | ~is_alike & (alike > 1)[:, None], jnp.inf, squares).min(axis=1), alike

    squares, alike = map_tiles(nearest, jnp.arange(count), max(4 * TILE_ENTRIES // theta.size, 1))
    log_volumes = sum(f.log_volume(jnp.sqrt(squares)) for f in factors)
    if factors:  # a particle that is alone with its values is surprising for them, and then for its place among all
        surprise = jnp.where(alike > 1, 1, 2) * (digamma(count) + float(np.euler_gamma)) + log_volumes
    else:
        surprise = digamma(count) - digamma(alike)
    if weights is None:
        return jnp.mean(surprise)
    return jnp.sum(jnp.where(weights > 0, weights * (surprise - jnp.log(count * weights)), 0))
