"""A few steps of L-BFGS (Nocedal, 1980) that need no step size and no scaling of the columns.

A point is a matrix with one row for each particle. Rows count by their `masses`, in every inner product.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pdajax._trees import select

MEMORY = 5  # steps remembered
FIRST_REACH = 0.02  # of a column's size: the first step, which measures the curvature
LONGEST_REACH = 2.0  # of a column's size: the longest step, however little curvature there seems to be
CAUTION = 4.0  # a failed step divides the next by this, and a step that met no curvature multiplies it


class Point(NamedTuple):
    position: Array
    value: Array
    gradient: Array
    rounding: Array  # the error that `value` may have
    extra: Any  # whatever else the caller computed there


class Pairs(NamedTuple):
    """Recent steps `s` and the changes `y` in the gradient, newest first, scaled so that `s·y = 1`. Or zeros."""

    steps: Array
    changes: Array


def _column_rates(pairs: Pairs, masses: Array, gradient: Array, sizes: Array) -> Array:
    """An inverse curvature for each column: the `D` that minimises `Σ ‖s/√D − y·√D‖²` is `‖s‖/‖y‖`.

    It follows the columns' units, so one that is 10,000 times as stiff as the rest doesn't hold them back.
    """

    def norms(values: Array) -> Array:
        return jnp.sqrt(jnp.sum(masses[None, :, None] * values**2, axis=(0, 1)))

    steps, changes, forces = norms(pairs.steps), norms(pairs.changes), norms(gradient[None])
    whole = jnp.where(forces > 0, sizes / forces, 0)
    return jnp.where(steps > 0, jnp.minimum(steps / changes, LONGEST_REACH * whole), FIRST_REACH * whole)


def _direction(pairs: Pairs, dot: Callable[..., Array], first_guess: Callable[[Array], Array], force: Array) -> Array:
    """The two-loop recursion: the inverse Hessian that fits the pairs, times `force`."""

    def remove(rest: Array, pair: Pairs) -> tuple[Array, Array]:
        share = dot(pair.steps, rest)
        return rest - share * pair.changes, share

    def restore(move: Array, entry: tuple[Pairs, Array]) -> tuple[Array, None]:
        pair, share = entry
        return move + (share - dot(pair.changes, move)) * pair.steps, None

    rest, shares = lax.scan(remove, force, pairs)
    return lax.scan(restore, first_guess(rest), (pairs, shares), reverse=True)[0]


class Descent(NamedTuple):
    """
    Attributes:
        at: The lowest point so far.
        fall: How far the value has fallen.
        pairs: What is known of the curvature.
        trust: The multiple of the quasi-Newton step to try next.
    """

    at: Point
    fall: Array
    pairs: Pairs
    trust: Array

    @classmethod
    def start(cls, at: Point) -> "Descent":
        nothing = jnp.zeros((MEMORY, *at.position.shape), at.position.dtype)
        return cls(at, jnp.zeros_like(at.value), Pairs(nothing, nothing), jnp.ones_like(at.value))

    def propose(self, masses: Array, sizes: Array, allowed: Callable[[Array], Array]) -> Array:
        """The next step. `allowed` is the projection onto the moves that may be made, column by column."""
        dot = functools.partial(inner, masses)
        rates = _column_rates(self.pairs, masses, allowed(self.at.gradient), sizes)[None]
        latest = dot(self.pairs.changes[0], rates * allowed(self.pairs.changes[0]))
        rates = rates / jnp.where(latest > 0, latest, 1)  # so that they fit the latest pair, as is usual
        move = _direction(self.pairs, dot, lambda rest: rates * allowed(rest), -self.at.gradient)
        longest = LONGEST_REACH * jnp.sqrt(masses.sum() * jnp.sum(sizes**2) / dot(move, move))
        return jnp.fmin(self.trust, jnp.minimum(self.trust, 1) * longest) * move

    def learn(self, masses: Array, trial: Point) -> "Descent":
        """Move to `trial` if it is lower, and remember the curvature on the way there."""
        at = self.at
        step, change = trial.position - at.position, trial.gradient - at.gradient
        curvature = inner(masses, step, change)
        # A large constant in the value hides small falls, which the trapezoid rule on the gradient still sees.
        by_value, by_gradient = at.value - trial.value, -inner(masses, step, at.gradient) - curvature / 2
        fall = jnp.clip(by_gradient, by_value - at.rounding, by_value + at.rounding)
        finite = jnp.isfinite(fall) & jnp.isfinite(curvature)
        lower = finite & (fall > 0)
        # A step that went far up an exponential, or past a kink, says little about the curvature where it began.
        curved = finite & (curvature > 0) & (lower | (jnp.abs(by_gradient - fall) <= -fall))
        newest = Pairs(step[None] * lax.rsqrt(curvature), change[None] * lax.rsqrt(curvature))
        pairs = Pairs(*(jnp.concatenate([new, old[:-1]]) for new, old in zip(newest, self.pairs, strict=True)))
        return Descent(
            at=select(lower, trial, at),
            fall=self.fall + jnp.where(lower, fall, 0),
            pairs=select(curved, pairs, self.pairs),
            trust=jnp.where(lower, jnp.where(curved, 1, CAUTION * self.trust), self.trust / CAUTION),
        )


def inner(masses: Array, a: Array, b: Array) -> Array:
    return jnp.sum(masses[:, None] * a * b)
