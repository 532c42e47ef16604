"""Finite leaves whose values are held in the wrong shares for the temperature.

Redraw one leaf of each particle with the odds `exp(−V/λ₂)`, and let `π` be the values' shares then, and `q` now. To do
that to a part `α` of the mass gains at least `λ₂·(KL(q‖π) − KL(q + α·(π − q)‖π))`, less what the energy's curvature
takes back.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import log_ndtr, xlogy

from pdajax._base.random import normal_like
from pdajax._diagnostics.heat import by_chance
from pdajax._diagnostics.sample import verdict_key
from pdajax._objectives.evaluator import kernel
from pdajax._objectives.objective import Objective

PARTS = np.r_[0, 4.0 ** -np.arange(5)]  # α
MOST_CHANGES = 1024  # each costs a pass. With more values, a usual number of particles says little of their shares


def _divergence(shares: Array, log_goal: Array) -> Array:
    return jnp.sum(xlogy(shares, shares) - jnp.where(shares > 0, shares * log_goal, 0))


def _gain(objective: Objective, theta: Array, heights: Array, is_own: Array, in_leaf: Array, key: Array) -> Array:
    """For one leaf. Each particle has a row of `V` after each change, and a row that marks its own values."""
    count, heights = len(theta), jnp.where(in_leaf[None] & ~jnp.isnan(heights), heights, jnp.inf)
    log_odds = jax.nn.log_softmax((heights.min(axis=1, keepdims=True) - heights) / objective.lambda2)
    own = (is_own & in_leaf[None]).argmax(axis=1)
    shares = jnp.mean(own[:, None] == jnp.arange(len(in_leaf))[None], axis=0, dtype=theta.dtype)
    log_goal = jax.nn.logsumexp(log_odds, axis=0) - math.log(count)

    drawn = jnp.argmax(log_odds - jnp.log(-log_ndtr(normal_like(key, log_odds))), axis=1)  # by Gumbel's trick
    before, after = jnp.take_along_axis(heights, jnp.stack([own, drawn], axis=1), axis=1).T
    pool, parts = jnp.concatenate([theta, objective.space.choices.changed(theta, drawn)]), PARTS.astype(theta.dtype)
    energies = lax.map(lambda part: objective.energy(pool, jnp.stack([1 - part, part]).repeat(count) / count), parts)
    taken_back = jnp.maximum(energies - energies[0] - parts * jnp.mean(after - before), 0)
    left = jax.vmap(lambda part: _divergence(shares + part * (jnp.exp(log_goal) - shares), log_goal))(parts)
    gains = objective.lambda2 * (left[0] - left) - taken_back
    return jnp.where(jnp.isnan(gains), 0, gains).max()


@kernel
def gain_by_hopping(objective: Objective, theta: Array) -> Array:
    """The most for any one leaf. With no temperature, the scouts look for better values."""
    choices, potential = objective.space.choices, objective.first_variation(theta)
    if choices.changes > MOST_CHANGES:
        return jnp.zeros((), theta.dtype)

    def after(change: Array) -> tuple[Array, Array]:
        changed = choices.changed(theta, jnp.full(len(theta), change))
        return potential(changed)[0], jnp.all(changed == theta, axis=1)

    heights, is_own = lax.map(after, jnp.arange(choices.changes))
    key, leaves = verdict_key(jnp, 6), choices.owners[None] == np.arange(len(choices))[:, None]
    gains = lax.map(lambda in_leaf: _gain(objective, theta, heights.T, is_own.T, in_leaf, key), leaves)
    chance = jnp.stack([by_chance(objective.lambda2, len(theta), count - 1) for count in choices.counts])
    return jnp.where(objective.lambda2 > 0, (gains - chance).max(initial=0), 0)
