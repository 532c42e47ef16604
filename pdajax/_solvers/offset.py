"""Measuring how late the averaging must start for the outer loop to be stable."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdajax._batches import draw_batch
from pdajax._network import activations, full_precision, map_tiles, tile_rows
from pdajax._problem import Problem, has_gaussian_prior, prior_scale
from pdajax._random import normal_beside
from pdajax._risk import bend
from pdajax._trees import PyTree, flatten, unflatten

SAMPLE = 1000  # examples, and particles
POWER_ITERATIONS = 10
DAMPING = 10.0  # the averaging and the particles' inertia make an oscillator, which friction of 10√μ calms


def measure_offset(problem: Problem, particles: PyTree, batch_size: int | None, key: Array) -> Array:
    """`κ`, the top eigenvalue of `ℓ″·Cov(h)/(nλ₂)` under the prior; with batches, plus `mean ℓ″·Var h/(bλ₂)`."""
    for_prior, for_rows, for_start = jax.random.split(key, 3)
    theta = flatten(particles)
    theta = theta[:: -(-len(theta) // SAMPLE)]
    if has_gaussian_prior(problem):
        theta = prior_scale(problem) * normal_beside(for_prior, theta)
    draws = unflatten(theta, particles)
    x, y, _ = draw_batch(problem, SAMPLE, for_rows)
    most = tile_rows(problem.neuron, draws, x)
    h = map_tiles(lambda tile: jnp.moveaxis(activations(problem.neuron, draws, tile), 0, -1), x, most)
    z = h.mean(axis=-1)
    deviation, curvature = h - z[..., None], bend(problem, z, y)
    scale = len(z) * len(theta) * problem.lambda2

    def iterate(_: Array, v: Array) -> Array:
        v = v / jnp.maximum(jnp.linalg.norm(v), jnp.finfo(v.dtype).tiny)
        return curvature(deviation @ jnp.tensordot(v, deviation, v.ndim)) / scale

    with full_precision():
        v = lax.fori_loop(0, POWER_ITERATIONS, iterate, jax.random.normal(for_start, z.shape, z.dtype))
    if batch_size is None:
        return jnp.linalg.norm(v)
    return jnp.linalg.norm(v) + jnp.sum(deviation * jax.vmap(curvature, -1, -1)(deviation)) / (scale * batch_size)
