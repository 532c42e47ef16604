"""A ReLU network whose input weights have unit length, with a penalty on the size of its output weights."""

import jax
import jax.numpy as jnp
from jax import Array

import pdajax
from pdajax.domains import Box, Sphere


def neuron(unit: dict[str, Array], x: Array) -> Array:
    return unit["sign"] * jax.nn.relu(unit["direction"] @ x)


def state(size: int = 256, dimension: int = 5) -> pdajax.Problem:
    """The targets come from four hidden units, and noise."""
    x = jax.random.normal(jax.random.key(0), (size, dimension))
    y = jax.nn.relu(x @ jnp.eye(dimension, 4)) @ jnp.array([1.0, 0.7, -0.5, -1.2])
    return pdajax.Problem(
        neuron=neuron,
        loss=pdajax.losses.squared,
        data=(x, y + 0.1 * jax.random.normal(jax.random.key(1), (size,))),
        regularizer=lambda _: 1.0,  # a unit's mass is the size of its output weight
        lambda1=0.01,
        lambda2=0,
        domain={"direction": Sphere(), "sign": Box(lower=-1, upper=1)},
        free_mass=True,
    )


def fit(problem: pdajax.Problem, count: int = 32, num_steps: int = 10) -> pdajax.Solution:
    like = {"direction": problem.data[0][0], "sign": 0.0}
    units = pdajax.init_particles(problem, like=like, num_particles=count, key=jax.random.key(2))
    return pdajax.solve(problem, pdajax.ConicDescent(), units, num_steps=num_steps, key=jax.random.key(3))
