"""Telling particles trapped in a high well from those that are merely hot, and freeing them."""

import jax.numpy as jnp
from jax import Array

from pdajax._potentials import linear_potential
from pdajax._problem import Problem
from pdajax._samplers.sampler import Moved
from pdajax._trees import PyTree


def thermal_range(theta: Array, gradient: Array, temperature: Array | float) -> Array:
    """How far the least of `M` potentials may lie below their mean at equilibrium.

    Within one well that is the spread of a chi-squared. A wide well also holds mass above a narrow, deeper,
    one, by the log of their widths' ratio; `Var θ·E(∇U)²/τ²` is its square, for each coordinate.
    """
    count, size = theta.shape
    widths = theta.var(axis=0) * ((gradient / temperature) ** 2).mean(axis=0)
    allowance = jnp.sqrt(size * jnp.log(count)) + jnp.log(count) + 0.5 * jnp.log(jnp.maximum(widths, 1)).sum()
    return jnp.where(temperature > 0, temperature * allowance, 0)


def rescue(problem: Problem, x: PyTree, slope: Array, before: Array, moved: Moved, like: PyTree) -> Moved:
    """Move the particle of highest `f` onto that of lowest `f`, if equilibrium can't explain their difference.

    At equilibrium this never happens, so the optimum stays where it is. The dual lags behind the particles, so
    `f` alone would go on sending mass after enough has arrived: the present `ℓ′` must agree with it.
    """
    f, gradient = moved.first
    worst, best = (jnp.arange(len(f))[:, None] == index for index in (f.argmax(), f.argmin()))
    pair = jnp.stack([jnp.sum(worst * before, axis=0), jnp.sum(best * before, axis=0)])
    now = linear_potential(problem, x, slope, pair, like)[0] / problem.lambda2
    trapped = jnp.minimum(f.max() - f.min(), now[0] - now[1]) > 2 * thermal_range(before, gradient, 1.0)
    return moved._replace(theta=jnp.where(trapped & worst, pair[1:], moved.theta))
