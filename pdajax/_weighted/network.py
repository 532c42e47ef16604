"""Particles with masses, and the rounding in their energy."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pdajax._objectives.objective import Objective


class Weighted(NamedTuple):
    """Particles, as the rows of `theta`, with their masses and their energy."""

    theta: Array
    weights: Array
    energy: Array


def weighted(objective: Objective, theta: Array, weights: Array) -> Weighted:
    return Weighted(theta, weights, objective.energy(theta, weights))


def rounding(*terms: Array) -> Array:
    """About the most that rounding adds to a sum of these terms, each itself a mean."""
    return 4 * jnp.finfo(terms[0].dtype).eps * sum(map(jnp.abs, terms))
