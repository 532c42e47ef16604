"""The rule for one equation of a jaxpr, with its types and parameters; or a refusal that names what has none."""

import functools
import inspect
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from pdajax._bounds.intervals import forms, indexing, moves
from pdajax._bounds.intervals.forms import Form
from pdajax._bounds.intervals.rules import LOGIC, RULES, UNCHANGED, Rule, truncated, wrapped

WHOLE = np.dtype(bool), *(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
NARROW = tuple(map(np.dtype, (jnp.float32, jnp.float16, jnp.bfloat16)))
# In a narrow float, the error of these is known. That of a function or of a long sum is the compiler's own affair.
ROUNDED_ONCE = {"convert_element_type", "add", "add_any", "sub", "mul", "div", "square"}
NEVER_ROUNDED = {
    *UNCHANGED,
    *moves.MOVES,
    *indexing.TAKES,
    *("scatter", "scatter-min", "scatter-max", "select_n", "neg", "abs", "sign", "floor", "ceil", "round"),
    *("max", "min", "clamp", "reduce_max", "reduce_min", "cummax", "cummin"),
}
# These parameters say how or where a value is computed, or give its type, which is read from the result instead.
IMMATERIAL = {
    *("accuracy", "precision", "unroll", "sharding", "out_sharding"),
    *("weak_type", "out_dtype", "preferred_element_type"),
}


class Unsupported(NotImplementedError):
    """A primitive that has no rule."""


def _obstacle(equation: Any) -> str | None:
    """What keeps a primitive's rule from holding for this equation."""
    name, options = equation.primitive.name, equation.params
    given, result = [one.aval.dtype for one in equation.invars], equation.outvars[0].aval.dtype
    for dtype in [*given, *(one.aval.dtype for one in equation.outvars)]:
        if dtype not in (np.dtype(float), *NARROW, *WHOLE):
            return f"on {dtype}"
    if (name in LOGIC and result != np.bool_) or (name == "div" and result in WHOLE):
        return "on integers"
    if result in NARROW and name not in ROUNDED_ONCE | NEVER_ROUNDED:
        return f"in {result}: let it take the type of the particle"
    if name in ("mul", "dot_general") and any(jnp.promote_types(dtype, result) != result for dtype in given):
        return f"from {given[0]} to {result}"
    if isinstance(options.get("precision"), lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return "with an algorithm for its precision"
    if name == "scatter" and options["update_jaxpr"] is not None:
        return "with a function, as in `.at[].apply`: use `.at[].set`"
    return None


def _refusal(equation: Any, *reason: str) -> Unsupported:
    return Unsupported(
        " ".join([f"There is no interval rule for the primitive `{equation.primitive.name}`", *reason]) + "."
    )


def _in_real_numbers(equation: Any) -> Rule:
    """A parameter that the rule doesn't know of may change the value, so it is refused."""
    name = equation.primitive.name
    if name in indexing.TAKES:
        return indexing.taking(equation)
    if name in indexing.SCATTERS:
        return indexing.scattering(equation)
    rule, given, result = RULES[name], equation.invars[0].aval.dtype, equation.outvars[0].aval.dtype
    if name == "convert_element_type" and given not in WHOLE and result.kind in "iu":
        rule = truncated
    options = {key: value for key, value in equation.params.items() if key not in IMMATERIAL and value is not None}
    try:
        inspect.signature(rule).bind(*equation.invars, **options)
    except TypeError:
        raise _refusal(equation, f"with the parameters {sorted(options)}") from None
    return functools.partial(rule, **options)


def _typed(x: Form, aval: Any, name: str) -> Form:
    if aval.dtype in WHOLE:
        x = wrapped(x, aval.dtype)
    elif aval.dtype in NARROW and name in ROUNDED_ONCE:
        x = forms.rounded(x, jnp.finfo(aval.dtype))
    return moves.broadcast(x, aval.shape)


def rule_for(equation: Any) -> Rule:
    """From a form for each operand, to a list of one for each result."""
    name = equation.primitive.name
    if not any(name in table for table in (RULES, indexing.TAKES, indexing.SCATTERS)):
        raise _refusal(equation)
    if obstacle := _obstacle(equation):
        raise _refusal(equation, obstacle)
    real = _in_real_numbers(equation)

    def rule(*operands: Form) -> list[Form]:
        found = real(*operands)
        results = [found] if isinstance(found, Form) else found
        return [_typed(x, one.aval, name) for x, one in zip(results, equation.outvars, strict=True)]

    return rule
