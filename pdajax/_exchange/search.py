"""The search for the minima of `V` in many dimensions: descents by L-BFGS, from starts of several kinds and scales.

The tiled exchange method, the status and its test of feasibility all use it, in NumPy or traced.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from pdajax._base.arrays import Array, fori_loop, namespace, special, when, with_rows
from pdajax._base.random import normal_like, subkey
from pdajax._exchange.listing import listed, rechosen
from pdajax._exchange.program import values_of
from pdajax._exchange.region import WIDEST, Region, overall_length
from pdajax._exchange.rounds import CARRIED
from pdajax._numerics.quasi_newton import Landscape, Minima, minimize
from pdajax._objectives.objective import Potential

MOST_STARTS = 128  # each is offered as a birth, and solving for masses is cubic in their number
MEMORY = 6
NUM_STEPS = 24  # of each descent. The lowest few go on in the next search.
SCREENED = 64  # candidates for each wide start. Their values cost about a tenth of the descents' gradients


def descend_each(potential: Potential, region: Region, starts: Array, num_steps: int, stride: float = 1.0) -> Minima:
    project = region.space.project

    def evaluate(x: Array) -> tuple[Array, Array]:
        value, gradient = potential(theta := project(x))
        return value, region.space.downhill(theta, gradient)

    landscape = Landscape(evaluate, lambda _: region.lengths**2, region.confine, region.pressed)
    ends = minimize(landscape, region.confine(starts), num_steps, memory=MEMORY, stride=stride)
    return ends._replace(points=project(ends.points))


def descend_and_choose(potential: Potential, region: Region, starts: Array, num_steps: int, key: Any) -> Minima:
    """Finite leaves are listed before the descents. Then every other end chooses them anew, and descends again.

    The last few starts keep the leaves that they came with.
    """
    xp, space, places = namespace(starts), region.space, np.arange(len(starts))
    if not space.choices:
        return descend_each(potential, region, starts, num_steps)
    others = listed(space, values_of(potential), starts[:-CARRIED], subkey(key, 0))
    starts = xp.concatenate([others, starts[-CARRIED:]])

    def descend(turn: Array, last: Minima) -> Minima:
        def chosen_anew(points: Array) -> Array:
            changes = (places % 2 == 0) | (places == last.values.argmin())  # the rest keep the births varied
            return xp.where(changes[:, None], rechosen(space, values_of(potential), points, subkey(key, 1)), points)

        starts = when(xp, turn > 0, chosen_anew, last.points)
        ends = descend_each(potential, region, starts, num_steps if space.dimension else 1)
        return ends._replace(gradients=last.gradients + ends.gradients)

    return fori_loop(xp, 2, descend, Minima(starts, 0 * starts[:, 0], np.int32(0)))


def _near_starts(region: Region, theta: Array, weights: Array, count: int, key: Any) -> tuple[Array, Array]:
    """Starts, and the lengths that each measures its moves in.

    Half are fresh draws, a quarter are particles nudged, and a quarter are particles moved by the difference of two
    others. The columns' own lengths may mislead, so some starts take one length for all, and some take 1.
    """
    xp, space, kind = namespace(theta), region.space, (np.arange(count) % 8)[:, None]
    normal = normal_like(key, xp.zeros((count, theta.shape[1] + 4), theta.dtype))
    noise, scale = normal[:, 4:], xp.exp(normal[:, :1])  # two in three scales lie within a factor of 2.7
    odds = xp.cumsum(xp.sqrt(weights) + np.finfo(theta.dtype).eps)
    parents = xp.sum(odds[None, None, :-1] < odds[-1] * special(normal).ndtr(normal[:, 1:4].T)[..., None], axis=2)
    first, second, third = theta[parents]
    common = xp.where(kind == 0, 1, overall_length(space, region.lengths))
    lengths = xp.where(space.free[None] & (kind % 2 == 0), common, region.lengths)
    fresh = space.scatter(noise, 1) * xp.where(space.free[None], scale * lengths, 1)
    related = first + scale * xp.where(kind < 6, lengths * noise / 3, second - third)
    return space.project(xp.where(kind < 4, fresh, related)), lengths


def _wide_starts(
    potential: Potential, region: Region, theta: Array, weights: Array, count: int, key: Any
) -> tuple[Array, Array]:
    """The lowest of many draws in each of so many bands of scale, from the smallest to the largest; and their scales.

    They lie round the likeliest places for a well: the origin, the middle of the domain, and the heaviest particle.
    """
    xp, space, place = namespace(theta), region.space, np.arange(count * SCREENED, dtype=theta.dtype)[:, None]
    normal = normal_like(key, xp.zeros((len(place), theta.shape[1] + 1), theta.dtype))
    widest = xp.where(space.free[None], WIDEST * xp.maximum(region.lengths, 1), 2 * space.extents())
    least = xp.minimum(region.lengths.min(), 1) / WIDEST
    depths = (place + special(normal).ndtr(normal[:, :1])) / len(place)
    scales = xp.minimum(least * (widest.max() / least) ** depths, widest)
    origin, heaviest = xp.zeros_like(theta[:1]), theta[weights.argmax()][None]
    centres = xp.where(place % 3 == 0, origin, xp.where(place % 3 == 1, space.scatter(origin, 1), heaviest))
    draws = region.confine(space.project(space.project(centres) + scales * normal[:, 1:]))
    values = potential(draws)[0].reshape(count, SCREENED)
    lowest = xp.where(xp.isnan(values), np.inf, values).argmin(axis=1) + SCREENED * np.arange(count)
    return draws[lowest], scales[lowest]


def search(
    potential: Potential,
    region: Region,
    theta: Array,
    weights: Array,
    carried: Array,
    count: int,
    key: Any,
    suggested: Callable[[Array, Array], Minima] | None = None,
) -> Minima:
    """Descend from `count` starts, among them those `carried` from the last search.

    If the data can say where to look, `suggested` takes half of the starts there, given a normal draw for each.
    """
    xp, (starts, lengths) = namespace(theta), _near_starts(region, theta, weights, count, key)
    if suggested is not None:
        normal = normal_like(subkey(key, 0), starts[1::2, :1])[:, 0]
        starts = with_rows(xp, starts, np.s_[1::2], suggested(starts[1::2], normal).points)
    else:
        wide, scales = _wide_starts(potential, region, theta, weights, len(starts[3::8]), subkey(key, 1))
        starts, lengths = with_rows(xp, starts, np.s_[3::8], wide), with_rows(xp, lengths, np.s_[3::8], scales)
    starts = with_rows(xp, starts, np.s_[-CARRIED:], carried)
    return descend_and_choose(potential, region._replace(lengths=lengths), starts, NUM_STEPS, subkey(key, 2))
