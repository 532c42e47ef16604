"""Where a descent may take a particle, and how long its moves naturally are."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pdajax._geometry.space import Space, is_held

FAR_WALLS = 4.0  # spreads, or units if that is more
SHORTEST = 1e-4  # of the overall length: a column that is zero throughout must still be able to move


def overall_length(space: Space, lengths: Array) -> Array:
    """The root mean square of the free columns' lengths."""
    return jnp.sqrt(jnp.sum(space.free[None] * lengths**2) / max(space.free.sum(), 1))


def column_lengths(space: Space, theta: Array, weights: Array) -> Array:
    """A length for each column, as a row: the particles' root mean square if it is free, else its domain's extent.

    Walls that are far beyond the particles' spread say nothing of the problem.
    """
    shares = weights / jnp.maximum(weights.sum(), jnp.finfo(theta.dtype).tiny)
    spread = jnp.sqrt(shares @ (theta - (shares @ theta)[None]) ** 2)[None]
    extents = jnp.minimum(space.extents(), jnp.where(space.walled[None], FAR_WALLS * jnp.maximum(spread, 1), jnp.inf))
    sizes = jnp.sqrt(shares @ theta**2)[None]
    overall = overall_length(space, sizes)
    sizes = jnp.where(overall > 0, jnp.maximum(sizes, SHORTEST * overall), 1)
    return jnp.where(space.free[None], sizes, extents)


class Region(NamedTuple):
    """The particles' space, with walls for every column.

    Attributes:
        lengths: A natural length for each column, as a row.
    """

    space: Space
    lengths: Array
    lower: Array
    upper: Array

    def of_rows(self, rows: Array) -> "Region":
        """For some of the particles, where each has lengths or walls of its own."""
        return Region(self.space, *(matrix if len(matrix) == 1 else matrix[rows] for matrix in self[1:]))

    def confine(self, theta: Array) -> Array:
        return jnp.clip(self.space.inside(theta), self.lower, self.upper)

    def held(self, theta: Array, gradient: Array) -> Array:
        return is_held(theta, gradient, self.lower, self.upper)


def region_of(space: Space, lengths: Array, farthest: Array | float = jnp.inf) -> Region:
    """Free columns stay within `farthest` lengths of the origin, or that many units if it is further."""
    lower, upper = space.walls()
    free, wall = space.free[None], farthest * jnp.maximum(lengths, 1)
    return Region(space, lengths, jnp.where(free, -wall, lower), jnp.where(free, wall, upper))
