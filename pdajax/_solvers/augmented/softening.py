"""The map `P = (I + B·K/(n·Λ*))⁻¹`, which softens the few collective modes that hold MFLD's step down.

`K` is the tangent kernel, `Kᵢⱼ = E ∇h(θ, xᵢ)·∇h(θ, xⱼ)`, and `B = ℓ″`. The eigenvalues of `B·K/n` are the curvatures
that the particles feel when they move together. `P` leaves those below Λ* alone, and brings the rest down to Λ*.
It moves no fixed point, so a rough one costs only speed, and it needs no derivative.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdajax._objectives.examples import Examples
from pdajax._random import normal_beside

RANK = 64
MOST_ENTRIES = 2**24  # of a sketch, 64 MB
BELOW_STIFFEST = 0.3  # Λ* over Λ. Λ, and Λ* with it, then falls until something that P can't soften limits the step
ABOVE_CONFINEMENT = 5.0  # Λ* over μ. At any Λ* the loss is met to within μ/Λ* even before the dual has learnt


def sketch_rank(wanted: int | None, theta: Array, z: Array) -> int:
    return min(wanted or max(min(RANK, MOST_ENTRIES // z.size), 1), len(theta))


def sketch(objective: Examples, theta: Array, z: Array, inverse_root_mass: Array, rank: int, key: Array) -> Array:
    """`Y`, of `rank` rows shaped as `z`, with `E YᵀY = K/n`.

    Each particle is pushed along its own random signs, and a row is how a group of them changes the predictions.
    """
    size = len(theta) // rank
    push = objective.space.tangent(theta, jnp.sign(normal_beside(key, theta))) * inverse_root_mass
    groups = [rows[: rank * size].reshape(rank, size, -1) for rows in (theta, push)]

    def on_tile(tile: Examples, z: Array) -> Array:
        def change(group: Array, push: Array) -> Array:
            return jax.jvp(lambda at: tile.mean_features(at, z), (group,), (push,))[1]

        return jax.vmap(change, out_axes=1)(*groups)

    changes = objective.map_tiles(on_tile, z, objective.tile_rows(theta))
    return lax.stop_gradient(jnp.moveaxis(changes, 1, 0) * (size / (rank * objective.count)) ** 0.5)


def softening(objective: Examples, y: Array, z: Array, least: Array, noise_limit: Array) -> Callable[[Array], Array]:
    """`r ↦ P·r = r − B·Yᵀ(Λ*·I + Y·B·Yᵀ)⁻¹Y·r`, by Woodbury's identity.

    Λ* is `least`, or `noise_limit` times the trace of `B·K/n` if that is more.
    """
    rows, bend = y.reshape(len(y), -1), objective.bend(lax.stop_gradient(z))
    gram = rows @ jax.vmap(lambda row: objective.weighted(bend(row)))(y).reshape(rows.shape).T
    identity = jnp.eye(len(y), dtype=y.dtype)
    rounding = jnp.finfo(y.dtype).eps ** 0.75  # so that the matrix can be inverted in this precision
    level = jnp.maximum(least, jnp.maximum(noise_limit, rounding) * jnp.trace(gram))
    inverse = jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(gram + level * identity), True), identity)
    inverse = lax.stop_gradient(jnp.where(jnp.isfinite(inverse), inverse, 0))  # a loss that isn't convex gets P = I

    def soften(residual: Array) -> Array:
        coefficients = inverse @ (rows @ objective.weighted(residual).ravel())
        return residual - bend((coefficients @ rows).reshape(residual.shape))

    return soften
