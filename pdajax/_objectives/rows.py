"""The examples of an objective that is a mean over them, and choosing a batch."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from pdajax._base.random import integers_below
from pdajax._base.trees import PyTree


class Rows(NamedTuple):
    """
    Attributes:
        x: The inputs, for the features.
        y: The targets, for the outer function; or `None`.
        shares: The examples' weights, with a mean of 1 over all the data; or `None` if they are equal.
    """

    x: PyTree
    y: PyTree = None
    shares: Any = None


def random_rows(key: Array, n: int, size: int) -> Array:
    """`size` distinct rows of `n`, each equally likely: one from each of `size` strata, turned at random.

    The strata span all the rows, so sorted data give a fair batch. A permutation would cost O(n) a step.
    """
    edges = (np.arange(size + 1, dtype=np.int64) * n // size).astype(np.int32)
    draws = integers_below(key, np.append(np.diff(edges), n))
    within, turn = draws[:-1], draws[-1]
    return (within + edges[:-1] + turn) % n
