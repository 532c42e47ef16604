"""A few steps of L-BFGS (Nocedal, 1980) that need no step size and no scaling of the columns.

A point is a matrix with one row for each particle. Rows count by their `masses`, in every inner product.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pdajax._base.trees import select

MEMORY = 5  # steps remembered
FIRST_REACH = 0.02  # of a column's size: the first step, which measures the curvature
LONGEST_REACH = 2.0  # of the columns' size: the longest step, however little curvature there seems to be
CAUTION = 4.0  # a failed step divides the next by this, and a step that met no curvature multiplies it


def integrals(masses: Array, *matrices: Array) -> list[Array]:
    """`masses @ matrix`, for each. Every sum is a kernel to compile, while one product of two matrices is none."""
    sums = jnp.stack([masses, jnp.zeros_like(masses)]) @ jnp.concatenate(matrices, axis=1)
    return list(lax.split(sums[0], [matrix.shape[1] for matrix in matrices]))


def inner(masses: Array, a: Array, b: Array) -> Array:
    return integrals(masses, a * b)[0].sum()


class Place(NamedTuple):
    position: Array
    value: Array
    gradient: Array
    rounding: Array  # the error that `value` may have
    sizes: Array  # what counts as a long step, in each column


def _direction(masses: Array, pairs: Array, rates: Array, force: Array) -> Array:
    """The two-loop recursion: the inverse Hessian that fits the pairs and is otherwise `rates`, times `force`."""

    def remove(rest: Array, pair: Array) -> tuple[Array, Array]:
        share = inner(masses, pair[0], rest)
        return rest - share * pair[1], share

    def restore(move: Array, entry: tuple[Array, Array]) -> tuple[Array, None]:
        pair, share = entry
        return move + (share - inner(masses, pair[1], move)) * pair[0], None

    rest, shares = lax.scan(remove, force, pairs)
    return lax.scan(restore, rates[None] * rest, (pairs, shares), reverse=True)[0]


class Descent(NamedTuple):
    """
    Attributes:
        at: The lowest point so far.
        pairs: Recent steps `s`, each with the change `y` in the gradient, newest first and scaled so that `s·y = 1`.
        trust: The multiple of the quasi-Newton step to try next.
    """

    at: Place
    pairs: Array
    trust: Array

    @classmethod
    def start(cls, at: Place) -> "Descent":
        return cls(at, jnp.zeros((MEMORY, 2, *at.position.shape), at.value.dtype), jnp.ones_like(at.value))

    def _rates(self, masses: Array) -> Array:
        """An inverse curvature for each column: the `D` that minimises `Σ ‖s/√D − y·√D‖²` is `‖s‖/‖y‖`.

        It follows the columns' units, so one that is 10,000 times as stiff as the rest doesn't hold them back.
        """
        squares = functools.reduce(jnp.add, self.pairs**2)  # written out, this fuses with what follows
        steps, changes, forces, newest = integrals(masses, *squares, self.at.gradient**2, self.pairs[0, 1] ** 2)
        whole = jnp.where(forces > 0, self.at.sizes * lax.rsqrt(forces), 0)
        rates = jnp.where(steps > 0, jnp.minimum(jnp.sqrt(steps / changes), LONGEST_REACH * whole), FIRST_REACH * whole)
        fit = jnp.sum(rates * newest)  # `y·D·y`, which should be `s·y`
        return rates / jnp.where(fit > 0, fit, 1)

    def propose(self, masses: Array) -> Array:
        move = _direction(masses, self.pairs, self._rates(masses), -self.at.gradient)
        longest = LONGEST_REACH * jnp.sqrt(masses.sum() * jnp.sum(self.at.sizes**2) / inner(masses, move, move))
        return jnp.fmin(self.trust, jnp.minimum(self.trust, 1) * longest) * move

    def learn(self, trial: Place, slope: Array, curvature: Array) -> tuple["Descent", Array]:
        """Move to `trial` if it is lower, and say how much. For the step there, `slope = s·g` and `curvature = s·y`."""
        at = self.at
        # A large constant in the value hides small falls, which the trapezoid rule on the gradient still sees.
        by_value, by_gradient = at.value - trial.value, -slope - curvature / 2
        fall = jnp.clip(by_gradient, by_value - at.rounding, by_value + at.rounding)
        finite = jnp.isfinite(fall) & jnp.isfinite(curvature)
        lower = finite & (fall > 0)
        # A step that went far up an exponential, or past a kink, says little about the curvature where it began.
        curved = finite & (curvature > 0) & (lower | (jnp.abs(by_gradient - fall) <= -fall))
        newest = jnp.stack([trial.position - at.position, trial.gradient - at.gradient]) * lax.rsqrt(curvature)
        pairs = jnp.where(curved, jnp.concatenate([newest[None], self.pairs[:-1]]), self.pairs)
        trust = jnp.where(lower, jnp.where(curved, 1, CAUTION * self.trust), self.trust / CAUTION)
        return Descent(select(lower, trial, at), pairs, trust), jnp.where(lower, fall, 0)
