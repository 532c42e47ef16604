"""What the sampler is run on: the force of `V`, with `ĝ = g + P·(ℓ′ − g)` in place of `ℓ′`."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pdajax._objectives.composite import Composite
from pdajax._samplers.kinetic import STRONG_DAMPING
from pdajax._samplers.target import Point, Target
from pdajax._solvers.augmented.softening import Softening

BELOW_STIFFEST = 0.3  # Λ* over Λ. Λ, and Λ* with it, then falls until something that P can't soften limits the step
LEAD = 0.5  # updates by which the softened modes look ahead. That damps them by LEAD·Λ*/Λ, and no other mode
AVERAGING = 0.6  # w, over the softened modes' damping. Linearised, the loop is stable only below 1
FRICTION = 1.5  # over √μ: a little under the critical 2, as most of the slow modes are stiffer than μ


class Found(NamedTuple):
    """What an evaluation finds, beside the force."""

    dual: Array  # g
    aim: Array  # ĝ
    stiff: Array  # the stiff part of ℓ′ − g; all 0 before the first evaluation
    outputs: Array  # z
    heights: Array  # V with ĝ, at each particle


def augmented_target(
    objective: Composite, theta: Array, dual: Array, outputs: Array, soften: Softening, root: Array, budget: Array
) -> Target:
    """For the variables `θ·root`."""

    def evaluate(scaled: Array, _: Array, before: Found) -> Point:
        theta = scaled / root
        risk, z = objective.measure(theta)
        slopes = objective.outer.slopes(z)
        dual = objective.outer.within_reach(before.dual, slopes)
        stiff = soften.stiff(slopes - dual)
        ahead = LEAD * soften.of_stiff(jnp.where(before.stiff.any(), stiff - before.stiff, 0))
        aim = slopes - soften.spread(stiff - ahead, z)
        heights, gradient = objective.potential(aim)(theta)

        energy = risk + objective.lambda1 * objective.penalties(theta).mean()
        found = Found(dual, aim, stiff, z, heights)
        return Point(scaled, energy, gradient / root, found)

    def average(found: Found, damping: Array) -> Found:
        weight = AVERAGING * jnp.minimum(damping + LEAD * BELOW_STIFFEST, STRONG_DAMPING)
        return found._replace(dual=found.dual + weight * (found.aim - found.dual))

    start = Found(dual, dual, jnp.zeros_like(soften.inverse[0]), outputs, 0 * theta[:, 0])
    target = Target(evaluate, objective.space, objective.lambda2, objective.confinement(theta), coupled=True)
    return target._replace(budget=budget, friction=FRICTION, extra=start, adapt=average)
