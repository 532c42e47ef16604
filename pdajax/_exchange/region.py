"""Where a descent may take a particle, and how long its moves naturally are."""

from typing import NamedTuple

import numpy as np

from pdajax._base.arrays import Array, namespace
from pdajax._geometry.space import Space, is_pressed

WIDEST = 1e4  # a search looks at scales up to this many times the particles' own, or 1, and no further
FAR_WALLS = 4.0  # spreads, or units if that is more
SHORTEST = 1e-4  # of the overall length: a column that is zero throughout must still be able to move


def overall_length(space: Space, lengths: Array) -> Array:
    """The root mean square of the free columns' lengths."""
    return ((space.free[None] * lengths**2).sum() / max(int(space.free.sum()), 1)) ** 0.5


def column_lengths(space: Space, theta: Array, weights: Array) -> Array:
    """A length for each column, as a row: the particles' root mean square if it is free, else its domain's extent.

    Walls that are far beyond the particles' spread say nothing of the problem.
    """
    xp = namespace((theta, weights))
    shares = weights / xp.maximum(weights.sum(), np.finfo(theta.dtype).tiny)
    spread = xp.sqrt(shares @ (theta - (shares @ theta)[None]) ** 2)[None]
    extents = xp.minimum(space.extents(), xp.where(space.walled[None], FAR_WALLS * xp.maximum(spread, 1), np.inf))
    sizes = xp.sqrt(shares @ theta**2)[None]
    overall = overall_length(space, sizes)
    sizes = xp.where(overall > 0, xp.maximum(sizes, SHORTEST * overall), 1)
    return xp.where(space.free[None], sizes, extents)


class Region(NamedTuple):
    """The particles' space, with walls for every column.

    Attributes:
        lengths: A natural length for each column, as a row.
    """

    space: Space
    lengths: Array
    lower: Array
    upper: Array

    def confine(self, theta: Array) -> Array:
        return namespace((theta, self.lower)).clip(self.space.inside(theta), self.lower, self.upper)

    def pressed(self, theta: Array, gradient: Array) -> Array:
        return is_pressed(theta, gradient, self.lower, self.upper)


def region_of(space: Space, lengths: Array, farthest: Array | float = np.inf) -> Region:
    """Free columns stay within `farthest` lengths of the origin, or that many units if it is further."""
    xp, (lower, upper) = namespace(lengths), space.walls()
    free, wall = space.free[None], farthest * xp.maximum(lengths, 1)
    return Region(space, lengths, xp.where(free, -wall, lower), xp.where(free, wall, upper))
