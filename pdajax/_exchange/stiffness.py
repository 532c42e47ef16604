"""How stiffly a descent on the augmented Lagrangian holds the constraints."""

import jax.numpy as jnp
from jax import Array

from pdajax._base.random import normal_like
from pdajax._exchange.region import column_lengths
from pdajax._objectives.lagrangian import Constraints, Multipliers
from pdajax._objectives.objective import Objective

STIFF = 50.0  # of the constraints. With more, they make a narrow curved valley, along which a descent crawls
NEARBY = 64  # points, which give a spread to within a tenth or two


def _nearby(objective: Objective, theta: Array, weights: Array, count: int, key: Array) -> Array:
    """Points that are spread round the particles' mass, about as widely as a search looks."""
    normal = normal_like(key, jnp.zeros((count, theta.shape[1]), theta.dtype))
    lengths = column_lengths(objective.space, theta, weights)
    space, heaviest = objective.space, theta[weights.argmax()][None] + 0 * normal
    moved = space.move(heaviest, space.tangent(heaviest, lengths * normal))[0]
    return jnp.where(space.discrete[None], space.scatter(normal, 1), moved) if space.choices else moved


def _spread(values: Array) -> Array:
    spread = jnp.nanstd(jnp.where(jnp.isfinite(values), values, jnp.nan), axis=0)
    rounding = jnp.finfo(values.dtype).eps ** 0.5 * jnp.nanmax(jnp.abs(values), axis=0)
    return jnp.where(spread > rounding, spread, jnp.maximum(jnp.nan_to_num(rounding, posinf=0.0), 1))


def stiffness(objective: Objective, theta: Array, weights: Array, factor: float | None, key: Array) -> Array:
    """At a `factor` of 1, a miss as large as a function's spread costs about as much as `V` varies by.

    Each move of the multipliers divides their error by about the factor, and loses as many digits. `None` takes the
    most that leaves three quarters of them.
    """
    constraints, eps = Constraints(objective), jnp.finfo(theta.dtype).eps
    points = _nearby(objective, theta, weights, NEARBY + 2 * len(constraints.lower), key)
    values, potential = constraints.at(points), objective.first_variation(theta, weights)(points)[0]
    spreads = _spread(values)
    unmixed = _inverse_correlation(values / spreads[None], constraints.lower == constraints.upper)
    return (factor or eps**-0.25) * _spread(potential) * unmixed / jnp.outer(spreads, spreads)


def stiffest(objective: Objective, theta: Array, weights: Array, own: Multipliers | None, key: Array) -> Multipliers:
    """A run's own multipliers, or 0 if they aren't known, with the most stiffness that the floats allow."""
    rho = stiffness(objective, theta, weights, None, key)
    return Multipliers(0 * rho[0] if own is None else own.values, rho)


def _inverse_correlation(standard: Array, is_equality: Array) -> Array:
    """Powers of θ are nearly alike, and the differences between them must be held as stiffly as their sums."""
    standard = jnp.where(jnp.isfinite(standard), standard, 0)
    centred, identity = standard - standard.mean(axis=0, keepdims=True), jnp.eye(len(is_equality), dtype=standard.dtype)
    correlation = jnp.where(jnp.outer(is_equality, is_equality), centred.T @ centred / len(centred), 0)
    own = jnp.maximum(jnp.diag(correlation), 1) + jnp.finfo(standard.dtype).eps ** 0.4  # one may be given twice
    inverse = jnp.linalg.inv((1 - identity) * correlation + jnp.diag(own))
    return (inverse + inverse.T) / 2
