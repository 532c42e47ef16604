"""What `where` asks of a point, as margins that must not be negative.

Each comparison in its trace is a margin. `&` takes the least of two, and both matter. `|` takes the greater, and only
that one matters. So which ones matter at a point, and with which sign, is a derivative in the margins.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdajax._base.jaxprs import apply, called_by, interpret
from pdajax._base.trees import PyTree

SIGNS = {"gt": 1, "ge": 1, "lt": -1, "le": -1}
REARRANGING = "broadcast_in_dim", "reshape", "squeeze", "slice", "concatenate", "stack", "transpose", "rev"
SURE = 1e300  # the margin of a truth that is no comparison, such as a level's


class Truth(NamedTuple):
    value: Array
    margin: Array


class Margins(NamedTuple):
    """One for each comparison. It is +∞ where that doesn't matter."""

    values: Array
    gradients: Array
    hessians: Array


def _all_of(margins: Array, axes: Any) -> Array:
    fixed = lax.stop_gradient(margins)
    return fixed.min(axis=axes) + (margins - fixed).sum(axis=axes)


def _any_of(margins: Array, axes: Any) -> Array:
    """Of those that tie, the first."""
    flat = jnp.moveaxis(margins, axes, range(len(axes)))
    flat = flat.reshape(-1, *flat.shape[len(axes) :])
    return jnp.take_along_axis(flat, flat.argmax(axis=0, keepdims=True), axis=0)[0]


def _margin(operand: Any) -> Array:
    return operand.margin if isinstance(operand, Truth) else jnp.where(operand, SURE, -SURE)


def _combined(equation: Any, operands: list[Any], values: list[Any]) -> Array | None:
    name = equation.primitive.name
    if name in ("and", "or"):
        both = jnp.stack(jnp.broadcast_arrays(*map(_margin, operands)))
        return (_all_of if name == "and" else _any_of)(both, (0,))
    if name in ("reduce_and", "reduce_or"):
        return (_all_of if name == "reduce_and" else _any_of)(_margin(operands[0]), equation.params["axes"])
    if name in REARRANGING:
        return equation.primitive.bind(*map(_margin, operands), **equation.params)
    if name == "select_n":
        return lax.select_n(values[0], *map(_margin, operands[1:]))
    if name == "convert_element_type" and isinstance(operands[0], Truth):
        return operands[0].margin
    return -_margin(operands[0]) if name == "not" else None


def _overall(traced: Any, point: Array, shifts: Array | None) -> tuple[Array, Array]:
    """The margin of a traced `where`, with these added to those of the comparisons; and those themselves."""
    found = [jnp.zeros(0)]

    def rule(equation: Any, operands: list[Any]) -> list[Any]:
        if equation.primitive.name == "jit":
            return interpret(called_by(equation), operands, rule)
        values = [one.value if isinstance(one, Truth) else one for one in operands]
        results = apply(equation, values)
        if equation.primitive.name in SIGNS and jnp.issubdtype(equation.invars[0].aval.dtype, jnp.floating):
            first, margin = sum(map(len, found)), SIGNS[equation.primitive.name] * (values[0] - values[1])
            found.append(jnp.ravel(margin))
            shift = 0 if shifts is None else shifts[first : first + margin.size].reshape(margin.shape)
            return [Truth(results[0], jnp.nan_to_num(margin, nan=-SURE) + shift)]
        is_truth = len(results) == 1 and equation.outvars[0].aval.dtype == bool
        combined = _combined(equation, operands, values) if is_truth else None
        return results if combined is None else [Truth(results[0], combined)]

    [truth] = interpret(traced, [point], rule)
    return _margin(truth), jnp.concatenate(found)


def margins(where: Callable[[PyTree], Array], point: Array) -> Margins:
    """For a function of a vector."""
    traced = jax.make_jaxpr(where)(point)

    def comparisons(point: Array) -> Array:
        return _overall(traced, point, None)[1]

    values, by_shifts = comparisons(point), jax.jacfwd(functools.partial(_overall, traced, point), has_aux=True)
    signs = jnp.sign(by_shifts(jnp.zeros_like(values))[0])
    slopes, curvatures = (
        jnp.nan_to_num(f(comparisons)(point), posinf=0.0, neginf=0.0) for f in (jax.jacfwd, jax.hessian)
    )
    values = jnp.where(signs == 0, jnp.inf, signs * values)
    return Margins(values, signs[:, None] * slopes, signs[:, None, None] * curvatures)
