"""The potentials that the samplers are run on."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdajax._base.trees import Scalar, row_sums
from pdajax._objectives.composite import Composite
from pdajax._samplers.target import Point, Target

TICKETS = 4  # for an example of average |g|: the chances are then proportional to |g| to within a quarter of that


def gibbs_target(objective: Composite, dual: Array, theta: Array, c: Scalar = 1.0) -> Target:
    """`f = (c/λ₂)·V_g`, at temperature 1, for particles near `theta`."""
    factor, potential = c / objective.lambda2, objective.potential(dual)

    def evaluate(theta: Array, *_: Any) -> Point:
        value, gradient = potential(theta)
        return Point(theta, factor * value, factor * gradient)

    confinement = factor * objective.confinement(theta)
    return Target(evaluate, objective.space, jnp.ones_like(confinement), confinement)


def subsampled_gibbs_target(
    objective: Composite, dual: Array, theta: Array, c: Scalar, size: int, budget: Array
) -> Target:
    """`f`, with its sum estimated from `size` examples drawn about in proportion to `|gᵢ|`.

    That wastes no draw on the zeros of a minibatch dual. Each particle draws its own: a shared
    subsample would push them all one way, an error in the predictions that no number of particles removes.
    """
    factor, sizes = c / objective.lambda2, objective.outer.weighted(row_sums(jnp.abs(dual)))
    # Whole tickets: sums of floats would lose small entries, and let rounding decide which rows are drawn.
    tickets = jnp.round(jnp.nan_to_num(TICKETS * sizes / sizes.mean())).astype(jnp.int32) + (sizes > 0)
    cumulative = jnp.cumsum(tickets)
    shares = objective.outer.weighted((cumulative[-1] / jnp.maximum(tickets, 1)).astype(dual.dtype) / len(dual))

    def one(theta: Array, rows: Array) -> tuple[Array, Array]:
        drawn = objective.take(rows)
        value, gradient = drawn.over(drawn.data._replace(shares=shares[rows])).potential(dual[rows])(theta[None])
        return factor * value[0], factor * gradient[0]

    def evaluate(theta: Array, key: Array, _: Any) -> Point:
        drawn = jax.random.randint(key, (len(theta), size), 0, cumulative[-1], jnp.int32)
        rows = jnp.searchsorted(cumulative, drawn, side="right", method="scan_unrolled")
        return Point(theta, *jax.vmap(one)(theta, jnp.minimum(rows, len(dual) - 1)))

    return gibbs_target(objective, dual, theta, c)._replace(evaluate=evaluate, subsampled=True, budget=factor * budget)


def mean_field_target(
    objective: Any, theta: Array, temperature: Array, curvature: Array, batch_size: int | None, budget: Array
) -> Target:
    """`V`, with a new batch for each gradient. A point's extra is its `Field`, without the gradient."""
    # It is 0 until the step rule has measured the curvature, so always under a step that the user gave.
    thermal_move = lax.stop_gradient(jnp.where(curvature > 0, jnp.sqrt(temperature / curvature), 0))

    def evaluate(theta: Array, key: Array, _: Any) -> Point:
        field = objective.draw(batch_size, key).smoothed_field(theta, thermal_move)
        energy = field.risk + objective.lambda1 * objective.penalties(theta).mean()
        return Point(theta, energy, field.gradient, field._replace(gradient=None))

    subsampled = batch_size is not None or not objective.offers.finite
    confinement = objective.confinement(theta)
    target = Target(evaluate, objective.space, temperature, confinement, True, subsampled, budget)
    if not objective.offers.one_batch:
        return target
    return target._replace(halves=lambda theta: [half.field(theta).gradient for half in objective.halves()])
