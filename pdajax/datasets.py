"""Synthetic tasks. Each returns `(x, y)` as JAX arrays, and works under `jit` and `vmap`."""

import jax
import jax.numpy as jnp
from jax import Array

from pdajax._base.checks import check_count, check_key
from pdajax._base.trees import Scalar

__all__ = ["circles", "friedman", "teacher"]


def _two_keys(key: Array, num_examples: int) -> Array:
    check_key(key)
    check_count("num_examples", num_examples)
    return jax.random.split(key)


def circles(key: Array, num_examples: int, *, noise: Scalar = 0.1, factor: Scalar = 0.5) -> tuple[Array, Array]:
    """Two noisy circles in the plane: radius 1 with label −1, and radius `factor` with label +1."""
    for_angle, for_noise = _two_keys(key, num_examples)
    y = jnp.where(jnp.arange(num_examples) % 2 == 0, -1.0, 1.0)
    angle = jax.random.uniform(for_angle, (num_examples,), maxval=2 * jnp.pi)
    x = jnp.where(y > 0, factor, 1.0)[:, None] * jnp.stack([jnp.cos(angle), jnp.sin(angle)], axis=1)
    return x + noise * jax.random.normal(for_noise, x.shape), y


def friedman(key: Array, num_examples: int, *, noise: Scalar = 0.5) -> tuple[Array, Array]:
    """Friedman's first regression: `10·sin(πx₁x₂) + 20(x₃ − ½)² + 10x₄ + 5x₅`, with ten uniform features."""
    for_x, for_noise = _two_keys(key, num_examples)
    x = jax.random.uniform(for_x, (num_examples, 10))
    y = 10 * jnp.sin(jnp.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3] + 5 * x[:, 4]
    return x, y + noise * jax.random.normal(for_noise, y.shape)


def teacher(key: Array, num_examples: int, *, weights: Array, noise: Scalar = 0.1) -> tuple[Array, Array]:
    """Gaussian inputs, labelled by the mean of `0.8·tanh(2w·x)` over the rows `w` of `weights`, or by one vector."""
    for_x, for_noise = _two_keys(key, num_examples)
    weights = jnp.atleast_2d(jnp.asarray(weights))
    x = jax.random.normal(for_x, (num_examples, weights.shape[1]))
    y = 0.8 * jnp.tanh(2 * x @ weights.T).mean(axis=1)
    return x, y + noise * jax.random.normal(for_noise, y.shape)
