"""Whether the constraints are met, and if they aren't, whether any distribution could meet them.

Let `d` point the way that the means miss their ends `b`. If `d·c(θ) > d·b` at every θ, then `d·E c > d·b` under every
distribution, so none meets the constraints (Farkas). A solver that can't meet them ends where `d` has that property.
The exchange method's multipliers are such a `d` themselves.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pdajax._base.arrays import Array, when
from pdajax._diagnostics.sample import Subsample, verdict_key
from pdajax._exchange.region import column_lengths, region_of
from pdajax._exchange.rounds import CARRIED
from pdajax._exchange.search import MOST_STARTS, search
from pdajax._exchange.stiffness import stiffest, stiffness
from pdajax._objectives.evaluator import kernel
from pdajax._objectives.lagrangian import Constraints, Means, Multipliers
from pdajax._objectives.objective import Objective

LENIENCE = 2.25  # times the heat: the multipliers jitter too, and a solver must mend a miss before it is blamed
CLEAR = 0.25  # of the particles' own miss, that must be left at the best θ. A descent that stops short leaves less
MINOR = 1e-4  # of the largest entry's part in that miss. An entry with less is not at fault


class Feasibility(NamedTuple):
    is_met: Array
    violation: Array
    at_fault: Array  # the entries that no distribution can meet together; none, if some may


@kernel
def judging(
    objective: Objective, theta: Array, masses: Array, own: Multipliers | None, is_weighed: Array
) -> Multipliers:
    """Stiff constraints would stall the status's short descents, but without multipliers only stiffness holds them."""
    if own is None:
        return stiffest(objective, theta, masses, None, verdict_key(jnp, 4))
    rho = stiffness(objective, theta, masses, 1.0, verdict_key(jnp, 4))
    is_softer = (jnp.diag(own.stiffness) <= jnp.diag(rho)).all() & ~is_weighed
    return own._replace(stiffness=jnp.where(is_softer, own.stiffness, rho))


@kernel
def _missed(
    objective: Objective, theta: Array, masses: Array, own: Multipliers | None, trifle: Array
) -> tuple[Means, Array]:
    constraints = Constraints(objective)
    is_missed = constraints.beyond_chance(theta, masses, own, LENIENCE * objective.lambda2, trifle)
    return constraints.means(theta, masses), is_missed


@kernel
def _along(objective: Objective, way: Array, mean: Array, points: Array) -> tuple[Array, Array]:
    """`d·(c(θ) − E c)`, and its gradient."""
    values, gradients = Constraints(objective).under(jnp.sum).potential(way[None])(points)
    return values - way @ mean, gradients


def _lowest_along(sample: Subsample, theta: Array, masses: Array, way: Array, mean: Array) -> Array:
    """The least that a search finds."""
    xp, region = sample.xp, region_of(sample.space, column_lengths(sample.space, theta, masses))
    potential = sample.of_points(_along, way, mean, batch=MOST_STARTS)
    carried = xp.resize(theta, (CARRIED, theta.shape[1]))
    return search(potential, region, theta, masses, carried, MOST_STARTS, verdict_key(xp, 5)).values.min()


def feasibility(
    sample: Subsample,
    theta: Array,
    masses: Array,
    own: Multipliers | None,
    judged: Multipliers,
    is_weighed: bool,
    trifle: Array,
) -> Feasibility:
    """Multipliers that come of a weighing have no stiffness of their own."""
    xp, own = sample.xp, judged if is_weighed else own
    rho, (means, is_missed) = (own or judged).stiffness, sample.call(_missed, theta, masses, own, trifle)

    def blamed(_: Array) -> Array:
        way = judged.values if is_weighed else rho @ means.miss
        missed, lowest = way @ means.miss, _lowest_along(sample, theta, masses, way, means.mean)
        is_impossible = (missed + lowest > CLEAR * missed + xp.abs(way) @ means.rounding) & (lowest < np.inf)
        parts = way**2 / xp.diag(rho)
        return is_impossible & (parts > MINOR * parts.max())

    at_fault = when(xp, is_missed.any(), blamed, xp.zeros(len(rho), bool))
    return Feasibility(~is_missed.any(), xp.abs(means.miss).max(), at_fault)
