"""The loss and the regulariser, over many examples or many particles."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from pdajax._network import activations, map_tiles, tile_rows
from pdajax._problem import Problem, has_gaussian_prior
from pdajax._trees import PyTree, flatten, row_sums, unflatten


def losses(problem: Problem, z: Array, y: PyTree) -> Array:
    """`ℓ(zᵢ, yᵢ)` for each example."""
    return jnp.asarray(jax.vmap(problem.loss)(z, y), z.dtype)


def risk(problem: Problem, z: Array, y: PyTree) -> Array:
    return losses(problem, z, y).mean()


def slopes(problem: Problem, z: Array, y: PyTree) -> Array:
    """`ℓ′(zᵢ, yᵢ)` for each example."""
    return jax.grad(lambda z: losses(problem, z, y).sum())(z)


def bend(problem: Problem, z: Array, y: PyTree) -> Callable[[Array], Array]:
    """The map `v ↦ ℓ″(zᵢ, yᵢ)·vᵢ`."""
    return jax.linearize(lambda z: slopes(problem, z, y), z)[1]


def half_mean_square(values: Array) -> Array:
    return 0.5 * row_sums(values**2).mean()


def spread(problem: Problem, first: PyTree, second: PyTree, x: PyTree, y: PyTree, z: Array) -> tuple[Array, Array]:
    """`mean ℓ″·Var h` and `mean ℓ″²·Var h`, with the variance taken between two draws of each particle."""

    def tile(rows: PyTree) -> tuple[Array, Array]:
        x, y, z = rows
        change = activations(problem.neuron, first, x) - activations(problem.neuron, second, x)
        bent = jax.vmap(bend(problem, z, y))(change)
        return row_sums((change * bent).mean(axis=0)), row_sums((bent**2).mean(axis=0))

    of_loss, of_slope = map_tiles(tile, (x, y, z), tile_rows(problem.neuron, first, x))
    return of_loss.mean() / 2, of_slope.mean() / 2


def penalties(problem: Problem, theta: Array, like: PyTree) -> Array:
    """`r(θᵣ)` for each row of `theta`."""
    return jnp.asarray(jax.vmap(problem.regularizer)(unflatten(theta, like)), theta.dtype)


def penalty_gradient(problem: Problem, theta: Array, like: PyTree) -> Array:
    return jax.grad(lambda theta: penalties(problem, theta, like).sum())(theta)


def mean_penalty(problem: Problem, particles: PyTree) -> Array:
    return penalties(problem, flatten(particles), particles).mean()


def penalty_curvature(problem: Problem, theta: Array, like: PyTree) -> Array:
    """The curvature of `λ₁·r`. For a user's `r`, the slope of `∇r` against `θ` across the particles."""
    if has_gaussian_prior(problem):
        return jnp.asarray(2 * problem.lambda1)
    centred = theta - theta.mean(axis=0, keepdims=True)
    slope = jnp.sum(centred * penalty_gradient(problem, theta, like)) / jnp.sum(centred**2)
    return problem.lambda1 * jnp.maximum(jnp.nan_to_num(slope, posinf=0.0), 0)


def energy_scale(problem: Problem, risk: Array, regularizer: Array) -> Array:
    """The size of the energy `risk + λ₁·E r`: the yardstick for errors in the objective."""
    return jnp.abs(risk) + problem.lambda1 * jnp.abs(regularizer) + problem.lambda2
