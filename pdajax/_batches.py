"""Drawing the examples that one step sees."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pdajax._problem import Problem, is_stream
from pdajax._trees import PyTree, length, take


class Batch(NamedTuple):
    x: PyTree
    y: PyTree
    rows: Any  # their positions in the data: an array, `...` for all of them, or None for a stream


def random_rows(key: Array, n: int, size: int) -> Array:
    """`size` distinct rows, each row equally likely: one from each of `size` strata, turned at random.

    A permutation would cost O(n) a step.
    """
    stride = n // size
    turn, within = jax.random.split(key)
    rows = stride * jnp.arange(size) + jax.random.randint(within, (size,), 0, stride)
    return (rows + jax.random.randint(turn, (), 0, n)) % n


def draw_batch(problem: Problem, size: int | None, key: Array) -> Batch:
    """`size` examples; for `None`, all the data or the stream's own batch size."""
    if is_stream(problem):
        x, y = problem.data.sample(key, size or problem.data.batch_size)
        return Batch(x, y, None)
    x, y = problem.data
    if size is None or size >= length(x):
        return Batch(x, y, ...)
    rows = random_rows(key, length(x), size)
    return Batch(take(x, rows), take(y, rows), rows)
