"""A function of one vector, traced once and then evaluated on boxes."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from pdajax._bounds.intervals.equations import Unsupported, rule_for
from pdajax._bounds.intervals.forms import Form, of_array, of_boxes
from pdajax._bounds.intervals.steps import steps_of
from pdajax._bounds.intervals.strictness import strict_slots

__all__ = ["IntervalProgram", "Unsupported"]

ENTRIES = 2**15  # in a batch's widest value, so that a form stays in the cache
MOST_BOXES = 2048  # in a batch


class IntervalProgram:
    """Make it and call it under `jax.enable_x64()`.

    The bounds hold at the points where the first result has no NaN. In a box that may hold other points, all the
    entries of that result say that they may be NaN.

    Attributes:
        width: The entries in its widest value, for one box.
        work: Those in all of its values.
    """

    def __init__(self, function: Callable[..., Any], size: int, *known: Any) -> None:
        """It is `function(vector of this size, *known)`, which returns a tuple of arrays."""
        traced = jax.make_jaxpr(function)(np.zeros(size), *known)
        steps, constants, self._results = steps_of(traced, jax.tree.leaves(known))
        self._steps = [(step, rule_for(step.equation)) for step in steps]
        self._strict = strict_slots(steps, constants, self._results[0])
        self._last_uses = {slot: index for index, step in enumerate(steps) for slot in step.inputs}
        self._last_uses |= dict.fromkeys(self._results, -1)
        self._constants = {slot: of_array(np.asarray(constants[slot])) for slot in self._last_uses.keys() & constants}
        sizes = [size, *(math.prod(one.aval.shape) for step in steps for one in step.equation.outvars)]
        self.width, self.work = max(sizes), sum(sizes)

    def _on_batch(self, lower: np.ndarray, upper: np.ndarray) -> list[Form]:
        values, may_be_nan = self._constants | {0: of_boxes(lower, upper)}, np.zeros(len(lower), bool)
        for index, (step, rule) in enumerate(self._steps):
            for slot, x in zip(step.outputs, rule(*(values[slot] for slot in step.inputs)), strict=True):
                if slot in self._strict and x.nan.any():
                    may_be_nan |= x.nan.any(axis=tuple(range(x.nan.ndim - 1)))
                    x = x._replace(nan=x.is_empty)
                values[slot] = x
            for slot in {slot for slot in step.inputs if self._last_uses[slot] == index}:
                del values[slot]
        first, *others = (values[slot] for slot in self._results)
        shapes = [(lower.shape[1] if part == "slopes" else 1, len(lower)) for part in Form._fields]
        return [
            Form(*(np.broadcast_to(a, (*a.shape[:-2], *last)) for a, last in zip(x, shapes, strict=True)))
            for x in (first._replace(nan=first.nan | may_be_nan), *others)
        ]

    def __call__(self, lower: np.ndarray, upper: np.ndarray) -> Iterator[list[Form]]:
        """The results over the boxes with these corners, one batch of boxes after another."""
        count = min(max(ENTRIES // self.width, 1), MOST_BOXES)
        for first in range(0, len(lower), count):
            with np.errstate(all="ignore"):
                found = self._on_batch(lower[first : first + count], upper[first : first + count])
            yield found
