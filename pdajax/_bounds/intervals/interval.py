"""Plain intervals. An infinite end may be reached, by a pole or an overflow. NaN is left to `forms`."""

import functools
from typing import Any, NamedTuple

import numpy as np

EPS = 2.0**-51  # four times the error of one rounding, which covers that of the widening too
TINY = float(np.finfo(float).tiny)  # more than any underflow loses
HUGE = float(np.finfo(float).max)
EXACT_INTEGERS = 2.0**53  # every integer below this is a float


class Interval(NamedTuple):
    lo: np.ndarray
    hi: np.ndarray

    @property
    def size(self) -> np.ndarray:
        return np.maximum(-self.lo, self.hi)

    @property
    def is_endless(self) -> np.ndarray:
        return (self.lo == -np.inf) | (self.hi == np.inf)

    def holds(self, value: float) -> np.ndarray:
        return (self.lo <= value) & (value <= self.hi)


def point(value: Any) -> Interval:
    value = np.asarray(value, float)
    return Interval(value, value)


def outward(lo: np.ndarray, hi: np.ndarray, relative: float = EPS, absolute: Any = 0.0) -> Interval:
    """From ends that are wrong by at most so much. An overflow is past the largest float, and NaN is no limit."""
    lo, hi = np.minimum(lo, HUGE), np.maximum(hi, -HUGE)
    lo, hi = lo - (relative * np.abs(lo) + absolute), hi + (relative * np.abs(hi) + absolute)
    return Interval(np.fmax(lo, -np.inf), np.fmin(hi, np.inf))


def within(x: Interval, least: Any, most: Any) -> Interval:
    """For a value that is known to lie between those."""
    return Interval(np.clip(x.lo, least, most), np.clip(x.hi, least, most))


def negative(x: Interval) -> Interval:
    return Interval(-x.hi, -x.lo)


def add(x: Interval, y: Interval) -> Interval:
    """A sum that underflows is exact."""
    return outward(x.lo + y.lo, x.hi + y.hi)


def multiply(x: Interval, y: Interval) -> Interval:
    """Of the ends' products, `0·∞` is left out: the finite ends give its 0, unless a factor is nothing but 0."""
    products = [a * b for a in _ends(x) for b in _ends(y)]
    lo, hi = functools.reduce(np.fmin, products), functools.reduce(np.fmax, products)
    if (is_zero := np.isnan(lo)).any():
        lo, hi = np.where(is_zero, 0, lo), np.where(is_zero, 0, hi)
    lo, hi = outward(lo, hi, absolute=TINY)
    return Interval(np.maximum(lo, np.where((x.lo >= 0) & (y.lo >= 0), 0, -np.inf)), hi)


def _ends(x: Interval) -> tuple[np.ndarray, ...]:
    return (x.lo,) if x.lo is x.hi else x


def absolute(x: Interval) -> Interval:
    return Interval(np.maximum(np.maximum(x.lo, -x.hi), 0), x.size)


def square(x: Interval) -> Interval:
    least, most = absolute(x)
    return within(outward(least * least, most * most, absolute=TINY), 0, np.inf)


def reciprocal(x: Interval) -> Interval:
    """That of 0 is +∞."""
    is_whole = (x.lo < 0) & (x.hi > 0) | (x.hi == 0)
    lo, hi = outward(1 / x.hi, 1 / x.lo, absolute=TINY)
    lo, hi = np.where(x.lo >= 0, np.maximum(lo, 0), lo), np.where(x.hi <= 0, np.minimum(hi, 0), hi)
    return Interval(np.where(is_whole, -np.inf, lo), np.where(is_whole | (x.lo == 0), np.inf, hi))


def total(x: Interval, axes: tuple[int, ...]) -> Interval:
    """In any order, each of `n` terms meets fewer than `n` roundings."""
    slack = EPS * np.prod([x.lo.shape[axis] for axis in axes])
    lo, hi = x.lo.sum(axes) - slack * np.abs(x.lo).sum(axes), x.hi.sum(axes) + slack * np.abs(x.hi).sum(axes)
    return outward(lo, hi)
