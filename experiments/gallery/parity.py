"""Sparse parity: the label is the product of 3 bits in 20. No one bit, and no pair, says anything about it."""

import jax
from jax import Array

import pdajax


def examples(key: Array, size: int, bits: int = 20) -> tuple[Array, Array]:
    x = jax.random.rademacher(key, (size, bits), float)
    return x, x[:, :3].prod(axis=1)


def state(size: int = 1000, bits: int = 20) -> pdajax.Problem:
    data = examples(jax.random.key(0), size, bits)
    neuron, loss = pdajax.neurons.Bounded(), pdajax.losses.logistic
    return pdajax.Problem(neuron=neuron, loss=loss, data=data, lambda1=2 / size, lambda2=0.04 / size)


def start(problem: pdajax.Problem, count: int = 128) -> dict[str, Array]:
    like = pdajax.neurons.Bounded().like(problem.data[0].shape[1])
    return pdajax.init_particles(problem, like=like, num_particles=count, key=jax.random.key(1))


def fit(problem: pdajax.Problem, count: int = 128, num_steps: int = 20) -> pdajax.Solution:
    solver = pdajax.AugmentedPDA()
    return pdajax.solve(problem, solver, start(problem, count), num_steps=num_steps, key=jax.random.key(2))
