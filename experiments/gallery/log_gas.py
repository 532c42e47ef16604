"""Charges on a line that repel by `−log` of their distance, in a quadratic well."""

import jax
import jax.numpy as jnp

import pdajax

problem = pdajax.Interaction(kernel=lambda a, b: -jnp.log(abs(a - b)), lambda1=1 / 4, lambda2=1e-4)


def fit(count: int = 256, num_steps: int = 100) -> pdajax.Solution:
    charges = pdajax.init_particles(problem, like=0.0, num_particles=count, scale=1, key=jax.random.key(0))
    return pdajax.solve(problem, pdajax.MFLD(), charges, num_steps=num_steps, key=jax.random.key(1))
