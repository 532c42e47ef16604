"""Birth–death (Rotskoff, Jelassi, Bruna and Vanden-Eijnden, 2019): particles in high wells jump onto low ones.

Langevin dynamics takes exponentially long to carry mass over a barrier. A jump is made only where `V` differs by
more than heat can explain. At equilibrium that all but never happens, so the optimum stays where it is.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pdajax._base.derivatives import refusing
from pdajax._base.trees import Scalar
from pdajax._objectives.objective import Objective, Potential
from pdajax._samplers.run import Moved

GROUP_SIZE = 32  # particles to each pair that may jump, so that one step moves little of the mass
MOST_PAIRS = 16  # a pair is weighed against every other
LARGEST_JOLT = 10  # budgets, which is what the status allows
JITTER = 1e-3  # of the jump: a copy lands that far short. Exact ones never part at λ₂ = 0, or are infinitely repelled


def undifferentiated(theta: Array) -> Array:
    """The particles, for a solver that was asked for jumps."""
    reason = (
        "Birth–death moves mass between wells in jumps, which have no derivative, so that of the path would miss that "
        "mass. Leave derivative out, or pass birth_death=False, or for PDA rescue=False."
    )
    return refusing(reason, theta)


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


class JumpTest(NamedTuple):
    """What a jump must overcome.

    Attributes:
        second_opinion: Another estimate of `V`, which must fall too.
        outputs: The predictions, at which the jump's own cost is worked out.
        margin: By which the fall must pass that cost.
        relief: For a solver whose particles soon make room for a jump: `v ↦` the part of a change in the slopes
            that is left once they have.
        budget: With relief, the energy that inexact steps may add.
    """

    second_opinion: Potential
    outputs: Any
    margin: Scalar = 0.0
    relief: Callable[[Array], Array] | None = None
    budget: Scalar = 0.0


def pair_count(theta: Array, group_size: int = GROUP_SIZE) -> int:
    return min(max(len(theta) // group_size, 1), MOST_PAIRS)


def choose_pairs(objective: Objective, theta: Array, heights: Array, count: int, t: Array) -> Jumps:
    """The groups change with the step `t`. Rows are picked by matrix products, which follow any sharding."""
    index = jnp.arange(len(theta))[None]
    member = (index + index // count * (t % count)) % count == jnp.arange(count)[:, None]
    ranked = jnp.where(jnp.concatenate([member, member]), jnp.stack([heights, -heights]).repeat(count, 0), -jnp.inf)
    picks = (index == ranked.argmax(axis=1)[:, None]).astype(theta.dtype)
    high, low = jnp.split(picks @ theta, 2)
    born = objective.space.project(low + JITTER * (high - low))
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


def costs(objective: Any, points: Array, test: JumpTest, count: int) -> Array:
    """Each jump's `crowding`. With relief it is what lasts, but the jumps may never raise the energy much at once."""
    if test.relief is None:
        return crowding(falls(falls(objective.second_variation(points, test.outputs)).T), count)
    changes = falls(jnp.moveaxis(objective.change_columns(points, test.outputs), -1, 0))
    curved = jax.vmap(objective.outer.curvature(test.outputs))(changes)

    def against(answers: Array) -> Array:
        answers = jax.vmap(objective.outer.weighted)(answers).reshape(len(changes), -1)
        return crowding(changes.reshape(len(changes), -1) @ answers.T / objective.count, count)

    jolt = jnp.cumsum(against(curved)) - count * LARGEST_JOLT * test.budget
    return jnp.maximum(against(jax.vmap(test.relief)(curved)), jolt)


def after_jumps(
    objective: Objective, pairs: Jumps, is_made: Array, theta: Array, velocity: Array
) -> tuple[Array, Array]:
    """The particles and their velocities. A copy takes its parent's."""
    jumping = (pairs.dying * is_made[:, None]).T
    jumped, born = jumping.any(axis=1, keepdims=True), jnp.split(pairs.points, 2)[1]
    velocity = jnp.where(jumped, jumping @ objective.space.tangent(born, pairs.parents @ velocity), velocity)
    return jnp.where(jumped, jumping @ born, theta), velocity


def birth_death(
    objective: Objective, moved: Moved, heights: Array, temperature: Scalar, test: JumpTest, count: int, t: Array
) -> Moved:
    """Make up to `count` jumps: those whose fall in `V`, by both opinions, is more than heat and its cost.

    `heights` are the first opinion of `V`, at each particle.
    """
    theta = moved.theta
    pairs = choose_pairs(objective, theta, heights, count, t)
    fall = jnp.minimum((pairs.dying - pairs.parents) @ heights, falls(test.second_opinion(pairs.points)[0]))
    gain = fall - costs(objective, pairs.points, test, len(theta)) - test.margin
    worthwhile = gain > temperature * objective.space.thermal_range(len(theta))
    theta, velocity = after_jumps(objective, pairs, worthwhile, theta, moved.chain.velocity)
    return moved._replace(theta=theta, chain=moved.chain._replace(velocity=velocity), last=None)
