"""The size of an objective, which errors in it are held against.

It is multiplied as the objective is. A constant in the risk or the regulariser leaves it alone, and so do the origin
and the units of θ.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pdajax._base.random import Purpose, fixed_key, normal_like
from pdajax._objectives.objective import Objective, mean_over

SHRINKAGE = 0.1  # of the particles' spread: an error that anyone would call plain
OFF_CENTRE = 1e-3  # of the same, by which they are shifted too: some risks feel nothing but their mean
RESOLUTION = 32  # units in the last place of θ. Particles that have all met at one point are told apart no finer
RUNGS = 2.0 ** np.arange(-12, 3)  # multiples of Newton's step on a regulariser, which is exact only for a parabola


def scale_of(objective: Objective, theta: Array, outputs: Any, weights: Array | None = None) -> Array:
    """The risk's part, the regulariser's and the heat."""
    heat, choices = objective.heat, objective.space.choices
    heat = heat + objective.lambda2 * math.log(choices.combinations) if choices else heat
    return objective.risk_scale(theta, outputs, weights) + _penalty_excess(objective, theta, weights) + heat


def _lowest_penalty(objective: Objective, theta: Array) -> Array:
    """The lowest `r` in sight: at a particle, or down the slope from the lowest of them."""
    space, penalties = objective.space, objective.penalties
    if objective.has_gaussian_prior:
        return penalties(space.project(0 * theta[:1]))[0]
    own, slope_of = penalties(theta), jax.grad(lambda at: penalties(at).sum())
    lowest = (jnp.arange(len(theta)) == own.argmin()).astype(theta.dtype)[None] @ theta
    slope, curvature = jax.linearize(slope_of, lowest)
    newton = jnp.sum(slope**2) / jnp.sum(slope * curvature(slope))
    by_spread = jnp.sqrt(jnp.mean(space.offsets(theta) ** 2) / jnp.sum(slope**2))  # where it doesn't curve
    step = jnp.where(jnp.isfinite(newton) & (newton > 0), newton, by_spread)
    tried = penalties(space.project(lowest - step * RUNGS[:, None].astype(theta.dtype) * slope))
    return jnp.minimum(own.min(), jnp.where(jnp.isfinite(tried), tried, jnp.inf).min())


def _penalty_excess(objective: Objective, theta: Array, weights: Array | None) -> Array:
    """`λ₁·E r` above its lowest value, so that a constant in `r` counts for nothing."""
    lowest = jnp.zeros((), theta.dtype) if objective.free_mass else _lowest_penalty(objective, theta)
    rounding = jnp.finfo(theta.dtype).eps * jnp.abs(lowest)
    return objective.lambda1 * jnp.maximum(mean_over(objective.penalties(theta) - lowest, weights), rounding)


def cost_of_shrinking(objective: Objective, theta: Array, weights: Array | None) -> Array:
    """What the risk's curvature charges for drawing the particles a tenth of the way to their centre."""
    space, eps = objective.space, jnp.finfo(theta.dtype).eps
    offsets, finest = space.offsets(theta), RESOLUTION * eps * jnp.abs(theta)
    shift = OFF_CENTRE * offsets.std(axis=0, keepdims=True) + finest.mean(axis=0, keepdims=True)
    inward = space.tangent(theta, shift - SHRINKAGE * offsets)
    multiples = jnp.arange(3, dtype=theta.dtype)
    risks = lax.map(lambda times: _risk_after(objective, theta, times * inward, weights), multiples)
    curvature, rounding = (risks[0] - risks[1]) + (risks[2] - risks[1]), eps * risks[0]
    by_hops = _cost_of_hopping(objective, theta, weights) if space.choices else 0
    return jnp.nan_to_num(jnp.maximum(jnp.abs(curvature) / 2, jnp.abs(rounding)), posinf=0.0) + by_hops


def _risk_after(objective: Objective, theta: Array, move: Array, weights: Array | None) -> Array:
    """On an edge of the loss, to move a whole atom may cost without limit. So half moves twice as far."""
    if not objective.offers.edged:
        return objective.measure(objective.space.project(theta + move), weights)[0]
    pool = jnp.concatenate([theta, objective.space.project(theta + 2 * move)])
    return objective.measure(pool, None if weights is None else jnp.tile(weights, 2) / 2)[0]


def _cost_of_hopping(objective: Objective, theta: Array, weights: Array | None) -> Array:
    """Finite leaves can't shrink. For them it is what random changes of as much variance do to `V`."""
    normal = normal_like(fixed_key(jnp, Purpose.VERDICT), theta[:, :1])[:, 0]
    pool = jnp.concatenate([theta, objective.space.choices.hopped(theta, normal)])
    before, after = jnp.split(objective.first_variation(theta, weights)(pool)[0], 2)
    return SHRINKAGE**2 * jnp.nan_to_num(jnp.abs(after - before), posinf=0.0).mean()
