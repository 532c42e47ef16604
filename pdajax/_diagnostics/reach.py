"""The status's moves: quasi-Newton steps that need no step size and no scaling of the columns.

A position is a matrix with one row for each particle. Rows count by their `masses`, in every inner product.
"""

import functools

import jax.numpy as jnp
from jax import Array, lax

from pdajax._base.trees import quotient
from pdajax._numerics.quasi_newton import Descent

FIRST_REACH = 0.02  # of a column's size: the first step, which measures the curvature
LONGEST_REACH = 2.0  # of the columns' size: the longest step, however little curvature there seems to be


def integrals(masses: Array, *matrices: Array) -> list[Array]:
    """`masses @ matrix`, for each. Every sum is a kernel to compile, while one product of two matrices is none."""
    sums = jnp.stack([masses, jnp.zeros_like(masses)]) @ jnp.concatenate(matrices, axis=1)
    return list(lax.split(sums[0], [matrix.shape[1] for matrix in matrices]))


def inner(masses: Array, a: Array, b: Array) -> Array:
    return integrals(masses, a * b)[0].sum()


def _rates(descent: Descent, masses: Array, sizes: Array) -> Array:
    """An inverse curvature for each column: the `D` that minimises `Σ ‖s/√D − y·√D‖²` is `‖s‖/‖y‖`.

    It follows the columns' units, so one that is 10,000 times as stiff as the rest doesn't hold them back.
    """
    squares = functools.reduce(jnp.add, descent.pairs**2)  # written out, this fuses with what follows
    steps, changes, forces = integrals(masses, *squares, descent.at.gradient**2)
    whole = quotient(sizes, jnp.sqrt(forces))
    measured = jnp.sqrt(quotient(steps, changes, jnp.inf))
    return jnp.where(steps > 0, jnp.minimum(measured, LONGEST_REACH * whole), FIRST_REACH * whole)


def next_move(descent: Descent, masses: Array, sizes: Array) -> Array:
    """`sizes` says what counts as a long step in each column."""
    dot = functools.partial(inner, masses)
    move = descent.newton_step(dot, descent.at.gradient, _rates(descent, masses, sizes)[None], 1.0)
    longest = LONGEST_REACH * jnp.sqrt(quotient(masses.sum() * jnp.sum(sizes**2), dot(move, move)))
    return jnp.fmin(descent.trust, jnp.minimum(descent.trust, 1) * longest) * move
