"""The map `P = (I + B·K/(n·Λ*))⁻¹`, which softens the few collective modes that hold MFLD's step down.

`K` is the tangent kernel, `Kᵢⱼ = E ∇h(θ, xᵢ)·∇h(θ, xⱼ)`, and `B = ℓ″`. The eigenvalues of `B·K/n` are the curvatures
that the particles feel when they move together. `P` leaves those below the level Λ* alone, and brings the rest down
to Λ*. It moves no fixed point, so a rough one costs only speed, and it needs no derivative.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdajax._base.random import normal_beside
from pdajax._objectives.composite import Composite

RANK = 64  # the cost goes as its square, and twice as many save a tenth of the updates
MOST_ENTRIES = 2**24  # of a sketch, 64 MB


def sketch_rank(wanted: int | None, theta: Array, z: Array) -> int:
    return min(wanted or max(min(RANK, MOST_ENTRIES // z.size), 1), len(theta))


def sketch(objective: Composite, theta: Array, z: Array, root_inertia: Array, rank: int, key: Array) -> Array:
    """`Y`, of `rank` rows shaped as `z`, with `E YᵀY = K/n`.

    Each particle is pushed along its own random signs, and a row is how a group of them changes the predictions.
    """
    size = len(theta) // rank
    push = objective.space.tangent(theta, jnp.sign(normal_beside(key, theta))) / root_inertia
    groups = [rows[: rank * size].reshape(rank, size, -1) for rows in (theta, push)]

    def on_tile(tile: Composite, z: Array) -> Array:
        def change(group: Array, push: Array) -> Array:
            return jax.jvp(lambda at: tile.mean_change(at, z), (group,), (push,))[1]

        return jax.vmap(change, out_axes=1)(*groups)

    changes = objective.map_tiles(on_tile, z, objective.tile_rows(theta))
    return lax.stop_gradient(jnp.moveaxis(changes, 1, 0) * (size / (rank * objective.count)) ** 0.5)


class Softening(NamedTuple):
    """By Woodbury's identity, `P·r = r − spread(stiff(r))`."""

    objective: Composite
    bend: Callable[[Array], Array]  # B
    rows: Array  # Y, with each row flattened
    inverse: Array  # (Λ*·I + Y·B·Yᵀ)⁻¹
    level: Array  # Λ*

    @classmethod
    def of(cls, objective: Composite, y: Array, z: Array, least: Array, share_of_trace: Array) -> Self:
        """With Λ* at least `least`, and at least that share of the trace of `B·K/n`."""
        rows, bend = y.reshape(len(y), -1), objective.outer.bend(lax.stop_gradient(z))
        gram = rows @ jax.vmap(lambda row: objective.outer.weighted(bend(row)))(y).reshape(rows.shape).T
        invertible = jnp.finfo(y.dtype).eps ** 0.75  # a share that leaves the inverse two digits in float32
        level = jnp.maximum(least, jnp.maximum(share_of_trace, invertible) * jnp.trace(gram))
        identity = jnp.eye(len(y), dtype=y.dtype)
        inverse = jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(gram + level * identity), True), identity)
        inverse = jnp.where(jnp.isfinite(inverse), inverse, 0)  # a loss that isn't convex gets P = I
        return cls(objective, bend, rows, *lax.stop_gradient((inverse, level)))

    def stiff(self, residual: Array) -> Array:
        """The stiff part of a residual, as a number for each row of the sketch."""
        return self.inverse @ (self.rows @ self.objective.outer.weighted(residual).ravel())

    def spread(self, stiff: Array, like: Array) -> Array:
        """`B·Yᵀ`, from those numbers back to one for each prediction."""
        return self.bend((stiff @ self.rows).reshape(like.shape))

    def of_stiff(self, stiff: Array) -> Array:
        """`P`, applied to a stiff part."""
        return self.level * self.inverse @ stiff

    def __call__(self, residual: Array) -> Array:
        return residual - self.spread(self.stiff(residual), residual)
