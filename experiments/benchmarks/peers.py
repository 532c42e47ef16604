"""What people write by hand to train a network: Adam on minibatches, in one jitted loop."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

import pdajax

WARM_UP = 30  # steps, of the schedule-free method
STREAM_ROWS = 200_000  # a fixed sample of this size stands for a stream when an energy is read


class Setting(NamedTuple):
    rate: float
    batch_size: int
    steps: int


def energy(problem: pdajax.Problem, theta: Any, batch: Any) -> Array:
    """For the two neurons of `tasks`, as matrix products."""
    (x, y), count, neuron = batch, len(jax.tree.leaves(theta)[0]), problem.neuron
    if isinstance(neuron, pdajax.neurons.Bounded):
        z = jnp.tanh(x @ theta["b"].T + theta["c"]) @ (neuron.scale / count * jnp.tanh(theta["a"]))
    else:
        z = jnp.tanh(x @ theta.T).mean(axis=1)
    penalty = sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(theta)) / count
    return jax.vmap(problem.loss)(z, y).mean() + problem.lambda1 * penalty


def all_rows(problem: pdajax.Problem) -> Any:
    data = problem.data
    return data.sample(jax.random.key(99), STREAM_ROWS) if isinstance(data, pdajax.Stream) else data


def shuffled(problem: pdajax.Problem) -> pdajax.Problem:
    """The peers get their rows shuffled beforehand, at no charge, and twice over, so that any batch is a slice."""
    if isinstance(problem.data, pdajax.Stream):
        return problem
    order = np.tile(np.random.default_rng(0).permutation(len(problem.data[1])), 2)
    return replace(problem, data=tuple(jnp.asarray(np.asarray(rows)[order]) for rows in problem.data))


def _batch(problem: pdajax.Problem, size: int, step: Array) -> Any:
    if isinstance(problem.data, pdajax.Stream):
        return problem.data.sample(jax.random.fold_in(jax.random.key(0), step), size)
    return tuple(lax.dynamic_slice_in_dim(rows, step * size % (len(rows) // 2), size) for rows in problem.data)


def _train(problem: pdajax.Problem, theta: Any, optimiser: Any, batch_size: int, steps: Array) -> tuple[Any, Any]:
    def body(step: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        gradient = jax.grad(energy, 1)(problem, carry[0], _batch(problem, batch_size, step))
        updates, state = optimiser.update(gradient, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    return lax.fori_loop(0, steps, body, (theta, optimiser.init(theta)))


@functools.partial(jax.jit, static_argnames="batch_size")
def cosine_adam(problem: pdajax.Problem, theta: Any, rate: float, batch_size: int, steps: Array) -> Any:
    def schedule(step: Array) -> Array:
        return rate * optax.cosine_decay_schedule(1.0, 1)(step / steps)

    return _train(problem, theta, optax.adam(schedule, eps=1e-12), batch_size, steps)[0]


@functools.partial(jax.jit, static_argnames="batch_size")
def schedule_free_adam(problem: pdajax.Problem, theta: Any, rate: float, batch_size: int, steps: Array) -> Any:
    optimiser = optax.contrib.schedule_free_adamw(rate, warmup_steps=WARM_UP, b2=0.99, eps=1e-12)
    theta, state = _train(problem, theta, optimiser, batch_size, steps)
    return optax.contrib.schedule_free_eval_params(state, theta)


PEERS = {"Adam": cosine_adam, "schedule-free Adam": schedule_free_adam}
