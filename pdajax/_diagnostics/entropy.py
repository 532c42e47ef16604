"""The entropy of the law that particles were drawn from, by each one's nearest neighbour (Kozachenko and Leonenko).

The ball that reaches a particle's nearest neighbour holds a share of the mass whose logarithm has the mean
`ψ(1) − ψ(M)`. That share is about `q·volume`, so the entropy is `ψ(M) − ψ(1) + mean log volume`.

Any shape of ball will do. Here it is a product: a round ball in the free numbers, a cap on each sphere, and an
interval for each number on a torus or in a box. Its volume inside the domain is then exact, so walls add no bias.
Each factor is measured in units of the particles' spread.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import betainc, betaln, digamma

from pdajax._objectives.tiles import TILE_ENTRIES, map_tiles
from pdajax._space import Space
from pdajax.domains import Box, Sphere, Torus


class Factor(NamedTuple):
    """One factor of the balls round the rows of `points`."""

    points: Array
    squared_distance: Callable[[Array], Array]  # from differences, whose last axis is the columns
    log_volume: Callable[[Array], Array]  # from each ball's radius


def _positive(spread: Array) -> Array:
    return jnp.maximum(spread, jnp.finfo(spread.dtype).tiny)


def _log_ball(size: int) -> float:
    return size / 2 * math.log(math.pi) - math.lgamma(size / 2 + 1)


def _round(theta: Array) -> Factor:
    size, spread = theta.shape[1], _positive(theta.std(axis=0, keepdims=True))
    return Factor(
        (theta - theta.mean(axis=0, keepdims=True)) / spread,
        lambda gap: jnp.sum(gap**2, axis=-1),
        lambda radius: _log_ball(size) + size * jnp.log(radius) + jnp.log(spread).sum(),
    )


def _arcs(theta: Array, period: Array) -> Factor:
    def wrapped(gap: Array) -> Array:
        return gap - period * jnp.round(gap / period)

    centre = jnp.angle(jnp.exp(2j * math.pi * theta / period).mean(axis=0, keepdims=True)) * period / (2 * math.pi)
    spread = _positive(wrapped(theta - centre).std(axis=0, keepdims=True))
    return Factor(
        theta,
        lambda gap: jnp.max((wrapped(gap.reshape(-1, theta.shape[1])) / spread) ** 2, axis=1).reshape(gap.shape[:-1]),
        lambda radius: jnp.log(jnp.minimum(2 * radius[:, None] * spread, period)).sum(axis=1),
    )


def _intervals(theta: Array, lower: Array, upper: Array) -> Factor:
    spread = _positive(theta.std(axis=0, keepdims=True))

    def log_volume(radius: Array) -> Array:
        reach = radius[:, None] * spread
        return jnp.log(jnp.minimum(reach, upper - theta) + jnp.minimum(reach, theta - lower)).sum(axis=1)

    centred = (theta - theta.mean(axis=0, keepdims=True)) / spread
    return Factor(centred, lambda gap: jnp.max(gap**2, axis=-1), log_volume)


def _cap(theta: Array) -> Factor:
    """Between uniform points of a sphere in `p` numbers, `x = (chord/2)²` is Beta(a, a), with `a = (p − 1)/2`."""
    size, spread = theta.shape[1], _positive(jnp.sqrt(theta.var(axis=0).mean()))
    a, log_area = (size - 1) / 2, math.log(size) + _log_ball(size)

    def log_volume(radius: Array) -> Array:
        x = jnp.minimum((radius * spread / 2) ** 2, 1)
        first_term = a * jnp.log(x * (1 - x)) - math.log(a) - betaln(a, a)  # of its series: this can't underflow
        return log_area + jnp.maximum(jnp.log(betainc(a, a, x)), first_term)

    return Factor(theta, lambda gap: jnp.sum((gap / spread) ** 2, axis=-1), log_volume)


def _factor(domain: Any, block: Array) -> Factor:
    if isinstance(domain, Torus):
        return _arcs(block, domain.period)
    if isinstance(domain, Box):
        return _intervals(block, domain.lower, domain.upper)
    assert isinstance(domain, Sphere)
    return _cap(block)


def entropy(theta: Array, space: Space) -> Array:
    """Relative to the space's volume, in bounded memory and `O(M²p)` time."""
    count = len(theta)
    factors = [_factor(d, block) for d, block in zip(space.domains, space.blocks(theta), strict=True) if d]
    if space.free.any():
        factors.append(_round(theta[:, space.free]))

    def nearest(rows: Array) -> Array:
        squares = jnp.stack([f.squared_distance(f.points[rows][:, None] - f.points[None]) for f in factors]).max(axis=0)
        return jnp.where(rows[:, None] == jnp.arange(count)[None], jnp.inf, squares).min(axis=1)

    radius = jnp.sqrt(map_tiles(nearest, jnp.arange(count), max(4 * TILE_ENTRIES // theta.size, 1)))
    return digamma(count) + float(np.euler_gamma) + sum(f.log_volume(radius).mean() for f in factors)
