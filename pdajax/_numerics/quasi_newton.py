"""Limited-memory BFGS for many independent problems at once, at one gradient a step.

Problems lie along axis 0. None waits for another's line search: a step that fails is undone, and the next is shorter.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pdajax._base.trees import per_row, rounding, row_sums

FIRST_MOVE = 0.1  # in the metric's units, before any curvature is known
STRETCH = 4.0  # by which a step shrinks after a failure, and grows where there is no curvature to stop it
OVERSHOT = 16  # roundings, by which a step must rise to be more than noise
PATIENCE = 8  # steps in a row with no gain beyond rounding, after which a problem is solved


class Landscape(NamedTuple):
    """What to minimise, and where."""

    evaluate: Callable[[Array], tuple[Array, Array]]  # each problem's value, and its gradient
    metric: Callable[[Array], Array]  # the square of a natural length for each number
    confine: Callable[[Array], Array]  # the nearest allowed point
    held: Callable[[Array, Array], Array]  # which numbers a gradient presses against a wall


class Minima(NamedTuple):
    points: Array
    values: Array  # +∞ where a descent could not start, as its value or gradient was not finite
    gradients: Array  # how many it took


class _Descent(NamedTuple):
    x: Array
    value: Array
    gradient: Array
    moves: Array  # the latest changes in x, newest first, and zero until there are enough
    bends: Array  # the changes in the gradient that they made
    trust: Array  # the share of the quasi-Newton step to take
    idle: Array
    taken: Array  # steps


def _dot(a: Array, b: Array) -> Array:
    return per_row(row_sums(a * b), a)


def _ratio(a: Array | float, b: Array, otherwise: Array | float = 0.0) -> Array:
    return jnp.where(b > 0, a / b, otherwise)


def _newton_step(gradient: Array, moves: Array, bends: Array, metric: Array) -> Array:
    """`−H⁻¹·gradient`, by the two-loop recursion from a multiple of the metric."""

    def strip(q: Array, pair: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        curvature = _dot(*pair)
        share = _ratio(_dot(pair[0], q), curvature)
        return q - share * pair[1], (share, curvature)

    def restore(r: Array, saved: tuple[Array, ...]) -> tuple[Array, None]:
        move, bend, share, curvature = saved
        return r + (share - _ratio(_dot(bend, r), curvature)) * move, None

    blind = _ratio(FIRST_MOVE, jnp.sqrt(_dot(gradient, metric * gradient)))
    size = _ratio(_dot(moves[0], bends[0]), _dot(bends[0], metric * bends[0]), blind)
    q, saved = lax.scan(strip, gradient, (moves, bends))
    return -lax.scan(restore, size * metric * q, (moves, bends, *saved), reverse=True)[0]


def minimize(landscape: Landscape, x: Array, num_steps: Array | int, *, memory: int, stride: float = 1.0) -> Minima:
    """Descend from each row of `x`, until all are solved or for `num_steps` gradients.

    No move is longer than `stride` times the distance from the origin, or the metric's unit, lest it jump over wells.
    """
    eps = jnp.finfo(x.dtype).eps

    def propose(at: _Descent) -> Array:
        loose, metric = ~landscape.held(at.x, at.gradient), landscape.metric(at.x)
        step = at.trust * loose * _newton_step(loose * at.gradient, at.moves, at.bends, metric)
        room = stride * jnp.sqrt(_ratio(1 + _dot(at.x, at.x / metric), _dot(step, step / metric)))
        return landscape.confine(at.x + jnp.nan_to_num(jnp.minimum(room, 1) * step))

    def advance(at: _Descent) -> _Descent:
        x = jnp.where(at.taken == 0, at.x, propose(at))  # the first pass only evaluates the start
        value, gradient = landscape.evaluate(x)
        value, move = per_row(value, x), x - at.x
        bend = jnp.where(landscape.held(x, gradient) & (move == 0), 0, gradient - at.gradient)
        gained = value < at.value - rounding(value)
        # A fall too small for the values to show still shows in the mean of the two gradients.
        better = gained | (value <= at.value + rounding(value)) & (_dot(move, at.gradient + gradient) < 0)
        better &= jnp.isfinite(_dot(gradient, gradient))
        curved = better & (_dot(move, bend) > eps * jnp.abs(_dot(move, at.gradient)))
        grown = jnp.where(curved, jnp.minimum(STRETCH * at.trust, 1), jnp.minimum(STRETCH * at.trust, 1 / eps**2))

        def remember(pairs: Array, newest: Array) -> Array:
            return jnp.where(curved[None], jnp.concatenate([newest[None], pairs[:-1]]), pairs)

        return _Descent(
            x=jnp.where(better, x, at.x),
            value=jnp.where(better, value, at.value),
            gradient=jnp.where(better, gradient, at.gradient),
            moves=remember(at.moves, move),
            bends=remember(at.bends, bend),
            trust=jnp.where(at.taken == 0, 1, jnp.where(better, grown, at.trust / STRETCH)),
            # A step that went uphill was too long, however many have been, and tells nothing of what is left.
            idle=jnp.where(gained & better, 0, at.idle + ~(value > at.value + OVERSHOT * rounding(value))),
            taken=at.taken + 1,
        )

    def unfinished(at: _Descent) -> Array:
        return (at.taken < jnp.maximum(num_steps, 1)) & (at.idle < PATIENCE).any()

    one, none = per_row(jnp.ones(len(x), x.dtype), x), jnp.zeros((memory, *x.shape), x.dtype)
    start = _Descent(x, jnp.inf * one, jnp.zeros_like(x), none, none, one, jnp.zeros_like(one, int), jnp.asarray(0))
    end = lax.while_loop(unfinished, advance, start)
    return Minima(end.x, end.value.reshape(-1), end.taken)
