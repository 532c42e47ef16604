"""Primitives that only rearrange entries, so that nothing is rounded."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from pdajax._intervals.forms import Form, chosen, of_interval
from pdajax._intervals.interval import Interval

# Which of each one's operands hold the entries. The others are indices.
TRACED = {
    "gather": slice(1),
    "dynamic_slice": slice(1),
    "dynamic_update_slice": slice(2),
    "scatter": slice(0, 3, 2),
    "pad": slice(None),
    "rev": slice(None),
    "tile": slice(None),
    "stack": slice(None),
    "unstack": slice(None),
}


def broadcast(x: Form, shape: tuple[int, ...]) -> Form:
    return x.moved(lambda a: np.broadcast_to(a, (*shape, *a.shape[-2:])))


def reshape(x: Form, shape: tuple[int, ...]) -> Form:
    return x.moved(lambda a: a.reshape(*shape, *a.shape[-2:]))


def transpose(x: Form, permutation: tuple[int, ...]) -> Form:
    return x.moved(lambda a: a.transpose(*permutation, -2, -1))


def concatenate(parts: list[Form], axis: int) -> Form:
    def joined(*arrays: np.ndarray) -> np.ndarray:
        last = np.broadcast_shapes(*(a.shape[-2:] for a in arrays))
        return np.concatenate([np.broadcast_to(a, (*a.shape[:-2], *last)) for a in arrays], axis)

    return Form(*map(joined, *parts))


def _broadcast_in_dim(x: Form, *, shape: tuple[int, ...], broadcast_dimensions: tuple[int, ...], **_: Any) -> Form:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return broadcast(reshape(x, tuple(sizes.get(axis, 1) for axis in range(len(shape)))), shape)


def _slice(x: Form, *, start_indices: Any, limit_indices: Any, strides: Any) -> Form:
    index = tuple(map(slice, start_indices, limit_indices, strides or [1] * len(start_indices)))
    return x.moved(lambda a: a[index])


def _split(x: Form, *, sizes: tuple[int, ...], axis: int) -> list[Form]:
    ends = itertools.pairwise(np.cumsum([0, *sizes]))
    return [x.moved(operator.itemgetter((slice(None),) * axis + (slice(*pair),))) for pair in ends]


MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "reshape": lambda x, *, new_sizes, dimensions, **_: reshape(
        transpose(x, dimensions) if dimensions else x, new_sizes
    ),
    "squeeze": lambda x, *, dimensions: x.moved(lambda a: a.squeeze(tuple(dimensions))),
    "transpose": transpose,
    "concatenate": lambda *parts, dimension: concatenate(list(parts), dimension),
    "slice": _slice,
    "split": _split,
}


class Tracing:
    """Any other such primitive is run by JAX on the entries' own numbers, to see where each goes."""

    def __init__(self, equation: Any) -> None:
        self.equation = equation
        self.known: dict[tuple[bytes, ...], list[np.ndarray]] = {}
        self.holders = list(range(len(equation.invars)))[TRACED[equation.primitive.name]]

    def _sources(self, operands: list[Form], indices: dict[int, np.ndarray]) -> list[np.ndarray]:
        """For each entry of each result, its place among all the operands' entries; or −1 for one out of range."""
        key = tuple(index.tobytes() for index in indices.values())
        if key not in self.known:
            ends = np.cumsum([np.prod(operands[place].shape, dtype=int) for place in self.holders])
            numbers = np.split(np.arange(ends[-1], dtype=float), ends[:-1])
            given = {place: n.reshape(operands[place].shape) for place, n in zip(self.holders, numbers, strict=True)}
            given |= {place: index.astype(self.equation.invars[place].aval.dtype) for place, index in indices.items()}
            options = self.equation.params | ({"fill_value": np.nan} if "fill_value" in self.equation.params else {})
            found = self.equation.primitive.bind(*(given[place] for place in sorted(given)), **options)
            self.known[key] = [np.nan_to_num(np.asarray(one), nan=-1).astype(int) for one in jax.tree.leaves(found)]
        return self.known[key]

    def __call__(self, *given: Form, **_: Any) -> list[Form]:
        """In a box that leaves an index open, the result has no bound."""
        operands = list(given)
        pool = concatenate([reshape(operands[place], (-1,)) for place in self.holders], 0)
        indices = {place: x for place, x in enumerate(operands) if place not in self.holders}
        boxes = max([x.lo.shape[-1] for x in indices.values()], default=1)
        lows = {place: np.broadcast_to(x.lo[..., 0, :], (*x.shape, boxes)) for place, x in indices.items()}
        is_open = sum(np.any(x.lo != x.hi, axis=tuple(range(x.lo.ndim - 1))) for x in indices.values()) > np.zeros(
            boxes
        )
        by_box = [
            self._sources(operands, {place: np.where(is_open[box], 0, low[..., box]) for place, low in lows.items()})
            for box in range(boxes)
        ]
        return [
            _taken(pool, np.stack(sources, axis=-1)[..., None, :], is_open) for sources in zip(*by_box, strict=True)
        ]


def _taken(pool: Form, sources: np.ndarray, is_open: np.ndarray) -> Form:
    if sources.shape[-1] == 1:
        found = pool.moved(lambda a: a[sources[..., 0, 0]])
    else:
        flat, shape = sources.reshape(-1, *sources.shape[-2:]), sources.shape[:-2]
        found = reshape(pool.moved(lambda a: np.take_along_axis(a, flat, axis=0)), shape)
    if not (is_lost := is_open | (sources < 0)).any():
        return found
    return chosen(is_lost, of_interval(Interval(np.full((1, 1), -np.inf), np.full((1, 1), np.inf))), found)
