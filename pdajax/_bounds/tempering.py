"""Draws from a Gibbs distribution `exp(−f)` that owe nothing to any run, by sequential Monte Carlo.

Chains start from a broad distribution `exp(−f₀)`, and cool through `exp(−(1 − β)·f₀ − β·f)` as β rises to 1. Each
rise reweighs them, and resampling then moves chains between wells that they can no longer cross. They are cooled in
independent *islands*, whose scatter shows how well the wells' shares are known.
"""

import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtr
from jax.tree_util import register_dataclass

from pdajax._base.random import normal_like, subkey
from pdajax._objectives.composite import Composite
from pdajax._samplers.kinetic import KineticLangevin
from pdajax._samplers.run import run
from pdajax._samplers.target import Chain, Point, Target, start_chain

ISLANDS = 16
STAGE = 10  # steps at each β
WIDTHS = 2.0 ** np.arange(-12, 21)  # those tried for the broad distribution
SCOUTS = 64  # draws at each
UNEVEN = 0.7  # an island is resampled when its weights are worth less than this share of its chains


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Careful(KineticLangevin):
    """Half the usual step, for a quarter of its bias."""

    def _safe_step(self, target: Target, theta: Array, chain: Chain) -> Array:
        return super()._safe_step(target, theta, chain) / 2


class Cooled(NamedTuple):
    theta: Array  # island after island
    log_mass: Array  # each island's estimate of log ∫exp(−f), up to a shared constant


def effective_share(log_weights: Array) -> Array:
    """The share of equal weights that these are worth, along the last axis."""
    return 1 / (log_weights.shape[-1] * jnp.sum(jax.nn.softmax(log_weights) ** 2, axis=-1))


def _broad_width(objective: Composite, dual: Array, noise: Array) -> Array:
    """A standard deviation for the free columns that takes in every place where a well might be.

    That is twice the widest at which a quarter of the draws have a regulariser no higher than at the origin, give or
    take the heat and the range of the rest of `f`.
    """
    bare = copy.copy(objective)
    bare.lambda1 = 0

    def scout(width: Array) -> tuple[Array, Array]:
        theta = objective.space.scatter(noise, width)
        cost = objective.lambda1 / objective.lambda2 * objective.penalties(theta)
        rest = bare.potential(dual)(theta)[0] / objective.lambda2
        return jnp.sort(cost)[len(cost) // 4], jnp.nanmax(rest) - jnp.nanmin(rest)

    widths = jnp.asarray(WIDTHS, noise.dtype)
    costs, ranges = lax.map(scout, widths)
    within_reach = costs <= costs[0] + ranges + objective.space.dimension
    return 2 * jnp.max(jnp.where(within_reach & jnp.isfinite(ranges), widths, widths[0]))


def _resample(log_weights: Array, key: Array) -> Array:
    """For each place in each island, the chain that takes it. Systematic resampling keeps shares the steadiest."""
    size = log_weights.shape[1]
    marks = (jnp.arange(size)[None] + ndtr(normal_like(key, log_weights[:, :1]))) / size
    edges = jnp.cumsum(jax.nn.softmax(log_weights), axis=1)
    return jax.vmap(lambda ends, at: jnp.searchsorted(ends[:-1], at, side="right"))(edges, marks)


def cool(objective: Composite, dual: Array, target: Target, size: int, stages: Array, key: Array) -> Cooled:
    """Cool islands of `size` chains each into the Gibbs distribution of `dual`, whose potential is `target`."""
    space, count = objective.space, ISLANDS * size
    noise = normal_like(subkey(key, 0), jnp.zeros((count, len(space.free)), dual.dtype))
    width = _broad_width(objective, dual, noise[:SCOUTS]) if space.free.any() else jnp.ones((), dual.dtype)
    stiffness = space.free[None] / width**2

    def broad(theta: Array) -> Array:
        return jnp.sum(stiffness * theta**2, axis=1) / 2

    def excess(theta: Array) -> Array:
        """`f − f₀`, by island. A chain where `f` is undefined gets no weight."""
        difference = target.evaluate(theta, key, None).value - broad(theta)
        return jnp.nan_to_num(difference, nan=jnp.finfo(theta.dtype).max).reshape(ISLANDS, size)

    def at(beta: Array) -> Target:
        def evaluate(theta: Array, *rest: Any) -> Point:
            cold = target.evaluate(theta, *rest)
            value = (1 - beta) * broad(theta) + beta * cold.value
            return Point(theta, value, (1 - beta) * stiffness * theta + beta * cold.gradient)

        return target._replace(evaluate=evaluate, confinement=jnp.zeros_like(beta))

    theta = space.scatter(normal_like(subkey(key, 1), noise), width)
    first = excess(theta)
    # The first rise changes a typical weight by less than a factor of e. The rest are in equal ratios.
    hottest = 1 / jnp.maximum(2 * (jnp.median(first) - first.min()), 1)

    def stage(index: Array, carry: tuple[Array, Chain, Array, Array]) -> tuple[Array, Chain, Array, Array]:
        theta, chain, log_weights, before = carry
        beta = hottest ** ((stages - 1 - index) / jnp.maximum(stages - 1, 1)).astype(theta.dtype)
        for_marks, for_velocity, for_steps = jax.random.split(jax.random.fold_in(key, index), 3)
        log_weights -= (beta - before) * (excess(theta) - first.min())
        due = ((effective_share(log_weights) < UNEVEN) | (index == stages - 1))[:, None]
        places = jnp.where(due, _resample(log_weights, for_marks), jnp.arange(size)[None])
        theta = theta[(places + size * jnp.arange(ISLANDS)[:, None]).reshape(-1)]
        log_weights = jnp.where(due, jax.nn.logsumexp(log_weights, axis=1, b=1 / size, keepdims=True), log_weights)
        chain = chain._replace(velocity=start_chain(space, theta, 1.0, for_velocity).velocity)  # so that copies part
        moved = run(Careful(num_steps=STAGE), at(beta), theta, chain, jnp.int32(1), for_steps, fresh=True)
        return moved.theta, moved.chain, log_weights, beta

    start = theta, start_chain(space, theta, 1.0, subkey(key, 2)), jnp.zeros_like(first), jnp.zeros_like(hottest)
    theta, _, log_weights, _ = lax.fori_loop(0, stages, stage, start)
    return Cooled(theta, log_weights[:, 0])
