"""From particles near an optimum of a few points to those points, and then to their last digits."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdajax._base.trees import rounding, select
from pdajax._numerics.newton import polish
from pdajax._objectives.lagrangian import Multipliers, lagrangian
from pdajax._objectives.objective import Objective
from pdajax._weighted.improve import Conic
from pdajax._weighted.multipliers import followed
from pdajax._weighted.network import Weighted, weighted
from pdajax._weighted.region import Region, column_lengths
from pdajax._weighted.search import NEGLIGIBLE

MOST_UNKNOWNS = 192  # positions and masses. Newton's method costs a gradient for each, and the cube of their number
MOST_ROUNDS = 24  # of the multipliers, each of which gains about a digit
CLOSING = 0.7  # of their last change. If they change by more, they are down to rounding, or the support is wrong


class _Round(NamedTuple):
    network: Weighted
    used: Any  # the multipliers that it was solved for
    asked: Any  # and those that it asks for
    change: Array
    gradients: Array
    rounds: Array
    goes_on: Array


def _joined(objective: Objective, network: Weighted, row: Array, lengths: Array) -> tuple[Array, Array]:
    """With that particle and its nearest at their centre of mass. A torus is unwrapped about each pair."""
    (theta, weights, _), space = network, objective.space
    pairs = jax.vmap(lambda other: space.gathered(jnp.stack([theta[row], other])))(theta)
    distances = jnp.sum(((pairs[:, 0] - pairs[:, 1]) / lengths) ** 2, axis=1)
    heir = jnp.where((weights > 0) & (jnp.arange(len(theta)) != row), distances, jnp.inf).argmin()
    share = weights[row] / (weights[row] + weights[heir])
    centre = space.project((theta[heir] + share * (pairs[heir, 0] - pairs[heir, 1]))[None])[0]
    return theta.at[heir].set(centre), weights.at[row].set(0).at[heir].add(weights[row])


def merged(objective: Objective, first: Weighted, largest_fall: float = jnp.inf) -> Weighted:
    """Each particle joins its nearest, lightest first, unless the energy then rises by more than rounding.

    Nor may it fall by more than that share of its size.
    """
    theta, weights, energy = first
    field, lengths = objective.field(theta, weights), column_lengths(objective.space, theta, weights)
    values = jnp.where(weights > 0, jnp.abs(field.value), 0)
    size = jnp.abs(energy) + weights @ values + objective.scale(theta, field.outputs, weights)
    highest, lowest = energy + NEGLIGIBLE * rounding(size), energy - largest_fall * size
    lightest_first = jnp.argsort(weights)

    def merge(index: Array, network: Weighted) -> Weighted:
        trial = weighted(objective, *_joined(objective, network, lightest_first[index], lengths))
        has_other = jnp.count_nonzero(network.weights) > 1
        return select(has_other & (trial.energy <= highest) & ~(trial.energy < lowest), trial, network)

    return lax.fori_loop(jnp.sum(weights == 0), len(weights), merge, first)


def finished(
    objective: Objective, multipliers: Multipliers | None, region: Region, network: Weighted
) -> tuple[Weighted, Multipliers | None, Array]:
    """Merge, and if few enough particles are left, solve for them by Newton's method. Also counts the gradients."""
    theta, weights, _ = network = merged(lagrangian(objective, multipliers), network)
    width, support = theta.shape[1] + 1, jnp.count_nonzero(weights)
    rows = jnp.argsort(-weights)[: max(MOST_UNKNOWNS // width, 1)]

    def solved(start: Weighted, multipliers: Multipliers | None) -> tuple[Weighted, Array]:
        (theta, weights, _), conic = (
            start,
            Conic(lagrangian(objective, multipliers), region.of_rows(rows), start.weights.sum()),
        )
        x, gradients = polish(conic.landscape(), conic.point(theta[rows], weights[rows]), support * width)
        few, masses = conic.split(x)
        return weighted(conic.objective, theta.at[rows].set(few), weights.at[rows].set(masses)), gradients

    def advance(at: _Round) -> _Round:
        network, gradients = solved(at.network, at.asked)
        at = at._replace(network=network, used=at.asked, gradients=at.gradients + gradients, rounds=at.rounds + 1)
        if at.asked is None:
            return at._replace(goes_on=jnp.bool_(False))
        asked = followed(objective, at.used, network.theta, network.weights)
        change = jnp.sum((asked.values - at.used.values) ** 2 / jnp.diag(asked.stiffness))
        goes_on = (change < CLOSING**2 * at.change) & (at.rounds < MOST_ROUNDS)
        return at._replace(asked=asked, change=change, goes_on=goes_on)

    none, unknown = jnp.asarray(0), jnp.full_like(network.energy, jnp.inf)
    start = _Round(network, multipliers, multipliers, unknown, none, none, support <= len(rows))
    end = lax.while_loop(lambda at: at.goes_on, advance, start)
    return end.network, end.used, end.gradients
