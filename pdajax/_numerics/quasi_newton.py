"""Limited-memory BFGS (Nocedal, 1980), at one gradient a step.

There is no line search: a step that fails is undone, and the next is shorter. So many problems can go in step.
`Descent` is one step's rule, under any inner product, and `minimize` is a loop over it. Both work in NumPy or JAX.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from pdajax._base.arrays import Array, namespace, scan, while_loop
from pdajax._base.trees import per_row, quotient, rounding

Dot = Callable[[Array, Array], Array]  # gives a number for each problem, which broadcasts against its arguments

FIRST_MOVE = 0.1  # in the metric's units, before any curvature is known
CAUTION = 4.0  # a failed step divides the next by this, and a step that met no curvature multiplies it
OVERSHOT = 16  # roundings, by which a step must rise to be more than noise
PATIENCE = 8  # steps in a row with no gain beyond rounding, after which a problem is solved


class Place(NamedTuple):
    position: Array
    value: Array
    gradient: Array
    rounding: Array  # the error that `value` may have


class Descent(NamedTuple):
    """
    Attributes:
        at: The lowest point so far.
        pairs: Recent moves `s`, each with the change `y` in the gradient, newest first and scaled so that `s·y = 1`.
        trust: The multiple of the quasi-Newton step to try next.
    """

    at: Place
    pairs: Array
    trust: Array

    @classmethod
    def start(cls, at: Place, memory: int) -> "Descent":
        xp = namespace(at)
        return cls(at, xp.zeros((memory, 2, *at.position.shape), at.value.dtype), xp.ones_like(at.value))

    def newton_step(self, dot: Dot, gradient: Array, metric: Array, blind: Array | float) -> Array:
        """`−H⁻¹·gradient` by the two-loop recursion, from a multiple of the metric: `blind`, until there is a pair."""

        def remove(rest: Array, pair: Array) -> tuple[Array, Array]:
            share = dot(pair[0], rest)
            return rest - share * pair[1], share

        def restore(move: Array, entry: tuple[Array, Array]) -> tuple[Array, None]:
            pair, share = entry
            return move + (share - dot(pair[1], move)) * pair[0], None

        xp, newest = namespace(self), self.pairs[0, 1]
        rest, shares = scan(xp, remove, -gradient, self.pairs)
        first = quotient(1, dot(newest, metric * newest), blind) * metric * rest
        return scan(xp, restore, first, (self.pairs, shares), reverse=True)[0]

    def learn(self, trial: Place, change: Array, slope: Array, curvature: Array) -> tuple["Descent", Array]:
        """Move to `trial` if it is lower, and say how much. For the move there, `slope = s·g` and `curvature = s·y`."""
        xp, at, eps = namespace(self), self.at, np.finfo(slope.dtype).eps
        # A fall too small for the values to show still shows in the mean of the two gradients.
        by_value, by_gradient = at.value - trial.value, -slope - curvature / 2
        fall = xp.clip(by_gradient, by_value - at.rounding, by_value + at.rounding)
        is_finite = xp.isfinite(fall) & xp.isfinite(curvature)
        is_lower = is_finite & (fall > 0)
        # A step that went far up an exponential says little about the curvature where it began.
        is_telling = is_lower | is_finite & (xp.abs(by_gradient - fall) <= -fall)
        is_curved = is_telling & (curvature > eps * xp.abs(slope))
        unit = 1 / xp.sqrt(xp.where(is_curved, curvature, 1))
        newest = xp.stack([unit * (trial.position - at.position), unit * change])
        shifted = xp.concatenate([newest[None], self.pairs[:-1]])
        pairs = xp.where(xp.broadcast_to(is_curved, self.pairs.shape), shifted, self.pairs)
        grown = xp.where(is_curved, 1, xp.minimum(CAUTION * self.trust, 1 / eps**2))
        at = jax.tree.map(lambda new, old: xp.where(is_lower, new, old), trial, at)
        return Descent(at, pairs, xp.where(is_lower, grown, self.trust / CAUTION)), xp.where(is_lower, fall, 0)


class Landscape(NamedTuple):
    """What to minimise, and where. Independent problems lie along axis 0."""

    evaluate: Callable[[Array], tuple[Array, Array]]  # each problem's value, and its gradient
    metric: Callable[[Array], Array]  # the square of a natural length for each number
    confine: Callable[[Array], Array]  # the nearest allowed point
    pressed: Callable[[Array, Array], Array]  # which numbers a gradient presses against a wall


class Minima(NamedTuple):
    points: Array
    values: Array  # +∞ where a descent could not start, as its value or gradient was not finite
    gradients: Array  # how many it took


def _dot(a: Array, b: Array) -> Array:
    return (a * b).sum(axis=tuple(range(1, a.ndim)), keepdims=True)


def _proposal(landscape: Landscape, descent: Descent, stride: float) -> Array:
    xp, x, gradient = namespace(descent), descent.at.position, descent.at.gradient
    loose, metric = ~landscape.pressed(x, gradient), landscape.metric(x)
    gradient = loose * gradient
    blind = quotient(FIRST_MOVE, xp.sqrt(_dot(gradient, metric * gradient)))
    step = descent.trust * loose * descent.newton_step(_dot, gradient, metric, blind)
    room = stride * xp.sqrt(quotient(1 + _dot(x, x / metric), _dot(step, step / metric)))
    return landscape.confine(x + xp.nan_to_num(xp.minimum(room, 1) * step))


def minimize(landscape: Landscape, x: Array, num_steps: Array | int, *, memory: int, stride: float = 1.0) -> Minima:
    """Descend from each row of `x`, until all are solved or for `num_steps` gradients.

    No move is longer than `stride` times the distance from the origin, or the metric's unit, lest it jump over wells.
    """
    xp = namespace(x)

    def advance(carry: tuple[Descent, Array, Array]) -> tuple[Descent, Array, Array]:
        (descent, idle, taken), at = carry, carry[0].at
        x = xp.where(taken == 0, at.position, _proposal(landscape, descent, stride))
        value, gradient = landscape.evaluate(x)
        value, move = per_row(value, x), x - at.position
        value = xp.where(xp.isfinite(_dot(gradient, gradient)), value, xp.nan)
        trial = Place(x, value, gradient, rounding(value))
        change = xp.where(landscape.pressed(x, gradient) & (move == 0), 0, gradient - at.gradient)
        new = descent.learn(trial, change, _dot(move, at.gradient), _dot(move, change))[0]
        is_first = (at.value == np.inf) & xp.isfinite(value)  # the first pass only evaluates the start
        lowest = jax.tree.map(lambda first, later: xp.where(is_first, first, later), trial, new.at)
        # A step that went uphill was too long, however many have been, and tells nothing of what is left.
        idle = xp.where(value < at.value - trial.rounding, 0, idle + ~(value > at.value + OVERSHOT * trial.rounding))
        return Descent(lowest, new.pairs, xp.where(is_first, 1, new.trust)), idle, taken + 1

    def unfinished(carry: tuple[Descent, Array, Array]) -> Array:
        return (carry[2] < xp.maximum(num_steps, 1)) & (carry[1] < PATIENCE).any()

    zero = per_row(xp.zeros(len(x), x.dtype), x)
    start = Descent.start(Place(x, zero + np.inf, xp.zeros_like(x), zero), memory)
    end, _, taken = while_loop(xp, unfinished, advance, (start, xp.zeros_like(zero, int), np.int32(0)))
    return Minima(end.at.position, end.at.value.reshape(-1), taken)
