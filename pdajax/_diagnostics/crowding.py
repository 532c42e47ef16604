"""Particles that are too close together for their temperature, in a domain, where no stretch keeps them inside.

Let a flow `f` that stays in the domain carry them apart. It adds entropy at the rate `E div f` and energy at the rate
`E f·∇V`. At equilibrium `λ₂·E div f = E f·∇V`, by parts (Stein's identity). A Gaussian in `k` dimensions with a share
`v` of its right variance misses this by a share `1 − v`, and lies at least `λ₂·k·(1 − v)²/4` above the optimum.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from pdajax._space import Space
from pdajax.domains import Box, Sphere, Torus

STANDARD_ERRORS = 3  # of a miss, that are put down to chance


def _mean(values: Array) -> Array:
    return values.mean(axis=0, keepdims=True)


def _rates(domain: Any, theta: Array, gradient: Array) -> tuple[Array, Array]:
    """`div f` and `f·∇V` at each particle, for flows away from the particles' centre, one to a column."""
    match domain:
        case Torus(period=period):
            angle = 2 * math.pi * theta / period
            angle = angle - jnp.arctan2(_mean(jnp.sin(angle)), _mean(jnp.cos(angle)))
            return jnp.cos(angle), period / (2 * math.pi) * jnp.sin(angle) * gradient
        case Box(lower=lower, upper=upper):
            angle = math.pi * (theta - lower) / (upper - lower)
            cos, sin = jnp.cos(angle), jnp.sin(angle)  # the sine stops the flow at both walls
            outward = _mean(cos) - cos
            return cos * outward + sin**2, (upper - lower) / math.pi * sin * outward * gradient
    centre = _mean(theta)  # on a sphere, `f` is the tangent part of minus this
    return (theta.shape[1] - 1) * theta @ centre.T, -gradient @ centre.T


def crowding(space: Space, theta: Array, gradient: Array, lambda2: Array) -> Array:
    """What spreading out would gain, summed over the leaves that have a domain."""
    gain = jnp.zeros((), theta.dtype)
    for domain, leaf, force in zip(space.domains, space.blocks(theta), space.blocks(gradient), strict=True):
        if domain is not None:
            entropy, energy = _rates(domain, leaf, force / lambda2)
            chance = STANDARD_ERRORS * (entropy - energy).std(axis=0) / math.sqrt(len(theta))
            miss = jnp.maximum(entropy.mean(axis=0) - jnp.abs(energy.mean(axis=0)) - chance, 0)
            dimension = leaf.shape[1] - 1 if isinstance(domain, Sphere) else 1
            gain += lambda2 * dimension / 4 * jnp.nansum(miss**2 / jnp.mean(entropy**2, axis=0))
    return gain
