"""Values over boxes, as first-order Taylor forms.

Plain intervals forget that two terms rise together, so a sum whose terms cancel comes out far too wide. A *form* keeps
the linear part. With `δ` the place in the box, from −1 to 1 along each side, the value is within `radius` of

    centre + slopes·δ

and the radius shrinks as the square of the box. A plain interval is kept too, for kinks and for endless boxes. Where a
form says nothing, it holds NaN or infinity.

Both are about the points at which the value isn't NaN. If there are none, the interval is *empty*: from +∞ to −∞.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pdajax._bounds.intervals import interval
from pdajax._bounds.intervals.functions import Function
from pdajax._bounds.intervals.interval import EPS, EXACT_INTEGERS, HUGE, TINY, Interval, point


class Form(NamedTuple):
    """Each array has the value's own axes, then one for the sides, and one for the boxes. Those two may broadcast."""

    centre: np.ndarray
    slopes: np.ndarray
    radius: np.ndarray
    lo: np.ndarray
    hi: np.ndarray
    nan: np.ndarray  # whether it may be NaN
    minus_zero: np.ndarray  # whether it may be −0, whose reciprocal is −∞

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
    def is_empty(self) -> np.ndarray:
        return self.lo > self.hi

    @property
    def is_exact(self) -> bool:
        return self.lo is self.hi or bool((self.lo == self.hi).all())

    @property
    def is_constant(self) -> bool:
        """Whether it is one exact number in every box."""
        return self.lo.shape[-1] == 1 and self.is_exact and not self.nan.any()

    def moved(self, move: Callable[[np.ndarray], np.ndarray]) -> "Form":
        """With its entries rearranged."""
        found = Form(*map(move, self))
        return found._replace(hi=found.lo) if self.hi is self.lo else found


def _slack(slopes: np.ndarray) -> float:
    """For the few roundings of an operation, and those of a sum over the sides."""
    return EPS * (4 + slopes.shape[-2])


def _never(like: np.ndarray) -> np.ndarray:
    return np.broadcast_to(False, like.shape)


def constant(value: Any) -> Form:
    value = np.asarray(value, float)[..., None, None]
    zero, nan = np.broadcast_to(0.0, value.shape), np.isnan(value)
    lo, hi = (np.where(nan, np.inf, value), np.where(nan, -np.inf, value)) if nan.any() else (value, value)
    return Form(value, zero, zero, lo, hi, nan, (value == 0) & np.signbit(value))


def of_array(value: np.ndarray) -> Form:
    """Of any type. A long integer lies between two floats."""
    x = constant(value)
    if value.dtype.kind in "iu" and (is_long := x.plain.size >= EXACT_INTEGERS).any():
        return chosen(is_long, of_interval(interval.outward(*x.plain)), x)
    return x


def of_interval(x: Interval) -> Form:
    """It may be any number in there, and its zero may have either sign."""
    lo, hi = np.broadcast_arrays(*x)
    centre = lo / 2 + hi / 2
    radius = np.maximum(hi - centre, centre - lo) * (1 + EPS)
    return Form(centre, np.broadcast_to(0.0, lo.shape), radius, lo, hi, _never(lo), x.holds(0))


def anything() -> Form:
    return of_interval(Interval(np.full((1, 1), -np.inf), np.full((1, 1), np.inf)))._replace(nan=np.full((1, 1), True))


def of_boxes(lower: np.ndarray, upper: np.ndarray) -> Form:
    """The coordinates themselves, from a row for each box. Their zero is +0, unless a side starts at −0."""
    x = of_interval(Interval(lower.T[:, None].copy(), upper.T[:, None].copy()))
    slopes = np.where(np.eye(len(x.lo), dtype=bool)[..., None], x.radius, 0)
    return x._replace(slopes=slopes, radius=0 * x.radius, minus_zero=(x.lo == 0) & np.signbit(x.lo))


def _made(centre: np.ndarray, slopes: np.ndarray, radius: np.ndarray, plain: Interval) -> Form:
    """From parts that have each been rounded a few times. The form and the interval then tighten each other."""
    slack, reach = _slack(slopes), np.abs(slopes).sum(axis=-2, keepdims=True)
    radius = radius * (1 + slack) + (slack * (np.abs(centre) + reach) + TINY * (4 + slopes.shape[-2]))
    spread = (reach + radius) * (1 + slack) + slack * np.abs(centre)
    lo, hi = np.fmax(plain.lo, centre - spread), np.fmin(plain.hi, centre + spread)
    form = Form(centre, slopes, radius, lo, hi, _never(lo), _never(lo))
    is_better = (2 * radius < hi - lo) & (np.abs(centre) + spread < np.inf)  # no line holds what may overflow
    return form if is_better.all() else chosen(is_better, form, of_interval(form.plain))


def _flagged(x: Form, nan: Any, is_empty: Any, minus_zero: Any) -> Form:
    """The last step of each operation. What it worked out from an empty operand is discarded here."""
    x = x._replace(nan=nan | _never(x.lo), minus_zero=minus_zero & x.plain.holds(0))
    return chosen(is_empty, constant(np.nan), x) if is_empty.any() else x


def chosen(is_first: np.ndarray, first: Form, second: Form) -> Form:
    return Form(*(np.where(is_first, a, b) for a, b in zip(first, second, strict=True)))


def negative(x: Form) -> Form:
    return Form(-x.centre, -x.slopes, x.radius, -x.hi, -x.lo, x.nan, x.plain.holds(0))


def add(x: Form, y: Form) -> Form:
    """`∞ − ∞` is NaN."""
    found = _made(x.centre + y.centre, x.slopes + y.slopes, x.radius + y.radius, interval.add(x.plain, y.plain))
    is_opposed = (x.hi == np.inf) & (y.lo == -np.inf) | (x.lo == -np.inf) & (y.hi == np.inf)
    return _flagged(found, x.nan | y.nan | is_opposed, x.is_empty | y.is_empty, x.minus_zero & y.minus_zero)


def multiply(x: Form, y: Form) -> Form:
    """`0·∞` is NaN. A negative number gives −0 when it meets 0, or when their product underflows."""
    nan = x.nan | y.nan | x.plain.holds(0) & y.plain.is_endless | y.plain.holds(0) & x.plain.is_endless
    minus_zero = x.minus_zero | y.minus_zero | _may_give_minus_zero(x, y) | _may_give_minus_zero(y, x)
    found = _product(x, y)
    if ((x.lo == x.hi) & (y.lo == y.hi)).any():
        found = chosen(_is_short(x) & _is_short(y), of_interval(point(x.lo * y.lo)), found)
    return _flagged(found, nan, x.is_empty | y.is_empty, minus_zero)


def _is_short(x: Form) -> np.ndarray:
    """One number of 24 bits. The product of two is exact, so `2·round(n/2) == n` can be decided."""
    return (x.lo == x.hi) & (x.lo.astype(np.float32) == x.lo) & np.isfinite(x.lo)


def _may_give_minus_zero(x: Form, factor: Form) -> np.ndarray:
    return (x.lo < 0) & (factor.lo < 1) & (factor.hi >= 0)


def _product(x: Form, y: Form) -> Form:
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
    may_be_outside, is_outside = function.undefined(x.plain)
    takes_negatives = ~function.undefined(point(-TINY))[1]
    minus_zero = (x.minus_zero | (x.lo < 0) & takes_negatives) & function.has_minus_zero
    return _flagged(_expanded(function, x), x.nan | may_be_outside, x.is_empty | is_outside, minus_zero)


def _expanded(function: Function, x: Form) -> Form:
    """By Taylor's theorem about the centre, with the second derivative's range for the remainder."""
    plain = function.range(x.plain)
    if x.is_exact:
        return of_interval(plain)
    at, around = point(x.centre), Interval(np.minimum(x.lo, x.centre), np.maximum(x.hi, x.centre))
    value = function.range(at)
    slope = function.first(at, value)
    curvature = function.second(around, Interval(*_joined(function, x, plain, around)))
    far = np.maximum(around.hi - x.centre, x.centre - around.lo)
    half_square = far * far * (0.5 + 2 * EPS) + TINY
    below, above = np.minimum(curvature.lo, 0) * half_square, np.maximum(curvature.hi, 0) * half_square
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
    found = _made(x.centre.sum(axes), x.slopes.sum(axes), radius, interval.total(x.plain, axes))
    return _flagged(found, x.nan.any(axes) | _is_whole_line(found), x.is_empty.any(axes), x.minus_zero.all(axes))


def _is_whole_line(x: Form) -> np.ndarray:
    """Only such a sum can have met `∞ − ∞`."""
    return (x.lo == -np.inf) & (x.hi == np.inf)


def matrix_product(matrix: np.ndarray, x: Form) -> Form:
    """Exact matrices, shaped batch × m × k, times forms shaped batch × k × n.

    `0·NaN` is bounded as 0, besides being NaN, so that an entry which a sum leaves out rules out no point.
    """

    def times(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return (left @ right.reshape(*right.shape[:2], -1)).reshape(*left.shape[:2], *right.shape[2:])

    def end(toward: np.ndarray, away: np.ndarray) -> np.ndarray:
        """The highest of the product. An endless entry counts only under a factor that isn't 0."""
        ends = np.concatenate([toward, -away], axis=1)
        is_endless = ends == np.inf
        ends = np.where(is_endless, 0, ends)
        highest = times(parts, ends + slack * np.abs(ends)) + TINY * parts.shape[2]
        if ends.max() * parts.max() * parts.shape[2] > HUGE / 2:  # in another order, the terms may overflow
            highest = np.where(times(parts, np.maximum(ends, 0)) > HUGE / 2, np.inf, highest)
        return np.where(times(parts, 1.0 * is_endless) > 0, np.inf, highest) if is_endless.any() else highest

    def meets(factors: np.ndarray, entries: np.ndarray) -> np.ndarray:
        return times(1.0 * factors, 1.0 * entries) > 0 if entries.any() else np.asarray(False)

    nan = x.nan.any(axis=1, keepdims=True) | meets(matrix == 0, x.plain.is_endless)
    is_empty = meets(matrix != 0, x.is_empty)
    x = chosen(x.is_empty, constant(0), x) if x.is_empty.any() else x
    parts, slack = np.concatenate([np.maximum(matrix, 0), np.maximum(-matrix, 0)], axis=2), 2 * EPS * matrix.shape[2]
    plain = interval.outward(-end(-x.lo, -x.hi), end(x.hi, x.lo))
    radius = times(np.abs(matrix), x.radius + slack * (np.abs(x.centre) + x.reach + x.radius))
    underflow = TINY * matrix.shape[2] * (2 + x.slopes.shape[-2])
    found = _made(times(matrix, x.centre), times(matrix, x.slopes), radius + underflow, plain)
    return _flagged(found, nan | _is_whole_line(found), is_empty, found.plain.holds(0))


def rounded(x: Form, precision: Any) -> Form:
    """To a narrower float, with this `finfo`. XLA may skip the rounding, or flush to 0, or divide in two roundings."""
    relative, absolute, largest = 2 * float(precision.eps), float(precision.tiny), float(precision.max)
    lo, hi = interval.outward(x.lo, x.hi, relative, absolute)
    lo = np.where(lo < -largest, -np.inf, np.where(x.lo >= 0, np.maximum(lo, 0), lo))
    hi = np.where(hi > largest, np.inf, np.where(x.hi <= 0, np.minimum(hi, 0), hi))
    plain = Interval(lo, hi)
    found = _made(x.centre, x.slopes, x.radius + relative * plain.size + absolute, plain)
    is_kept = (x.lo == x.hi) & (x.lo.astype(precision.dtype).astype(float) == x.lo) & (x.plain.size >= absolute)
    return chosen(is_kept, x, _flagged(found, x.nan, x.is_empty, x.minus_zero | (x.lo < 0)))


def hull(x: Form, y: Form) -> Form:
    """Of a value that may be either, only an interval is left."""
    both = of_interval(Interval(np.minimum(x.lo, y.lo), np.maximum(x.hi, y.hi)))
    return both._replace(nan=x.nan | y.nan, minus_zero=x.minus_zero | y.minus_zero)


def either(may_be_first: np.ndarray, may_be_second: np.ndarray, first: Form, second: Form) -> Form:
    known = chosen(may_be_first, first, second)
    return chosen(is_open, hull(first, second), known) if (is_open := may_be_first & may_be_second).any() else known


def or_else(x: Form, may_be: np.ndarray, value: float) -> Form:
    """In some places it may be this value instead."""
    return chosen(may_be, hull(x, constant(value)), x) if may_be.any() else x


def maximum(x: Form, y: Form) -> Form:
    """It is NaN if either is."""
    lead = add(x, negative(y))
    is_x, is_y = (x.lo >= y.hi) | (lead.lo >= 0), (y.lo >= x.hi) | (lead.hi <= 0)
    both = of_interval(Interval(np.maximum(x.lo, y.lo), np.maximum(x.hi, y.hi)))
    found = chosen(is_x, x, chosen(is_y, y, both))
    return _flagged(found, x.nan | y.nan, x.is_empty | y.is_empty, x.minus_zero | y.minus_zero)


def minimum(x: Form, y: Form) -> Form:
    found = negative(maximum(negative(x), negative(y)))
    return found._replace(minus_zero=found.minus_zero & (x.minus_zero | y.minus_zero))


def folded(combine: Callable[[Form, Form], Form], x: Form, axes: tuple[int, ...]) -> Form:
    """An associative operation, over some axes, by pairs."""
    count = int(np.prod([x.shape[axis] for axis in axes]))
    x = x.moved(lambda a: (moved := np.moveaxis(a, axes, range(len(axes)))).reshape(count, *moved.shape[len(axes) :]))
    odd = []
    while (count := x.shape[0]) > 1:
        odd += [x.moved(lambda a: a[-1])] * (count % 2)
        x = combine(*(x.moved(operator.itemgetter(slice(first, count - count % 2, 2))) for first in (0, 1)))
    return functools.reduce(combine, odd, x.moved(lambda a: a[0]))
