"""The whole objective, entropy included, from particles."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import digamma
from jax.tree_util import register_dataclass

from pdajax._network import TILE_ENTRIES, map_tiles, outputs
from pdajax._prepare import prepare
from pdajax._problem import Problem, is_stream
from pdajax._risk import mean_penalty, risk
from pdajax._sharding import compiled
from pdajax._trees import PyTree, flatten, length, widened


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Objective:
    """`value = risk + λ₁·regularizer + λ₂·negative_entropy`."""

    value: Array
    risk: Array
    regularizer: Array
    negative_entropy: Array


def estimate_objective(problem: Problem, particles: PyTree) -> Objective:
    """Estimate the objective of the distribution that the particles were drawn from.

    The entropy comes from the distance of each particle to its nearest neighbour (Kozachenko and Leonenko),
    in bounded memory and `O(M²p)` time. It can be trusted up to about ten dimensions. Particles that
    coincide give an infinite `negative_entropy`.

    Returns:
        `.value`, `.risk`, `.regularizer` and `.negative_entropy`.
    """
    problem, particles = prepare(problem, particles)
    if is_stream(problem):
        raise ValueError("The risk needs finite data: replace the Stream by a large sample from it.")
    if length(particles) < 2:
        raise ValueError("An entropy estimate needs at least 2 particles.")
    return _estimate(particles, problem)


def entropy(theta: Array) -> Array:
    count, size = theta.shape
    widths = jnp.maximum(theta.std(axis=0), jnp.finfo(theta.dtype).tiny)
    points = (theta - theta.mean(axis=0)[None]) / widths[None]

    def nearest(tile: tuple[Array, Array]) -> Array:
        squares = jnp.sum((tile[0][:, None] - points[None]) ** 2, axis=-1)
        return jnp.where(tile[1][:, None] == jnp.arange(count)[None], jnp.inf, squares).min(axis=1)

    squares = map_tiles(nearest, (points, jnp.arange(count)), max(4 * TILE_ENTRIES // theta.size, 1))
    log_ball = size / 2 * math.log(math.pi) - math.lgamma(size / 2 + 1)
    return (
        digamma(count) + float(np.euler_gamma) + log_ball + size / 2 * jnp.log(squares).mean() + jnp.log(widths).sum()
    )


@compiled()
def _estimate(particles: PyTree, problem: Problem) -> Objective:
    x, y = problem.data
    mean_loss = risk(problem, outputs(problem.neuron, widened(particles), x), y)
    penalty = mean_penalty(problem, particles)
    negative_entropy = -entropy(flatten(particles)).astype(penalty.dtype)
    heat = jnp.where(problem.lambda2 > 0, problem.lambda2 * negative_entropy, 0)
    value = mean_loss + problem.lambda1 * penalty + heat
    return Objective(value=value, risk=mean_loss, regularizer=penalty, negative_entropy=negative_entropy)
