"""Primitives that take or put entries by index. JAX is run on the entries' own numbers, to see where each goes."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pdajax._bounds.intervals import forms
from pdajax._bounds.intervals.forms import Form, anything, chosen
from pdajax._bounds.intervals.moves import concatenate, reshape

# Which of each one's operands hold the entries. The others are indices.
TAKES = {
    "gather": slice(1),
    "dynamic_slice": slice(1),
    "dynamic_update_slice": slice(2),
    "pad": slice(None),
    "rev": slice(None),
    "tile": slice(None),
    "stack": slice(None),
    "unstack": slice(None),
}
# How each combines an entry with an update. Of several updates that set one entry, any may be the last.
SCATTERS: dict[str, Callable[[Form, Form], Form]] = {
    "scatter": forms.hull,
    "scatter-add": forms.add,
    "scatter-sub": lambda x, y: forms.add(x, forms.negative(y)),
    "scatter-mul": forms.multiply,
    "scatter-min": forms.minimum,
    "scatter-max": forms.maximum,
}
NOWHERE = -1  # as a place among the entries


class _Places:
    """Arrays of places among some entries, which `find` works out once for each value of the indices."""

    def __init__(self, find: Callable[..., list[np.ndarray]]) -> None:
        self.find = find
        self.known: dict[tuple[bytes, ...], list[np.ndarray]] = {}

    def _at(self, indices: list[np.ndarray]) -> list[np.ndarray]:
        key = tuple(index.tobytes() for index in indices)
        if key not in self.known:
            self.known[key] = self.find(*indices)
        return self.known[key]

    def __call__(self, indices: list[Form]) -> tuple[list[np.ndarray], np.ndarray]:
        """With a form's last two axes; and which boxes leave an index open."""
        boxes = max([x.lo.shape[-1] for x in indices], default=1)
        is_open = np.zeros(boxes, bool)
        for x in indices:
            is_open |= np.any(x.lo != x.hi, axis=tuple(range(x.lo.ndim - 1)))
        lows = [np.where(is_open, 0, x.lo[..., 0, :]) for x in indices]
        by_box = [self._at([low[..., box] for low in lows]) for box in range(boxes)]
        places = itertools.zip_longest(*by_box, fillvalue=NOWHERE)
        return [np.stack(np.broadcast_arrays(*each), axis=-1)[..., None, :] for each in places], is_open


def _taken(pool: Form, places: np.ndarray) -> Form:
    if places.shape[-1] == 1:
        return pool.moved(lambda a: a[places[..., 0, 0]])
    flat, shape = places.reshape(-1, *places.shape[-2:]), places.shape[:-2]
    return reshape(pool.moved(lambda a: np.take_along_axis(a, flat, axis=0)), shape)


def _unless_open(is_open: np.ndarray, x: Form) -> Form:
    """In a box that leaves an index open, the result has no bound."""
    return chosen(is_open, anything(), x) if is_open.any() else x


def taking(equation: Any) -> Callable[..., list[Form]]:
    avals, options = [one.aval for one in equation.invars], dict(equation.params)
    holders = avals[TAKES[equation.primitive.name]]
    fill = options.get("fill_value")
    if fill is not None:
        fill, options["fill_value"] = np.asarray(fill).astype(avals[0].dtype), float(NOWHERE)

    def find(*indices: np.ndarray) -> list[np.ndarray]:
        ends = np.cumsum([math.prod(aval.shape) for aval in holders])
        numbers = np.split(np.arange(ends[-1], dtype=float), ends[:-1])
        found = equation.primitive.bind(
            *(part.reshape(aval.shape) for part, aval in zip(numbers, holders, strict=True)),
            *(index.astype(aval.dtype) for index, aval in zip(indices, avals[len(holders) :], strict=True)),
            **options,
        )
        return [np.asarray(one).astype(int) for one in jax.tree.leaves(found)]

    def rule(*operands: Form) -> list[Form]:
        entries = [*operands[: len(holders)], *([] if fill is None else [forms.of_array(fill)])]
        pool = concatenate([reshape(x, (-1,)) for x in entries], 0)  # so the fill is at `NOWHERE`
        sources, is_open = places(list(operands[len(holders) :]))
        return [_unless_open(is_open, _taken(pool, one)) for one in sources]

    places = _Places(find)
    return rule


def scattering(equation: Any) -> Callable[..., Form]:
    name, (entries, indices, updates) = equation.primitive.name, (one.aval for one in equation.invars)
    mode = "clip" if equation.params["mode"] == lax.GatherScatterMode.CLIP else "drop"
    size = math.prod(entries.shape)

    def weighted_sum(values: Any, index: Any) -> Any:
        """Its slope in an update is the number of the entry that it goes to, from 1, or 0 if it is dropped."""
        added = lax.scatter_add(
            jnp.zeros(entries.shape), index, values, equation.params["dimension_numbers"], mode=mode
        )
        return jnp.ravel(added) @ jnp.arange(1.0, size + 1)

    def find(index: np.ndarray) -> list[np.ndarray]:
        """Each entry's first update, then each one's second, and so on."""
        targets = np.ravel(numbers(np.zeros(updates.shape), index.astype(indices.dtype))).astype(int) - 1
        left, rounds = np.flatnonzero(targets != NOWHERE), []
        while len(left):
            hit, firsts = np.unique(targets[left], return_index=True)
            sources = np.full(size, NOWHERE)
            sources[hit], left = left[firsts], np.delete(left, firsts)
            rounds.append(sources.reshape(entries.shape))
        return rounds

    def rule(x: Form, index: Form, values: Form) -> Form:
        pool, (rounds, is_open) = reshape(values, (-1,)), places([index])
        for count, sources in enumerate(rounds):
            update = _taken(pool, sources)
            x = chosen(sources == NOWHERE, x, update if name == "scatter" and count == 0 else SCATTERS[name](x, update))
        return _unless_open(is_open, x)

    numbers, places = jax.jit(jax.grad(weighted_sum)), _Places(find)
    return rule
