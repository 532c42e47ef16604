"""How much of what a descent gains is only heat.

Particles at equilibrium lie above the floors of their wells, so a quench always gains energy, and loses as much or more
in entropy. If the particles are `1/u` times as hot as they should be, cooling them to λ₂ gains `fall·(1 − u + u·log u)`
in all, where `fall` is the energy of the whole quench. Two thermometers give `u`.
"""

import math

import jax.numpy as jnp
from jax import Array

from pdajax._base.trees import quotient
from pdajax._diagnostics.reach import integrals
from pdajax._objectives.objective import Objective

STEEPEST = 4  # the highest power of the distance that a well is taken to rise by
PROBE = 0.3  # of a well's thermal width: short enough to read its curvature, and long enough to cross some kinks
SAMPLER_BIAS = 0.2  # how much too hot a sound sampler may run: that costs under 2% of the heat
RARITY = 4  # chance passes its allowance in at most one run of e⁴


def _by_work(fall: Array, work: Array, heat: Array) -> Array:
    """Equipartition: at equilibrium `E ∇V·(θ − floor) = 2·heat`, in a well of any shape. That mean is the `work`.

    A well that rises as the power `k` of the distance has `work = k·fall`. From a plateau `k` is taken as 1.
    """
    return quotient(2 * heat, jnp.clip(work, fall, STEEPEST * fall), 1)


def probe_move(objective: Objective, shares: Array, theta: Array, gradient: Array, normal: Array) -> Array:
    """A random move, shorter than the thermal width `λ₂/|∂ⱼV|` of each column. Walls would spoil its reading."""
    [forces] = integrals(shares, gradient**2)
    widths = jnp.where(objective.space.walled, 0, quotient(objective.lambda2, jnp.sqrt(forces)))
    return objective.space.tangent(theta, PROBE * widths[None] * normal)


def reading(objective: Objective, count: int, curvature: Array, scatter: Array) -> Array:
    """`u`, from the mean of the probe times the change in `∇V`, and the mean square of that product's terms.

    At equilibrium `E (∂ⱼV)² = λ₂·E ∂ⱼ²V` in each column, by parts. It errs by one standard error on the cool side.
    """
    columns = int((~objective.space.walled & ~objective.space.discrete).sum())
    return quotient(curvature + jnp.sqrt(scatter / count), PROBE**2 * objective.lambda2 * columns, 1)


def _cooling_gain(fall: Array, u: Array) -> Array:
    u = jnp.maximum(jnp.fmin(u, 1), 0)
    return fall * (1 - u + u * jnp.log(jnp.where(u > 0, u, 1)))


def beyond_heat(objective: Objective, count: int, fall: Array, work: Array, coolness: Array) -> Array:
    """The part of a quench's `fall` that is left once the entropy is paid for.

    The work sees errors in every direction. Where it is more than a sampler's bias and chance explain, the rest is
    drift and not heat, and costs no entropy. But it reads low when particles are hot enough to leave their wells. The
    probe sees that, but reads high when only the stiffest directions are hot, so it can't claim the usual heat.
    """
    u = _by_work(fall, work, objective.heat)
    doubt = SAMPLER_BIAS + 3 * math.sqrt(2 / max(count * objective.space.dimension, 1))  # three errors of a chi-squared
    by_work = jnp.fmax(_cooling_gain(fall, u), fall * (1 - (1 + doubt) * u))
    return jnp.maximum(by_work, jnp.minimum(_cooling_gain(fall, coolness), fall - objective.heat))


def by_chance(objective: Objective, count: int, freedom: int) -> Array:
    """What fitting `freedom` numbers may gain from `count` particles at equilibrium.

    It is `λ₂/2M` times a chi-squared of so many degrees, whose tail is bounded by Laurent and Massart (2000).
    """
    quantile = freedom + 2 * math.sqrt(freedom * RARITY) + 2 * RARITY
    return objective.lambda2 / (2 * count) * quantile
