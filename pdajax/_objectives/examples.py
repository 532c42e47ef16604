"""An objective that is a mean loss over finitely many examples, and so has a dual.

    risk = mean ℓ(zᵢ),        zᵢ = E h(θ, xᵢ)

A *dual* has one entry `gᵢ` for each prediction, and defines the potential `V_g(θ) = mean gᵢ·h(θ, xᵢ) + λ₁·r(θ)`.
With the *slopes* `ℓ′(z)` for a dual, that is the first variation.
"""

import abc
import copy
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from pdajax._objectives.batches import random_rows
from pdajax._objectives.objective import Field, Objective, Potential
from pdajax._objectives.tiles import map_tiles, scan_tiles, sum_tiles
from pdajax._trees import PyTree, length, per_row, row_sums, take


class Examples(Objective):
    """
    Attributes:
        x: The inputs.
        y: The targets, or `None`.
        shares: The examples' weights, with a mean of 1 over all the data; or `None` if they are equal.
        rows: Where these examples stand in the data: an array, `...` for all of them, or `None` in a stream.
    """

    x: PyTree
    y: PyTree = None
    shares: Array | None = None
    rows: Any = ...

    @abc.abstractmethod
    def outputs(self, theta: Array, weights: Array | None = None) -> Array:
        """The predictions `z`."""

    @abc.abstractmethod
    def losses(self, z: Array) -> Array:
        """`ℓ(zᵢ)` for each example."""

    @abc.abstractmethod
    def slopes(self, z: Array) -> Array:
        """The dual that these predictions ask for."""

    @abc.abstractmethod
    def rates(self, dual: Array, z: Array) -> Array:
        """How `E V_g` changes with each prediction. For the slopes, that is how the loss does."""

    @abc.abstractmethod
    def bend(self, z: Array) -> Callable[[Array], Array]:
        """The map `v ↦ ℓ″(zᵢ)·vᵢ`."""

    @abc.abstractmethod
    def features(self, theta: Array, z: Array) -> Array:
        """How `z` changes as mass is added at each row of `theta`. It holds every pair, so it is for one tile."""

    @abc.abstractmethod
    def tile_rows(self, theta: Array, *, features: bool = False) -> int:
        """How many examples fit in a tile with these particles, for sums over them or for their `features`."""

    @abc.abstractmethod
    def _pull_back(self, theta: Array, weights: Array | None, dual_of: Callable[[Array], Array], shares: Array) -> Any:
        """For one tile: `Σᵢ sharesᵢ·gᵢ·h(θ, xᵢ)` and its gradient for each particle, with `g = dual_of(z)`; and `z`."""

    @abc.abstractmethod
    def first_dual(self, z: Array) -> Array:
        """The dual that an average starts from."""

    @abc.abstractmethod
    def average_in(self, dual: Array, slopes: Array, rows: Any, weight: Array) -> Array:
        """`g ← g + weight·(ℓ′ − g)`, on average, given the slopes on a batch's `rows`."""

    @abc.abstractmethod
    def slack(self, z: Array) -> Array:
        """How far the risk would fall if each prediction could move freely, a moderate way.

        It stands for the size of the risk, and unlike the risk it doesn't change with a constant in the loss.
        """

    @property
    def count(self) -> int:
        return length(self.x)

    def over(self, x: PyTree, y: PyTree = None, shares: Array | None = None, rows: Any = None) -> Self:
        """The same objective on other examples."""
        other = copy.copy(self)
        other.x, other.y, other.shares, other.rows = x, y, shares, rows
        return other

    def take(self, rows: Array | slice) -> Self:
        x, y, shares = take((self.x, self.y, self.shares), rows)
        return self.over(x, y, shares, rows)

    def draw(self, size: int | None, key: Array) -> Self:
        return self if size is None or size >= self.count else self.take(random_rows(key, self.count, size))

    def sample(self, size: int, key: Array) -> Self:
        return self.draw(size, key)

    def weighted(self, values: Array) -> Array:
        """Each example's values times its share."""
        return values if self.shares is None else per_row(self.shares, values) * values

    def mean(self, values: Array) -> Array:
        """The weighted mean over examples, of the sum over a vector's entries."""
        return self.weighted(row_sums(values)).mean()

    def map_tiles(self, function: Callable[[Self, PyTree], PyTree], extra: PyTree, most: int) -> PyTree:
        """Join `function(objective on a tile, extra on that tile)` over tiles of at most `most` examples."""
        examples = self.x, self.y, self.shares
        return map_tiles(lambda tile: function(self.over(*tile[0]), tile[1]), (examples, extra), most)

    def mean_features(self, theta: Array, z: Array) -> Array:
        """The mean of `features` over the particles, for one tile."""
        return self.features(theta, z).mean(axis=0)

    def _sweep(self, theta: Array, weights: Array | None, dual: Array | None) -> tuple[Array, Array, Array]:
        """`V_g`, `∇V_g` and `z` in one pass, with `g` the particles' own slopes unless it is given.

        The compiler drops whatever goes unused, so with a given dual nothing need be summed over particles.
        """

        def term(rows: PyTree, fresh: Array) -> Any:
            tile, g = self.over(*rows[0]), rows[1]
            shares = tile.weighted(fresh.astype(theta.dtype) / self.count)
            return tile._pull_back(theta, weights, tile.slopes if g is None else lambda _: g, shares)

        zero = jnp.zeros_like(theta[:, 0]), jnp.zeros_like(theta)
        total, z = scan_tiles(term, ((self.x, self.y, self.shares), dual), self.tile_rows(theta), zero)
        return *self.regularized(theta, *total), z

    def potential(self, dual: Array) -> Potential:
        """`V_g`, in which particles don't interact."""
        return lambda points: self._sweep(points, None, dual)[:2]

    def field(self, theta: Array, weights: Array | None = None) -> Field:
        value, gradient, z = self._sweep(theta, weights, None)
        return Field(value, gradient, self.mean(self.losses(z)), z)

    def measure(self, theta: Array, weights: Array | None = None) -> tuple[Array, Array]:
        z = self.outputs(theta, weights)
        return self.mean(self.losses(z)), z

    def first_variation(self, theta: Array, weights: Array | None = None) -> Potential:
        return self.potential(self.slopes(self.outputs(theta, weights)))

    def feature_columns(self, points: Array, z: Array) -> Array:
        """The `features` of a few points on every example, with the points on the last axis."""

        def by_example(tile: Examples, z: Array) -> Array:
            return jnp.moveaxis(tile.features(points, z), 0, -1)

        return self.map_tiles(by_example, z, self.tile_rows(points, features=True))

    def second_variation(self, points: Array, outputs: Array) -> Array:
        def term(rows: PyTree, fresh: Array) -> Array:
            tile, z = self.over(*rows[0]), rows[1]
            h = tile.features(points, z)
            shares = per_row(tile.weighted(fresh.astype(h.dtype) / self.count), z)
            bent = shares[None] * jax.vmap(tile.bend(z))(h)
            return h.reshape(len(points), -1) @ bent.reshape(len(points), -1).T

        rows, zero = ((self.x, self.y, self.shares), outputs), jnp.zeros((len(points),) * 2, points.dtype)
        return sum_tiles(term, rows, self.tile_rows(points, features=True), zero)

    def scale(self, theta: Array, outputs: Array, weights: Array | None = None) -> Array:
        return self.slack(outputs) + self.penalty_excess(theta, weights) + self.heat
