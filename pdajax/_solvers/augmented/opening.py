"""The opening of a run on many examples: cold moves on small batches, whose noise the particles average away.

It is the schedule-free method (Defazio and others, 2024). Each particle θ trails a fast copy, at `θ + lead`. With `G`
the gradient on a batch, taken a little way along the lead, update `k` is

    lead ← lead − η·G/√v,        θ ← θ + c·lead,        lead ← (1 − c)·lead,        c = 4/(k + 3)

`v` is the mean of `G²` over the particles and recent updates. `η` is Polyak's step: the one at which a move promises
to gain a fixed multiple of the objective's scale. So it has no units to be tuned to.

While a run is in its opening, its `Chain` has no curvature yet. Its velocity is the lead, each row of its direction
is `v`, and its noise is the *throttle*: the share of Polyak's step that is taken.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdajax._base.random import subkey
from pdajax._base.trees import select
from pdajax._objectives.objective import Objective
from pdajax._samplers.target import Chain, start_chain
from pdajax._solvers.memories import OpeningMemory

AVERAGING = 4.0  # θ averages about the last quarter of the fast copy's path
LOOK_AHEAD = 0.07  # of the lead
PROMISE = 1.4  # scales. The look-ahead then makes a plain gradient step of a tenth of Polyak's
MEMORY = 100  # updates that `v` averages
FIRST_THROTTLE = 0.04  # early noise would scatter the weights that only λ₁ holds, and those come back slowly
OUTLYING = 30.0  # times the usual √v, beyond which a column's step falls as 1/v, as a Newton step would
AGITATION, CALMING = 0.02, 300  # the kinetic energy that noise may keep, over the scale; and the updates until it falls
SHARPEST = 4.0  # the most that the throttle changes by in as many updates as `v` averages
GAUGE = 512  # examples, which give the scale
PASSES = 100  # over the data, which cost as much as ten Langevin steps. By then those gain more


class Plan(NamedTuple):
    """Outer step `t` is so many `moves`, each on `size` examples. `key` is the same at every step."""

    t: Array
    moves: int
    size: Any
    key: Array


class Flight(NamedTuple):
    """Where an outer step of the opening ends."""

    theta: Array
    lead: Array
    squares: Array  # v
    step: Array  # η
    kinetic: Array  # the particles' kinetic energy
    scale: Array
    updates: Array  # since the run began
    friction: Array  # `c`, times the updates in this step


def gauge(objective: Objective, theta: Array, key: Array) -> tuple[Array, Array]:
    """The scale and the risk."""
    sample = objective.sample(GAUGE, key)
    risk, outputs = sample.measure(theta)
    return lax.stop_gradient((sample.scale(theta, outputs), risk))


def opened(objective: Objective, theta: Array, chain: Chain, key: Array) -> Chain:
    """A new chain, in its opening unless the heat matters from the start."""
    is_cold = objective.heat < AGITATION * gauge(objective, theta, key)[0]
    return select(
        is_cold, Chain(0 * theta, 0 * theta, chain.curvature, jnp.full_like(chain.noise, FIRST_THROTTLE)), chain
    )


def _rates(squares: Array) -> Array:
    """`1/√v` for each column that has a gradient."""
    is_felt, sizes = squares > 0, jnp.sqrt(squares)
    usual = jnp.exp(jnp.sum(jnp.log(jnp.where(is_felt, sizes, 1))) / jnp.maximum(is_felt.sum(), 1))
    return jnp.where(is_felt, 1 / (sizes * jnp.maximum(sizes / (OUTLYING * usual), 1)), 0)


def _averaging(k: Array) -> Array:
    return AVERAGING / (k + AVERAGING - 1)


def remembered(batch: Objective, theta: Array, lead: Array, scale: Array, past: OpeningMemory, t: Array) -> Any:
    """With one more batch in the running means. The lead owes nothing to that batch, so its slope is unbiased."""
    new = lax.stop_gradient(OpeningMemory(scale, -jax.jvp(batch.energy, (theta,), (lead,))[1]))
    weight = jnp.maximum(_averaging(t.astype(theta.dtype)), 1 / MEMORY)
    return jax.tree.map(lambda mean, value: mean + weight * (value - mean), past, new)


def fly(objective: Objective, theta: Array, chain: Chain, plan: Plan, scale: Array, risk: Array) -> Flight:
    """One outer step, from particles with that scale and risk."""
    (t, count, size, key), space = plan, objective.space
    done = (t - 1).astype(theta.dtype) * count

    def pace(squares: Array, rise: Array) -> tuple[Array, Array, Array]:
        """The scale falls as the risk does."""
        now, rates = jnp.clip(scale + rise, scale / 10, scale), _rates(squares)
        return jnp.nan_to_num(chain.noise * PROMISE * now / jnp.sum(rates * squares), posinf=0.0), rates, now

    def update(carry: Any, index: Array) -> tuple[Any, None]:
        (theta, lead, squares, rise), so_far = carry, index.astype(done.dtype)
        k = done + so_far
        field = objective.in_turn(size, (t - 1) * count + index, subkey(key, 0)).field(
            space.move(theta, LOOK_AHEAD * lead)[0]
        )
        squares += (lax.stop_gradient(jnp.mean(field.gradient**2, axis=0)) - squares) / jnp.minimum(k, MEMORY)
        rise += (lax.stop_gradient(field.risk) - risk - rise) / so_far
        step, rates, _ = pace(squares, rise)
        lead = space.tangent(theta, lead - step * rates[None] * field.gradient)
        theta, transport = space.move(theta, _averaging(k) * lead)
        return (theta, (1 - _averaging(k)) * transport(lead), squares, rise), None

    start = theta, chain.velocity, chain.direction.mean(axis=0), jnp.zeros_like(risk)
    theta, lead, squares, rise = lax.scan(update, start, jnp.arange(1, count + 1))[0]
    step, rates, now = pace(squares, rise)
    speed = jnp.sum(jnp.where(rates > 0, jnp.mean(lax.stop_gradient(lead) ** 2, axis=0) / rates, 0))
    c = _averaging(done + count)
    return Flight(theta, lead, squares, step, jnp.nan_to_num(c * speed / (2 * step)), now, done + count, c * count)


def is_sound(flight: Flight, fall: Array) -> Array:
    """Whether the step is to be kept. Nothing checks a single update, which may leave the loss's domain."""
    return (fall > -flight.scale) & jnp.isfinite(flight.kinetic + fall) & jnp.isfinite(flight.lead).all()


def next_chain(
    objective: Any, chain: Chain, flight: Flight, fall: Array, is_kept: Array, plan: Plan, key: Array
) -> Chain:
    """With the throttle for the next outer step, or else ready for Langevin moves. `fall` is the energy's in this one.

    A fall keeps the particles moving against the friction `c`. The rest of their kinetic energy is the batches'
    noise, which holds about as much in their positions. The opening ends once they are calmer than heat would make
    them, or have seen the data many times, or a step has failed.
    """
    by_noise = flight.kinetic - jnp.maximum(lax.stop_gradient(fall), 0) / (2 * flight.friction)
    allowed = AGITATION * flight.scale * lax.rsqrt(1 + flight.updates / CALMING)
    change = jnp.clip(jnp.where(by_noise > 0, allowed / by_noise, SHARPEST), 1 / SHARPEST, SHARPEST)
    change = jnp.minimum(
        change ** (jnp.minimum(CALMING / flight.updates, 1) * min(plan.moves / MEMORY, 1)), 1 / chain.noise
    )
    is_calm = (flight.kinetic <= objective.heat) & (flight.updates >= CALMING)  # and not only slow to start
    is_over = is_calm | ~is_kept
    if objective.offers.finite:
        is_over |= flight.updates * plan.size >= float(PASSES * objective.count)
    lead = jnp.sqrt(jnp.minimum(change, 1)) * flight.lead
    onward = Chain(lead, flight.squares[None] + 0 * lead, chain.curvature, change * chain.noise)
    return select(is_over, start_chain(objective.space, flight.theta, objective.lambda2, key), onward)
