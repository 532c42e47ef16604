"""Kernel discrepancy to ten points on the 2-torus, with the temperature lowered bit by bit (Chizat, 2022)."""

import jax
import jax.numpy as jnp
from jax import Array

import pdajax

TARGETS = 2 * jnp.pi * jax.random.uniform(jax.random.key(0), (10, 2))
MODES = jnp.arange(1.0, 6)


def kernel(a: Array, b: Array) -> Array:
    return jnp.prod(1 + 2 * jnp.cos(jnp.outer(a - b, MODES)) @ (1 / (1 + MODES)))


def attraction(point: Array) -> Array:
    return -jax.vmap(kernel, (None, 0))(point, TARGETS).mean()


def anneal(step: Array) -> Array:
    return jnp.maximum(5 / step, 1)


problem = pdajax.Interaction(
    kernel=kernel, potential=attraction, convex=True, lambda2=0.02, domain=pdajax.domains.Torus(period=2 * jnp.pi)
)


def fit(count: int = 100, num_steps: int = 60) -> pdajax.Solution:
    points = pdajax.init_particles(problem, like=jnp.zeros(2), num_particles=count, key=jax.random.key(1))
    solver = pdajax.MFLD(anneal=anneal, birth_death=True)
    return pdajax.solve(problem, solver, points, num_steps=num_steps, key=jax.random.key(2))
