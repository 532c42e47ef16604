"""Metropolis steps on the finite leaves of particles that don't interact."""

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import log_ndtr

from pdajax._base.random import normal_like, subkey
from pdajax._samplers.target import Target


def hop(target: Target, theta: Array, count: int, key: Array) -> Array:
    """`count` for each particle."""

    def once(k: Array, theta: Array) -> Array:
        for_change, for_test = normal_like(subkey(key, 2 * k), jnp.zeros((len(theta), 2), theta.dtype)).T
        offered = target.space.choices.hopped(theta, for_change)
        before, after = (target.evaluate(at, subkey(key, 2 * k + 1), target.extra).value for at in (theta, offered))
        return jnp.where((target.temperature * log_ndtr(for_test) < before - after)[:, None], offered, theta)

    return lax.fori_loop(0, count, once, theta)
