"""Whitening the warm-up's gradients across the particles, as Shampoo's left factor does (Gupta and others, 2018).

Neurons that are nearly alike get nearly the same gradient, and without it they are slow to learn how to differ.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pdajax._base.trees import quotient
from pdajax._objectives.composite import Composite

BLOCK = 64  # particles that are whitened together. Twice as many cost four times as much, and gain no more
DRAWS = 8  # gradients' columns for each particle of a block, from which their covariance is estimated
LEAST_RIDGE = 1e-3  # of the mean eigenvalue of that covariance
STIFFER = 8  # times the regulariser's curvature, that a well of V may have. With less allowed, particles swing in it
ROOT_STEPS = 15  # each gains a factor of 9/4 on the least eigenvalue, which is LEAST_RIDGE/BLOCK of the largest or more


def _in_blocks(rows: Array) -> Array:
    size = min(BLOCK, len(rows))
    return jnp.pad(rows, ((0, -len(rows) % size), (0, 0))).reshape(-1, size, rows.shape[1])


def times(blocks: Array | None, rows: Array) -> Array:
    """The product with a matrix that has these blocks on its diagonal. `None` is the identity."""
    return rows if blocks is None else lax.collapse(blocks @ _in_blocks(rows), 0, 2)[: len(rows)]


def _traces(matrices: Array) -> Array:
    return jnp.trace(matrices, axis1=1, axis2=2)[:, None, None]


def _square_roots(matrices: Array) -> tuple[Array, Array]:
    """And their inverses, for eigenvalues up to 1, by Newton and Schulz's iteration, which needs only products."""
    identity = jnp.broadcast_to(jnp.eye(matrices.shape[1], dtype=matrices.dtype), matrices.shape)

    def improve(_: Array, roots: tuple[Array, Array]) -> tuple[Array, Array]:
        factor = (3 * identity - roots[1] @ roots[0]) / 2
        return roots[0] @ factor, factor @ roots[1]

    return lax.fori_loop(0, ROOT_STEPS, improve, (matrices, identity))


def whitening(sample: Composite, theta: Array, rates: Array, passes: Array, pull: Array) -> tuple[Array, Array]:
    """The blocks of `W = (C + ridge)^(−1/2)` and of its inverse, where `C` is the gradients' covariance.

    Columns count by their `rates`. `W` is scaled so that a move promises what it would without it. The weak
    directions of `C` hold little but noise until the examples repeat, so the ridge falls with the passes.

    They still feel the regulariser, which one update would take the share `pull` of the way down. `W` multiplies that
    by at most the root of `1 + weight`, which must leave it well below 1.
    """
    parts = min(-(-DRAWS * BLOCK // theta.shape[1]), sample.count)
    rows = np.arange(sample.count // parts * parts).reshape(parts, -1)
    gradients = jax.vmap(lambda rows: sample.take(rows).field(theta).gradient, out_axes=1)(rows)
    scaled = _in_blocks(lax.collapse(gradients * jnp.sqrt(rates)[None, None], 1))
    covariance = lax.stop_gradient(scaled @ scaled.mT)
    covariance, size = jnp.nan_to_num(quotient(covariance, _traces(covariance))), covariance.shape[1]
    weight = size * passes**2 / (1 + LEAST_RIDGE * passes**2)  # 1 over the ridge
    weight = jnp.minimum(weight, jnp.maximum(quotient(1, (STIFFER * pull) ** 2, jnp.inf) - 1, 0))
    root, inverse_root = _square_roots((jnp.eye(size, dtype=theta.dtype)[None] + weight * covariance) / (1 + weight))
    promised = _traces(inverse_root @ covariance)
    return inverse_root * quotient(1, promised, 1), root * jnp.where(promised > 0, promised, 1)
