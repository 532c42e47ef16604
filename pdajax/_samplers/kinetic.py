"""Langevin dynamics with momentum."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import register_dataclass

from pdajax._base.checks import as_scalar
from pdajax._base.trees import Scalar, row_dots, safe_sqrt
from pdajax._samplers.sampler import Pace, Sampler
from pdajax._samplers.step_rule import quiet_step
from pdajax._samplers.target import Chain, Point, Target, Trip, travel

LEAST_DAMPING = 0.01  # the velocity is forgotten within a hundred updates, even where nothing confines the particles
STRONG_DAMPING = 0.5  # and this forgets it within two
BRAKE = 0.5  # of the velocity, at each update while a particle overshoots


def is_overshooting(target: Target, point: Point, velocity: Array) -> Array:
    """Which particles climb with ten times their thermal energy. Left alone, they may coast out of reach.

    The 2 is for low dimension: at equilibrium fewer than one particle in ten million is this fast.
    """
    fast = row_dots(velocity, velocity) > 10 * (target.space.dimension + 2) * target.temperature
    return fast & (row_dots(velocity, point.gradient) > 0)


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class KineticLangevin(Sampler):
    """Langevin dynamics with momentum, by the BAOAB splitting. Every solver's default.

    Adjacent half kicks are merged, so a step costs one gradient, and the velocity is carried from one
    outer step to the next. On a Gaussian the positions have the exact variance at any stable step.

    Attributes:
        num_steps: The length of the inner scan.
        step_size: The time step, or a function of the outer step `t = 1, 2, …`. `None` takes `1/√Λ`.
        friction: The rate at which velocity is forgotten. `None` takes `3√μ`, with `μ` the regulariser's
            curvature, or `10√μ` where PDA or EFP measures its own offset. With a weak regulariser it follows the
            particles' spread instead, and it brakes a particle that climbs far faster than heat explains.
    """

    friction: Scalar | None = None

    def _update(
        self, target: Target, point: Point, velocity: Array, pace: Pace, noise: Array, key: Array
    ) -> tuple[Point, Array, Trip]:
        kicked = velocity - pace.step * point.gradient
        keep = jnp.exp(-pace.damping)
        shake = safe_sqrt(-jnp.expm1(-2 * pace.damping) * target.temperature)
        if self.friction is None:
            keep *= 1 - BRAKE * is_overshooting(target, point, kicked)[:, None].astype(keep.dtype)
        velocity = keep * kicked + shake * noise
        end, transport, trip = travel(target, point, pace.step * (kicked + velocity) / 2, key)
        return end, transport(velocity), trip

    def _pace(self, target: Target, theta: Array, step: Array) -> Pace:
        if self.friction is not None:
            return Pace(step, self.friction * step)
        # A Gaussian of the particles' variance has the curvature τ/variance, whatever it is that holds them.
        by_spread = jnp.sqrt(
            target.temperature / (jnp.mean(target.space.offsets(theta) ** 2) + jnp.finfo(theta.dtype).tiny)
        )
        least = jnp.clip(jnp.nan_to_num(3 * by_spread * step), LEAST_DAMPING, STRONG_DAMPING)
        return Pace(step, lax.stop_gradient(jnp.maximum(target.friction * jnp.sqrt(target.confinement) * step, least)))

    def _safe_step(self, target: Target, theta: Array, chain: Chain) -> Array:
        step = lax.rsqrt(chain.curvature)  # half the step at which the stiffest mode diverges
        if not target.subsampled:
            return step
        # A step h diffuses as a Langevin step of h/friction does, or of h²/2 once friction dominates.
        friction, quiet = self._pace(target, theta, step).damping / step, quiet_step(chain)
        least = jnp.sqrt(LEAST_DAMPING * quiet) if self.friction is None else 0  # shorter steps get more friction
        return jnp.minimum(step, jnp.clip(friction * quiet, least, jnp.sqrt(2 * quiet)))

    def _curvature_for(self, step: Array, size: int) -> Array:
        return 1 / step**2

    def _checked(self, dtype: Any) -> Self:
        friction = None if self.friction is None else as_scalar("friction", self.friction, dtype)
        return dataclasses.replace(super()._checked(dtype), friction=friction)
