"""What a prior of a few atoms says of each row."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array
from scipy.special import softmax

from pdajax._base.compile import compiled, float64_on_cpu
from pdajax._base.tables import columns_of, table
from pdajax._base.trees import PyTree, flatten, length, take, unflatten
from pdajax._objectives.prepare_examples import prepare_inputs
from pdajax._objectives.tiles import TILE_ENTRIES, on_pairs
from pdajax._priors.binning import padded

ZERO = 1e-7  # of the atoms' range: they are known no better, so one that is nearer to 0 has no sign


@compiled
def _logs(log_likelihood: Any, atoms: PyTree, rows: PyTree) -> Array:
    return on_pairs(log_likelihood, atoms, rows).T


@dataclass(frozen=True, repr=False, eq=False)
class Posterior:
    """Each figure has a row for each row of the data, shaped as an atom is."""

    _log_likelihood: Any
    _rows: PyTree
    _atoms: PyTree
    _weights: np.ndarray

    def _chances(self, first: int, count: int) -> np.ndarray:
        rows = take(self._rows, slice(first, first + count))
        function, rows, _ = prepare_inputs(self._log_likelihood, self._atoms, rows, "log_likelihood", "data")
        with np.errstate(invalid="ignore"):
            logs = np.asarray(_logs(function, self._atoms, padded(rows)))[: length(rows)]
            chances = softmax(logs + np.log(self._weights), axis=1)
        if (is_impossible := np.isnan(chances).any(axis=1)).any():
            raise ValueError(f"Row {first + is_impossible.argmax()} is impossible under every atom of the prior.")
        return chances

    def _each(self, figure: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> PyTree:
        """`figure(chances, one number of each atom)`, a run of rows at a time."""
        with float64_on_cpu():
            numbers, count = np.asarray(flatten(self._atoms)).T, max(TILE_ENTRIES // len(self._weights), 1)
            runs = (self._chances(first, count) for first in range(0, length(self._rows), count))
            found = np.concatenate([np.stack([figure(run, values) for values in numbers], axis=1) for run in runs])
            return jax.device_get(unflatten(jax.device_put(found), self._atoms))

    @functools.cached_property
    def mean(self) -> PyTree:
        """The shrunken estimate."""
        return self._each(np.matmul)

    @functools.cached_property
    def std(self) -> PyTree:
        """The standard deviation."""
        return self._each(lambda chances, x: np.sqrt(np.sum(chances * (x - (chances @ x)[:, None]) ** 2, axis=1)))

    @functools.cached_property
    def false_sign_rate(self) -> PyTree:
        """The chance that the likelier sign is wrong. An atom at 0 counts against both."""

        def rate(chances: np.ndarray, x: np.ndarray) -> np.ndarray:
            return np.minimum(chances @ (x >= -ZERO * np.ptp(x)), chances @ (x <= ZERO * np.ptp(x)))

        return self._each(rate)

    def interval(self, level: float = 0.95) -> tuple[PyTree, PyTree]:
        """The lower and the upper ends, each with at most half of `1 − level` beyond it. Both are atoms."""
        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, such as 0.95; got {level}.")

        def end(sign: int, chances: np.ndarray, x: np.ndarray) -> np.ndarray:
            order = np.argsort(sign * x)
            return x[order][np.argmax(chances[:, order].cumsum(axis=1) > (1 - level) / 2, axis=1)]

        return self._each(functools.partial(end, 1)), self._each(functools.partial(end, -1))

    def __repr__(self) -> str:
        *columns, last = (columns_of({"mean": self.mean, "std": self.std}, "")).items()
        return table("Posterior", dict(columns), last)
