"""A function of one vector, traced once and then evaluated on boxes."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from pdajax._intervals import moves
from pdajax._intervals.forms import Form, constant, of_boxes, of_interval
from pdajax._intervals.interval import Interval
from pdajax._intervals.rules import LOGIC, RULES, Rule

# Each holds a jaxpr of its value. A custom derivative plays no part, so a wrong one can't spoil a bound.
CALLS = {
    "jit",
    "pjit",
    "closed_call",
    "core_call",
    "remat",
    "remat2",
    "checkpoint",
    "custom_jvp_call",
    "custom_vjp_call",
}
ENTRIES = 2**15  # in a batch's widest value, so that a form stays in the cache
MOST_BOXES = 2048  # in a batch


class Unsupported(NotImplementedError):
    """A primitive that has no rule."""


class _Step(NamedTuple):
    equation: Any
    inputs: list[int]  # slots
    outputs: list[int]


class _Inliner:
    """Lays nested programs end to end, with a numbered slot for each value. Slot 0 is the argument."""

    def __init__(self) -> None:
        self.steps: list[_Step] = []
        self.constants: dict[int, Form] = {}
        self.count = 1

    def _slot(self, value: Any = None) -> int:
        if value is not None:
            self.constants[self.count] = constant(np.asarray(value))
        self.count += 1
        return self.count - 1

    def call(self, program: Any, arguments: list[int]) -> list[int]:
        jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
        slots = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(self._slot, constants), *arguments], strict=True))

        def read(variables: Any) -> list[int]:
            return [self._slot(one.val) if isinstance(one, Literal) else slots[one] for one in variables]

        for equation in jaxpr.eqns:
            if equation.primitive.name in CALLS:
                outputs = self.call(
                    equation.params.get("jaxpr") or equation.params["call_jaxpr"], read(equation.invars)
                )
            else:
                outputs = [self._slot() for _ in equation.outvars]
                self.steps.append(_Step(equation, read(equation.invars), outputs))
            slots.update(zip(equation.outvars, outputs, strict=True))
        return read(jaxpr.outvars)


def _needed(steps: list[_Step], results: list[int]) -> list[_Step]:
    wanted, kept = set(results), []
    for step in reversed(steps):
        if wanted.intersection(step.outputs):
            kept.append(step)
            wanted.update(step.inputs)
    return kept[::-1]


def _is_whole(variable: Any) -> bool:
    return variable.aval.dtype in (np.bool_, *(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)))


def _rule(equation: Any) -> Rule:
    name, first = equation.primitive.name, equation.outvars[0]
    if any(variable.aval.dtype in (np.complex64, np.complex128) for variable in equation.outvars):
        raise Unsupported(f"There is no interval rule for the primitive `{name}` on complex numbers.")
    if name in moves.TRACED:
        return moves.Tracing(equation)
    is_bitwise = (name in LOGIC and first.aval.dtype != np.bool_) or (name == "div" and _is_whole(first))
    if name not in RULES or is_bitwise:
        raise Unsupported(f"There is no interval rule for the primitive `{name}`{' on integers' * is_bitwise}.")
    return RULES[name]


def _results(equation: Any, rule: Rule, operands: list[Form]) -> Iterator[Form]:
    found = rule(*operands, **equation.params)
    for variable, form in zip(equation.outvars, [found] if isinstance(found, Form) else found, strict=True):
        form = of_interval(Interval(np.ceil(form.lo), np.floor(form.hi))) if _is_whole(variable) else form
        yield moves.broadcast(form, variable.aval.shape)


def _folded(equation: Any, operands: list[Form]) -> list[Form]:
    """For what doesn't depend on the argument. JAX computes whole numbers exactly, so they need no rule."""
    is_exact = equation.primitive.name == "iota" or all(map(_is_whole, [*equation.invars, *equation.outvars]))
    if not (is_exact and all(x.is_constant for x in operands)):
        return list(_results(equation, _rule(equation), operands))
    given = [x.lo[..., 0, 0].astype(variable.aval.dtype) for x, variable in zip(operands, equation.invars, strict=True)]
    return [constant(np.asarray(one)) for one in jax.tree.leaves(equation.primitive.bind(*given, **equation.params))]


class Program:
    """Make it and call it under `jax.enable_x64()`.

    Attributes:
        width: The entries in its widest value, for one box.
        work: Those in all of its values.
    """

    def __init__(self, function: Callable[..., Any], size: int, *known: Any) -> None:
        """It is `function(vector of this size, *known)`, which returns a tuple of arrays."""
        traced, inliner = jax.make_jaxpr(function)(np.zeros(size), *known), _Inliner()
        self._results = inliner.call(traced, [0, *map(inliner._slot, jax.tree.leaves(known))])
        self._constants, self._steps = inliner.constants, []
        for step in _needed(inliner.steps, self._results):
            if self._constants.keys() >= set(step.inputs):
                with np.errstate(all="ignore"):
                    found = _folded(step.equation, [self._constants[slot] for slot in step.inputs])
                self._constants.update(zip(step.outputs, found, strict=True))
            else:
                self._steps.append((step, _rule(step.equation)))
        self._last_uses = {slot: index for index, (step, _) in enumerate(self._steps) for slot in step.inputs}
        self._last_uses |= dict.fromkeys(self._results, -1)
        sizes = [size, *(math.prod(one.aval.shape) for step, _ in self._steps for one in step.equation.outvars)]
        self.width, self.work = max(sizes), sum(sizes)

    def _on_batch(self, lower: np.ndarray, upper: np.ndarray) -> list[Form]:
        values = self._constants | {0: of_boxes(lower, upper)}
        for index, (step, rule) in enumerate(self._steps):
            found = _results(step.equation, rule, [values[slot] for slot in step.inputs])
            values.update(zip(step.outputs, list(found), strict=True))
            for slot in {slot for slot in step.inputs if self._last_uses[slot] == index}:
                del values[slot]
        shapes = [(lower.shape[1] if part == "slopes" else 1, len(lower)) for part in Form._fields]
        return [
            Form(*(np.broadcast_to(a, (*a.shape[:-2], *last)) for a, last in zip(values[slot], shapes, strict=True)))
            for slot in self._results
        ]

    def __call__(self, lower: np.ndarray, upper: np.ndarray) -> Iterator[list[Form]]:
        """The results over the boxes with these corners, one batch of boxes after another."""
        count = min(max(ENTRIES // self.width, 1), MOST_BOXES)
        for first in range(0, len(lower), count):
            with np.errstate(all="ignore"):
                found = self._on_batch(lower[first : first + count], upper[first : first + count])
            yield found
