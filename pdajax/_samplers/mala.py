"""The Metropolis-adjusted Langevin algorithm."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_dataclass

from pdajax._samplers.langevin import langevin_move
from pdajax._samplers.sampler import Evaluation, Sampler
from pdajax._samplers.target import Chain, Target

Walk = tuple[Array, Array, Array, Array]  # θ, U, ∇U, and the best log acceptance ratio so far

HOPELESS = -1000.0  # a log acceptance ratio that no sensible step gives


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class MALA(Sampler):
    """Langevin proposals with an accept/reject test, which removes the step size's bias.

    It needs the exact value of a fixed potential, so it serves neither `MFLD` nor `inner_batch_size`.
    Rejections hide no failure: a NaN proposal, or a step so large that every proposal is hopeless,
    ends the run as `DIVERGED`.

    Attributes:
        num_steps: The length of the inner scan.
        step_size: `η`, or a function of the outer step `t = 1, 2, …`. `None` takes `0.8/(Λ·p^⅓)`.
    """

    def _safe_step(self, target: Target, chain: Chain) -> Array:
        return 0.8 / (chain.curvature * chain.velocity.shape[1] ** (1 / 3))

    def _move(
        self, target: Target, theta: Array, velocity: Array, first: Evaluation, step: Array, key: Array
    ) -> tuple[Array, Array, int]:
        tau = target.temperature

        def update(carry: Walk, _: Array, noise: Array, key: Array) -> Walk:
            theta, value, gradient, best = carry
            move = langevin_move(gradient, noise, step, tau)
            new_value, new_gradient = target.evaluate(theta + move, key)
            forward = jnp.sum(noise**2, axis=1) / 2
            backward = jnp.sum((step * new_gradient - move) ** 2, axis=1) / (4 * step * tau)
            log_ratio = (value - new_value) / tau + forward - backward
            accept = jnp.log(jax.random.uniform(key, value.shape, value.dtype)) < log_ratio
            return (
                jnp.where(accept[:, None], theta + move, theta),
                jnp.where(accept, new_value, value),
                jnp.where(accept[:, None], new_gradient, gradient),
                jnp.maximum(best, log_ratio),  # a NaN stays
            )

        theta, _, _, best = self._scan(update, (theta, *first, jnp.full_like(first[0], -jnp.inf)), theta, key)
        failed = jnp.isnan(best).any() | (best < HOPELESS).all()
        return jnp.where(failed, jnp.nan, theta), velocity, self.num_steps + 1
