"""Keys. Every draw is named by its purpose and its step, so a resumed run repeats it exactly."""

import enum

import jax
import jax.numpy as jnp
from jax import Array


class Purpose(enum.IntEnum):
    START = 0
    OFFSET = 1
    BATCH = 2
    SAMPLER = 3
    RESTART = 4
    RESCUE = 5
    VERDICT = 6


def raw_seed(key: Array) -> Array:
    """Two plain integers from a key of any kind. Unlike a typed key, they can be saved."""
    return jax.random.bits(key, (2,), jnp.uint32)


def key_for(seed: Array, purpose: Purpose, t: Array | int = 0) -> Array:
    key = jax.random.wrap_key_data(seed, impl="threefry2x32")
    return jax.random.fold_in(key, jnp.asarray(t, jnp.uint32) * len(Purpose) + int(purpose))


def normal_like(key: Array, theta: Array) -> Array:
    """Standard normal draws. The zero term makes the compiler shard them as it shards `theta`."""
    return jax.random.normal(key, theta.shape, theta.dtype) + 0 * theta
