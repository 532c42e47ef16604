"""How late the averaging must start for the outer loop to be stable.

A change in the dual moves the predictions, and so `ℓ′`, by up to κ times as much, in the opposite direction.
Averaging with the weight `2/(t + t₀ + 1)` therefore overshoots unless the offset t₀ is about κ.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdajax._base.random import normal_like, subkey
from pdajax._objectives.objective import Objective

ROWS, DRAWS = 1000, 512  # κ is a variance, so these give it to within about a tenth
POWER_ITERATIONS = 10
FRICTION = 10.0  # over √μ. The averaging and the particles' inertia make an oscillator, which this calms


def prior_draws(objective: Objective, normal: Array) -> Array:
    """From standard normal draws: the default regulariser's Gaussian on free columns, and uniform elsewhere."""
    space = objective.space
    return space.scatter(normal, jnp.sqrt(objective.lambda2 / (2 * objective.lambda1)) if space.free.any() else 1)


def _draws(objective: Objective, theta: Array, key: Array) -> Array:
    """From the prior, if it is known. Otherwise the particles stand for it."""
    if not objective.has_gaussian_prior:
        return theta[:: -(-len(theta) // DRAWS)]
    return prior_draws(objective, normal_like(key, jnp.zeros((DRAWS, theta.shape[1]), theta.dtype)))


def measure_offset(objective: Objective, theta: Array, batch_size: int | None, key: Array) -> Array:
    """`κ`, the top eigenvalue of `ℓ″·Cov(h)/(nλ₂)` under the prior; with batches, plus `mean ℓ″·Var h/(bλ₂)`.

    `ℓ″` is the largest that the predictions will meet, as the offset must serve the whole run.
    """
    sample: Any = objective.sample(ROWS, subkey(key, 1))
    draws = _draws(objective, theta, subkey(key, 0))
    z = sample.outputs(draws)
    h = sample.change_columns(draws, z)
    deviation, curvature = h - h.mean(axis=-1, keepdims=True), sample.outer.stiffest_curvature(z)
    count = len(z) * len(draws) * objective.lambda2

    def iterate(_: Array, v: Array) -> Array:
        v = v / jnp.maximum(jnp.linalg.norm(v), jnp.finfo(v.dtype).tiny)
        return curvature(deviation @ jnp.tensordot(sample.outer.weighted(v), deviation, v.ndim)) / count

    # The draws are in no order, so any one of them is a random start.
    offset = jnp.linalg.norm(lax.fori_loop(0, POWER_ITERATIONS, iterate, deviation[..., 0]))
    if batch_size is not None:
        offset += jnp.sum(sample.outer.weighted(deviation) * jax.vmap(curvature, -1, -1)(deviation)) / (
            count * batch_size
        )
    return lax.stop_gradient(offset)
