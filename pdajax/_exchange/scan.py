"""The search of a `Dense` program: look at points of every scale, and descend from the lowest."""

from typing import Any

import numpy as np

from pdajax._base.arrays import Array, fori_loop, lowest_rows, special, wanted_rows
from pdajax._base.random import normal_like, subkey
from pdajax._exchange.descent import Expansion, Function, descended
from pdajax._exchange.kernels import Kernels
from pdajax._exchange.listing import listed, rechosen
from pdajax._exchange.program import Iterate, Values
from pdajax._exchange.region import WIDEST, Region, column_lengths, region_of
from pdajax._geometry.space import Space

SCANNED = 512  # points in each search
DECADES = 10  # below the domain's size, down to which they crowd round the likeliest places for a well
FEWEST_STARTS = 32  # among them. A larger support gets one for each of its points
SPREAD = 8  # of the points that are offered as they are, so that a pool spans the domain
LISTS = 128  # among which the combinations of finite leaves are dealt
FIRST_RADIUS = 0.1  # lengths
TOGETHER = 1e-2  # lengths. Descents that end so near, at one value, have found one well
FAR = 2.0**30  # how many times further out `V` is tried, to see whether it falls for ever


def scattered(xp: Any, region: Region, atoms: Array, count: int, key: Any) -> Array:
    """A quarter are spread evenly, and a quarter reach the walls and corners.

    The rest lie at every distance from the atoms, from those corners and from the origin.
    """
    space, lengths, width = region.space, region.lengths, atoms.shape[1]
    normal = normal_like(key, xp.zeros((count, 3 * width + 2), atoms.dtype))
    first, second, each, common, choice = xp.split(
        normal, np.array([width, 2 * width, 3 * width, 3 * width + 1]), axis=1
    )
    free, moves, kind = space.free[None], ~space.discrete[None], (np.arange(count) % 8)[:, None]
    even = space.scatter(first, 1) * xp.where(free, lengths * xp.exp(common), 1)
    outer = region.confine(even + 4 * (moves & ~free) * space.extents() * second)
    atom = atoms[xp.minimum(len(atoms) * special(choice).ndtr(choice[:, 0]), len(atoms) - 1).astype(np.int32)]
    anchors = xp.where(kind < 6, atom, xp.where(kind == 6, outer, xp.clip(0 * even, region.lower, region.upper)))
    ways = xp.where(free, WIDEST * xp.maximum(lengths, 1) * first, even - anchors)
    depths = special(common).ndtr(xp.where(np.arange(count)[:, None] % 16 < 8, common, each))
    near = xp.where(moves, anchors + 10 ** (-DECADES * depths) * ways, even)
    return region.confine(xp.where(kind < 2, even, xp.where(kind < 4, outer, near)))


def _lowest_starts(xp: Any, points: Array, values: Array, count: int, key: Any) -> Array:
    """Half are the lowest of all, and half the lowest of each slab across a random direction."""
    direction = normal_like(key, points[:1])[0] / (points.std(axis=0) + np.finfo(points.dtype).tiny ** 0.5)
    values, slabs = xp.where(xp.isnan(values), np.inf, values), min(count, len(points))
    by_slab = xp.argsort(points @ direction)[
        np.arange(slabs * -(-len(points) // slabs)).clip(max=len(points) - 1)
    ].reshape(slabs, -1)
    best = xp.take_along_axis(by_slab, values[by_slab].argmin(axis=1)[:, None], axis=1)[:, 0]
    return points[xp.concatenate([best, xp.argsort(values)[: count // 2]])]


def _distinct(xp: Any, points: Array, values: Array, cell: Array, tolerance: Array) -> Array:
    """The values, with +∞ for all but the lowest in each well."""
    keys = xp.concatenate([xp.round(points / cell), xp.round(values / (16 * tolerance))[:, None]], axis=1)
    order = xp.lexsort(xp.concatenate([values[None], keys.T]))
    is_copy = xp.concatenate([np.zeros(1, bool), (keys[order[1:]] == keys[order[:-1]]).all(axis=1)])
    return xp.where(is_copy[xp.argsort(order)], np.inf, values)


def minima(
    xp: Any,
    space: Space,
    expansion: Function,
    potential: Values,
    at: Iterate,
    carried: Array,
    hints: Array | None,
    key: Any,
    tolerance: Array,
    breadth: int,
) -> tuple[Array, Array, Array]:
    """Distinct local minima, lowest first, and then a few points from all over; their values; the gradients taken."""
    atoms = xp.where(at.weights[:, None] > 0, at.points, at.points[at.weights.argmax()][None])
    atoms, lengths = atoms[wanted_rows(xp, at.weights > 0)], column_lengths(space, at.points, at.weights)
    region, count = region_of(space, lengths, WIDEST), max(FEWEST_STARTS, len(atoms))
    points = scattered(xp, region, atoms, breadth * max(SCANNED, 4 * count), subkey(key, 1))
    if space.choices:
        points = xp.concatenate([points, listed(space, potential, points[: breadth * LISTS], subkey(key, 2))])
    points = points if hints is None else xp.concatenate([points, hints])
    values = potential(points)
    starts = xp.concatenate([atoms, carried, _lowest_starts(xp, points, values, breadth * count, subkey(key, 3))])
    reach = xp.where(space.free[None], 2 * xp.abs(starts).max(axis=0, keepdims=True), -np.inf)
    region = region._replace(
        lower=xp.where(space.free[None], xp.minimum(region.lower, -reach), region.lower),
        upper=xp.maximum(region.upper, reach),
    )
    radii = xp.full(len(starts), FIRST_RADIUS, starts.dtype)

    def descend(turn: Array, last: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """With finite leaves there is a second descent, for which half of the ends choose those anew."""
        ends = last[0]
        if space.choices:
            changes = (turn > 0) & ((np.arange(len(ends)) % 2 == 1) | (last[1] == last[1].min()))
            ends = xp.where(changes[:, None], rechosen(space, potential, ends, subkey(key, 4)), ends)
        ends, lows, steps = descended(xp, region, expansion, ends, radii, tolerance)
        return ends, lows, last[2] + steps

    ends, lows, steps = fori_loop(xp, 1 + bool(space.choices), descend, (starts, 0 * radii, xp.asarray(0, np.int32)))
    lows = _distinct(xp, ends, lows, TOGETHER * lengths, tolerance)
    rows = lowest_rows(xp, lows, count)
    spread = np.arange(SPREAD) // 4 * 8 + np.arange(SPREAD) % 4
    return (
        xp.concatenate([ends[rows], points[spread]]),
        xp.concatenate([lows[rows], xp.where(xp.isnan(values[spread]), np.inf, values[spread])]),
        len(points) + steps * len(starts),
    )


def peaks(xp: Any, kernels: Kernels, space: Space, at: Iterate, key: Any, most: int) -> Array:
    """For each of a mixture's rows, or for so many of them, the point at which its own likelihood is highest."""
    count = kernels.count
    rows = (
        np.arange(count)
        if count <= most
        else xp.argsort(normal_like(key, xp.zeros((count, 1), space.dtype))[:, 0])[:most]
    )
    region = region_of(space, column_lengths(space, at.points, at.weights))

    def misfit(points: Array, starts: Array) -> Expansion:
        return Expansion(*kernels.misfits(points, xp.asarray(rows)[starts])[2:])

    starts = scattered(xp, region, at.points, 8 * len(rows), subkey(key, 0))[::8]
    return descended(xp, region, misfit, starts, xp.ones(len(rows), space.dtype), np.finfo(space.dtype).eps ** 0.5)[0]


def lowest_excess(
    xp: Any, space: Space, potential: Values, ends: Array, excess: Array, level: Array, energy: Array
) -> Array:
    """The lowest that a search found; or −∞ if `V` is far lower a long way out, beyond the end of some descent."""
    deepest = excess.min()
    if not space.free.any():
        return deepest
    far = potential(xp.where(space.free[None], FAR * ends, ends))
    lowest = xp.minimum(deepest, xp.where(xp.isnan(far), np.inf, far).min() - level)
    ran_away = deepest < -(np.finfo(deepest.dtype).max ** 0.4)  # so far that there is no room to look further
    return xp.where(ran_away | (lowest < 2 * xp.minimum(deepest, 0) - xp.abs(energy) - xp.abs(level)), -np.inf, lowest)
