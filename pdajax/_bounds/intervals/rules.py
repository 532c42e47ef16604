"""A rule for each of JAX's primitives that computes. A truth value is an interval within 0 and 1."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from pdajax._bounds.intervals import forms, moves
from pdajax._bounds.intervals.forms import (
    Form,
    add,
    apply,
    constant,
    maximum,
    minimum,
    multiply,
    negative,
    of_interval,
    or_else,
)
from pdajax._bounds.intervals.functions import FUNCTIONS, ROUND_AWAY, ROUND_TO_EVEN, power
from pdajax._bounds.intervals.interval import EXACT_INTEGERS, TINY, Interval, absolute, outward, point

Rule = Callable[..., Any]


def _subtract(x: Form, y: Form) -> Form:
    return add(x, negative(y))


def _product(x: Form, y: Form) -> Form:
    """A square is never negative, however wide the box."""
    return apply(power(2), x) if x is y else multiply(x, y)


def _raised(x: Form, exponent: float) -> Form:
    """`NaN⁰` is 1. An odd power of −0 keeps its sign, and so may a root."""
    if exponent == 0:
        return moves.broadcast(constant(1), x.shape)
    found = apply(power(exponent), x)
    return or_else(found, x.minus_zero, -np.inf) if exponent < 0 and exponent % 2 else found


def _known_power(x: Form, y: Form) -> Form:
    """Each exponent has its own rule, which takes a negative base if it is whole. Any power of −∞ is a number."""
    first, *others = np.unique(y.lo)
    found = _raised(x, float(first))
    for exponent in others:
        found = forms.chosen(y.lo == exponent, _raised(x, float(exponent)), found)
    is_root_of_infinity = (x.lo == -np.inf) & (y.lo % 1 != 0)
    return or_else(or_else(found, is_root_of_infinity & (y.lo > 0), np.inf), is_root_of_infinity & (y.lo < 0), 0)


def _power(x: Form, y: Form) -> Form:
    """A negative base under a changing exponent gets no bound. `x⁰` and `1ʸ` are 1, whatever the other is."""
    if y.is_constant and np.isfinite(y.lo).all():
        return _known_power(x, y)
    found = apply(FUNCTIONS["exp"], multiply(y, apply(FUNCTIONS["log"], x)))._replace(nan=x.nan | y.nan)
    found = or_else(found, x.nan & y.plain.holds(0) | y.nan & x.plain.holds(1), 1)
    found = or_else(or_else(found, x.minus_zero & (y.hi > 0), -0.0), x.minus_zero & (y.lo < 0), -np.inf)
    return forms.chosen(x.lo < 0, forms.anything(), found)


def _log2(x: Form) -> Form:
    return multiply(apply(FUNCTIONS["log"], x), of_interval(outward(*point([[1 / math.log(2)]]))))


def _polynomial(x: Form, *coefficients: Form) -> Form:
    """By Horner's rule, which JAX may start from `0·x`."""
    found = functools.reduce(lambda above, term: add(multiply(above, x), term), reversed(coefficients))
    return found._replace(nan=found.nan | x.nan | x.plain.is_endless)


def _round(x: Form, *, rounding_method: Any) -> Form:
    return apply(ROUND_AWAY if rounding_method == lax.RoundingMethod.AWAY_FROM_ZERO else ROUND_TO_EVEN, x)


def _truth(is_sure: np.ndarray, may_be: np.ndarray, *operands: Form) -> Form:
    """From what holds of their numbers. Nothing is true of NaN."""
    for x in operands:
        is_sure, may_be = is_sure & ~x.nan, may_be & ~x.is_empty
    return of_interval(Interval(1.0 * is_sure, 1.0 * may_be))


def _not(x: Form) -> Form:
    return of_interval(Interval(1 - x.hi, 1 - x.lo))


def _less(x: Form, y: Form) -> Form:
    return _truth(x.hi < y.lo, x.lo < y.hi, x, y)


def _at_most(x: Form, y: Form) -> Form:
    return _truth(x.hi <= y.lo, x.lo <= y.hi, x, y)


def _equal(x: Form, y: Form) -> Form:
    return _truth((x is y) | (x.lo == y.hi) & (x.hi == y.lo), (x.lo <= y.hi) & (y.lo <= x.hi), x, y)


def _unequal(x: Form, y: Form) -> Form:
    return _not(_equal(x, y))


def _is_finite(x: Form) -> Form:
    return _truth(~x.plain.is_endless, (x.lo < np.inf) & (x.hi > -np.inf), x)


def _select(which: Form, *cases: Form) -> Form:
    found = cases[-1]
    for index in reversed(range(len(cases) - 1)):
        found = forms.either(which.lo <= index, which.hi > index, cases[index], found)
    return found


def _convert(x: Form, *, new_dtype: Any) -> Form:
    """Wrapping and rounding come after, as for any other result."""
    return _unequal(x, constant(0)) if new_dtype == np.bool_ else x


def truncated(x: Form, *, new_dtype: Any) -> Form:
    """From a float to an integer: NaN becomes 0, and what is out of range becomes the nearest end."""
    x, limits = or_else(x, x.nan, 0), np.iinfo(new_dtype)
    lo, hi = (np.clip(np.trunc(end), limits.min, limits.max) for end in x.plain)
    below_largest = np.nextafter(limits.max + 1.0, 0)  # for 64 bits, whose largest is no float
    return of_interval(Interval(np.minimum(lo, below_largest), hi))


def wrapped(x: Form, dtype: np.dtype) -> Form:
    """An integer result, modulo its type's range. A sum of truth values is their `or`."""
    lo, hi = np.ceil(x.lo), np.floor(x.hi)
    if dtype == np.bool_:
        lo, hi = np.clip(lo, 0, 1), np.clip(hi, 0, 1)
    else:
        limits, period = np.iinfo(dtype), 2.0 ** (8 * dtype.itemsize)
        shift = period * np.floor((lo - limits.min) / period)
        is_exact = (shift == 0) | (np.maximum(x.plain.size, np.abs(shift)) < EXACT_INTEGERS)
        fits = is_exact & (lo - shift >= limits.min) & (hi - shift < limits.max + 1.0)
        lo, hi = np.where(fits, lo - shift, limits.min), np.where(fits, hi - shift, limits.max)
    found = of_interval(Interval(lo, hi))
    return found._replace(minus_zero=found.nan)  # it is neither


def _as_matrices(x: Form, batch: Any, summed: Any) -> tuple[Form, list[int]]:
    """Shaped batch × summed × the rest; and the shape of the rest."""
    rest = [axis for axis in range(len(x.shape)) if axis not in (*batch, *summed)]
    sizes = [[x.shape[axis] for axis in axes] for axes in (batch, summed, rest)]
    return moves.reshape(moves.transpose(x, (*batch, *summed, *rest)), tuple(int(np.prod(s)) for s in sizes)), sizes[2]


def _dot(x: Form, y: Form, *, dimension_numbers: Any) -> Form:
    summed, batch = dimension_numbers
    (left, rows), (right, columns) = map(_as_matrices, (x, y), batch, summed)
    if x.is_constant and np.isfinite(x.lo).all():
        found = forms.matrix_product(left.lo[..., 0, 0].swapaxes(1, 2), right)
    elif y.is_constant and np.isfinite(y.lo).all():
        found = moves.transpose(forms.matrix_product(right.lo[..., 0, 0].swapaxes(1, 2), left), (0, 2, 1))
    elif x is y and summed[0] == summed[1] and batch[0] == batch[1] and not rows:
        found = forms.total(apply(power(2), left), (1,))
    else:
        pairs = multiply(left.moved(lambda a: a[:, :, :, None]), right.moved(lambda a: a[:, :, None]))
        found = forms.total(moves.broadcast(pairs, (*left.shape, right.shape[2])), (1,))
    return moves.reshape(found, (*(x.shape[axis] for axis in batch[0]), *rows, *columns))


def _running(combine: Callable[[Form, Form], Form]) -> Rule:
    """By doubling: after each round, an entry holds twice as many of those before it."""

    def rule(x: Form, *, axis: int, reverse: bool) -> Form:
        order = slice(None, None, -1 if reverse else 1)
        x, step = x.moved(lambda a: np.moveaxis(a, axis, 0)[order]), 1
        while step < x.shape[0]:
            done, earlier, later = (
                x.moved(operator.itemgetter(part)) for part in (slice(step), slice(-step), slice(step, None))
            )
            x, step = moves.concatenate([done, combine(earlier, later)], 0), 2 * step
        return x.moved(lambda a: np.moveaxis(a[order], 0, axis))

    return rule


def _reduction(combine: Callable[[Form, Form], Form]) -> Rule:
    return lambda x, *, axes: forms.folded(combine, x, tuple(axes))


def _sum_in_any_order(rule: Rule) -> Rule:
    """JAX's order may overflow where the rule's doesn't: at worst, it takes the terms of one sign first."""

    def ordered(x: Form, **options: Any) -> Form:
        partial = rule(of_interval(Interval(np.minimum(x.lo, 0), np.maximum(x.hi, 0))), **options)
        found = or_else(or_else(rule(x, **options), partial.hi == np.inf, np.inf), partial.lo == -np.inf, -np.inf)
        return found._replace(nan=found.nan | partial.nan)

    return ordered


def _product_in_any_order(rule: Rule) -> Rule:
    """Likewise, it may take the factors above 1 first, and overflow; or those below, and reach 0."""

    def ordered(x: Form, **options: Any) -> Form:
        (least, most), found = absolute(x.plain), rule(x, **options)
        partial = rule(of_interval(Interval(np.minimum(least, 1), np.maximum(most, 1))), **options)
        may_vanish, may_overflow = partial.lo < TINY, partial.hi == np.inf
        found = or_else(or_else(found, may_overflow & (found.hi > 0), np.inf), may_overflow & (found.lo < 0), -np.inf)
        found = or_else(or_else(found, may_vanish & (found.lo > 0), 0), may_vanish & (found.hi < 0), -0.0)
        return found._replace(nan=found.nan | may_vanish & may_overflow)

    return ordered


LOGIC: dict[str, Rule] = {
    "and": minimum,
    "or": maximum,
    "xor": _unequal,
    "not": _not,
    "reduce_and": _reduction(minimum),
    "reduce_or": _reduction(maximum),
}
UNCHANGED = "copy", "stop_gradient", "name", "real", "optimization_barrier", "stage", "device_put"

RULES: dict[str, Rule] = {
    **{name: functools.partial(apply, function) for name, function in FUNCTIONS.items()},
    **{name: lambda *operands, **_: list(operands) for name in UNCHANGED},
    **moves.MOVES,
    **LOGIC,
    "add": add,
    "add_any": add,
    "sub": _subtract,
    "neg": negative,
    "mul": _product,
    "div": lambda x, y: multiply(x, _raised(y, -1)),
    **dict.fromkeys(("fma", "fmuladd"), lambda x, y, z: add(_product(x, y), z)),
    "polynomial": _polynomial,
    "one_minus_square": lambda x: _subtract(constant(1), _raised(x, 2)),
    "pow": _power,
    "integer_pow": lambda x, /, *, y: _raised(x, y),
    "rsqrt": lambda x: _raised(x, -0.5),
    "exp2": lambda x: _power(constant(2), x),
    "log2": _log2,
    "round": _round,
    "max": maximum,
    "min": minimum,
    "clamp": lambda least, x, most: minimum(maximum(x, least), most),
    "select_n": _select,
    "lt": _less,
    "gt": lambda x, y: _less(y, x),
    "le": _at_most,
    "ge": lambda x, y: _at_most(y, x),
    "eq": _equal,
    "ne": _unequal,
    "is_finite": _is_finite,
    "convert_element_type": _convert,
    "dot_general": _dot,
    "cumsum": _sum_in_any_order(_running(add)),
    "cumprod": _product_in_any_order(_running(multiply)),
    "cummax": _running(maximum),
    "cummin": _running(minimum),
    "reduce_sum": lambda x, *, axes: forms.total(x, tuple(axes)),
    "reduce_prod": _product_in_any_order(_reduction(multiply)),
    "reduce_max": _reduction(maximum),
    "reduce_min": _reduction(minimum),
}
