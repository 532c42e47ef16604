"""Local minima of a function of a few numbers, from many starts at once, by Newton's method in a trust region."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from pdajax._base.arrays import Array, by_row, wanted_rows, when, while_loop, with_rows
from pdajax._base.trees import take
from pdajax._exchange.region import Region

MOST_STEPS = 100  # a smooth well takes a dozen. The brink of a jump is found by bisection, a bit to a step or two
WIDER = 4.0  # the trust region, after two good steps
MOST_BRINKS = 3  # that one descent may follow in turn
BRINK = 16  # tolerances of fall, within which a descent that a brink has stopped lies from it


class Expansion(NamedTuple):
    value: Array
    gradient: Array
    hessian: Array


Function = Callable[[Array, Array], Expansion]  # of some points, and of the numbers of the starts that they came from


class _Descents(NamedTuple):
    points: Array
    at: Expansion
    radii: Array  # in units of the region's lengths
    has_failed: Array  # in its last step
    is_blocked: Array  # for each number
    is_done: Array


def finite_expansion(xp: Any, region: Region, function: Function, points: Array, rows: Array) -> Any:
    """On a wall a derivative may be 0·∞, as that of `exp(x·log θ)` is, so it is then taken a rounding inside.

    The first of the function's results is always the point's own.
    """
    first, *rest = found = function(points, rows)
    is_lost = ~xp.isfinite(sum(part.reshape(len(points), -1).sum(axis=1) for part in rest))

    def from_inside(rest: list[Array]) -> list[Array]:
        inside = function(region.space.off_walls(points), rows)[1:]
        return [xp.nan_to_num(part, posinf=0.0, neginf=0.0) for part in by_row(xp, is_lost, list(inside), rest)]

    return type(found)(first, *when(xp, is_lost.any(), from_inside, rest))


def is_loose(region: Region, points: Array, gradient: Array) -> Array:
    """Which numbers can move downhill."""
    return ~region.pressed(points, gradient) & ~region.space.discrete[None]


def absolute_curvatures(xp: Any, hessian: Array, units: Array) -> tuple[Array, Array]:
    """The sizes of the eigenvalues, and the eigenvectors, in these units. A unit of 0 holds its number still."""
    scaled = xp.nan_to_num(units[:, :, None] * hessian * units[:, None], posinf=0.0, neginf=0.0)
    if units.shape[1] == 1:
        return xp.abs(scaled[:, 0]), xp.ones_like(scaled)
    values, axes = xp.linalg.eigh(scaled)
    return xp.abs(values), axes


def _newton_moves(xp: Any, at: Expansion, units: Array, radii: Array) -> Array:
    """Levenberg's damping keeps each within its radius, and vanishes with the gradient."""
    curvatures, axes = absolute_curvatures(xp, at.hessian, units)
    slopes = (axes * (units * at.gradient)[:, :, None]).sum(axis=1)
    damping = xp.abs(slopes).max(axis=1) / radii + np.finfo(radii.dtype).tiny
    return -(axes * (slopes / xp.maximum(curvatures, damping[:, None]))[:, None]).sum(axis=2) * (units > 0)


def blocked(xp: Any, region: Region, function: Function, points: Array, at: Expansion, tolerance: Array) -> Array:
    """Which numbers stand at a jump or a kink: those along which the function doesn't fall as its gradient says."""
    (count, width), floats = points.shape, np.finfo(points.dtype)
    slopes, curvatures = xp.abs(at.gradient), xp.abs(xp.diagonal(at.hessian, axis1=1, axis2=2))
    reach = xp.maximum(BRINK * tolerance / (slopes + floats.tiny**0.5), BRINK * floats.eps * xp.abs(points))
    is_steep = is_loose(region, points, at.gradient) & (4 * reach * curvatures < slopes) & (reach < region.lengths)

    def tried(is_blocked: Array) -> Array:
        entries = wanted_rows(xp, is_steep.ravel())
        rows, moves = entries // width, (-xp.sign(at.gradient) * reach).ravel()[entries]
        moved = region.confine(points[rows] + moves[:, None] * np.eye(width, dtype=points.dtype)[entries % width])
        promised = ((points[rows] - moved) * at.gradient[rows]).sum(axis=1)
        return with_rows(xp, is_blocked, entries, ~(at.value[rows] - function(moved, rows).value > promised / 4))

    return is_steep & when(xp, is_steep.any(), tried, xp.zeros(count * width, bool)).reshape(count, width)


def _stepped(xp: Any, region: Region, function: Function, all_of: _Descents, tolerance: Array) -> _Descents:
    rows = wanted_rows(xp, ~all_of.is_done)
    points, at, radii, has_failed, is_blocked, is_done = take(all_of, rows)
    units = region.lengths * (is_loose(region, points, at.gradient) & ~is_blocked)
    moves = _newton_moves(xp, at, units, radii)
    trials, lengths = region.confine(points + units * moves), xp.abs(moves).max(axis=1)
    there = finite_expansion(xp, region, function, trials, rows)
    is_small = -(at.gradient * units * moves).sum(axis=1) <= tolerance
    is_lower = (there.value < at.value + is_small * tolerance) & ~is_done
    # A small gain ends a descent, unless it is only the trust region that hasn't yet grown.
    is_done |= is_small & (has_failed | ~is_lower | (lengths < radii / 2)) | (trials == points).all(axis=1)
    radii = xp.where(is_lower, xp.where(has_failed, 1, WIDER) * radii, lengths / WIDER).astype(radii.dtype)
    points, at = by_row(xp, is_lower, (trials, there), (points, at))
    new = _Descents(points, at, xp.maximum(radii, np.finfo(radii.dtype).tiny ** 0.5), ~is_lower, is_blocked, is_done)
    if len(rows) == len(all_of.points):
        return new
    return jax.tree.map(lambda whole, part: with_rows(xp, whole, rows, part), all_of, new)


def descended(
    xp: Any, region: Region, function: Function, starts: Array, radii: Array, tolerance: Array
) -> tuple[Array, Array, Array]:
    """Where each descent ends, the value there, and the number of steps. One that meets a brink goes on along it."""

    def followed(carry: tuple[_Descents, Array, Array]) -> tuple[_Descents, Array, Array]:
        descents, steps, turns = carry
        descents, more = while_loop(
            xp,
            lambda now: ~now[0].is_done.all() & (now[1] < MOST_STEPS),
            lambda now: (_stepped(xp, region, function, now[0], tolerance), now[1] + 1),
            (descents, 0 * steps),
        )
        if region.space.dimension > 1:
            is_blocked = blocked(xp, region, function, descents.points, descents.at, tolerance)
            is_new = (is_blocked & ~descents.is_blocked).any(axis=1)
            descents = descents._replace(radii=radii, has_failed=none, is_blocked=is_blocked, is_done=~is_new)
        return descents, steps + more, turns + 1

    at = finite_expansion(xp, region, function, starts, np.arange(len(starts)))
    none, zero = xp.zeros(len(starts), bool), xp.asarray(0, np.int32)
    first = _Descents(starts, at, radii, none, xp.zeros(starts.shape, bool), ~xp.isfinite(at.value))
    end, steps, _ = while_loop(
        xp, lambda carry: ~carry[0].is_done.all() & (carry[2] < MOST_BRINKS), followed, (first, zero, zero)
    )
    return end.points, xp.where(xp.isnan(end.at.value), np.inf, end.at.value), steps
