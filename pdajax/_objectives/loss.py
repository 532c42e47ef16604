"""A user's loss as an outer function. Its dual is its derivative, as it is."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pdajax._base.trees import PyTree, per_row, row_sums
from pdajax._objectives.conjugate import tangent_point
from pdajax._objectives.forms import one_row
from pdajax._objectives.known_losses import known_of
from pdajax._objectives.outer import Curvature, Outer, Tangent
from pdajax._objectives.tangents import Line, has_branches, supporting

# The near moves that `slack` tries, in units of the predictions' spread: one uphill, none, and then downhill ones. The
# best of them gains at least 8/9 of a parabola's fall. The far ones go on, to 2¹⁴ times the spread or 1.
NEAR = np.array([-(0.5**8), 0, *2.0 ** np.arange(-9, 1)])
FAR = 14
LEVEL = 1.01  # a loss has a floor if the longest move gains no more than this, times the best of the rest
SOFTNESS = 0.3  # of a typical error, over which an envelope rounds a kink off
HALVINGS = 24  # the digits of a float32


@dataclass(frozen=True, kw_only=True)
class Loss(Outer):
    loss: Callable[[Array, PyTree], Array]

    def losses(self, z: Array) -> Array:
        return jnp.asarray(jax.vmap(self.loss)(z, self.y), z.dtype)

    def slopes(self, z: Array) -> Array:
        return jax.grad(lambda z: self.losses(z).sum())(z)

    def curvature(self, z: Array) -> Curvature:
        return jax.linearize(self.slopes, z)[1]

    def first_dual(self, z: Array) -> Array:
        return jnp.zeros_like(z)

    def average_in(self, dual: Array, slopes: Array, rows: Any, weight: Array) -> Array:
        """On a batch of `b` rows, `ℓ′` counts `n/b` times there and is 0 elsewhere."""
        if rows is ...:
            return dual + weight * (slopes - dual)
        return ((1 - weight) * dual).at[rows].add(weight * len(dual) / len(slopes) * slopes)

    def _centre(self, z: Array) -> Array:
        return self.weighted(z).mean(axis=0, keepdims=True)

    def _spread(self, z: Array) -> Array:
        spread = jnp.sqrt(self.mean((z - self._centre(z)) ** 2))
        return jnp.where(spread > 0, spread, 1)

    def _steepest(self, z: Array) -> Array:
        """For each prediction, the unit vector downhill."""
        slopes = self.slopes(z)
        return -slopes / per_row(jnp.maximum(jnp.sqrt(row_sums(slopes**2)), jnp.finfo(z.dtype).tiny), z)

    def _downhill(self, z: Array) -> tuple[Array, Array, Array]:
        """For each prediction a direction; the lengths of the moves to try along it; and the losses after each."""
        spread, downhill = self._spread(z), self._steepest(z)
        ratio = 2 * jnp.minimum(spread, 1) ** (-1 / FAR)
        reaches = spread * jnp.concatenate([NEAR.astype(z.dtype), ratio ** jnp.arange(1, FAR + 1, dtype=z.dtype)])
        return downhill, reaches, jax.vmap(lambda reach: self.losses(z + reach * downhill))(reaches)

    def slack(self, z: Array) -> Array | None:
        """Each prediction moves downhill: to its loss's floor or, if there is none, by the spread of them all.

        It sets out from a little uphill, so that an exact fit still leaves a scale to call itself settled against.
        """
        if known_of(self.loss).has_floor_zero:
            return self.value(z + NEAR[0].astype(z.dtype) * self._spread(z) * self._steepest(z))
        tried = self._downhill(z)[2]
        falls = jnp.where(jnp.isfinite(tried[:1]), tried[:1], tried[1:2]) - tried
        falls = jnp.where(falls > 0, falls, 0)
        far, near = falls[:-1].max(axis=0), falls[: len(NEAR)].max(axis=0)
        return self.mean(jnp.where(falls[-1] <= LEVEL * far, far, near))

    def stiffest_curvature(self, z: Array) -> Curvature:
        """At `z`, or at the loss's floor if it curves more there, as Poisson's does when the counts are large."""
        if known_of(self.loss).is_stiffest_at_first:
            return self.curvature(z)
        downhill, reaches, _ = self._downhill(z)

        def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = jnp.sqrt(ends[0] * ends[1])
            at = z + per_row(middle, z) * downhill
            is_short = jnp.isfinite(self.losses(at)) & (row_sums(self.slopes(at) * downhill) < 0)
            return jnp.where(is_short, middle, ends[0]), jnp.where(is_short, ends[1], middle)

        ends = jnp.full(len(z), reaches[2]), jnp.full(len(z), reaches[-1])
        floor = z + per_row(lax.fori_loop(0, HALVINGS // 2, halve, ends)[0], z) * downhill
        here, there = (row_sums(downhill * self.curvature(at)(downhill)) for at in (z, floor))
        return self.curvature(jnp.where(per_row(jnp.isfinite(there) & (there > here), z), floor, z))

    def tangent(self, dual: Array, z: Array) -> tuple[Tangent, Array]:
        exact = known_of(self.loss).tangent_point
        u, dual = tangent_point(self, dual, z) if exact is None else exact(dual, self.y)
        return Tangent(self.losses, u, dual), dual

    def has_branches(self, row: Any) -> bool:
        return not known_of(self.loss).is_smooth and has_branches(self.loss, row, one_row(self.plain.y))

    def supporting(self, tangent: Tangent, inside: Callable[[], Array]) -> Tangent:
        if not self.has_branches(one_row(tangent.u)):
            return tangent
        lines = Line(tangent.u, tangent.losses(tangent.u), tangent.dual)
        lines, is_kept = jax.vmap(functools.partial(supporting, self.loss))(self.plain.y, lines, inside())
        return Tangent(lambda z: jnp.where(is_kept, tangent.losses(z), self.plain.losses(z)), lines.u, lines.slope)

    def subgradient(self, z: Array, inside: Callable[[], Array]) -> tuple[Array, Array]:
        own = self.own_tangent(z)[0]
        if (tangent := self.supporting(own, inside)) is own:
            return own.dual, jnp.zeros((), z.dtype)
        below = self.losses(z) - tangent.losses(tangent.u) - row_sums(tangent.dual * (z - tangent.u))
        return tangent.dual, self.mean(below)

    def envelope(self, z: Array) -> tuple[Array, Array] | None:
        """That of a vector's loss would be no bisection."""
        if z.ndim > 1 or known_of(self.loss).is_smooth:
            return None
        slopes = self.slopes(z)
        return slopes, jnp.nan_to_num(SOFTNESS * jnp.asarray(self.slack(z)) / self.mean(slopes**2), posinf=0.0)

    def enveloped(self, dual: Array, softness: Array) -> Outer:
        reach = softness * jnp.sqrt(self.mean(dual**2)) / 2 + jnp.finfo(softness.dtype).tiny
        return Envelope(loss=self.loss, y=(self.y, dual), shares=self.shares, tau=softness, reach=reach)

    def gain_over_constant(self, z: Array) -> Array | None:
        return self.value(jnp.broadcast_to(self._centre(z), z.shape)) - self.value(z) if len(z) > 1 else None


@dataclass(frozen=True, kw_only=True)
class Envelope(Loss):
    """A smooth loss below one that may have kinks, for the method of multipliers.

    At a kink the slope that makes a bound tight is neither of the two that differentiation can give. The envelope

        ℓ̃(z) = min over u of  ℓ(u) + g·(z − u) + (z − u)²/2τ

    is convex, smooth and never above `ℓ`, so a bound for it holds for `ℓ` too. Moving `g` to its slopes at its own
    optimum, again and again, brings that optimum to the true one. Each example's `g` goes beside its target, so that
    tiles keep them together.
    """

    tau: Array
    reach: Array

    @property
    def plain(self) -> Loss:
        return Loss(loss=self.loss, y=self.y[0], shares=self.shares)

    def slopes(self, z: Array) -> Array:
        """The `s` at which `s = ℓ′(z − τ·(s − g))`. It lies between `g` and `ℓ′(z)`."""
        (y, dual), evaluate = self.y, jax.vmap(jax.value_and_grad(self.loss))
        whole = evaluate(z, y)[1] - dual

        def halve(index: Array, share: Array) -> Array:
            trial = share + 0.5 ** (index + 1).astype(z.dtype)
            value, slope = evaluate(z - self.tau * trial * whole, y)
            return jnp.where(jnp.isfinite(value) & ((slope - dual - trial * whole) * whole >= 0), trial, share)

        return dual + whole * lax.fori_loop(0, HALVINGS, halve, jnp.zeros_like(z))

    def losses(self, z: Array) -> Array:
        (y, dual), slopes = self.y, self.slopes(z)
        shift = self.tau * (slopes - dual)
        return jnp.asarray(jax.vmap(self.loss)(z - shift, y), z.dtype) + shift * (slopes + dual) / 2

    def curvature(self, z: Array) -> Curvature:
        """A secant, which also sees a kink that is near."""
        below, above = jax.vmap(self.slopes)(jnp.stack([z - self.reach, z + self.reach]))
        return lambda change: jnp.maximum(above - below, 0) / (2 * self.reach) * change
