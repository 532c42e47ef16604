"""How a solution of equal masses carries the optimum's derivative, and how a mean over its particles gets it.

At a temperature the optimum changes by reweighting, and no move of the particles could say so. The derivative lies in
the masses of a larger pool. That pool is drawn only when a derivative is taken, and until then its arrays are zeros.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pdajax._base.compile import is_tracing
from pdajax._base.derivatives import change_in, changes_of, is_traced_float
from pdajax._base.trees import PyTree, cast_like, flatten, length, row_size, unflatten, working_dtype

MOST_STEPS = 16  # that are pooled. The particles of one step understate a network's derivative by about a quarter
MOST_ENTRIES = 2**18  # in a pool, as every solution has room for one
MOST_PAIRED = 4096  # particles, where each meets all the others

Functional = Callable[[PyTree, Any, Any], PyTree]  # of particles, their masses or `None`, and other arguments


class Response(NamedTuple):
    """The particles of several steps, one step after another, and their masses."""

    theta: Array
    weights: Array

    @classmethod
    def room_for(cls, particles: PyTree, *, paired: bool) -> Self:
        count, width, dtype = length(particles), row_size(particles), working_dtype(particles)
        most = min(MOST_ENTRIES // width, MOST_PAIRED if paired else MOST_ENTRIES)
        rows, xp = count * min(max(most // count, 1), MOST_STEPS), jnp if is_tracing(particles) else np
        return jax.device_put(cls(xp.zeros((rows, width), dtype), xp.zeros(rows, dtype)))

    def carried_by(self, masses: Array) -> Array:
        """Those of the particles themselves, with the pool's derivative. The axes of a sweep come first."""
        if not is_traced_float(self.weights):
            return masses
        pooled = self.weights.reshape(*masses.shape[:-1], -1, masses.shape[-1]).sum(axis=-2)
        return masses + (pooled - lax.stop_gradient(pooled))


def evaluated(function: Functional, particles: PyTree, weights: Any, response: Response | None, rest: Any) -> PyTree:
    """`function(particles, weights, rest)`, whose derivative is taken on the pool, if one was drawn."""
    if response is None or not is_traced_float(response.weights):
        return function(particles, weights, rest)
    return _responding(function, particles, response, rest)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _responding(function: Functional, particles: PyTree, response: Response, rest: Any) -> PyTree:
    return function(particles, None, rest)


@functools.partial(_responding.defjvp, symbolic_zeros=True)
def _responding_jvp(function: Functional, primals: Any, tangents: Any) -> tuple[PyTree, PyTree]:
    def on_particles(arguments: Any) -> PyTree:
        return function(arguments[0], None, arguments[2])

    def on_pool(arguments: Any) -> PyTree:
        particles, (pool, weights), rest = arguments
        is_drawn, copies = weights[0] > 0, jnp.tile(flatten(particles), (len(pool) // length(particles), 1))
        pool = cast_like(unflatten(jnp.where(is_drawn, pool, copies), particles), particles)
        return function(pool, jnp.where(is_drawn, weights, 1 / len(weights)), rest)

    changing = on_pool if changes_of(tangents[1]) else on_particles
    return on_particles(primals), change_in(changing, primals, changes_of(tangents))
