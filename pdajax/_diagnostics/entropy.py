"""The entropy of the law that particles were drawn from, by each one's nearest neighbour (Kozachenko and Leonenko).

The ball that reaches a particle's nearest neighbour holds a share of the mass whose logarithm has the mean
`ψ(1) − ψ(M)`. That share is about `q·volume`, so the entropy is `ψ(M) − ψ(1) + mean log volume`.

Any shape of ball will do. Here it is a product of each domain's own, whose volume inside the domain is exact, so
walls add no bias.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import digamma

from pdajax._geometry.space import Space
from pdajax._objectives.tiles import TILE_ENTRIES, map_tiles


def entropy(theta: Array, space: Space, weights: Array | None = None) -> Array:
    """Relative to the space's volume, in bounded memory and `O(M²p)` time. A mass `w` makes `q` `M·w` times denser."""
    count, factors = len(theta), space.balls(theta)

    def nearest(rows: Array) -> Array:
        squares = jnp.stack([f.squared_distance(f.points[rows][:, None] - f.points[None]) for f in factors]).max(axis=0)
        return jnp.where(rows[:, None] == jnp.arange(count)[None], jnp.inf, squares).min(axis=1)

    radius = jnp.sqrt(map_tiles(nearest, jnp.arange(count), max(4 * TILE_ENTRIES // theta.size, 1)))
    surprise = digamma(count) + float(np.euler_gamma) + sum(f.log_volume(radius) for f in factors)
    if weights is None:
        return jnp.mean(surprise)
    return jnp.sum(jnp.where(weights > 0, weights * (surprise - jnp.log(count * weights)), 0))
