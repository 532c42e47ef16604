"""One source for NumPy and JAX. Each function takes the namespace `xp`, which is `numpy` on the host.

Compiling costs some 10 ms for each kernel, however small, so bookkeeping runs in NumPy unless it is being traced. There
a loop is Python's, and an array may change its length. Under a trace it can't, so what the host would drop stays, and
the caller must give it no effect.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import lax
from threadpoolctl import ThreadpoolController

from pdajax._base.trees import PyTree, length, only_if, per_row, select, take
from pdajax._base.trees import namespace as namespace

T = TypeVar("T")
Array = Any  # NumPy's or JAX's


@functools.cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


@contextlib.contextmanager
def like_jax() -> Iterator[None]:
    """NumPy then warns of no NaN, and LAPACK gets one thread.

    Its others spin as they wait, which made small solves 50 times slower on a busy CPU.
    """
    with np.errstate(all="ignore"), _thread_pools().limit(limits=1):
        yield


def special(array: Any) -> Any:
    """The special functions that suit it."""
    return scipy.special if namespace(array) is np else jax.scipy.special


def while_loop(xp: Any, goes_on: Callable[[T], Any], step: Callable[[T], T], state: T) -> T:
    if xp is not np:
        return lax.while_loop(goes_on, step, state)
    while goes_on(state):
        state = step(state)
    return state


def fori_loop(xp: Any, count: int, step: Callable[[Any, T], T], state: T) -> T:
    if xp is not np:
        return lax.fori_loop(0, count, step, state)
    for index in range(count):
        state = step(np.int32(index), state)
    return state


def scan(xp: Any, step: Callable[[T, Any], tuple[T, Any]], state: T, rows: PyTree, *, reverse: bool = False) -> Any:
    if xp is not np:
        return lax.scan(step, state, rows, reverse=reverse)
    order, results, (leaves, structure) = slice(None, None, -1 if reverse else 1), [], jax.tree.flatten(rows)
    for row in zip(*(leaf[order] for leaf in leaves), strict=True):
        state, result = step(state, jax.tree.unflatten(structure, row))
        results.append(result)
    return state, jax.tree.map(lambda *each: np.array(each), *results[order])


def branch(xp: Any, is_first: Any, first: Callable[[], T], second: Callable[[], T]) -> T:
    if xp is not np:
        return lax.cond(is_first, first, second)
    return first() if is_first else second()


def when(xp: Any, wanted: Any, change: Callable[[T], T], value: T) -> T:
    """`change(value)` or `value`."""
    if xp is not np:
        return only_if(wanted, change, value)
    return change(value) if wanted else value


def either(xp: Any, is_first: Any, first: T, second: T) -> T:
    if xp is not np:
        return select(is_first, first, second)
    return first if is_first else second


def by_row(xp: Any, is_first: Any, first: T, second: T) -> T:
    """`either`, for each row of each leaf."""
    return jax.tree.map(lambda a, b: xp.where(per_row(is_first, a), a, b), first, second)


def wanted_rows(xp: Any, is_wanted: Any) -> Any:
    """Their numbers. Under a trace, every row's."""
    return np.flatnonzero(is_wanted) if xp is np else np.arange(len(is_wanted))


def lowest_rows(xp: Any, values: Any, count: int) -> Any:
    """The numbers of at most so many rows, lowest first. On the host, those at +∞ are left out."""
    rows = xp.argsort(values, stable=True)[:count]
    return rows[values[rows] < np.inf] if xp is np else rows


def with_rows(xp: Any, array: Any, rows: Any, values: Any) -> Any:
    if xp is not np:
        return jnp.asarray(array).at[rows].set(values)
    array = array.copy()
    array[rows] = values
    return array


def in_batches(xp: Any, call: Callable[[PyTree], PyTree], rows: PyTree, size: int) -> PyTree:
    """`call(rows)`. On the host it gets `size` rows at a time, so that it compiles for only one number of them."""
    if xp is not np:
        return call(rows)
    if (count := length(rows)) == size:
        return call(rows)
    rows = rows if count else jax.tree.map(lambda leaf: np.zeros((1, *leaf.shape[1:]), leaf.dtype), rows)
    parts = [call(take(rows, np.arange(first, first + size) % length(rows))) for first in range(0, length(rows), size)]
    return jax.tree.map(lambda *pieces: (np.concatenate(pieces) if pieces[1:] else pieces[0])[:count], *parts)
