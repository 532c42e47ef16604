"""Solving `(K + shift·I)·x = b` for a symmetric `K` that is known only by its products. It may be singular."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pdajax._base.random import Purpose, fixed_key, signs_like
from pdajax._base.trees import quotient

Linear = Callable[[Array], Array]

MOST_DIRECT = 512  # unknowns, for which the whole matrix is formed
MOST_STEPS = 400  # of conjugate gradients
FAILED = 0.1  # of the first residual. A solve that leaves more gives NaN


class Effort(NamedTuple):
    rank: int  # of the preconditioner
    batch: int  # products that are taken at once
    tolerance: float


def _rounding(values: Array) -> Array:
    """Eigenvalues below this can't be told from 0."""
    return jnp.finfo(values.dtype).eps ** 0.75 * jnp.abs(values).max() + jnp.finfo(values.dtype).tiny ** 0.5


def _direct(matrix: Array, shift: Array, damping: Array) -> Linear:
    """Tikhonov's filter. It leaves out the eigenvalues below the damping, and so gives the solution of least norm."""
    values, vectors = jnp.linalg.eigh(matrix)
    damping = jnp.where(shift > 0, damping, jnp.maximum(damping, _rounding(values)))
    values += shift
    factors = quotient(values, jnp.hypot(values, damping)) / jnp.hypot(values, damping)
    return lambda b: vectors @ (factors * (b @ vectors))


def _deflation(basis: Array, products: Array, ridge: Array) -> Linear:
    """A preconditioner, which brings the eigenvalues that an orthonormal basis holds down to the least of them."""
    values, rotation = jnp.linalg.eigh(products @ basis.T)
    vectors, values = rotation.T @ basis, jnp.maximum(jnp.abs(values) + ridge, _rounding(values))
    return lambda residual: residual - ((1 - values.min() / values) * (vectors @ residual)) @ vectors


def _conjugate_gradients(times: Linear, precondition: Linear, b: Array, tolerance: float) -> Array:
    first = b @ precondition(b)

    def goes_on(carry: Any) -> Array:
        return (carry[3] > tolerance**2 * first) & (carry[4] < MOST_STEPS)

    def step(carry: Any) -> Any:
        x, residual, direction, square, count = carry
        product = times(direction)
        length = square / (direction @ product)
        residual -= length * product
        ahead = precondition(residual)
        new = residual @ ahead
        return x + length * direction, residual, ahead + new / square * direction, new, count + 1

    x, _, _, last, _ = lax.while_loop(goes_on, step, (0 * b, b, precondition(b), first, jnp.int32(0)))
    return jnp.where(last <= FAILED**2 * first, x, jnp.nan)


def solution_of(times: Linear, b: Array, shift: Array, damping: Array, effort: Effort) -> Array:
    """It is linear in `b`, so it can be transposed. Eigenvalues below the `damping` aren't trusted."""

    def products(rows: Array) -> Array:
        return lax.map(times, rows, batch_size=min(effort.batch, len(rows)))

    if len(b) <= MOST_DIRECT:
        solve = _direct(products(jnp.eye(len(b), dtype=b.dtype)), shift, damping)
    else:
        sketch = products(signs_like(fixed_key(jnp, Purpose.SKETCH), jnp.zeros((effort.rank, len(b)), b.dtype)))
        basis, ridge = jnp.linalg.qr(sketch.T)[0].T, shift + damping
        precondition = _deflation(basis, products(basis), ridge)

        def solve(b: Array) -> Array:
            return _conjugate_gradients(lambda x: times(x) + ridge * x, precondition, b, effort.tolerance)

    return lax.custom_linear_solve(lambda x: times(x) + shift * x, b, lambda _, b: solve(b), symmetric=True)
