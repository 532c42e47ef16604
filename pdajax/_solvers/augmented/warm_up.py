"""The warm-up of a run on many examples: cold moves on small batches, whose noise the particles average away.

It is the schedule-free method (Defazio and others, 2024). Each particle θ trails a fast copy, at `θ + offset`. With `G`
the gradient on a batch, taken a little way along the offset, update `k` is

    offset ← offset − η·G/√v,     θ ← θ + c·offset,     offset ← (1 − c)·offset,     c = 4/(k + 3)

`v` is the mean of `G²` over the particles and recent updates. `η` is Polyak's step: the one at which a move promises
to gain a fixed multiple of the objective's scale. So it has no units to be tuned to.

While a run is in its warm-up, its `Chain` has no curvature yet. Its velocity is the offset, each row of its direction
is `v`, and its noise is the share of Polyak's step that is taken.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdajax._base.random import subkey
from pdajax._base.trees import select
from pdajax._objectives.objective import Objective
from pdajax._samplers.target import Chain, start_chain
from pdajax._solvers.memories import WarmUpMemory

AVERAGING = 4.0  # θ averages about the last quarter of the fast copy's path
LOOK_AHEAD = 0.07  # of the offset
PROMISE = 1.4  # scales. The look-ahead then makes a plain gradient step of a tenth of Polyak's
MEMORY = 100  # updates that `v` averages
FIRST_SHARE = 0.04  # early noise would scatter the weights that only λ₁ holds, and those come back slowly
OUTLYING = 30.0  # times the usual √v, beyond which a column's step falls as 1/v, as a Newton step would
AGITATION, CALMING = 0.02, 300  # the kinetic energy that noise may keep, over the scale; and the updates until it falls
SHARPEST = 4.0  # the most that the step's share changes by in as many updates as `v` averages
GAUGE = 512  # examples, which give the scale
PASSES = 100  # over the data, which cost as much as ten Langevin steps. By then those gain more


class Plan(NamedTuple):
    """Outer step `t` is so many `moves`, each on `size` examples. `key` is the same at every step."""

    t: Array
    moves: int
    size: Any
    key: Array


class Updates(NamedTuple):
    """Where an outer step of the warm-up ends."""

    theta: Array
    offset: Array
    squares: Array  # v
    step: Array  # η
    kinetic: Array  # the particles' kinetic energy
    scale: Array
    total: Array  # since the run began
    friction: Array  # `c`, times the updates in this step


def gauge(objective: Objective, theta: Array, key: Array) -> tuple[Array, Array]:
    """The scale and the risk."""
    sample = objective.sample(GAUGE, key)
    risk, outputs = sample.measure(theta)
    return lax.stop_gradient((sample.scale(theta, outputs), risk))


def first_chain(objective: Objective, theta: Array, chain: Chain, key: Array) -> Chain:
    """A new chain, in its warm-up unless the heat matters from the start."""
    is_cold = objective.heat < AGITATION * gauge(objective, theta, key)[0]
    return select(is_cold, Chain(0 * theta, 0 * theta, chain.curvature, jnp.full_like(chain.noise, FIRST_SHARE)), chain)


def _rates(squares: Array) -> Array:
    """`1/√v` for each column that has a gradient."""
    is_moved, sizes = squares > 0, jnp.sqrt(squares)
    usual = jnp.exp(jnp.sum(jnp.log(jnp.where(is_moved, sizes, 1))) / jnp.maximum(is_moved.sum(), 1))
    return jnp.where(is_moved, 1 / (sizes * jnp.maximum(sizes / (OUTLYING * usual), 1)), 0)


def _averaging(k: Array) -> Array:
    return AVERAGING / (k + AVERAGING - 1)


def remembered(batch: Objective, theta: Array, offset: Array, scale: Array, past: WarmUpMemory, t: Array) -> Any:
    """With one more batch in the running means. The offset owes nothing to it, so the slope is unbiased."""
    new = lax.stop_gradient(WarmUpMemory(scale, -jax.jvp(batch.energy, (theta,), (offset,))[1]))
    weight = jnp.maximum(_averaging(t.astype(theta.dtype)), 1 / MEMORY)
    return jax.tree.map(lambda mean, value: mean + weight * (value - mean), past, new)


def updated(objective: Objective, theta: Array, chain: Chain, plan: Plan, scale: Array, risk: Array) -> Updates:
    """One outer step, from particles with that scale and risk."""
    (t, count, size, key), space = plan, objective.space
    done = (t - 1).astype(theta.dtype) * count

    def pace(squares: Array, rise: Array) -> tuple[Array, Array, Array]:
        """The scale falls as the risk does."""
        now, rates = jnp.clip(scale + rise, scale / 10, scale), _rates(squares)
        return jnp.nan_to_num(chain.noise * PROMISE * now / jnp.sum(rates * squares), posinf=0.0), rates, now

    def update(carry: Any, index: Array) -> tuple[Any, None]:
        (theta, offset, squares, rise), so_far = carry, index.astype(done.dtype)
        k = done + so_far
        field = objective.in_turn(size, (t - 1) * count + index, subkey(key, 0)).field(
            space.move(theta, LOOK_AHEAD * offset)[0]
        )
        squares += (lax.stop_gradient(jnp.mean(field.gradient**2, axis=0)) - squares) / jnp.minimum(k, MEMORY)
        rise += (lax.stop_gradient(field.risk) - risk - rise) / so_far
        step, rates, _ = pace(squares, rise)
        offset = space.tangent(theta, offset - step * rates[None] * field.gradient)
        theta, transport = space.move(theta, _averaging(k) * offset)
        return (theta, (1 - _averaging(k)) * transport(offset), squares, rise), None

    start = theta, chain.velocity, chain.direction.mean(axis=0), jnp.zeros_like(risk)
    theta, offset, squares, rise = lax.scan(update, start, jnp.arange(1, count + 1))[0]
    step, rates, now = pace(squares, rise)
    speed = jnp.sum(jnp.where(rates > 0, jnp.mean(lax.stop_gradient(offset) ** 2, axis=0) / rates, 0))
    c = _averaging(done + count)
    return Updates(theta, offset, squares, step, jnp.nan_to_num(c * speed / (2 * step)), now, done + count, c * count)


def is_sound(made: Updates, fall: Array) -> Array:
    """Whether the step is to be kept. Nothing checks a single update, which may leave the loss's domain."""
    return (fall > -made.scale) & jnp.isfinite(made.kinetic + fall) & jnp.isfinite(made.offset).all()


def next_chain(
    objective: Any, chain: Chain, made: Updates, fall: Array, is_kept: Array, plan: Plan, key: Array
) -> Chain:
    """With the share of Polyak's step for the next outer step, or else ready for Langevin moves.

    The energy's `fall` in this step keeps the particles moving against the friction `c`. The rest of their kinetic
    energy is the batches' noise, which holds about as much in their positions. The warm-up ends once they are calmer
    than heat would make them, or have seen the data many times, or a step has failed.
    """
    by_noise = made.kinetic - jnp.maximum(lax.stop_gradient(fall), 0) / (2 * made.friction)
    allowed = AGITATION * made.scale * lax.rsqrt(1 + made.total / CALMING)
    change = jnp.clip(jnp.where(by_noise > 0, allowed / by_noise, SHARPEST), 1 / SHARPEST, SHARPEST)
    change = jnp.minimum(
        change ** (jnp.minimum(CALMING / made.total, 1) * min(plan.moves / MEMORY, 1)), 1 / chain.noise
    )
    is_calm = (made.kinetic <= objective.heat) & (made.total >= CALMING)  # and not only slow to start
    is_over = is_calm | ~is_kept
    if objective.offers.finite:
        is_over |= made.total * plan.size >= float(PASSES * objective.count)
    offset = jnp.sqrt(jnp.minimum(change, 1)) * made.offset
    onward = Chain(offset, made.squares[None] + 0 * offset, chain.curvature, change * chain.noise)
    return select(is_over, start_chain(objective.space, made.theta, objective.lambda2, key), onward)
