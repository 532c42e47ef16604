"""Langevin dynamics with momentum."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_dataclass

from pdajax._checks import as_scalar
from pdajax._samplers.curvature import quiet_step
from pdajax._samplers.sampler import Evaluation, Sampler, gradient_at
from pdajax._samplers.target import Chain, Target
from pdajax._trees import Scalar

LEAST_DAMPING = 0.01  # of the velocity, each step: the regulariser may have no curvature


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class KineticLangevin(Sampler):
    """Langevin dynamics with momentum, by the BAOAB splitting. Every solver's default.

    Adjacent half kicks are merged, so a step costs one gradient, and the velocity is carried from one
    outer step to the next. On a Gaussian the positions have the exact variance at any stable step.

    Attributes:
        num_steps: The length of the inner scan.
        step_size: The time step, or a function of the outer step `t = 1, 2, …`. `None` takes `1/√Λ`.
        friction: The rate at which velocity is forgotten. `None` takes `3√μ`, with `μ` the
            regulariser's curvature, or `10√μ` where PDA or EFP measures its own offset; and at least a
            hundredth each step.
    """

    friction: Scalar | None = None

    def _checked(self, dtype: Any) -> Self:
        friction = None if self.friction is None else as_scalar("friction", self.friction, dtype)
        return dataclasses.replace(super()._checked(dtype), friction=friction)

    def _friction(self, target: Target, step: Array) -> Scalar:
        if self.friction is not None:
            return self.friction
        return jnp.maximum(target.damping * jnp.sqrt(target.confinement), LEAST_DAMPING / step)

    def _safe_step(self, target: Target, chain: Chain) -> Array:
        # A step h diffuses as a Langevin step of h/friction does, or of h²/2 once friction dominates.
        step, quiet = 1 / jnp.sqrt(chain.curvature), quiet_step(chain)
        return jnp.minimum(step, jnp.minimum(self._friction(target, step) * quiet, jnp.sqrt(2 * quiet)))

    def _move(
        self, target: Target, theta: Array, velocity: Array, first: Evaluation, step: Array, key: Array
    ) -> tuple[Array, Array, int]:
        damping = self._friction(target, step) * step
        keep, shake = jnp.exp(-damping), jnp.sqrt(-jnp.expm1(-2 * damping) * target.temperature)

        def update(carry: tuple[Array, Array], k: Array, noise: Array, key: Array) -> tuple[Array, Array]:
            theta, velocity = carry
            kicked = velocity - step * gradient_at(target, theta, k, first, key)
            velocity = keep * kicked + shake * noise
            return theta + step / 2 * (kicked + velocity), velocity

        return *self._scan(update, (theta, velocity), theta, key), self.num_steps
