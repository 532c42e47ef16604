"""A choice among a few values. Such a leaf has no gradient, and changes only by hops from one value to another."""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from jax import Array
from jax.tree_util import register_dataclass
from scipy.spatial import KDTree

from pdajax._base.arrays import namespace, special
from pdajax._base.checks import require
from pdajax._geometry.domain import Domain, Transport, unchanged
from pdajax._geometry.rules import Axis, listing

MOST_COMPARED = 256  # rows, that each point is held against. A longer list, such as one of candidates, gets a tree


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Finite(Domain):
    """Each leaf is one of the rows of `values`. Each row has a volume of 1.

    Attributes:
        values: An array, or nested lists, whose rows are shaped as the leaf.
    """

    values: Any

    _discrete: ClassVar[bool] = True

    def _fitted(self, xp: Any, shape: tuple[int, ...], dtype: Any) -> Self:
        return type(self)(values=xp.asarray(self.values, dtype).reshape(len(self.values), -1))

    def _check(self, shape: tuple[int, ...]) -> None:
        found = np.shape(self.values)
        if 0 in found[:1]:
            raise ValueError("Finite's values are empty, which leaves a particle nowhere to be.")
        if not found or found[1:] != shape:
            raise ValueError(f"Finite's values must be rows of the leaf's shape, {shape}, but have shape {found}.")
        require(lambda v: abs(v) < np.inf, self.values, message=lambda row, _: f"Finite's row {row} is not finite.")

    def _shape(self, size: int) -> tuple[int, ...]:
        return np.shape(self.values)[1:]

    def _values(self) -> Array:
        return self.values

    @functools.cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.values)

    def _project(self, theta: Array) -> Array:
        if namespace((theta, self)) is np and len(self.values) > MOST_COMPARED:
            return self._chosen(self._tree.query(np.nan_to_num(theta), p=1)[1])
        return self._chosen(abs(theta[:, None] - self.values[None]).sum(axis=2).argmin(axis=1))

    def _chosen(self, rows: Array) -> Array:
        return namespace((rows, self)).asarray(self.values)[rows]

    def _inside(self, theta: Array) -> Array:
        return theta

    def _following(self, theta: Array) -> tuple[Array, Array]:
        return self._project(theta), namespace(theta).zeros_like(theta[:, 0])

    def _tangent(self, theta: Array, vector: Array) -> Array:
        return namespace(vector).zeros_like(vector)

    def _move(self, theta: Array, shift: Array) -> tuple[Array, Transport]:
        return theta, unchanged

    def _uniform(self, normal: Array) -> Array:
        count = len(self.values)
        return self._chosen((count * special(normal).ndtr(normal[:, 0])).clip(max=count - 1).astype(np.int32))

    def _dimension(self, size: int) -> int:
        return 0

    def _extent(self, size: int) -> Array:
        spread = self.values.std(axis=0, keepdims=True)
        return namespace(spread).where(spread > 0, spread, 1)

    def _axes(self, size: int, radius: float, count: int) -> list[Axis]:
        return [listing(len(self.values))]

    def _placed(self, coordinates: list[np.ndarray]) -> list[np.ndarray]:
        return list(np.asarray(self.values)[coordinates[0].astype(int)].T)

    def _cover(self, size: int) -> tuple[Any, Any]:
        return self.values, self.values
