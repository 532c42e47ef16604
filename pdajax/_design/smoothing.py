"""A smooth stand-in for a matrix's largest eigenvalue, by a modified barrier (Polyak, 1992; Kočvara and Stingl, 2003).

With a width `w`, and a positive definite multiplier `G = LLᵀ` of trace 1,

    φ(C) = min over s of  s·[(1 − w)² + w²·tr G·C(sI − C)⁻¹]

It is convex, and lies between `(1 − w)²·λmax` and `λmax`. It *equals* `λmax` if `G` lies on the top eigenvectors. So
the width can stay large enough for Newton's method, while `G` is moved to the slope of `φ`, again and again.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from pdajax._base.trees import quotient

# In turn. Four or five are usually enough. The rest are for an eigenvalue that ties for the top with no multiplier,
# which settles slowly. A narrower width can stall the weighing.
WIDTHS = 0.5 ** np.array([3, 5, 7, 9, 10, *[11] * 7])
SECULAR_STEPS = 24  # of Newton's method for `s`, which rises to it from the start, and usually takes a handful
LEAST = 1e-8  # of a multiplier's trace, that is spread evenly, so that a direction that was dropped can return


class Smoothing(NamedTuple):
    """The width; and the root `L` of a multiplier for each draw's eigenvalues, and of one for the models."""

    width: Any
    of_draws: Any
    of_models: Any


def _best_pole(sizes: Array, shares: Array, width: Array) -> Array:
    """`s`, where `Σ g·c²/(s − c)² = ((1 − w)/w)²`, over the eigenvalues `c` and the multiplier's shares `g` of them."""
    reaches = jnp.sqrt(shares) * sizes * width / (1 - width)

    def step(_: Array, s: Array) -> Array:
        terms = (reaches / (s - sizes)) ** 2
        return s + (jnp.sqrt(terms.sum()) - 1) * terms.sum() / jnp.sum(terms / (s - sizes))

    return lax.fori_loop(0, SECULAR_STEPS, step, jnp.max(sizes + reaches))


def soft_largest(matrix: Array, root: Array, width: Array) -> Array:
    """`φ`. Eigenvectors have no derivative where eigenvalues meet, so they serve only to find `s`."""
    sizes, axes = jnp.linalg.eigh(lax.stop_gradient(matrix))
    s = _best_pole(sizes, jnp.sum((axes.T @ lax.stop_gradient(root)) ** 2, axis=1), lax.stop_gradient(width))
    factor = jnp.linalg.cholesky(s * jnp.eye(len(matrix)) - matrix), True
    pushed = cho_solve(factor, matrix @ root)
    value = s * ((1 - width) ** 2 + width**2 * jnp.vdot(root, pushed))
    # The slope in `s` is 0 here. It gives the second derivative its part from the movement of `s`.
    slope = (1 - width) ** 2 - width**2 * jnp.vdot(pushed, pushed)
    curvature = 2 * width**2 * jnp.vdot(pushed, cho_solve(factor, pushed))
    return value - slope**2 / (2 * lax.stop_gradient(curvature))


def _root(direction: Any) -> np.ndarray:
    """Of the multiplier that is proportional to `DDᵀ`, or of an even one if that is 0."""
    unit = quotient(direction, np.linalg.norm(direction, axis=(-2, -1), keepdims=True))
    multiplier = unit @ unit.mT + LEAST * np.eye(direction.shape[-1])
    return np.linalg.cholesky(multiplier / np.trace(multiplier, axis1=-2, axis2=-1)[..., None, None])


def even(width: float, draws: int, size: int, models: int) -> Smoothing:
    return moved(width, Smoothing(None, np.zeros((draws, size, size)), np.zeros((models, models))))


def moved(width: float, slopes: Smoothing) -> Smoothing:
    """From a criterion's slopes in the last smoothing. The slope of `φ` in `L` is the next `L`, but for its size."""
    return Smoothing(np.float64(width), *map(_root, jax.device_get(slopes[1:])))
