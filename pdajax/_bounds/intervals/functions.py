"""Functions of one number: the range of each over an interval, and the ranges of its first two derivatives.

The platform's own functions are trusted to within `ERROR` of their value, and for `lgamma` and `digamma` of 1 too.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from pdajax._bounds.intervals.interval import (
    HUGE,
    TINY,
    Interval,
    absolute,
    add,
    multiply,
    negative,
    outward,
    point,
    reciprocal,
    square,
    within,
)

ERROR = 1e-13  # some 450 roundings. Libraries promise from 1 to 4, but far out `erfc` loses a few hundred
LEAST_LGAMMA, WHERE_LEAST = -0.1214862905358497, (1.4616, 1.4617)
FARTHEST_ANGLE = 1e9  # beyond which a turn's place is too uncertain to use

Range = Callable[[Interval], Interval]
Derivative = Callable[[Interval, Interval], Interval]  # from the ranges of the argument and of the value
Undefined = Callable[[Interval], tuple[np.ndarray, np.ndarray]]  # whether it may give NaN there, and whether it must


def _outside(least: float, most: float = np.inf) -> Undefined:
    return lambda x: ((x.lo < least) | (x.hi > most), (x.hi < least) | (x.lo > most))


class Function(NamedTuple):
    """Where it isn't smooth, `second` must be unbounded."""

    range: Range
    first: Derivative
    second: Derivative
    undefined: Undefined = _outside(-np.inf)
    has_minus_zero: bool = True  # among its values


def _trusted(lo: np.ndarray, hi: np.ndarray, floor: float = 0.0) -> Interval:
    return outward(lo, hi, ERROR, TINY + ERROR * floor)


def _rising(function: Any, least: float = -np.inf, most: float = np.inf, domain: Any = None) -> Range:
    def bounds(x: Interval) -> Interval:
        lo, hi = x if domain is None else within(x, *domain)
        return within(_trusted(low := function(lo), low if hi is lo else function(hi)), least, most)

    return bounds


def _unless(is_rough: np.ndarray, x: Interval) -> Interval:
    return Interval(np.where(is_rough, -np.inf, x.lo), np.where(is_rough, np.inf, x.hi))


def _times(factor: float, x: Interval) -> Interval:
    """The factor may itself have been rounded."""
    return multiply(outward(*point(factor)), x)


def _plus(term: float, x: Interval) -> Interval:
    return add(point(term), x)


def _wave(function: Any, crest: float) -> Range:
    """Its crests are at `crest` turns, and every whole turn from there."""

    def bounds(x: Interval) -> Interval:
        turns = outward(x.lo / (2 * math.pi) - crest, x.hi / (2 * math.pi) - crest, ERROR, ERROR)
        is_far, (a, b) = ~(x.size < FARTHEST_ANGLE), map(function, x)
        lo, hi = _trusted(np.minimum(a, b), np.maximum(a, b))
        has_crest, has_trough = (is_far | (np.floor(turns.hi - half) >= turns.lo - half) for half in (0, 0.5))
        return within(Interval(np.where(has_trough, -1, lo), np.where(has_crest, 1, hi)), -1, 1)

    return bounds


exp, log = _rising(np.exp, 0), _rising(np.log, domain=(0, np.inf))
sin, cos, sinh = _wave(np.sin, 0.25), _wave(np.cos, 0), _rising(np.sinh)
logistic = _rising(special.expit, 0, 1)


def cosh(x: Interval) -> Interval:
    return _rising(np.cosh, 1)(absolute(x))


def _tan(x: Interval) -> Interval:
    return multiply(sin(x), reciprocal(cos(x)))


def _lgamma(x: Interval) -> Interval:
    """Between its poles below 0 it gets no bound."""
    a, b = special.gammaln(x.lo), special.gammaln(np.maximum(x.hi, TINY))  # SciPy's overflows on a subnormal
    has_least = (x.lo < WHERE_LEAST[1]) & (x.hi > WHERE_LEAST[0])
    return _unless(x.lo < 0, _trusted(np.where(has_least, LEAST_LGAMMA, np.minimum(a, b)), np.maximum(a, b), floor=1))


def _digamma(x: Interval, *_: Interval) -> Interval:
    return _unless(x.lo <= 0, _trusted(special.digamma(x.lo), special.digamma(x.hi), floor=1))


def _trigamma(x: Interval, _: Interval) -> Interval:
    """It lies between `1/x + 1/2x²` and `1/x + 1/x²`."""
    inverse = reciprocal(x)
    return _unless(x.lo <= 0, add(inverse, multiply(Interval(np.asarray(0.5), np.asarray(1.0)), square(inverse))))


def _digamma_slope(x: Interval, _: Interval) -> Interval:
    lo, hi = within(x, 0, np.inf)  # below 0, SciPy's takes a step for each whole number
    return _unless(x.lo <= 0, _trusted(special.polygamma(1, hi), special.polygamma(1, lo)))


def _digamma_curvature(x: Interval, _: Interval) -> Interval:
    """It lies between `−1/x² − 2/x³` and `−1/x² − 1/x³`."""
    inverse = reciprocal(x)
    factor = _plus(1, multiply(Interval(np.asarray(1.0), np.asarray(2.0)), inverse))
    return _unless(x.lo <= 0, negative(multiply(square(inverse), factor)))


def _cbrt_slope(_: Interval, y: Interval) -> Interval:
    return _times(1 / 3, reciprocal(square(y)))


def _cbrt_curvature(_: Interval, y: Interval) -> Interval:
    return _unless(y.holds(0), _times(-2 / 9, power(-5).range(y)))


def _erf_slope(x: Interval, *_: Interval) -> Interval:
    return _times(2 / math.sqrt(math.pi), exp(negative(square(x))))


def _erf_curvature(x: Interval, *_: Interval) -> Interval:
    return multiply(_times(-2, x), _erf_slope(x))


def _tanh_slope(_: Interval, y: Interval) -> Interval:
    return _plus(1, negative(square(y)))


def _tanh_curvature(_: Interval, y: Interval) -> Interval:
    """`2y³ − 2y`, whose extremes are ±0.7698 at `y = ∓0.57735`."""
    a, b = (2 * end * (end * end - 1) for end in y)
    lo = np.where((y.lo < 0.5774) & (y.hi > 0.5773), -0.7699, np.minimum(a, b))
    return _trusted(lo, np.where((y.lo < -0.5773) & (y.hi > -0.5774), 0.7699, np.maximum(a, b)), floor=1)


def _logistic_slope(x: Interval, y: Interval) -> Interval:
    return multiply(y, logistic(negative(x)))


def power(exponent: float) -> Function:
    """A fractional power is defined from 0 up."""

    def raised(x: Interval, to: float) -> Interval:
        if to in (0, 1, 2):
            return point(np.ones_like(x.lo)) if to == 0 else x if to == 1 else square(x)
        if to < 0:
            return reciprocal(raised(x, -to))
        if to % 2 == 1:
            return _trusted(*(np.copysign(np.abs(end) ** to, end) for end in x))
        return _rising(lambda end: end**to, 0, domain=(0, np.inf))(absolute(x) if to % 2 == 0 else x)

    def derivative(order: int) -> Derivative:
        """A fractional exponent less 1 would be rounded, so then it is the value that is divided."""
        factor = exponent * (exponent - 1) ** (order - 1)
        if exponent % 1 == 0:
            return lambda x, _: _times(factor, raised(x, exponent - order)) if factor else point(np.zeros_like(x.lo))
        return lambda x, y: _unless(x.lo <= 0, _times(factor, multiply(y, raised(x, -order))))

    undefined = _outside(0 if exponent % 1 else -np.inf)
    return Function(lambda x: raised(x, exponent), derivative(1), derivative(2), undefined, exponent % 2 != 0)


def _stepwise(function: Any) -> Function:
    """A rising function that is level, but for its jumps."""
    return Function(
        lambda x: Interval(function(x.lo), function(x.hi)),
        lambda x, _: point(np.zeros_like(x.lo)),
        lambda _, y: _unless(y.lo != y.hi, point(np.zeros_like(y.lo))),
    )


def _round_away(x: np.ndarray) -> np.ndarray:
    """Halves go away from 0."""
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


_AT_INFINITY = _outside(-HUGE, HUGE)
FUNCTIONS = {
    "exp": Function(exp, lambda _, y: y, lambda _, y: y, has_minus_zero=False),
    "expm1": Function(_rising(np.expm1, -1), lambda x, _: exp(x), lambda x, _: exp(x)),
    "log": Function(
        log, lambda x, _: reciprocal(x), lambda x, _: _unless(x.lo <= 0, negative(square(reciprocal(x)))), _outside(0)
    ),
    "log1p": Function(
        _rising(np.log1p, domain=(-1, np.inf)),
        lambda x, _: reciprocal(_plus(1, x)),
        lambda x, _: _unless(x.lo <= -1, negative(square(reciprocal(_plus(1, x))))),
        _outside(-1),
    ),
    "sqrt": power(0.5),
    "cbrt": Function(_rising(np.cbrt), _cbrt_slope, _cbrt_curvature),
    "square": power(2),
    "sin": Function(sin, lambda x, _: cos(x), lambda _, y: negative(y), _AT_INFINITY),
    "cos": Function(cos, lambda x, _: negative(sin(x)), lambda _, y: negative(y), _AT_INFINITY),
    "tan": Function(
        _tan, lambda _, y: _plus(1, square(y)), lambda _, y: multiply(_times(2, y), _plus(1, square(y))), _AT_INFINITY
    ),
    "atan": Function(
        _rising(np.arctan),
        lambda x, _: reciprocal(_plus(1, square(x))),
        lambda x, _: multiply(_times(-2, x), square(reciprocal(_plus(1, square(x))))),
    ),
    "asin": Function(
        _rising(np.arcsin, domain=(-1, 1)),
        lambda _, y: reciprocal(cos(y)),
        lambda x, y: _unless(x.size >= 1, multiply(x, power(-3).range(cos(y)))),
        _outside(-1, 1),
    ),
    "acos": Function(
        lambda x: negative(_rising(lambda end: -np.arccos(end), domain=(-1, 1))(x)),
        lambda _, y: negative(reciprocal(sin(y))),
        lambda x, y: _unless(x.size >= 1, multiply(negative(x), power(-3).range(sin(y)))),
        _outside(-1, 1),
    ),
    "sinh": Function(sinh, lambda x, _: cosh(x), lambda _, y: y),
    "cosh": Function(cosh, lambda x, _: sinh(x), lambda _, y: y),
    "tanh": Function(_rising(np.tanh, -1, 1), _tanh_slope, _tanh_curvature),
    "asinh": Function(
        _rising(np.arcsinh),
        lambda _, y: reciprocal(cosh(y)),
        lambda x, y: multiply(negative(x), power(-3).range(cosh(y))),
    ),
    "acosh": Function(
        _rising(np.arccosh, 0, domain=(1, np.inf)),
        lambda _, y: reciprocal(sinh(y)),
        lambda x, y: _unless(x.lo <= 1, multiply(negative(x), power(-3).range(sinh(y)))),
        _outside(1),
    ),
    "atanh": Function(
        _rising(np.arctanh, domain=(-1, 1)),
        lambda _, y: square(cosh(y)),
        lambda x, y: _unless(x.size >= 1, multiply(_times(2, x), power(4).range(cosh(y)))),
        _outside(-1, 1),
    ),
    "logistic": Function(
        logistic,
        _logistic_slope,
        lambda x, y: multiply(_logistic_slope(x, y), _plus(1, _times(-2, y))),
        has_minus_zero=False,
    ),
    "erf": Function(_rising(special.erf, -1, 1), _erf_slope, _erf_curvature),
    "erfc": Function(
        lambda x: _rising(lambda end: special.erfc(-end), 0, 2)(negative(x)),
        lambda x, _: negative(_erf_slope(x)),
        lambda x, _: negative(_erf_curvature(x)),
        has_minus_zero=False,
    ),
    "lgamma": Function(_lgamma, _digamma, _trigamma),
    "digamma": Function(_digamma, _digamma_slope, _digamma_curvature, lambda x: (x.lo <= 0, x.hi == -np.inf)),
    "abs": Function(
        absolute,
        lambda x, _: point(np.sign(x.lo)),
        lambda x, _: _unless((x.lo <= 0) & (x.hi >= 0), point(0 * np.sign(x.lo))),
        has_minus_zero=False,
    ),
    "sign": _stepwise(np.sign),
    "floor": _stepwise(np.floor),
    "ceil": _stepwise(np.ceil),
}
ROUND_AWAY, ROUND_TO_EVEN = _stepwise(_round_away), _stepwise(np.rint)
