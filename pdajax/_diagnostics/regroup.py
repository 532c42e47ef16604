"""Comparing wells where particles can't be given weights: in a `Functional`, or under a kernel with a pole.

Whole particles are carried from high wells to low ones instead. Each trial is a real set of particles, so its fall in
energy is real, however rough the groups and their heights are.
"""

import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import xlogy

from pdajax._base.trees import row_dots
from pdajax._diagnostics.descents import ENTROPY_PRICE, ROUNDINGS
from pdajax._objectives.evaluator import kernel
from pdajax._objectives.objective import Objective

GROUPS = 12  # each costs one energy. With more wells than this, only some are compared
TILTS = 0.05, 0.15, 0.45, 1.35, 4  # of a log share, for each standard deviation of height: from a little to all
JITTER = 1e-3  # of the way back to where it was, so that no particle lands on another
GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread evenly over [0, 1), so shares are met better than by chance


class Groups(NamedTuple):
    """Matrices with a row for each group and a column for each particle. Products with them follow any sharding."""

    leaders: Array  # a 1 at one particle
    members: Array  # a 1 at each particle that is nearest to this leader


def _energy(objective: Objective, theta: Array) -> Array:
    return objective.energy(objective.space.project(theta))


def _groups(theta: Array) -> Groups:
    """Each leader is the particle farthest from those before it, so every well apart gets one (Gonzalez, 1985)."""

    def add_leader(apart: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        leader = (jnp.arange(len(theta)) == apart.argmax()).astype(theta.dtype) + 0 * theta[:, 0]
        offsets = theta - jnp.sum(leader[:, None] * theta, axis=0, keepdims=True)
        squares = row_dots(offsets, offsets)
        return jnp.minimum(apart, squares), (leader, squares)

    leaders, squares = lax.scan(add_leader, jnp.inf + 0 * theta[:, 0], length=GROUPS)[1]
    return Groups(leaders, (jnp.arange(GROUPS)[:, None] == squares.argmin(axis=0)[None]).astype(theta.dtype))


def heights_by_removal(objective: Objective, theta: Array, rows: Array) -> Array:
    """`V/M` at each of these particles, up to a constant: what the energy falls by if it is taken to one common place.

    It isn't simply left out, since a user's function may count on the number of particles.
    """
    aside = theta.mean(axis=0, keepdims=True) + JITTER * theta.std(axis=0, keepdims=True)
    places = jnp.arange(len(theta))[:, None]
    return lax.map(lambda row: -_energy(objective, jnp.where(places == row, aside, theta)), rows)


def _landings(theta: Array, groups: Groups, bound_for: Array, spread_out: Array, normal: Array) -> Array:
    """Where each particle would land in the group that it is bound for.

    On the leader, it is surely in a well of known height. But charges must be `spread_out`, as the group is.
    """
    averaging = groups.members / jnp.maximum(groups.members.sum(axis=1, keepdims=True), 1)
    centres = averaging @ theta
    spreads = jnp.sqrt(averaging @ (theta - groups.members.T @ centres) ** 2)
    arrives = (bound_for[:, None] == jnp.arange(GROUPS)[None]).astype(theta.dtype)
    return jnp.where(spread_out, arrives @ centres + arrives @ spreads * normal, arrives @ (groups.leaders @ theta))


def _journeys(groups: Groups, wanted: Array) -> tuple[Array, Array]:
    """Which particles leave, and for which group, so that each group has about the `wanted` share."""
    shares = groups.members.mean(axis=1)
    lots = jnp.asarray(np.arange(groups.members.shape[1]) * GOLDEN % 1, wanted.dtype)
    chances = jnp.nan_to_num(jnp.maximum(1 - wanted / shares, 0)) @ groups.members
    room = jnp.cumsum(jnp.maximum(wanted - shares, 0))
    return lots < chances, jnp.sum((lots / chances * room[-1])[:, None] >= room[None, :-1], axis=1)


@kernel
def gain_by_regrouping(objective: Objective, theta: Array, normal: Array) -> Array:
    """The most that tilting the groups' shares towards the low ones gains, less the entropy, for quenched particles."""
    groups, energy = _groups(theta), _energy(objective, theta)
    shares, heights = groups.members.mean(axis=1), heights_by_removal(objective, theta, groups.leaders.argmax(axis=1))
    heights = heights - shares @ heights
    standard = heights / jnp.sqrt(shares @ heights**2)

    def gain(trial: Array) -> Array:
        tilt, spread_out = trial
        wanted = jax.nn.softmax(jnp.log(shares) - tilt * standard)
        divergence = jnp.sum(xlogy(wanted, wanted) - xlogy(wanted, shares))
        leaving, bound_for = _journeys(groups, wanted)
        landed = _landings(theta, groups, bound_for, spread_out > 0, normal)
        landed = landed + JITTER * (theta - landed)
        fall = energy - _energy(objective, jnp.where(leaving[:, None], landed, theta))
        return fall - ENTROPY_PRICE * objective.lambda2 * divergence

    gains = lax.map(gain, jnp.asarray(list(itertools.product(TILTS, (0, 1))), theta.dtype))
    gains = gains - ROUNDINGS * jnp.finfo(theta.dtype).eps * jnp.abs(energy)
    return jnp.where(jnp.isfinite(gains), gains, 0).max(initial=0)
