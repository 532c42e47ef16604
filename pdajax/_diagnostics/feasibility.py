"""Whether the constraints are met, and if they aren't, whether any distribution could meet them.

Let `d` point the way that the means miss their ends `b`. If `d·c(θ) > d·b` at every θ, then `d·E c > d·b` under every
distribution, so none meets the constraints (Farkas). A solver that can't meet them ends where `d` has that property.
The exchange method's multipliers are such a `d` themselves.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pdajax._base.trees import only_if
from pdajax._exchange.region import column_lengths, region_of
from pdajax._exchange.rounds import CARRIED
from pdajax._exchange.search import MOST_STARTS, search
from pdajax._exchange.stiffness import stiffest, stiffness
from pdajax._objectives.lagrangian import Constraints, Multipliers
from pdajax._objectives.objective import Objective

LENIENCE = 2.25  # times the heat: the multipliers jitter too, and a solver must mend a miss before it is blamed
CLEAR = 0.25  # of the particles' own miss, that must be left at the best θ. A descent that stops short leaves less
MINOR = 1e-4  # of the largest entry's part in that miss. An entry with less is not at fault


class Feasibility(NamedTuple):
    is_met: Array
    violation: Array
    at_fault: Array  # the entries that no distribution can meet together; none, if some may


def judging(
    objective: Objective, theta: Array, masses: Array, own: Multipliers | None, is_weighed: bool, key: Array
) -> Multipliers:
    """Stiff constraints would stall the status's short descents, but without multipliers only stiffness holds them."""
    if own is None:
        return stiffest(objective, theta, masses, None, key)
    rho = stiffness(objective, theta, masses, 1.0, key)
    is_softer = (jnp.diag(own.stiffness) <= jnp.diag(rho)).all() & (not is_weighed)
    return own._replace(stiffness=jnp.where(is_softer, own.stiffness, rho))


def feasibility(
    objective: Objective,
    theta: Array,
    masses: Array,
    own: Multipliers | None,
    held: Multipliers,
    is_weighed: bool,
    trifle: Array,
    key: Array,
) -> Feasibility:
    """Multipliers that come of a weighing have no stiffness of their own."""
    own = held if is_weighed else own
    rho = (own or held).stiffness
    constraints = Constraints(objective)
    means, is_met = (
        constraints.means(theta, masses),
        ~constraints.beyond_chance(theta, masses, own, LENIENCE * objective.lambda2, trifle).any(),
    )

    def blamed(_: Array) -> Array:
        way, space = held.values if is_weighed else rho @ means.miss, objective.space
        missed, linear = way @ means.miss, constraints.under(lambda mean: way @ (mean - means.mean))
        region = region_of(space, column_lengths(space, theta, masses))
        carried = jnp.resize(theta, (CARRIED, theta.shape[1]))
        lowest = search(linear, region, theta, masses, carried, MOST_STARTS, key).excess.min()
        is_impossible = (missed + lowest > CLEAR * missed + jnp.abs(way) @ means.rounding) & (lowest < jnp.inf)
        parts = way**2 / jnp.diag(rho)
        return is_impossible & (parts > MINOR * parts.max())

    return Feasibility(is_met, jnp.abs(means.miss).max(), only_if(~is_met, blamed, jnp.zeros(len(rho), bool)))
