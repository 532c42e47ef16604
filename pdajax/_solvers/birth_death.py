"""Birth–death (Rotskoff, Jelassi, Bruna and Vanden-Eijnden, 2019): particles in high wells jump onto low ones.

Langevin dynamics takes exponentially long to carry mass over a barrier. A jump is made only where `V` differs by
more than heat can explain. At equilibrium that all but never happens, so the optimum stays where it is.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdajax._base.trees import Scalar, row_dots
from pdajax._objectives.objective import Objective
from pdajax._samplers.run import Moved
from pdajax._samplers.target import Point

# From `Jumps.points` to a second opinion of V at each, and each jump's cost.
Confirm = Callable[[Array], tuple[Array, Scalar]]

GROUP_SIZE = 32  # particles to each pair that may jump, so that one step moves little of the mass
MOST_PAIRS = 16  # a pair is weighed against every other
LARGEST_JOLT = 10  # budgets, which is what the status allows
JITTER = 1e-3  # of the jump: a copy lands that far short. Exact ones never part at λ₂ = 0, or are infinitely repelled
FREE_UPDATES = 800  # early on the other particles soon absorb a jump, so its cost is charged only bit by bit


@jax.custom_jvp
def undifferentiated(theta: Array) -> Array:
    """The particles, for a solver that was asked for jumps."""
    return theta


@undifferentiated.defjvp
def _refuse_derivative(*_: Any) -> Any:
    raise ValueError(
        "Birth–death moves mass between wells in jumps, which have no derivative, so a gradient through this solver "
        "would miss that mass. Pass birth_death=False, or for PDA rescue=False."
    )


@jax.custom_jvp
def infinite_under_grad(points: Array) -> Array:
    """A cost of 0, which forbids every jump in a run that is being differentiated."""
    return jnp.zeros((), points.dtype)


@infinite_under_grad.defjvp
def _forbid_jumps(primals: Any, _: Any) -> tuple[Array, Array]:
    return jnp.full((), jnp.inf, primals[0].dtype), jnp.zeros((), primals[0].dtype)


class Jumps(NamedTuple):
    """From each group of particles, the highest and the lowest."""

    dying: Array  # a row for each pair, with a 1 at that particle
    parents: Array
    points: Array  # the dying particles' positions, and then their births'


def pair_count(theta: Array) -> int:
    return min(max(len(theta) // GROUP_SIZE, 1), MOST_PAIRS)


def explained_by_heat(objective: Objective, pairs: Jumps, gradient: Array) -> Array:
    """How far, over τ, the highest of `M` potentials may lie above the lowest at equilibrium.

    In one quadratic well `V/τ` is half a chi-squared of `p` degrees, whose extremes lie within `√(p·log M) + log M`
    of its mean (Laurent and Massart, 2000). A wide well also holds mass above a narrow, deeper, one, by the log of
    their volumes' ratio. A well's width along each coordinate goes as one over the gradient there.
    """
    log_count = math.log(len(gradient))
    in_one_well = 2 * (math.sqrt(objective.space.dimension * log_count) + log_count)
    high, low = (jnp.abs(picks @ gradient) for picks in (pairs.dying, pairs.parents))
    wider = jnp.sum(jnp.where((high > 0) & (low > 0), jnp.log(low / high), 0), axis=1)
    return in_one_well + jnp.maximum(wider, 0)


def choose_pairs(objective: Objective, theta: Array, heights: Array, curvature: Array, count: int, t: Array) -> Jumps:
    """The groups change with the step `t`. Rows are picked by matrix products, which follow any sharding."""
    index = jnp.arange(len(theta))[None]
    member = (index + index // count * (t % count)) % count == jnp.arange(count)[:, None]
    ranked = jnp.where(jnp.concatenate([member, member]), jnp.stack([heights, -heights]).repeat(count, 0), -jnp.inf)
    picks = (index == ranked.argmax(axis=1)[:, None]).astype(theta.dtype)
    high, low = jnp.split(picks @ theta, 2)
    # However far it has come, a copy must land in its parent's well: it may lose only as small a share of the fall.
    in_well = jnp.sqrt(JITTER * jnp.abs(falls(picks @ heights)) / (curvature * row_dots(high - low, high - low)))
    born = objective.space.project(low + lax.stop_gradient(jnp.fmin(in_well, JITTER))[:, None] * (high - low))
    return Jumps(picks[:count], picks[count:], jnp.concatenate([high, born]))


def falls(values: Array) -> Array:
    """From a value at each of `Jumps.points`, how far it falls in each jump."""
    before, after = jnp.split(values, 2)
    return before - after


def crowding(between: Array, count: int) -> Array:
    """How much of each jump's fall it takes back itself, with the jumps before it: `V` rises where mass arrives.

    Moving a mass `1/M` changes `M` times the energy by `−fall + ΔᵀQΔ/2M`, with `Q` the second variation.
    `between` holds `ΔᵀQΔ′` for each two jumps.
    """
    return (jnp.diag(between) / 2 + jnp.maximum(jnp.tril(between, -1).sum(axis=1), 0)) / count


def crowding_at(objective: Objective, points: Array, outputs: Any, count: int) -> Array:
    """`crowding`, for the jumps between `Jumps.points`, from the objective's own second variation."""
    return crowding(falls(falls(objective.second_variation(points, outputs)).T), count)


def price(cost: Array, share: Scalar, at_once: Array, updates: Array, budget: Scalar, count: int) -> Array:
    """What a jump must pay: a `share` of its `cost`, or less early in a run.

    It may never raise the energy by much, though, even before the other particles answer: `at_once` is its cost then.
    """
    return jnp.maximum(jnp.minimum(updates / FREE_UPDATES, share) * cost, at_once - count * LARGEST_JOLT * budget)


def birth_death(
    objective: Objective, moved: Moved, at: Point, temperature: Scalar, confirm: Confirm, count: int, t: Array
) -> Moved:
    """Make up to `count` jumps: those whose fall in `V`, by both opinions, is more than heat and its cost.

    `at` is the first opinion of `V` and `∇V`, at each particle. A copy takes its parent's velocity.
    """
    theta, velocity = moved.theta, moved.chain.velocity
    pairs = choose_pairs(objective, theta, at.value, moved.chain.curvature, count, t)
    second_opinion, cost = confirm(pairs.points)
    fall = jnp.minimum((pairs.dying - pairs.parents) @ at.value, falls(second_opinion))
    worthwhile = fall - cost > temperature * explained_by_heat(objective, pairs, at.gradient)
    jumping = (pairs.dying * worthwhile[:, None]).T
    jumped, born = jumping.any(axis=1, keepdims=True), jnp.split(pairs.points, 2)[1]
    velocity = jnp.where(jumped, jumping @ objective.space.tangent(born, pairs.parents @ velocity), velocity)
    theta = jnp.where(jumped, jumping @ born, theta)
    return moved._replace(theta=theta, chain=moved.chain._replace(velocity=velocity), last=None)
