"""A jaxpr as one list of steps, with a numbered slot for each value. Slot 0 is the argument."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from pdajax._base.jaxprs import called_by


def _ndtr(x: jax.Array) -> jax.Array:
    return lax.erfc(-x / math.sqrt(2)) / 2


def _log_ndtr_slope(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """And `x` more than that."""
    slope = jnp.exp(-jnp.square(x) / 2) / (math.sqrt(2 * math.pi) * _ndtr(x))
    return slope, x + slope


# Newer versions of JAX compute these functions of theirs from the bits of a float, which intervals can't follow.
DEFINITIONS: dict[str, Callable[[jax.Array], Any]] = {
    "exp_neg_sq": lambda x: jnp.exp(-jnp.square(x)),  # in the derivative of `erf`
    "exp_neg_half_sq": lambda x: jnp.exp(-jnp.square(x) / 2),  # in that of `ndtr`
    "ndtr": _ndtr,
    "log_ndtr": lambda x: jnp.log(_ndtr(x)),
    "log_ndtr_grad_and_shift": _log_ndtr_slope,
}


class Step(NamedTuple):
    equation: Any
    inputs: list[int]  # slots
    outputs: list[int]


def _traced(function: Callable[..., Any], equation: Any) -> Any:
    return jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars))


def _definition(equation: Any, body: Any) -> Callable[[jax.Array], Any] | None:
    """If it is one of those, and `vmap` has moved none of its axes."""
    source = getattr(body, "jaxpr", body).debug_info
    name = source.func_name.lstrip("_")
    if name not in DEFINITIONS or not Path(source.func_filename or "").is_relative_to(jax.__path__[0]):
        return None
    text, shapes = str(body), {one.aval.shape for one in (*equation.invars, *equation.outvars)}
    is_entrywise = len(equation.invars) == len(shapes) == 1 and "transpose" not in text
    return DEFINITIONS[name] if is_entrywise and "bitcast_convert_type" in text else None


def _body(equation: Any) -> Any:
    """The jaxpr that it stands for, if it is a call. A custom derivative plays no part, so a wrong one does no harm."""
    primitive, options = equation.primitive, equation.params
    if primitive.name == "call_hi_primitive":
        return _traced(functools.partial(primitive.to_lojax, **options), equation)
    body = called_by(equation)
    definition = _definition(equation, body) if primitive.name == "custom_jvp_call" else None
    return body if definition is None else _traced(definition, equation)


def _value_of(literal: Any) -> np.ndarray:
    return np.asarray(literal.val, literal.aval.dtype)


class _Inliner:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.constants: dict[int, Any] = {}
        self.count = 1

    def slot(self, value: Any = None) -> int:
        if value is not None:
            self.constants[self.count] = value
        self.count += 1
        return self.count - 1

    def call(self, program: Any, arguments: list[int]) -> list[int]:
        jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
        slots = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(self.slot, constants), *arguments], strict=True))

        def read(variables: Any) -> list[int]:
            return [self.slot(_value_of(one)) if isinstance(one, Literal) else slots[one] for one in variables]

        for equation in jaxpr.eqns:
            if (body := _body(equation)) is not None:
                outputs = self.call(body, read(equation.invars))
            else:
                outputs = [self.slot() for _ in equation.outvars]
                self.steps.append(Step(equation, read(equation.invars), outputs))
            slots.update(zip(equation.outvars, outputs, strict=True))
        return read(jaxpr.outvars)


def _needed(steps: list[Step], results: list[int]) -> list[Step]:
    wanted, kept = set(results), []
    for step in reversed(steps):
        if wanted.intersection(step.outputs):
            kept.append(step)
            wanted.update(step.inputs)
    return kept[::-1]


def steps_of(traced: Any, known: list[Any]) -> tuple[list[Step], dict[int, Any], list[int]]:
    """The steps that depend on the argument; the other values, which JAX computes; and the slots of the results."""
    inliner = _Inliner()
    results = inliner.call(traced, [0, *map(inliner.slot, known)])
    steps, constants = [], inliner.constants
    for step in _needed(inliner.steps, results):
        equation = step.equation
        if constants.keys() >= set(step.inputs):
            found = equation.primitive.bind(*(constants[slot] for slot in step.inputs), **equation.params)
            constants.update(zip(step.outputs, jax.tree.leaves(found), strict=True))
            continue
        avals = dict(zip(step.outputs, (one.aval for one in equation.outvars), strict=True))
        constants |= {slot: np.zeros(aval.shape, aval.dtype) for slot, aval in avals.items() if 0 in aval.shape}
        if not constants.keys() >= set(step.outputs):
            steps.append(step)
    return steps, constants, results
