"""An objective that has a dual: `risk = F(∫φ dq)`, a convex function of the mean of one particle's features.

Here `F` is a mean over rows, `mean ℓ(zᵢ)` with `zᵢ = E φᵢ(θ)`. Any other `F` is one row. A *dual* has an entry `gᵢ`
for each prediction, and defines the potential `V_g(θ) = mean gᵢ·φᵢ(θ) + λ₁·r(θ)`. With the *slopes* `ℓ′(z)` for a
dual, that is the first variation. This class pairs the two parts, and takes them through the rows a tile at a time.
"""

import copy
from collections.abc import Callable
from typing import Any, Self

import chex
import jax
import jax.numpy as jnp
from jax import Array

from pdajax._base.random import Purpose, fixed_key, normal_like
from pdajax._base.trees import PyTree, length, per_row, take
from pdajax._objectives.features import Features, Shifted
from pdajax._objectives.objective import Field, Objective, Potential
from pdajax._objectives.outer import Outer
from pdajax._objectives.rows import Rows, random_rows, rows_in_turn
from pdajax._objectives.scale import cost_of_shrinking
from pdajax._objectives.statement import Statement
from pdajax._objectives.tiles import map_tiles, scan_tiles, sum_tiles

SPREAD = 32  # particles, whose features show which way from a prediction the loss's domain lies


class Composite(Objective):
    """
    Attributes:
        x: The inputs.
        rows: Where these examples stand in the data: an array, `...` for all of them, or `None` in a stream.
    """

    rows: Any = ...

    def __init__(self, problem: Statement, like: PyTree, features: Features, x: PyTree, outer: Outer) -> None:
        super().__init__(problem, like)
        self.features, self.x, self.outer = features, x, outer

    @property
    def count(self) -> int:
        return length(self.x)

    @property
    def data(self) -> Rows:
        return Rows(self.x, self.outer.y, self.outer.shares)

    def over(self, data: Rows, rows: Any = None) -> Self:
        """The same objective on other examples."""
        other = copy.copy(self)
        other.x, other.outer, other.rows = data.x, self.outer.over(data.y, data.shares), rows
        return other

    def take(self, rows: Array | slice) -> Self:
        return self.over(take(self.data, rows), rows)

    def draw(self, size: int | None, key: Array) -> Self:
        return self if size is None or size >= self.count else self.take(random_rows(key, self.count, size))

    def in_turn(self, size: Any, k: Array, key: Array) -> Self:
        """Batch `k` of a sequence, which `key` fixes, and which repeats examples as seldom as it can."""
        return self.take(rows_in_turn(key, self.count, size, k))

    def shifted(self, shifts: Array) -> Self:
        """If it is additive, with these added to its predictions."""
        other = copy.copy(self)
        other.features, other.x = Shifted(self.features), (self.x, shifts)
        return other

    def outputs(self, theta: Array, weights: Array | None = None) -> Array:
        return self.features.outputs(self.shaped(theta), self.x, weights)

    def changes(self, theta: Array, z: Array) -> Array:
        """How `z` changes as mass is added at each row of `theta`. It holds every pair, so it is for one tile."""
        return self.features.changes(self.shaped(theta), self.x, z)

    def mean_change(self, theta: Array, z: Array) -> Array:
        return self.features.mean_change(self.shaped(theta), self.x, z)

    def tile_rows(self, theta: Array, *, changes: bool = False) -> int:
        return self.features.tile_rows(self.shaped(theta), self.x, changes=changes)

    def map_tiles(self, function: Callable[[Self, PyTree], PyTree], extra: PyTree, most: int) -> PyTree:
        """Join `function(objective on a tile, extra on that tile)` over tiles of at most `most` examples."""
        return map_tiles(lambda tile: function(self.over(tile[0]), tile[1]), (self.data, extra), most)

    def _sweep(self, theta: Array, weights: Array | None, dual: Array | None) -> tuple[Array, Array, Array]:
        """`V_g`, `∇V_g` and `z` in one pass, with `g` the particles' own slopes unless it is given.

        The compiler drops whatever goes unused, so with a given dual nothing need be summed over particles.
        """
        particles = self.shaped(self.space.off_walls(theta))

        def term(rows: PyTree, fresh: Array) -> Any:
            tile, g = self.over(rows[0]), rows[1]
            shares = tile.outer.weighted(fresh.astype(theta.dtype) / self.count)
            dual_of = tile.outer.slopes if g is None else lambda _: g
            return self.features.pull_back(particles, tile.x, weights, dual_of, shares)

        zero = jnp.zeros_like(theta[:, 0]), jnp.zeros_like(theta)
        total, z = scan_tiles(term, (self.data, dual), self.tile_rows(theta), zero)
        return *self.regularized(theta, *total), z

    def potential(self, dual: Array) -> Potential:
        """`V_g`, in which particles don't interact."""
        chex.assert_axis_dimension(dual, 0, self.count)
        return lambda points: self._sweep(points, None, dual)[:2]

    def field(self, theta: Array, weights: Array | None = None) -> Field:
        value, gradient, z = self._sweep(theta, weights, None)
        return Field(value, gradient, self.outer.value(z), z)

    def measure(self, theta: Array, weights: Array | None = None) -> tuple[Array, Array]:
        z = self.outputs(theta, weights)
        return self.outer.value(z), z

    def first_variation(self, theta: Array, weights: Array | None = None, outputs: Any = None) -> Potential:
        return self.potential(self.outer.slopes(self.outputs(theta, weights) if outputs is None else outputs))

    def spread_outputs(self) -> Array:
        """Those of particles that are spread over the whole space."""
        form = jnp.zeros((SPREAD, len(self.space.free)), self.space.dtype)
        return self.outputs(self.space.scatter(normal_like(fixed_key(jnp, Purpose.START), form), 1))

    def change_columns(self, points: Array, z: Array) -> Array:
        """The `changes` of a few points on every example, with the points on the last axis."""

        def by_example(tile: Composite, z: Array) -> Array:
            return jnp.moveaxis(tile.changes(points, z), 0, -1)

        return self.map_tiles(by_example, z, self.tile_rows(points, changes=True))

    def second_variation(self, points: Array, outputs: Array) -> Array:
        def term(rows: PyTree, fresh: Array) -> Array:
            tile, z = self.over(rows[0]), rows[1]
            h = tile.changes(points, z)
            shares = per_row(tile.outer.weighted(fresh.astype(h.dtype) / self.count), z)
            curved = shares[None] * jax.vmap(tile.outer.curvature(z))(h)
            return h.reshape(len(points), -1) @ curved.reshape(len(points), -1).T

        zero = jnp.zeros((len(points),) * 2, points.dtype)
        return sum_tiles(term, (self.data, outputs), self.tile_rows(points, changes=True), zero)

    def risk_scale(self, theta: Array, outputs: Array, weights: Array | None = None) -> Array:
        slack = self.outer.slack(outputs)
        return cost_of_shrinking(self, theta, weights) if slack is None else slack

    def enveloped(self, dual: Array, softness: Array) -> Self:
        other = copy.copy(self)
        other.outer = self.outer.enveloped(dual, softness)
        return other
