"""A family's likelihood or a user's own, as a posterior needs it: at any points, and near each row's peak.

Points are flat here: each has its numbers on a last axis.
"""

import functools
from dataclasses import dataclass, fields
from typing import Any

import jax
import numpy as np
from jax import Array

from pdajax._base.arrays import in_batches
from pdajax._base.compile import compiled
from pdajax._base.trees import PyTree, flatten, length, take, unflatten
from pdajax._exchange.descent import Expansion, absolute_curvatures, descended
from pdajax._exchange.region import column_lengths, region_of
from pdajax._geometry.space import Space, prepare_domain
from pdajax._objectives.prepare_examples import prepare_inputs
from pdajax._priors.families import Family, Normal

BLOCK, BLOCKS = 64, 512  # points for one row, and such blocks in one call: no other shape compiles
PROBES = 4.0 ** np.arange(-20, 12)  # lengths, at which the fall from a peak is measured
TILE = 2**18  # numbers in the arrays for a run of rows, which then stay in the cache


@compiled
def _logs(function: Any, like: PyTree, points: Array, rows: PyTree) -> Array:
    return jax.vmap(lambda block, row: jax.vmap(function, (0, None))(unflatten(block, like), row))(points, rows)


@compiled
def _misfits(function: Any, like: PyTree, domain: PyTree, points: Array, rows: PyTree) -> Expansion:
    def misfit(point: Array, row: PyTree) -> Array:
        return -function(take(unflatten(Space(domain, like).retracted(point[None]), like), 0), row)

    return Expansion(*jax.vmap(jax.value_and_grad(misfit))(points, rows), jax.vmap(jax.hessian(misfit))(points, rows))


def runs(rows: PyTree, width: int) -> list[slice]:
    """Of rows that each need so many numbers."""
    size = max(TILE // width, 1)
    return [slice(first, first + size) for first in range(0, length(rows), size)]


@dataclass(frozen=True, eq=False)
class Likelihood:
    """Use it `on_host`.

    Attributes:
        function: Of a value and a row.
        domain: Where any prior may have mass.
        atoms: Of the most likely prior, with their `masses`.
        family: If the function is one's.
    """

    function: Any
    domain: PyTree
    atoms: PyTree
    masses: np.ndarray
    family: Family | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @functools.cached_property
    def _domain(self) -> PyTree:
        return jax.device_get(prepare_domain(self.domain, self.atoms)[0])

    @functools.cached_property
    def space(self) -> Space:
        return Space(self._domain, self.atoms)

    @property
    def is_normal(self) -> bool:
        return type(self.family) is Normal

    def _prepared(self, rows: PyTree) -> tuple[Any, PyTree, PyTree]:
        like = take(self.atoms, slice(1))
        if self.family is not None:
            return jax.tree_util.Partial(self.function), like, rows
        function, rows, _ = prepare_inputs(self.function, like, rows, "log_likelihood", "data")
        return function, like, rows

    def logs(self, points: np.ndarray, rows: PyTree) -> np.ndarray:
        """At points shaped rows × points × numbers, or the same ones for every row. NaN counts as impossible."""
        (function, like, rows), count, (size, width) = self._prepared(rows), length(rows), points.shape[-2:]
        blocks = -(-size // BLOCK)
        points = np.broadcast_to(points, (count, size, width))[:, np.arange(blocks * BLOCK) % size]
        pairs = points.reshape(-1, BLOCK, width), take(rows, np.arange(count).repeat(blocks))
        logs = in_batches(np, lambda pair: np.asarray(_logs(function, like, *pair), float), pairs, BLOCKS)
        return np.nan_to_num(logs.reshape(count, -1)[:, :size], nan=-np.inf, posinf=-np.inf, neginf=-np.inf)

    def at_atoms(self, rows: PyTree) -> np.ndarray:
        atoms = flatten(self.atoms)
        return np.concatenate([self.logs(atoms, take(rows, run)) for run in runs(rows, atoms.size)])

    def laplace(self, rows: PyTree) -> tuple[np.ndarray, np.ndarray]:
        """For each row, the mean and the covariance of a normal curve that is like its likelihood."""
        if self.family is not None:
            return self.family.laplace(rows)
        (function, like, prepared), atoms, count = self._prepared(rows), flatten(self.atoms), length(rows)
        region = region_of(self.space, column_lengths(self.space, atoms, self.masses))

        def misfit(points: np.ndarray, index: np.ndarray) -> Expansion:
            def call(pair: Any) -> Expansion:
                return jax.device_get(_misfits(function, like, self._domain, *pair))

            return in_batches(np, call, (points, take(prepared, index)), BLOCKS)

        starts = atoms[self.at_atoms(rows).argmax(axis=1)]
        peaks, lows, _ = descended(np, region, misfit, starts, np.ones(count), np.float64(1e-8))
        lengths = np.broadcast_to(region.lengths, peaks.shape)
        axes = lengths[:, :, None] * absolute_curvatures(np, misfit(peaks, np.arange(count)).hessian, lengths)[1]
        widths = [self._width(rows, peaks, lows, axis) for axis in np.moveaxis(axes, 2, 0)]
        roots = axes * np.stack(widths, axis=1)[:, None]
        return peaks, roots @ roots.mT

    def _width(self, rows: PyTree, peaks: np.ndarray, lows: np.ndarray, axis: np.ndarray) -> np.ndarray:
        """In units of the axis. It is measured, as the curvature says nothing at a wall or a kink."""
        probes = peaks[:, None] + np.r_[PROBES, -PROBES][:, None] * axis[:, None]
        logs = self.logs(self.space.project(probes.reshape(-1, peaks.shape[1])).reshape(probes.shape), rows)
        falls = -lows[:, None] - logs.reshape(len(peaks), 2, -1).min(axis=1)
        widths = PROBES / np.sqrt(2 * falls.clip(1 / 4, 8))  # a parabola's fall lies in that range at some probe
        return np.where((falls > 1 / 4).any(axis=1), widths[np.arange(len(peaks)), (falls > 1 / 4).argmax(axis=1)], 4.0)
