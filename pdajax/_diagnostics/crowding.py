"""Particles that are too close together for their temperature, in a domain, where no stretch keeps them inside.

Let a flow `f` that stays in the domain carry them apart. It adds entropy at the rate `E div f` and energy at the rate
`E f·∇V`. At equilibrium `λ₂·E div f = E f·∇V`, by parts (Stein's identity). Each flow here has `div f = 1` in a
tight cluster. So a Gaussian with a share `v` of its right variance misses the identity by `λ₂·(1 − v)`, and it lies
`λ₂·(v − 1 − log v)/2` above the optimum for each dimension.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import logit

from pdajax._space import Space
from pdajax.domains import Box, Sphere, Torus

STANDARD_ERRORS = 3  # of a miss, that are put down to chance
LARGEST_MISS = 0.999  # which keeps the gain finite where all the particles coincide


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
            margin = jnp.finfo(theta.dtype).eps
            place = jnp.clip((theta - lower) / (upper - lower), margin, 1 - margin)
            outward = logit(place) - _mean(logit(place))  # a stretch of the line that the logit maps the box onto
            return 1 + (1 - 2 * place) * outward, (upper - lower) * place * (1 - place) * outward * gradient
    centre = _mean(theta) / jnp.linalg.norm(_mean(theta))  # on a sphere, `f` is the tangent part of minus this
    return theta @ centre.T, -gradient @ centre.T / (theta.shape[1] - 1)


def crowding(space: Space, theta: Array, gradient: Array, lambda2: Array) -> Array:
    """What spreading out would gain, summed over the leaves that have a domain."""
    gain = jnp.zeros((), theta.dtype)
    for domain, leaf, force in zip(space.domains, space.blocks(theta), space.blocks(gradient), strict=True):
        if domain is not None:
            entropy, energy = _rates(domain, leaf, force / lambda2)
            chance = STANDARD_ERRORS * (entropy - energy).std(axis=0) / math.sqrt(len(theta))
            miss = jnp.clip(entropy.mean(axis=0) - jnp.abs(energy.mean(axis=0)) - chance, 0, LARGEST_MISS)
            dimension = leaf.shape[1] - 1 if isinstance(domain, Sphere) else 1
            gain += lambda2 * dimension / 2 * jnp.nansum(-miss - jnp.log1p(-miss))
    return gain
