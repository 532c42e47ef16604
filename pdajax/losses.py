"""Losses `ℓ(z, y)` of one prediction and one target. Any other convex JAX function works too."""

import jax
import jax.numpy as jnp
from jax import Array

from pdajax._base.trees import Scalar

__all__ = ["huber", "logistic", "softmax_cross_entropy", "squared"]


def squared(z: Array, y: Array) -> Array:
    """`½‖z − y‖²`, for scalars or vectors."""
    return 0.5 * jnp.sum((z - y) ** 2)


def logistic(z: Array, y: Array) -> Array:
    """`log(1 + exp(−y·z))` for labels −1 and +1, summed over a vector's entries."""
    return jnp.sum(jax.nn.softplus(-y * z))


def softmax_cross_entropy(z: Array, y: Array) -> Array:
    """`log Σₖ exp(zₖ) − z_y`, for a vector of logits `z` and a class index `y`."""
    return jax.nn.logsumexp(z) - jnp.sum(jnp.where(jnp.arange(len(z)) == y, z, 0))


def huber(z: Array, y: Array, *, delta: Scalar = 1.0) -> Array:
    """`½(z − y)²` within `delta` of the target and linear beyond, summed over a vector's entries.

    For another threshold, pass `jax.tree_util.Partial(huber, delta=0.5)`.
    """
    error = z - y
    return jnp.sum(jnp.where(jnp.abs(error) <= delta, 0.5 * error**2, delta * (jnp.abs(error) - 0.5 * delta)))
