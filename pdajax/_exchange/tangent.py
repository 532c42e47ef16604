"""The kernels of a `Tiled` program's search: a tangent that lies below the energy, and the bound that it gives."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pdajax._base.arrays import Array
from pdajax._base.trees import rounding
from pdajax._objectives.composite import Composite
from pdajax._objectives.evaluator import kernel


class Touching(NamedTuple):
    """A tangent, near some particles."""

    dual: Any  # or, for an objective that has none, the particles and their masses
    below: Array  # how far below the energy it is there: 0 wherever the loss is smooth, and NaN if that isn't known
    noise: Array  # the most that `V` is rounded by at a particle


@kernel
def touching(objective: Any, theta: Array, weights: Array) -> Touching:
    noise = jnp.where(weights > 0, rounding(objective.cancelled(theta)), 0).max()
    if not objective.offers.dual:
        return Touching((theta, weights), jnp.zeros_like(noise), noise)
    dual, below = objective.outer.subgradient(objective.outputs(theta, weights), objective.spread_outputs)
    return Touching(dual, below, noise)


@kernel
def potential_at(objective: Any, dual: Any, points: Array) -> tuple[Array, Array, Array]:
    """`V`, `∇V`, and the rounding of `V`, which far out may be a difference of large terms."""
    potential = objective.potential(dual) if objective.offers.dual else objective.first_variation(*dual)
    value, gradient = potential(points)
    return value, gradient, rounding(objective.cancelled(points))


@kernel
def per_unit_cost(objective: Composite, dual: Array, floor: Array, points: Array) -> tuple[Array, Array]:
    """`V/(λ₁·r)`, with `floor` in place of a lower cost. Free mass can make up for any size of particle."""
    value, gradient = objective.potential(dual)(points)
    cost, back = jax.vjp(lambda at: jnp.maximum(objective.lambda1 * objective.penalties(at), floor), points)
    return value / cost, (gradient - objective.space.tangent(points, back(value / cost)[0])) / cost[:, None]


@kernel
def free_mass_bound(
    objective: Composite, theta: Array, weights: Array, slopes: Array, energy: Array, ends: Array, lowest: Array
) -> Array:
    """`−mean ℓ*(g)`, for the `slopes` shrunk until `V ≥ 0` everywhere. `lowest` is the least `per_unit_cost` now."""
    z, outer = objective.outputs(theta, weights), objective.outer.plain
    wanted = slopes / (1 - jnp.minimum(lowest, 0))
    _, u, dual = outer.supporting(outer.tangent(wanted, z)[0], objective.spread_outputs)
    terms = outer.mean(outer.losses(u)), -outer.mean(dual * u)
    is_reached = outer.mean((dual - wanted) ** 2) <= jnp.finfo(z.dtype).eps * outer.mean(slopes**2)
    is_reached &= ~jnp.any(objective.lambda1 * objective.penalties(ends) < 0)  # no shrinking makes up for that
    bound = jnp.minimum(terms[0] + terms[1], energy) - 2 * rounding(*terms)
    return jnp.where(is_reached, bound, -jnp.inf)


@kernel
def largest_fall(objective: Composite, promised: Array) -> Array:
    """The most that the energy can fall, if its tangent promises this."""
    return objective.outer.largest_fall(promised, objective.count, objective.lambda1 != 0)
