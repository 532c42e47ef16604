"""The warm-up of a run on many examples: cold moves on small batches, whose noise the particles average away.

It is the schedule-free method (Defazio and others, 2024). Each particle θ trails a fast copy, at `θ + offset`. With `G`
the gradient on a batch, taken a little way along the offset, update `k` is

    offset ← offset − η·W·G/√v,     θ ← θ + c·offset,     offset ← (1 − c)·offset,     c = 4/(k + 3)

`v` is the mean of `G²` over the particles and recent updates. `η` is Polyak's step: the one at which a move promises
to gain a fixed multiple of the objective's scale. So it has no units to be tuned to.

`W` is the `whitening` across the particles.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdajax._base.random import subkey
from pdajax._base.trees import quotient, row_dots, select
from pdajax._objectives.objective import Objective
from pdajax._objectives.scale import scale_of
from pdajax._samplers.target import Chain, start_chain
from pdajax._solvers.augmented.whitening import times, whitening
from pdajax._solvers.memories import WarmUpMemory

AVERAGING = 4.0  # θ averages about the last quarter of the fast copy's path
LOOK_AHEAD = 0.07  # of the offset
PROMISE = 1.4  # scales. The look-ahead then makes a plain gradient step of a tenth of Polyak's
MEMORY = 100  # updates that `v` averages
FIRST_SHARE = 0.1  # early noise would scatter the weights that only λ₁ holds, and those come back slowly
OUTLYING = 30.0  # times the usual √v, beyond which a column's step falls as 1/v, as a Newton step would
AGITATION, CALMING = 0.02, 300  # the kinetic energy that noise may keep, over the scale; and the updates until it falls
SHARPEST = 4.0  # the most that the step's share changes by in as many updates as `v` averages
GAUGE = 512  # examples, which give the scale
PASSES = 200  # over the data, which cost as much as twenty Langevin steps. By then those gain more
RECENT = 20  # updates, whose promises set the step. So it falls at once if the particles begin to swing


class Plan(NamedTuple):
    """Outer step `t` is so many `moves`, each on `size` examples. `key` is the same at every step."""

    t: Array
    moves: int
    size: Any
    key: Array


class Averaging(NamedTuple):
    """What the warm-up remembers. A state has one shape in both phases, so it is kept as a `Chain` of no curvature."""

    offset: Array
    squares: Array  # v
    share: Array  # of Polyak's step, that is taken

    @classmethod
    def stored_in(cls, chain: Chain) -> Self:
        return cls(chain.velocity, chain.direction.mean(axis=0), chain.noise)

    def stored(self) -> Chain:
        return Chain(self.offset, self.squares[None] + 0 * self.offset, jnp.zeros_like(self.share), self.share)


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


def gauge(sample: Objective, theta: Array) -> tuple[Array, Array]:
    """The scale and the risk."""
    risk, outputs = sample.measure(theta)
    return lax.stop_gradient((scale_of(sample, theta, outputs), risk))


def first_chain(objective: Objective, theta: Array, chain: Chain, key: Array) -> Chain:
    """A new chain, in its warm-up unless the heat matters from the start."""
    is_cold = objective.heat < AGITATION * gauge(objective.sample(GAUGE, key), theta)[0]
    first = Averaging(0 * theta, jnp.zeros(theta.shape[1], theta.dtype), jnp.full_like(chain.noise, FIRST_SHARE))
    return select(is_cold, first.stored(), chain)


def _rates(squares: Array) -> Array:
    """`1/√v` for each column that has a gradient."""
    is_moved, sizes = squares > 0, jnp.sqrt(squares)
    usual = jnp.exp(jnp.sum(jnp.log(jnp.where(is_moved, sizes, 1))) / jnp.maximum(is_moved.sum(), 1))
    return jnp.where(is_moved, 1 / (sizes * jnp.maximum(sizes / (OUTLYING * usual), 1)), 0)


def _weight(k: Array) -> Array:
    return AVERAGING / (k + AVERAGING - 1)


def remembered(batch: Objective, theta: Array, offset: Array, scale: Array, past: WarmUpMemory, t: Array) -> Any:
    """With one more batch in the running means. The offset owes nothing to it, so the slope is unbiased."""
    new = lax.stop_gradient(WarmUpMemory(scale, -jax.jvp(batch.energy, (theta,), (offset,))[1]))
    weight = jnp.maximum(_weight(t.astype(theta.dtype)), 1 / MEMORY)
    return jax.tree.map(lambda mean, value: mean + weight * (value - mean), past, new)


def updated(
    objective: Any, sample: Any, theta: Array, past: Averaging, plan: Plan, scale: Array, risk: Array
) -> Updates:
    """One outer step, from particles with that scale and risk on the `sample`."""
    (t, count, size, key), space = plan, objective.space
    done = (t - 1).astype(theta.dtype) * count
    rates = _rates(past.squares)
    promise = jnp.sum(rates * past.squares)

    def pace(promise: Array, squares: Array, rise: Array) -> tuple[Array, Array]:
        """The scale falls as the risk does. The step is quick to fall, and slow to grow."""
        promise = jnp.maximum(promise, jnp.sum(_rates(squares) * squares))
        now = jnp.clip(scale + rise, scale / 10, scale)
        return jnp.nan_to_num(past.share * PROMISE * now / promise, posinf=0.0), now

    whiten = unwhiten = None
    if objective.offers.finite and not space.walled.any():  # it would pass one particle's push on a wall to others
        pull = LOOK_AHEAD * pace(promise, past.squares, 0 * risk)[0] * rates.max() * objective.confinement(theta)
        whiten, unwhiten = whitening(sample, theta, rates, done * (size / objective.count), lax.stop_gradient(pull))

    def update(carry: Any, index: Array) -> tuple[Any, None]:
        (theta, offset, squares, promise, rise), so_far = carry, index.astype(done.dtype)
        k, batch = done + so_far, objective.in_turn(size, (t - 1) * count + index, subkey(key, 0))
        field = batch.field(space.move(theta, LOOK_AHEAD * offset)[0])
        squares += (lax.stop_gradient(jnp.mean(field.gradient**2, axis=0)) - squares) / jnp.minimum(k, MEMORY)
        uphill = times(whiten, _rates(squares)[None] * field.gradient)
        promise += (lax.stop_gradient(row_dots(uphill, field.gradient).mean()) - promise) / jnp.minimum(k, RECENT)
        rise += (lax.stop_gradient(field.risk) - risk - rise) / so_far
        offset = space.tangent(theta, offset - pace(promise, squares, rise)[0] * uphill)
        theta, transport = space.move(theta, _weight(k) * offset)
        return (theta, (1 - _weight(k)) * transport(offset), squares, promise, rise), None

    start = theta, past.offset, past.squares, promise, jnp.zeros_like(risk)
    theta, offset, squares, promise, rise = lax.scan(update, start, jnp.arange(1, count + 1))[0]
    (step, now), rates = pace(promise, squares, rise), _rates(squares)
    speed = jnp.sum(quotient(jnp.mean(lax.stop_gradient(offset * times(unwhiten, offset)), axis=0), rates))
    c = _weight(done + count)
    return Updates(theta, offset, squares, step, jnp.nan_to_num(c * speed / (2 * step)), now, done + count, c * count)


def allowed_noise(updates: Any) -> Any:
    """The energy that the batches' noise may keep after so many, over the scale."""
    return AGITATION * (1 + updates / CALMING) ** -0.5


def is_finite(made: Updates, fall: Array) -> Array:
    """Nothing checks a single update, which may leave the loss's domain."""
    return jnp.isfinite(made.kinetic + fall) & jnp.isfinite(made.offset).all()


def is_steady(made: Updates, fall: Array, plan: Plan) -> Array:
    """Whether the energy has risen by no more than noise is allowed to keep. On a single batch, noise can do more."""
    return fall > -(AGITATION if plan.moves > 1 else 1) * made.scale


def calmed(past: Averaging) -> Chain:
    """After an outer step that was undone for not being steady."""
    return Averaging(0 * past.offset, past.squares, past.share / SHARPEST).stored()


def next_chain(
    objective: Any, share: Array, made: Updates, fall: Array, is_sound: Array, plan: Plan, key: Array
) -> Chain:
    """With the share of Polyak's step for the next outer step, or else ready for Langevin moves.

    The energy's `fall` in this step keeps the particles moving against the friction `c`. The rest of their kinetic
    energy is the batches' noise, which holds about as much in their positions. The warm-up ends once they are calmer
    than heat would make them, or have seen the data many times, or a step was not finite.
    """
    by_noise = made.kinetic - jnp.maximum(lax.stop_gradient(fall), 0) / (2 * made.friction)
    allowed = allowed_noise(made.total) * made.scale
    change = jnp.clip(jnp.where(by_noise > 0, allowed / by_noise, SHARPEST), 1 / SHARPEST, SHARPEST)
    change = jnp.minimum(change ** (jnp.minimum(CALMING / made.total, 1) * min(plan.moves / MEMORY, 1)), 1 / share)
    is_calm = (made.kinetic <= objective.heat) & (made.total >= CALMING)  # and not only slow to start
    is_over = is_calm | ~is_sound
    if objective.offers.finite:
        is_over |= made.total * plan.size >= float(PASSES * objective.count)
    onward = Averaging(jnp.sqrt(jnp.minimum(change, 1)) * made.offset, made.squares, change * share).stored()
    return select(is_over, start_chain(objective.space, made.theta, objective.lambda2, key), onward)
