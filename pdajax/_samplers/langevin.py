"""The unadjusted Langevin algorithm."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_dataclass

from pdajax._base.trees import Scalar, safe_sqrt
from pdajax._samplers.sampler import Pace, Sampler
from pdajax._samplers.step_rule import quiet_step
from pdajax._samplers.target import Chain, Point, Target, Trip, travel

ACCURATE = 0.1  # η·Λ at which the variance along that curvature is 5% too large
STABLE = 0.5  # a quarter of the η·Λ at which the update diverges


def langevin_move(gradient: Array, noise: Array, step: Array, temperature: Scalar) -> Array:
    """`−η·∇U + √(2ητ)·ζ`."""
    return -step * gradient + safe_sqrt(2 * step * temperature) * noise


def langevin_step(stiffest: Array, typical: Array) -> Array:
    """A step that is stable for the stiffest curvature, and accurate for that which holds most of the variance."""
    return jnp.minimum(STABLE / stiffest, ACCURATE / typical)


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

    def _update(
        self, target: Target, point: Point, velocity: Array, pace: Pace, noise: Array, key: Array
    ) -> tuple[Point, Array, Trip]:
        end, _, trip = travel(target, point, langevin_move(point.gradient, noise, pace.step, target.temperature), key)
        return end, velocity, trip

    def _safe_step(self, target: Target, theta: Array, chain: Chain) -> Array:
        # The stiffest modes of coupled particles are a few collective ones. The rest feel little but the regulariser.
        typical = 2 * target.confinement if target.coupled else chain.curvature
        return jnp.minimum(langevin_step(chain.curvature, typical), quiet_step(chain))

    def _curvature_for(self, step: Array, size: int) -> Array:
        return ACCURATE / step
