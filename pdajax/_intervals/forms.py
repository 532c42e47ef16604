"""Values over boxes, as first-order Taylor forms.

Plain intervals forget that two terms rise together, so a sum whose terms cancel comes out far too wide. A *form* keeps
the linear part. With `δ` the place in the box, from −1 to 1 along each side, the value is within `radius` of

    centre + slopes·δ

and the radius shrinks as the square of the box. A plain interval is kept too, for kinks and for endless boxes. Where a
form says nothing, it holds NaN or infinity.
"""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pdajax._intervals import interval
from pdajax._intervals.functions import Function
from pdajax._intervals.interval import EPS, TINY, Interval, point


class Form(NamedTuple):
    """Each array has the value's own axes, then one for the sides, and one for the boxes. Those two may broadcast."""

    centre: np.ndarray
    slopes: np.ndarray
    radius: np.ndarray
    lo: np.ndarray
    hi: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.lo.shape[:-2]

    @property
    def plain(self) -> Interval:
        return Interval(self.lo, self.hi)

    @property
    def reach(self) -> np.ndarray:
        """Of the linear part."""
        return np.abs(self.slopes).sum(axis=-2, keepdims=True)

    @property
    def is_exact(self) -> bool:
        return self.lo is self.hi or bool((self.lo == self.hi).all())

    @property
    def is_constant(self) -> bool:
        """Whether it is one exact value in every box."""
        return self.lo.shape[-1] == 1 and self.is_exact

    def moved(self, move: Callable[[np.ndarray], np.ndarray]) -> "Form":
        """With its entries rearranged."""
        lo = move(self.lo)
        return Form(
            move(self.centre), move(self.slopes), move(self.radius), lo, lo if self.hi is self.lo else move(self.hi)
        )


def _slack(slopes: np.ndarray) -> float:
    """For the few roundings of an operation, and those of a sum over the sides."""
    return EPS * (4 + slopes.shape[-2])


def constant(value: np.ndarray) -> Form:
    value = np.asarray(value, float)[..., None, None]
    zero = np.broadcast_to(0.0, value.shape)
    return Form(value, zero, zero, value, value)


def of_interval(x: Interval) -> Form:
    lo, hi = np.broadcast_arrays(*x)
    centre = lo / 2 + hi / 2
    return Form(centre, np.broadcast_to(0.0, lo.shape), np.maximum(hi - centre, centre - lo) * (1 + EPS), lo, hi)


def of_boxes(lower: np.ndarray, upper: np.ndarray) -> Form:
    """The coordinates themselves, from a row for each box."""
    centre, _, half, lo, hi = of_interval(Interval(lower.T[:, None].copy(), upper.T[:, None].copy()))
    return Form(centre, np.where(np.eye(len(lo), dtype=bool)[..., None], half, 0), 0 * half, lo, hi)


def _made(centre: np.ndarray, slopes: np.ndarray, radius: np.ndarray, plain: Interval) -> Form:
    """From parts that have each been rounded a few times. The form and the interval then tighten each other."""
    slack, reach = _slack(slopes), np.abs(slopes).sum(axis=-2, keepdims=True)
    radius = radius * (1 + slack) + (slack * (np.abs(centre) + reach) + TINY * (4 + slopes.shape[-2]))
    spread = (reach + radius) * (1 + slack) + slack * np.abs(centre)
    lo, hi = np.fmax(plain.lo, centre - spread), np.fmin(plain.hi, centre + spread)
    form = Form(centre, slopes, radius, lo, hi)
    is_better = (2 * radius < hi - lo) & (spread < np.inf)
    return form if is_better.all() else chosen(is_better, form, of_interval(form.plain))


def chosen(is_first: np.ndarray, first: Form, second: Form) -> Form:
    return Form(*(np.where(is_first, a, b) for a, b in zip(first, second, strict=True)))


def negative(x: Form) -> Form:
    return Form(-x.centre, -x.slopes, x.radius, -x.hi, -x.lo)


def add(x: Form, y: Form) -> Form:
    return _made(x.centre + y.centre, x.slopes + y.slopes, x.radius + y.radius, interval.add(x.plain, y.plain))


def multiply(x: Form, y: Form) -> Form:
    x, y = (y, x) if x.is_constant else (x, y)
    plain = interval.multiply(x.plain, y.plain)
    if y.is_constant:
        return _made(x.centre * y.lo, x.slopes * y.lo, x.radius * np.abs(y.lo), plain)
    (a, b), (by_x, by_y), slack = (
        (np.abs(x.centre), np.abs(y.centre)),
        (x.reach, y.reach),
        _slack(x.slopes) + _slack(y.slopes),
    )
    radius = a * (y.radius + slack * by_y) + b * (x.radius + slack * by_x) + (by_x + x.radius) * (by_y + y.radius)
    return _made(x.centre * y.centre, x.centre * y.slopes + y.centre * x.slopes, radius * (1 + slack), plain)


def apply(function: Function, x: Form) -> Form:
    """By Taylor's theorem about the centre, with the second derivative's range for the remainder."""
    plain = function.range(x.plain)
    if x.is_exact:
        return of_interval(plain)
    at, around = point(x.centre), Interval(np.minimum(x.lo, x.centre), np.maximum(x.hi, x.centre))
    value = function.range(at)
    slope = function.first(at, value)
    bend = function.second(around, Interval(*_joined(function, x, plain, around)))
    far = np.maximum(around.hi - x.centre, x.centre - around.lo)
    half_square = far * far * (0.5 + 2 * EPS) + TINY
    below, above = np.minimum(bend.lo, 0) * half_square, np.maximum(bend.hi, 0) * half_square
    radius = (
        (above - below) * (0.5 + EPS)
        + (value.hi - value.lo)
        + (slope.hi - slope.lo) * far
        + np.abs(slope.lo) * x.radius
    )
    return _made(value.lo + (above + below) / 2, slope.lo * x.slopes, radius, plain)


def _joined(function: Function, x: Form, plain: Interval, around: Interval) -> Interval:
    """The range from the centre to any value. The centre nearly always lies among the values."""
    return plain if (around.lo == x.lo).all() and (around.hi == x.hi).all() else function.range(around)


def total(x: Form, axes: tuple[int, ...]) -> Form:
    slack = EPS * np.prod([x.shape[axis] for axis in axes])
    radius = (x.radius + slack * (np.abs(x.centre) + x.reach + x.radius)).sum(axes)
    return _made(x.centre.sum(axes), x.slopes.sum(axes), radius, interval.total(x.plain, axes))


def matrix_product(matrix: np.ndarray, x: Form) -> Form:
    """Exact matrices, shaped batch × m × k, times forms shaped batch × k × n."""

    def times(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return (left @ right.reshape(*right.shape[:2], -1)).reshape(*left.shape[:2], *right.shape[2:])

    def end(toward: np.ndarray, away: np.ndarray) -> np.ndarray:
        """The highest of the product. An endless entry counts only under a factor that isn't 0."""
        ends = np.concatenate([toward, -away], axis=1)
        is_endless = ends == np.inf
        ends = np.where(is_endless, 0, ends)
        highest = times(parts, ends + slack * np.abs(ends)) + TINY * parts.shape[2]
        return np.where(times(parts, 1.0 * is_endless) > 0, np.inf, highest) if is_endless.any() else highest

    parts, slack = np.concatenate([np.maximum(matrix, 0), np.maximum(-matrix, 0)], axis=2), 2 * EPS * matrix.shape[2]
    plain = interval.outward(-end(-x.lo, -x.hi), end(x.hi, x.lo))
    radius = times(np.abs(matrix), x.radius + slack * (np.abs(x.centre) + x.reach + x.radius))
    underflow = TINY * matrix.shape[2] * (2 + x.slopes.shape[-2])
    return _made(times(matrix, x.centre), times(matrix, x.slopes), radius + underflow, plain)


def either(may_be_first: np.ndarray, may_be_second: np.ndarray, first: Form, second: Form) -> Form:
    """Where it may be both, only an interval is left."""
    known = chosen(may_be_first, first, second)
    if not (is_open := may_be_first & may_be_second).any():
        return known
    return chosen(
        is_open, of_interval(Interval(np.minimum(first.lo, second.lo), np.maximum(first.hi, second.hi))), known
    )


def maximum(x: Form, y: Form) -> Form:
    lead = add(x, negative(y))
    is_x, is_y = (x.lo >= y.hi) | (lead.lo >= 0), (y.lo >= x.hi) | (lead.hi <= 0)
    both = of_interval(Interval(np.maximum(x.lo, y.lo), np.maximum(x.hi, y.hi)))
    return chosen(is_x, x, chosen(is_y, y, both))


def folded(combine: Callable[[Form, Form], Form], x: Form, axes: tuple[int, ...]) -> Form:
    """An associative operation, over some axes, by pairs."""
    count = int(np.prod([x.shape[axis] for axis in axes]))
    x = x.moved(lambda a: (moved := np.moveaxis(a, axes, range(len(axes)))).reshape(count, *moved.shape[len(axes) :]))
    odd = []
    while (count := x.shape[0]) > 1:
        odd += [x.moved(lambda a: a[-1])] * (count % 2)
        x = combine(*(x.moved(operator.itemgetter(slice(first, count - count % 2, 2))) for first in (0, 1)))
    return functools.reduce(combine, odd, x.moved(lambda a: a[0]))
