"""The potentials that the samplers are run on."""

import jax
import jax.numpy as jnp
from jax import Array

from pdajax._batches import draw_batch
from pdajax._network import pull_back
from pdajax._problem import Problem
from pdajax._risk import penalties, penalty_curvature, penalty_gradient, slopes
from pdajax._samplers.target import Target
from pdajax._trees import PyTree, Scalar, flatten, per_row, row_sums, take, unflatten


def _plus_penalty(problem: Problem, theta: Array, like: PyTree, value: Array, gradient: PyTree) -> tuple[Array, Array]:
    return (
        value + problem.lambda1 * penalties(problem, theta, like),
        flatten(gradient) + problem.lambda1 * penalty_gradient(problem, theta, like),
    )


def linear_potential(problem: Problem, x: PyTree, dual: Array, theta: Array, like: PyTree) -> tuple[Array, Array]:
    """`(1/n) Σᵢ gᵢ·h(θ, xᵢ) + λ₁·r(θ)` and its gradient, for each row of `theta`."""
    data_term = pull_back(problem.neuron, unflatten(theta, like), x, dual, lambda _, g: g)
    return _plus_penalty(problem, theta, like, *data_term)


def mean_field_potential(problem: Problem, x: PyTree, y: PyTree, theta: Array, like: PyTree) -> tuple[Array, Array]:
    """`V` and `∇V`: the linear potential of the particles' own loss derivatives."""
    data_term = pull_back(problem.neuron, unflatten(theta, like), x, y, lambda z, y: slopes(problem, z, y))
    return _plus_penalty(problem, theta, like, *data_term)


def gibbs_target(problem: Problem, x: PyTree, dual: Array, c: Scalar, particles: PyTree) -> Target:
    """`f = (c/λ₂)·[(1/n) Σᵢ gᵢ·h(θ, xᵢ) + λ₁·r(θ)]`, at temperature 1."""
    scale = c / problem.lambda2

    def evaluate(theta: Array, _: Array) -> tuple[Array, Array]:
        value, gradient = linear_potential(problem, x, dual, theta, particles)
        return scale * value, scale * gradient

    confinement = scale * penalty_curvature(problem, flatten(particles), particles)
    return Target(evaluate, jnp.ones_like(confinement), confinement)


def subsampled_gibbs_target(
    problem: Problem, x: PyTree, dual: Array, c: Scalar, particles: PyTree, size: int, heat_budget: Array
) -> Target:
    """`f`, with its sum estimated from `size` examples drawn about in proportion to `|gᵢ|`.

    That wastes no draw on the zeros of a minibatch dual. Each particle draws its own: a shared
    subsample would push them all one way, an error in the predictions that no number of particles removes.
    """
    scale = c / problem.lambda2
    sizes = row_sums(jnp.abs(dual))
    # Whole tickets: sums of floats would lose small entries, and let rounding decide which rows are drawn.
    tickets = jnp.round(jnp.nan_to_num(4 * sizes / sizes.mean())).astype(jnp.int32) + (sizes > 0)
    cumulative = jnp.cumsum(tickets)
    weights = (cumulative[-1] / jnp.maximum(tickets, 1)).astype(dual.dtype) / len(dual)

    def one(theta: Array, rows: Array) -> tuple[Array, Array]:
        g = per_row(weights[rows], dual) * dual[rows]
        value, gradient = linear_potential(problem, take(x, rows), g, theta[None], particles)
        return scale * value[0], scale * gradient[0]

    def evaluate(theta: Array, key: Array) -> tuple[Array, Array]:
        drawn = jax.random.randint(key, (len(theta), size), 0, cumulative[-1], jnp.int32)
        rows = jnp.searchsorted(cumulative, drawn, side="right", method="scan_unrolled")
        return jax.vmap(one)(theta, jnp.minimum(rows, len(dual) - 1))

    exact = gibbs_target(problem, x, dual, c, particles)
    return exact._replace(evaluate=evaluate, heat_budget=scale * heat_budget)


def mean_field_target(
    problem: Problem, particles: PyTree, temperature: Array, batch_size: int | None, heat_budget: Array | None
) -> Target:
    """`V`, with a new batch for each gradient."""

    def evaluate(theta: Array, key: Array) -> tuple[Array, Array]:
        batch = draw_batch(problem, batch_size, key)
        return mean_field_potential(problem, batch.x, batch.y, theta, particles)

    confinement = penalty_curvature(problem, flatten(particles), particles)
    return Target(evaluate, temperature, confinement, coupled=True, heat_budget=heat_budget)
