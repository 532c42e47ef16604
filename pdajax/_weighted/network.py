"""Particles with masses."""

from typing import NamedTuple

from jax import Array

from pdajax._objectives.objective import Objective


class Weighted(NamedTuple):
    """Particles, as the rows of `theta`, with their masses and their energy."""

    theta: Array
    weights: Array
    energy: Array


def weighted(objective: Objective, theta: Array, weights: Array) -> Weighted:
    return Weighted(theta, weights, objective.energy(theta, weights))
