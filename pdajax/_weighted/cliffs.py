"""Places where `V` jumps, as it does under a tail probability. Atoms sit on their brinks.

One particle that steps over would spoil the move of them all. So each gets a wall at any cliff nearby.
"""

import jax.numpy as jnp
from jax import Array, lax

from pdajax._base.trees import rounding, row_dots
from pdajax._objectives.objective import Objective, Potential
from pdajax._weighted.network import Weighted
from pdajax._weighted.region import Region

NEAR = 0.1  # lengths. A descent that a cliff has stopped is nearer to it than this
MOST_COLUMNS = 8  # each costs a hundred gradients

Seen = tuple[Array, Array, Array]  # points, with `V` and its gradient there


def _unexplained(one: Seen, other: Seen) -> Array:
    """The rise in `V` that its gradients don't account for."""
    return other[1] - one[1] - row_dots(one[2] + other[2], other[0] - one[0]) / 2


def _brinks(potential: Potential, starts: Array, ends: Array) -> tuple[Array, Array]:
    """By bisection, the last point before `V` jumps up on each way; and whether it does."""

    def halve(_: Array, bracket: tuple[Seen, Seen]) -> tuple[Seen, Seen]:
        near, far = bracket
        middle = (point := (near[0] + far[0]) / 2, *potential(point))
        is_nearer = jnp.abs(_unexplained(near, middle)) >= jnp.abs(_unexplained(middle, far))

        def pick(one: Seen, other: Seen) -> Seen:
            points, values, gradients = (jnp.where(is_nearer, a.T, b.T).T for a, b in zip(one, other, strict=True))
            return points, values, gradients

        return pick(near, middle), pick(middle, far)

    floats, bracket = jnp.finfo(starts.dtype), ((starts, *potential(starts)), (ends, *potential(ends)))
    near, far = lax.fori_loop(0, floats.nmant, halve, bracket)
    return near[0], _unexplained(near, far) > floats.eps**0.5 * (jnp.abs(near[1]) + jnp.abs(far[1]))


def walled_at_cliffs(objective: Objective, region: Region, network: Weighted) -> Region:
    """With walls for each particle, along each column."""
    theta, weights, _ = network
    count, size = theta.shape
    if size > MOST_COLUMNS or not objective.problem._may_jump(objective.like):
        return region
    axes = jnp.eye(size, dtype=theta.dtype) * ~region.space.discrete[None] * region.lengths
    starts = jnp.tile(theta, (2 * size, 1))
    ends = region.confine(starts + NEAR * jnp.concatenate([-axes, axes]).repeat(count, axis=0))
    potential = objective.first_variation(theta, weights)
    brinks, is_cliff = _brinks(lambda at: potential(region.space.project(at)), starts, ends)
    (below, above), (is_below, is_above) = (
        jnp.diagonal(brinks.reshape(2, size, count, size), axis1=1, axis2=3),
        is_cliff.reshape(2, size, count).swapaxes(1, 2),
    )
    lower = jnp.where(is_below, below + rounding(below), region.lower)
    return region._replace(lower=lower, upper=jnp.where(is_above, above - rounding(above), region.upper))
