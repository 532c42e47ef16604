"""A rule for each of JAX's primitives that computes. A truth value is an interval within 0 and 1."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from pdajax._intervals import forms, moves
from pdajax._intervals.forms import Form, add, apply, constant, maximum, multiply, negative, of_interval
from pdajax._intervals.functions import FUNCTIONS, TRUNCATE, power
from pdajax._intervals.interval import Interval

Rule = Callable[..., Any]


def _subtract(x: Form, y: Form) -> Form:
    return add(x, negative(y))


def _product(x: Form, y: Form) -> Form:
    """A square is never negative, however wide the box."""
    return apply(power(2), x) if x is y else multiply(x, y)


def _minimum(x: Form, y: Form) -> Form:
    return negative(maximum(negative(x), negative(y)))


def _power(x: Form, y: Form) -> Form:
    """Each exponent that is a known number has its own rule, which takes a negative base if it is whole."""
    if not y.is_constant:
        return apply(FUNCTIONS["exp"], multiply(y, apply(FUNCTIONS["log"], x)))
    first, *others = np.unique(y.lo)
    found = apply(power(float(first)), x)
    for exponent in others:
        found = forms.chosen(y.lo == exponent, apply(power(float(exponent)), x), found)
    return found


def _general_power(x: Form, y: Form) -> Form:
    """A negative base under a changing exponent, or `0⁰`, gets no bound."""
    found = _power(x, y)
    if y.is_constant:
        return found
    is_odd = (x.lo < 0) | (x.lo == 0) & (y.lo <= 0) & (y.hi >= 0)
    return forms.chosen(is_odd, of_interval(Interval(np.where(x.lo < 0, -np.inf, 0), np.inf + 0 * is_odd)), found)


def _truth(is_sure: np.ndarray, may_be: np.ndarray) -> Form:
    return of_interval(Interval(1.0 * is_sure, 1.0 * may_be))


def _not(x: Form) -> Form:
    return of_interval(Interval(1 - x.hi, 1 - x.lo))


def _less(x: Form, y: Form) -> Form:
    return _truth(x.hi < y.lo, x.lo < y.hi)


def _equal(x: Form, y: Form) -> Form:
    """A number equals itself, as nothing here is NaN."""
    return _truth((x is y) | (x.lo == y.hi) & (x.hi == y.lo), (x.lo <= y.hi) & (y.lo <= x.hi))


def _is_finite(x: Form) -> Form:
    return _truth(np.isfinite(x.lo) & np.isfinite(x.hi), (x.lo < np.inf) & (x.hi > -np.inf))


def _select(which: Form, *cases: Form) -> Form:
    found = cases[-1]
    for index in reversed(range(len(cases) - 1)):
        found = forms.either(which.lo <= index, which.hi > index, cases[index], found)
    return found


def _convert(x: Form, *, new_dtype: Any, **_: Any) -> Form:
    """Every float is read as a real number."""
    if new_dtype == np.bool_:
        return _not(_equal(x, constant(np.zeros(()))))
    return apply(TRUNCATE, x) if np.dtype(new_dtype).kind in "iu" else x


def _as_matrices(x: Form, batch: Any, summed: Any) -> tuple[Form, list[int]]:
    """Shaped batch × summed × the rest; and the shape of the rest."""
    rest = [axis for axis in range(len(x.shape)) if axis not in (*batch, *summed)]
    sizes = [[x.shape[axis] for axis in axes] for axes in (batch, summed, rest)]
    return moves.reshape(moves.transpose(x, (*batch, *summed, *rest)), tuple(int(np.prod(s)) for s in sizes)), sizes[2]


def _dot(x: Form, y: Form, *, dimension_numbers: Any, **_: Any) -> Form:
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


def _cumulative_sum(x: Form, *, axis: int, reverse: bool) -> Form:
    ones = np.ones((x.shape[axis],) * 2)
    summed = _dot(
        constant(np.triu(ones) if reverse else np.tril(ones)), x, dimension_numbers=(((1,), (axis,)), ((), ()))
    )
    return summed.moved(lambda a: np.moveaxis(a, 0, axis))


def _reduction(combine: Callable[[Form, Form], Form]) -> Rule:
    return lambda x, *, axes, **_: forms.folded(combine, x, tuple(axes))


def _plain(rule: Rule) -> Rule:
    """Its parameters, such as an accuracy, don't bear on the real value."""
    return lambda *operands, **_: rule(*operands)


ARITHMETIC: dict[str, Rule] = {
    "add": add,
    "add_any": add,
    "sub": _subtract,
    "neg": negative,
    "mul": _product,
    "div": lambda x, y: multiply(x, apply(power(-1), y)),
    "pow": _general_power,
    "exp2": lambda x: _power(constant(np.asarray(2.0)), x),
    "max": maximum,
    "min": _minimum,
    "clamp": lambda least, x, most: _minimum(maximum(x, least), most),
    "select_n": _select,
    "lt": _less,
    "gt": lambda x, y: _less(y, x),
    "le": lambda x, y: _not(_less(y, x)),
    "ge": lambda x, y: _not(_less(x, y)),
    "eq": _equal,
    "ne": lambda x, y: _not(_equal(x, y)),
    "is_finite": _is_finite,
}
LOGIC: dict[str, Rule] = {"and": _minimum, "or": maximum, "not": _not}
LOGIC |= {"reduce_and": _reduction(_minimum), "reduce_or": _reduction(maximum)}
UNCHANGED = "copy", "stop_gradient", "name", "real", "optimization_barrier"

RULES: dict[str, Rule] = {
    **{name: _plain(rule) for name, rule in ARITHMETIC.items()},
    **{name: _plain(functools.partial(apply, function)) for name, function in FUNCTIONS.items()},
    **{name: lambda *operands, **_: list(operands) for name in UNCHANGED},
    **moves.MOVES,
    **LOGIC,
    "integer_pow": lambda x, *, y: apply(power(y), x),
    "convert_element_type": _convert,
    "dot_general": _dot,
    "cumsum": _cumulative_sum,
    "reduce_sum": lambda x, *, axes, **_: forms.total(x, tuple(axes)),
    "reduce_prod": _reduction(multiply),
    "reduce_max": _reduction(maximum),
    "reduce_min": _reduction(_minimum),
}
