"""Particles that are too close together for their temperature, in a domain, where no stretch keeps them inside.

Let a flow `f` that stays in the domain carry them apart. It adds entropy at the rate `E div f` and energy at the rate
`E f·∇V`. At equilibrium `λ₂·E div f = E f·∇V`, by parts (Stein's identity). Each flow here has `div f = 1` in a
tight cluster. So a Gaussian with a share `v` of its right variance misses the identity by `λ₂·(1 − v)`, and it lies
`λ₂·(v − 1 − log v)/2` above the optimum for each dimension.
"""

import math

import jax.numpy as jnp
from jax import Array

from pdajax._base.trees import quotient
from pdajax._geometry.space import Space

STANDARD_ERRORS = 3  # of a miss, that are put down to chance
LARGEST_MISS = 0.999  # which keeps the gain finite where all the particles coincide


def crowding(space: Space, theta: Array, gradient: Array, lambda2: Array) -> Array:
    """What spreading out would gain, summed over the leaves that have a domain."""
    gain = jnp.zeros((), theta.dtype)
    for domain, leaf, force in zip(space.domains, space.blocks(theta), space.blocks(gradient), strict=True):
        if (rates := domain._outflow(leaf, quotient(force, lambda2))) is not None:
            entropy, energy = rates
            chance = STANDARD_ERRORS * (entropy - energy).std(axis=0) / math.sqrt(len(theta))
            miss = jnp.clip(entropy.mean(axis=0) - jnp.abs(energy.mean(axis=0)) - chance, 0, LARGEST_MISS)
            dimension = domain._dimension(leaf.shape[1]) / entropy.shape[1]  # that each flow stands for
            gain += lambda2 * dimension / 2 * jnp.nansum(-miss - jnp.log1p(-miss))
    return gain
