"""The examples of an objective that is a mean over them, and choosing a batch."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from pdajax._base.random import integers_below
from pdajax._base.trees import PyTree

GOLDEN_SECTION = (5**0.5 - 1) / 2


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
    draws = integers_below(key, np.append(np.diff(edges), np.int64(n)))
    within, turn = draws[:-1], draws[-1]
    return (within + edges[:-1] + turn) % n


def rows_in_turn(key: Array, n: int, size: int, k: Array) -> Array:
    """Batch `k` of a cycle that meets each of `n` rows once, so that the batches' errors cancel over every pass.

    It goes round in strides of about the golden section, which spreads each batch evenly over sorted data.
    """
    stride = next(s for s in itertools.count(int(GOLDEN_SECTION * n)) if math.gcd(s, n) == 1)
    first = integers_below(key, np.array([n]))
    for bit in range(31):  # k·size·stride mod n, whose product would overflow
        first = (first + (k >> bit & 1) * ((size * stride << bit) % n)) % n
    return (first + (np.arange(size, dtype=np.int64) * stride % n).astype(np.int32)) % n
