"""What people write by hand: the energy's gradient in a jitted scan, with Langevin noise or with Adam."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

import pdajax

CHUNK = 100  # steps in one call


def energy(problem: pdajax.Problem, theta: Any, rows: Any = ...) -> Array:
    """For the two neurons of `tasks`, as matrix products."""
    (x, y), count = (array[rows] for array in problem.data), len(jax.tree.leaves(theta)[0])
    if isinstance(theta, dict):
        z = 10 * jnp.tanh(x @ theta["b"].T + theta["c"]) @ jnp.tanh(theta["a"]) / count
    else:
        z = jnp.tanh(x @ theta.T).mean(axis=1)
    penalty = sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(theta)) / count
    return jax.vmap(problem.loss)(z, y).mean() + problem.lambda1 * penalty


def _optimiser(rate: Any, adam: bool, theta: Any) -> optax.GradientTransformation:
    return optax.adam(rate) if adam else optax.sgd(rate * len(jax.tree.leaves(theta)[0]))


@functools.partial(jax.jit, static_argnames=("adam", "batch_size"))
def chunk(problem: pdajax.Problem, carry: Any, rate: float, *, adam: bool, batch_size: int | None = None) -> Any:
    optimiser = _optimiser(rate, adam, carry[0])

    def body(carry: Any, key: Array) -> tuple[Any, Array]:
        rows = ... if batch_size is None else jax.random.randint(key, (batch_size,), 0, len(problem.data[1]))
        value, gradient = jax.value_and_grad(energy, 1)(problem, carry[0], rows)
        updates, state = optimiser.update(gradient, carry[1])
        if not adam:
            noise = optax.tree.random_like(key, updates)
            updates = optax.tree.add_scale(updates, jnp.sqrt(2 * rate * problem.lambda2), noise)
        return (optax.apply_updates(carry[0], updates), state), value

    keys = jax.random.split(carry[2], CHUNK + 1)
    (theta, state), energies = lax.scan(body, carry[:2], keys[1:])
    return (theta, state, keys[0]), energies


def begin(particles: Any, key: Array, *, adam: bool) -> Any:
    return particles, _optimiser(1.0, adam, particles).init(particles), key


def curves(problem: pdajax.Problem, particles: Any, key: Array, rate: float, *, adam: bool) -> Iterator[np.ndarray]:
    """The energy at each step, a chunk at a time, for ever."""
    carry = begin(particles, key, adam=adam)
    while True:
        carry, energies = chunk(problem, carry, rate, adam=adam)
        yield np.nan_to_num(energies, nan=np.inf)
