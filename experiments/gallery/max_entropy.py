"""The density of largest entropy with given moments: two humps on the line, and a chain of ten such numbers."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

import pdajax


def powers(x: Array) -> Array:
    return x ** jnp.arange(1, 5)


def chain(x: Array) -> Array:
    return jnp.stack([jnp.mean(x**2), jnp.mean(x**4), jnp.mean(x[1:] * x[:-1])])


def state(function: Callable[[Array], Array], means: list[float]) -> pdajax.Moments:
    known = pdajax.Constraint(function=function, lower=means, upper=means)
    return pdajax.Moments(features=jnp.zeros_like, loss=jnp.sum, lambda2=1.0, constraints=[known])


line, ten = state(powers, [0, 1, -0.2, 1.7]), state(chain, [1, 1.7, 0.5])


def fit(problem: pdajax.Moments, size: int, count: int = 4096, num_steps: int = 400) -> pdajax.Solution:
    draws = jax.random.normal(jax.random.key(0), (count, size))
    return pdajax.solve(problem, pdajax.MFLD(), draws, num_steps=num_steps, key=jax.random.key(1))
