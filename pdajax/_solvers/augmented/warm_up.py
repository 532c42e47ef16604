"""The warm-up of a run on many examples: cold moves on small batches, whose noise the particles average away.

It is the schedule-free method (Defazio and others, 2024). Each particle θ trails a fast copy, at `θ + offset`. With `G`
the gradient on a batch, taken a little way along the offset, update `k` is

    offset ← offset − η·W·G/√v,     θ ← θ + c·offset,     offset ← (1 − c)·offset,     c = 4/(k + 3)

`v` is the mean of `G²` over the particles and recent updates. `η` is Polyak's step: the one at which a move promises
to gain a fixed multiple of the objective's scale. So it has no units to be tuned to.

`W` whitens the gradients across the particles, as the left factor of Shampoo does (Gupta, Koren and Singer, 2018).
Neurons that are nearly alike get nearly the same gradient, and without it they are slow to learn how to differ.

While a run is in its warm-up, its `Chain` has no curvature yet. Its velocity is the offset, each row of its direction
is `v`, and its noise is the share of Polyak's step that is taken.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pdajax._base.random import subkey
from pdajax._base.trees import quotient, row_dots, select
from pdajax._objectives.composite import Composite
from pdajax._objectives.objective import Objective
from pdajax._samplers.target import Chain, start_chain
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
BLOCK = 64  # particles that are whitened together. Twice as many cost four times as much, and gain no more
DRAWS = 8  # gradients' columns for each particle of a block, from which their covariance is estimated
LEAST_RIDGE = 1e-3  # of the mean eigenvalue of that covariance
ROOT_STEPS = 15  # each gains a factor of 9/4 on the least eigenvalue, which is LEAST_RIDGE/BLOCK of the largest or more
RECENT = 20  # updates, whose promises set the step. So it falls at once if the particles begin to swing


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


def gauge(sample: Objective, theta: Array) -> tuple[Array, Array]:
    """The scale and the risk."""
    risk, outputs = sample.measure(theta)
    return lax.stop_gradient((sample.scale(theta, outputs), risk))


def first_chain(objective: Objective, theta: Array, chain: Chain, key: Array) -> Chain:
    """A new chain, in its warm-up unless the heat matters from the start."""
    is_cold = objective.heat < AGITATION * gauge(objective.sample(GAUGE, key), theta)[0]
    return select(is_cold, Chain(0 * theta, 0 * theta, chain.curvature, jnp.full_like(chain.noise, FIRST_SHARE)), chain)


def _rates(squares: Array) -> Array:
    """`1/√v` for each column that has a gradient."""
    is_moved, sizes = squares > 0, jnp.sqrt(squares)
    usual = jnp.exp(jnp.sum(jnp.log(jnp.where(is_moved, sizes, 1))) / jnp.maximum(is_moved.sum(), 1))
    return jnp.where(is_moved, 1 / (sizes * jnp.maximum(sizes / (OUTLYING * usual), 1)), 0)


def _in_blocks(rows: Array) -> Array:
    size = min(BLOCK, len(rows))
    return jnp.pad(rows, ((0, -len(rows) % size), (0, 0))).reshape(-1, size, rows.shape[1])


def _times(blocks: Array | None, rows: Array) -> Array:
    """The product with a matrix that has these blocks on its diagonal. `None` is the identity."""
    return rows if blocks is None else lax.collapse(blocks @ _in_blocks(rows), 0, 2)[: len(rows)]


def _traces(matrices: Array) -> Array:
    return jnp.trace(matrices, axis1=1, axis2=2)[:, None, None]


def _square_roots(matrices: Array) -> tuple[Array, Array]:
    """And their inverses, for eigenvalues up to 1, by Newton and Schulz's iteration, which needs only products."""
    identity = jnp.broadcast_to(jnp.eye(matrices.shape[1], dtype=matrices.dtype), matrices.shape)

    def improve(_: Array, roots: tuple[Array, Array]) -> tuple[Array, Array]:
        factor = (3 * identity - roots[1] @ roots[0]) / 2
        return roots[0] @ factor, factor @ roots[1]

    return lax.fori_loop(0, ROOT_STEPS, improve, (matrices, identity))


def whitening(sample: Composite, theta: Array, chain: Chain, passes: Array) -> tuple[Array, Array]:
    """The blocks of `W = (C + ridge)^(−1/2)` and of its inverse, where `C` is the covariance of the particles' gradients.

    `W` is scaled so that a move promises what it would without it. The weak directions of `C` hold little but noise
    until the examples repeat, so the ridge falls with the passes.
    """
    parts = min(-(-DRAWS * BLOCK // theta.shape[1]), sample.count)
    rows = np.arange(sample.count // parts * parts).reshape(parts, -1)
    gradients = jax.vmap(lambda rows: sample.take(rows).field(theta).gradient, out_axes=1)(rows)
    scaled = _in_blocks(lax.collapse(gradients * jnp.sqrt(_rates(chain.direction.mean(axis=0)))[None, None], 1))
    covariance = lax.stop_gradient(scaled @ scaled.mT)
    covariance, size = jnp.nan_to_num(quotient(covariance, _traces(covariance))), covariance.shape[1]
    weight = size * passes**2 / (1 + LEAST_RIDGE * passes**2)  # 1 over the ridge
    root, inverse_root = _square_roots((jnp.eye(size, dtype=theta.dtype)[None] + weight * covariance) / (1 + weight))
    promised = _traces(inverse_root @ covariance)
    return inverse_root * quotient(1, promised, 1), root * jnp.where(promised > 0, promised, 1)


def _averaging(k: Array) -> Array:
    return AVERAGING / (k + AVERAGING - 1)


def remembered(batch: Objective, theta: Array, offset: Array, scale: Array, past: WarmUpMemory, t: Array) -> Any:
    """With one more batch in the running means. The offset owes nothing to it, so the slope is unbiased."""
    new = lax.stop_gradient(WarmUpMemory(scale, -jax.jvp(batch.energy, (theta,), (offset,))[1]))
    weight = jnp.maximum(_averaging(t.astype(theta.dtype)), 1 / MEMORY)
    return jax.tree.map(lambda mean, value: mean + weight * (value - mean), past, new)


def updated(objective: Any, sample: Any, theta: Array, chain: Chain, plan: Plan, scale: Array, risk: Array) -> Updates:
    """One outer step, from particles with that scale and risk on the `sample`."""
    (t, count, size, key), space = plan, objective.space
    done = (t - 1).astype(theta.dtype) * count
    whiten = unwhiten = None
    if objective.offers.finite:
        whiten, unwhiten = whitening(sample, theta, chain, done * (size / objective.count))

    def pace(promise: Array, rise: Array) -> tuple[Array, Array]:
        """The scale falls as the risk does."""
        now = jnp.clip(scale + rise, scale / 10, scale)
        return jnp.nan_to_num(chain.noise * PROMISE * now / promise, posinf=0.0), now

    def update(carry: Any, index: Array) -> tuple[Any, None]:
        (theta, offset, squares, promise, rise), so_far = carry, index.astype(done.dtype)
        k, batch = done + so_far, objective.in_turn(size, (t - 1) * count + index, subkey(key, 0))
        field = batch.field(space.move(theta, LOOK_AHEAD * offset)[0])
        squares += (lax.stop_gradient(jnp.mean(field.gradient**2, axis=0)) - squares) / jnp.minimum(k, MEMORY)
        uphill = _times(whiten, _rates(squares)[None] * field.gradient)
        promise += (lax.stop_gradient(row_dots(uphill, field.gradient).mean()) - promise) / jnp.minimum(k, RECENT)
        rise += (lax.stop_gradient(field.risk) - risk - rise) / so_far
        offset = space.tangent(theta, offset - pace(promise, rise)[0] * uphill)
        theta, transport = space.move(theta, _averaging(k) * offset)
        return (theta, (1 - _averaging(k)) * transport(offset), squares, promise, rise), None

    squares = chain.direction.mean(axis=0)
    start = theta, chain.velocity, squares, jnp.sum(_rates(squares) * squares), jnp.zeros_like(risk)
    theta, offset, squares, promise, rise = lax.scan(update, start, jnp.arange(1, count + 1))[0]
    (step, now), rates = pace(promise, rise), _rates(squares)
    speed = jnp.sum(quotient(jnp.mean(lax.stop_gradient(offset * _times(unwhiten, offset)), axis=0), rates))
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
