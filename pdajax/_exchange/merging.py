"""Joining points that stand for one atom: those that no ridge of `V` parts."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pdajax._base.arrays import Array, either, wanted_rows, when, while_loop, with_rows
from pdajax._exchange.program import Iterate, Program
from pdajax._exchange.region import column_lengths
from pdajax._geometry.space import Space

Probe = Callable[[Array], tuple[Array, Array]]  # from points to `V`, and to their columns in units of energy

BETWEEN = 0.382, 0.618  # shares of the way. Not a half, where a regular design has another atom
MOST_DEVIATION = 0.3  # of the change in a column. One that changes all at once is out by 0.62 at a probe
MOST_PASSES = 16  # each of which at least halves a cluster
REACHES = 1e-7, 1e-5, 1e-3, 1e-1, np.inf  # lengths, within which `distinct` tries to join points


def _is_even(xp: Any, space: Space, probe: Probe, starts: Array, ways: Array, tolerance: Array) -> Array:
    """Whether `V` has no ridge along each way. The probes may miss one, but then the column doesn't change evenly."""
    probes = [space.inside(starts + share * ways) for share in (0, 1, *BETWEEN)]
    values, columns = (xp.split(found, len(probes)) for found in probe(xp.concatenate(probes)))
    rise, change, is_even = values[1] - values[0], columns[1] - columns[0], xp.ones(len(starts), bool)
    for share, value, column in zip(BETWEEN, values[2:], columns[2:], strict=True):
        deviation = xp.linalg.norm(column - columns[0] - share * change, axis=1)
        is_even &= value <= values[0] + share * rise + tolerance
        is_even &= deviation <= MOST_DEVIATION * xp.linalg.norm(change, axis=1) + tolerance
    return is_even


def merged(
    xp: Any, space: Space, probe: Probe, at: Iterate, tolerance: Array, reach: Any = np.inf
) -> tuple[Array, Array]:
    """The points and their masses. Each joins the nearest heavier one, at their centre of mass."""
    everyone = wanted_rows(xp, at.weights > 0)
    lengths, places = column_lengths(space, at.points, at.weights), np.arange(len(everyone))

    def joined(now: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        points, weights, _, passes = now
        ranks, squares = xp.argsort(xp.argsort(-weights, stable=True)), xp.zeros((len(points),) * 2, points.dtype)
        for column in range(points.shape[1]):
            apart = space.shortest(points[:, None, column] - points[None, :, column], column) / lengths[0, column]
            squares += xp.where(apart == 0, 0, np.inf) if space.discrete[column] else apart**2
        squares = xp.where((ranks[None] < ranks[:, None]) & (weights[:, None] > 0), squares, np.inf)
        heirs, is_near = squares.argmin(axis=1), squares.min(axis=1) < reach**2
        ways = space.shortest(points - points[heirs], slice(None))
        rows = wanted_rows(xp, is_near)
        is_near &= with_rows(xp, is_near, rows, _is_even(xp, space, probe, points[heirs[rows]], ways[rows], tolerance))
        joins = is_near & ~is_near[heirs]
        passed = ((places[:, None] == heirs[None]) & joins[None]) * weights[None]
        weights = ~joins * weights + passed.sum(axis=1)
        shifted = points + passed @ ways / xp.where(weights > 0, weights, 1)[:, None]
        return xp.where(passed.any(axis=1)[:, None], space.inside(shifted), points), weights, joins.any(), passes + 1

    start = at.points[everyone], at.weights[everyone], xp.asarray(True), xp.asarray(0, np.int32)
    points, weights, _, _ = while_loop(xp, lambda now: now[2] & (now[3] < MOST_PASSES), joined, start)
    return with_rows(xp, at.points, everyone, points), with_rows(xp, at.weights, everyone, weights)


def distinct(program: Program, at: Iterate, allowance: Array) -> Iterate:
    """With points joined, as far as that changes the energy by no more than the allowance."""
    xp, potential, first = program.xp, program.minorant(at)[0], at

    def probe(points: Array) -> tuple[Array, Array]:
        return potential(points), 0 * points

    def joined(now: tuple[Iterate, Array]) -> tuple[Iterate, Array]:
        at, index = now
        reach = xp.asarray(REACHES, at.points.dtype)[index]
        points, weights = merged(xp, program.space, probe, at, allowance, reach)
        trial = when(xp, (weights != at.weights).any(), lambda _: program.iterate(points, weights, at.multipliers), at)
        is_same = program.is_no_worse(trial, first, allowance) & program.is_no_worse(first, trial, allowance)
        is_same &= (program.misses(trial) <= program.misses(first) + program.eps**0.75 * first.spans).all()
        return either(xp, is_same, trial, at), index + 1

    return while_loop(xp, lambda now: now[1] < len(REACHES), joined, (at, xp.asarray(0, np.int32)))[0]
