"""What a sampler is given, and what it remembers between calls."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pdajax._random import normal_beside


class Target(NamedTuple):
    """The density `exp(−U/τ)`, for particles in the rows of an M × p matrix."""

    evaluate: Callable[[Array, Array], tuple[Array, Array]]  # (θ, key) ↦ U and ∇U of each particle
    temperature: Array  # τ
    confinement: Array  # μ, the curvature of the regulariser
    coupled: bool = False  # whether one particle's gradient depends on the others
    heat_budget: Array | None = None  # for a subsampled gradient: how much energy its noise may add
    damping: float = 3.0  # the friction that suits it, over √μ


class Chain(NamedTuple):
    velocity: Array
    direction: Array  # the stiffest direction found so far
    curvature: Array  # Λ, or 0 before it is first measured
    noise: Array  # the variance of a subsampled gradient, over the heat budget


def start_chain(theta: Array, temperature: Array | float, key: Array) -> Chain:
    for_velocity, for_direction = jax.random.split(key)
    velocity = jnp.sqrt(temperature) * normal_beside(for_velocity, theta)
    zero = jnp.zeros((), theta.dtype)
    return Chain(velocity, normal_beside(for_direction, theta), zero, zero)
