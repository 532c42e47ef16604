"""Where a descent may take a particle, and how long its moves naturally are."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pdajax._space import Space
from pdajax.domains import Box, Sphere, Torus

SHORTEST = 1e-4  # of the overall length: a column that is zero throughout must still be able to move


def _by_column(space: Space, values: list[Array | float], dtype: jnp.dtype) -> Array:
    blocks = [jnp.broadcast_to(jnp.asarray(v, dtype), (1, size)) for v, size in zip(values, space.sizes, strict=True)]
    return jnp.concatenate(blocks, axis=1)


def _extent(domain: Box | Sphere | Torus | None, size: int) -> Array | float:
    """About the standard deviation of one number, when the leaf is uniform in its domain."""
    match domain:
        case Box():
            return (domain.upper - domain.lower) / 4
        case Torus():
            return domain.period / 4
    return size**-0.5


def overall_length(space: Space, lengths: Array) -> Array:
    """The root mean square of the free columns' lengths."""
    return jnp.sqrt(jnp.sum(space.free[None] * lengths**2) / max(space.free.sum(), 1))


def column_lengths(space: Space, theta: Array, weights: Array) -> Array:
    """A length for each column, as a row: the particles' root mean square if it is free, else its domain's extent."""
    sizes = jnp.sqrt((weights @ theta**2)[None] / jnp.maximum(weights.sum(), jnp.finfo(theta.dtype).tiny))
    overall = overall_length(space, sizes)
    sizes = jnp.where(overall > 0, jnp.maximum(sizes, SHORTEST * overall), 1)
    extents = [_extent(*leaf) for leaf in zip(space.domains, space.sizes, strict=True)]
    return jnp.where(space.free[None], sizes, _by_column(space, extents, theta.dtype))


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
        """Angles are left unwrapped, so that a move is the difference between its ends."""
        inside = jnp.where(self.space.periodic[None], theta, self.space.project(theta))
        return jnp.clip(inside, self.lower, self.upper)

    def held(self, theta: Array, gradient: Array) -> Array:
        return (theta <= self.lower) & (gradient > 0) | (theta >= self.upper) & (gradient < 0)


def region_of(space: Space, lengths: Array, farthest: Array | float = jnp.inf) -> Region:
    """Free columns stay within `farthest` lengths of the origin, or that many units if it is further."""
    boxes = [domain if isinstance(domain, Box) else Box(lower=-jnp.inf, upper=jnp.inf) for domain in space.domains]
    lower = _by_column(space, [box.lower for box in boxes], lengths.dtype)
    upper = _by_column(space, [box.upper for box in boxes], lengths.dtype)
    free, wall = space.free[None], farthest * jnp.maximum(lengths, 1)
    return Region(space, lengths, jnp.where(free, -wall, lower), jnp.where(free, wall, upper))
