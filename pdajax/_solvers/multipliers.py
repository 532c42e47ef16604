"""The constraints' multipliers under a sampler. They follow the particles slowly, as a dual does."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdajax._objectives.lagrangian import Constraints, Multipliers
from pdajax._objectives.objective import Objective

STIFF = 8.0  # times the cost of a shift by one spread. The particles then undo all but a ninth of a multiplier's error
OF_CURVATURE = 0.5  # the share of the largest curvature that the constraints may make up. Steps shorten by √2
URGENCY, PATIENCE = 3, 10  # while missed, the stiffness grows as this power of the steps, after about so many
TRIFLE = 0.01  # of the scale: what a miss may be worth
RELAXING = 0.9  # what it keeps of that in each step, once it is met
FORGETTING = 10.0  # late in a run the multipliers average its last tenth, which takes the thermal noise out of them
FOLLOWING = 0.5  # the multipliers' rate, over the particles' damping. Linearised, the loop is stable only below 1


def first_multipliers(objective: Objective) -> Multipliers | None:
    if not objective.problem.constraints:
        return None
    zero = jnp.zeros_like(Constraints(objective).lower)
    return Multipliers(zero, jnp.diag(zero + 1))


def stiffened(
    objective: Objective, theta: Array, old: Multipliers, heat: Array, scale: Array, curvature: Array, t: Array
) -> Multipliers:
    """As stiff as the step allows at little cost, between what the temperature `heat` and the `scale` ask for.

    A constraint that stays missed grows stiffer still, or particles that spread would be held ever more loosely.
    """
    constraints = Constraints(objective)
    means = constraints.means(theta)
    steepness = jnp.mean(jax.vmap(jax.jacfwd(lambda row: constraints.at(row[None])[0]))(theta) ** 2, axis=0).sum(axis=1)
    per_energy = STIFF / (means.variance + means.miss**2 + means.rounding**2)
    cheap = OF_CURVATURE * curvature / (len(steepness) * steepness)
    rho = jnp.fmax(jnp.fmin(cheap, per_energy * scale), per_energy * heat)
    is_missed = constraints.beyond_chance(theta, None, old, heat, TRIFLE * scale)
    change = jnp.where(is_missed, 1 + URGENCY / (t + PATIENCE).astype(theta.dtype), RELAXING)
    kept = change * jnp.diag(old.stiffness)
    rho = jnp.where(jnp.isfinite(rho) & (rho > 0), jnp.maximum(rho, jnp.where(t > 1, kept, 0)), kept)
    return old._replace(stiffness=lax.stop_gradient(jnp.diag(rho)))


def followed(objective: Objective, theta: Array, old: Multipliers, damping: Array, t: Array) -> Multipliers:
    """`damping` is the share of their velocity that the particles forgot in this outer step, if that is below 1."""
    constraints = Constraints(objective)
    asked = constraints.slope(old, constraints.means(theta).mean)
    rate = jnp.minimum(FOLLOWING * jnp.minimum(damping, 1), FORGETTING / t.astype(damping.dtype))
    return old._replace(values=old.values + rate * (asked - old.values))
