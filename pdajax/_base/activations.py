"""The default activations, as plain functions: JAX's own can't be pickled with a fitted estimator."""

import jax
import jax.numpy as jnp
from jax import Array


def tanh(a: Array) -> Array:
    return jnp.tanh(a)


def relu(a: Array) -> Array:
    return jax.nn.relu(a)
