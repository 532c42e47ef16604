"""The unadjusted Langevin algorithm."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_dataclass

from pdajax._samplers.curvature import quiet_step
from pdajax._samplers.sampler import Evaluation, Sampler, gradient_at
from pdajax._samplers.target import Chain, Target


def langevin_move(gradient: Array, noise: Array, step: Array, temperature: Array | float) -> Array:
    """`−η·∇U + √(2ητ)·ζ`."""
    return -step * gradient + jnp.sqrt(2 * step * temperature) * noise


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Langevin(Sampler):
    """`θ ← θ − η·∇U(θ) + √(2ητ)·ζ`, the sampler of the published method.

    It inflates the variance along a direction of curvature `Λ` by `1/(1 − ηΛ/2)`.

    Attributes:
        num_steps: The length of the inner scan.
        step_size: `η`, or a function of the outer step `t = 1, 2, …`. `None` takes `0.1/Λ`, which holds
            the inflation to 5% in the stiffest direction.
    """

    def _safe_step(self, target: Target, chain: Chain) -> Array:
        # The stiffest modes of a coupled system are a few collective ones, which hold little of the variance.
        local = jnp.minimum(0.5 / chain.curvature, 0.05 / target.confinement)
        return jnp.minimum(local if target.coupled else 0.1 / chain.curvature, quiet_step(chain))

    def _move(
        self, target: Target, theta: Array, velocity: Array, first: Evaluation, step: Array, key: Array
    ) -> tuple[Array, Array, int]:
        def update(theta: Array, k: Array, noise: Array, key: Array) -> Array:
            gradient = gradient_at(target, theta, k, first, key)
            return theta + langevin_move(gradient, noise, step, target.temperature)

        return self._scan(update, theta, theta, key), velocity, self.num_steps
