"""Primitives that only rearrange entries, so that nothing is rounded."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from pdajax._bounds.intervals.forms import Form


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


def _broadcast_in_dim(x: Form, *, shape: tuple[int, ...], broadcast_dimensions: tuple[int, ...]) -> Form:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    x = transpose(x, tuple(np.argsort(broadcast_dimensions)))
    return broadcast(reshape(x, tuple(sizes.get(axis, 1) for axis in range(len(shape)))), shape)


def _slice(x: Form, *, start_indices: Any, limit_indices: Any, strides: Any = None) -> Form:
    index = tuple(map(slice, start_indices, limit_indices, strides or [1] * len(start_indices)))
    return x.moved(lambda a: a[index])


def _split(x: Form, *, sizes: tuple[int, ...], axis: int) -> list[Form]:
    ends = itertools.pairwise(np.cumsum([0, *sizes]))
    return [x.moved(operator.itemgetter((slice(None),) * axis + (slice(*pair),))) for pair in ends]


MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "reshape": lambda x, *, new_sizes, dimensions=None: reshape(
        transpose(x, dimensions) if dimensions else x, new_sizes
    ),
    "squeeze": lambda x, *, dimensions: x.moved(lambda a: a.squeeze(tuple(dimensions))),
    "transpose": transpose,
    "concatenate": lambda *parts, dimension: concatenate(list(parts), dimension),
    "slice": _slice,
    "split": _split,
}
