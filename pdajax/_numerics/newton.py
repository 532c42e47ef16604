"""Newton's method, for the last digits of a minimum that a descent has come near.

Such a minimum often lies in a curved valley, which a full step leaves. So each step is followed by *corrections*:
more steps under the same Hessian, but only down the valley's steep sides.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdajax._base.trees import select
from pdajax._numerics.quasi_newton import CAUTION, Landscape

STEPS = 24  # near the minimum each doubles the digits, but a valley may be long
CORRECTIONS, SHORTENINGS = 3, 5  # of one step
STEEP = 100  # times the curvature along a step, from which a direction counts as a side
FLAT = 1024  # roundings of the largest curvature. Along a direction with less, the gradient is noise


class _Seen(NamedTuple):
    x: Array
    value: Array
    steepness: Array


class _Parabola(NamedTuple):
    """Each curvature is taken by its size, so that a step leads down from a saddle too."""

    units: Array  # 0 for a number that may not move
    sizes: Array
    axes: Array

    def along_axes(self, gradient: Array, damping: Array | float = 0.0) -> Array:
        pulls = jnp.where(self.units > 0, self.units * gradient.ravel(), 0) @ self.axes
        is_curved = self.sizes > FLAT * jnp.finfo(gradient.dtype).eps * self.sizes.max()
        return jnp.where(is_curved, -pulls / (self.sizes + damping), 0)

    def moved(self, x: Array, along_axes: Array) -> Array:
        return x + (self.units * (self.axes @ along_axes)).reshape(x.shape)


def _parabola(landscape: Landscape, x: Array, count: Array) -> tuple[_Parabola, Array]:
    gradient, bend = jax.linearize(lambda at: landscape.evaluate(at)[1], x)
    is_loose = ~landscape.held(x, gradient).ravel() & (jnp.arange(x.size) < count)
    units = jnp.where(is_loose, jnp.sqrt(landscape.metric(x)).ravel(), 0)

    def with_row(index: Array, hessian: Array) -> Array:
        along = jnp.where(jnp.arange(x.size) == index, units, 0).reshape(x.shape)
        return hessian.at[index].set(jnp.where(is_loose, units * bend(along).ravel(), 0))

    hessian = lax.fori_loop(0, count, with_row, jnp.zeros((x.size, x.size), x.dtype))
    curvatures, axes = jnp.linalg.eigh(jnp.nan_to_num(hessian, posinf=0.0, neginf=0.0))
    return _Parabola(units, jnp.abs(curvatures), axes), gradient


def _noise(at: _Seen) -> Array:
    return jnp.finfo(at.x.dtype).eps ** 0.75 * jnp.abs(at.value)


def _is_better(new: _Seen, old: _Seen) -> Array:
    """So near a minimum the values no longer tell points apart, and a point is kept for its smaller gradient."""
    is_level = new.value <= old.value + _noise(old)
    return (new.value < old.value - _noise(old)) | is_level & (new.steepness < old.steepness)


def _steepness(landscape: Landscape, x: Array, gradient: Array) -> Array:
    return jnp.sum(jnp.where(landscape.held(x, gradient), 0, landscape.metric(x) * gradient**2))


def _stepped(landscape: Landscape, start: _Seen, count: Array) -> tuple[_Seen, Array]:
    """The best point that ever shorter steps and their corrections meet; and the gradients that they took."""
    parabola, gradient = _parabola(landscape, start.x, count)
    step, tries = parabola.along_axes(gradient), CORRECTIONS + 1
    damping = STEEP * jnp.nan_to_num(parabola.sizes @ step**2 / (step @ step))

    def attempt(carry: tuple[_Seen, Array, Array]) -> tuple[_Seen, Array, Array]:
        best, corrected, taken = carry
        share = CAUTION ** -(taken // tries).astype(step.dtype)
        x = landscape.confine(jnp.where(taken % tries == 0, parabola.moved(start.x, share * step), corrected))
        value, gradient = landscape.evaluate(x)
        seen = _Seen(x, value[0], _steepness(landscape, x, gradient))
        corrected = parabola.moved(x, parabola.along_axes(gradient, damping))
        return select(_is_better(seen, best), seen, best), corrected, taken + 1

    def goes_on(carry: tuple[_Seen, Array, Array]) -> Array:
        best, _, taken = carry
        return (taken % tries > 0) | ~_is_better(best, start) & (taken < tries * SHORTENINGS)

    best, _, taken = lax.while_loop(goes_on, attempt, (start, start.x, jnp.asarray(0)))
    return best, taken + count + 1


def polish(landscape: Landscape, x: Array, count: Array) -> tuple[Array, Array]:
    """Move the first `count` numbers of one problem. Also returns the number of gradients taken."""

    def advance(carry: tuple[_Seen, Array, Array, Array]) -> tuple[_Seen, Array, Array, Array]:
        old, _, steps, gradients = carry
        new, more = _stepped(landscape, old, count)
        has_gained = (new.value < old.value - _noise(old)) | (CAUTION * new.steepness < old.steepness)
        return new, has_gained & (steps + 1 < STEPS), steps + 1, gradients + more

    value, gradient = landscape.evaluate(x)
    start = _Seen(x, value[0], _steepness(landscape, x, gradient)), jnp.bool_(True), jnp.asarray(0), jnp.asarray(1)
    end, _, _, gradients = lax.while_loop(lambda carry: carry[1], advance, start)
    return end.x, gradients
