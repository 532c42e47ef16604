"""Compress a sample to a few points, by making the kernel discrepancy between the two small."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

import pdajax

BANDWIDTH = 0.3


def spiral(size: int) -> Array:
    turn = 3 * jnp.pi * jax.random.uniform(jax.random.key(0), (size, 1)) ** 0.5
    return turn / 3 * jnp.hstack([jnp.cos(turn), jnp.sin(turn)]) + 0.2 * jax.random.normal(jax.random.key(1), (size, 2))


def kernel(a: Array, b: Array) -> Array:
    return jnp.exp(-jnp.sum((a - b) ** 2, axis=-1) / (2 * BANDWIDTH**2))


def attraction(sample: Array, point: Array) -> Array:
    return -kernel(sample, point[None]).mean()


def fit(sample: Array, count: int = 256, num_steps: int = 30) -> pdajax.Solution:
    problem = pdajax.Interaction(kernel=kernel, potential=Partial(attraction, sample), convex=True, lambda2=0)
    return pdajax.solve(problem, pdajax.MFLD(), sample[:count], num_steps=num_steps, key=jax.random.key(2))
