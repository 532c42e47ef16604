"""Newton's method, for the last digits of a minimum that a descent has come near."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdajax._numerics.quasi_newton import CAUTION, Landscape

STEPS = 6  # each doubles the digits, and a few may have to be shortened
FLAT = 1024  # roundings of the largest curvature. Along a direction with less, the gradient is noise


def _step(landscape: Landscape, x: Array, count: Array) -> Array:
    """With each curvature taken by its size, so that it leads down from a saddle too."""
    gradient, bend = jax.linearize(lambda at: landscape.evaluate(at)[1], x)
    is_loose = ~landscape.held(x, gradient).ravel() & (jnp.arange(x.size) < count)
    units = jnp.where(is_loose, jnp.sqrt(landscape.metric(x)).ravel(), 0)

    def with_row(index: Array, hessian: Array) -> Array:
        along = jnp.where(jnp.arange(x.size) == index, units, 0).reshape(x.shape)
        return hessian.at[index].set(jnp.where(is_loose, units * bend(along).ravel(), 0))

    hessian = lax.fori_loop(0, count, with_row, jnp.zeros((x.size, x.size), x.dtype))
    curvatures, axes = jnp.linalg.eigh(jnp.nan_to_num(hessian, posinf=0.0, neginf=0.0))
    sizes, pulls = jnp.abs(curvatures), jnp.where(is_loose, units * gradient.ravel(), 0) @ axes
    moves = jnp.where(sizes > FLAT * jnp.finfo(x.dtype).eps * sizes.max(), -pulls / sizes, 0)
    return (units * (axes @ moves)).reshape(x.shape)


def polish(landscape: Landscape, x: Array, count: Array) -> tuple[Array, Array]:
    """Move the first `count` numbers of one problem. Also returns the number of gradients taken.

    So near a minimum the values no longer tell points apart, and a step is kept for its smaller gradient.
    """

    def judged(at: Array) -> tuple[Array, Array]:
        value, gradient = landscape.evaluate(at)
        return value[0], jnp.sum(jnp.where(landscape.held(at, gradient), 0, landscape.metric(at) * gradient**2))

    def advance(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        x, value, steepness, trust, taken = carry
        trial = landscape.confine(x + trust * _step(landscape, x, count))
        new_value, new_steepness = judged(trial)
        noise = jnp.finfo(x.dtype).eps ** 0.75 * jnp.abs(value)
        is_better = (new_value < value - noise) | (new_value <= value + noise) & (new_steepness < steepness)
        is_done = (jnp.abs(new_value - value) <= noise) & ~(CAUTION * new_steepness < steepness)
        kept = (
            jnp.where(is_better, new, old)
            for new, old in zip((trial, new_value, new_steepness), carry[:3], strict=True)
        )
        return *kept, jnp.where(is_done, 0, jnp.where(is_better, 1, trust / CAUTION)), taken + 1

    start: tuple[Array, ...] = x, *judged(x), jnp.ones((), x.dtype), jnp.asarray(0)
    x, *_, taken = lax.while_loop(lambda carry: (carry[4] < STEPS) & (carry[3] > 0), advance, start)
    return x, taken * (count + 2)
