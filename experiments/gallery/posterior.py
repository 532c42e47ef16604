"""A predictively oriented posterior. Its model has one Gaussian and the data have two, so it keeps two modes."""

import jax
import jax.numpy as jnp
from jax import Array

import pdajax

SIZE, NOISE = 500, 0.7
means = jnp.where(jnp.arange(SIZE) < 0.3 * SIZE, -1.5, 2.5)
rows = means + NOISE * jax.random.normal(jax.random.key(0), (SIZE,))


def log_likelihood(mean: Array, row: Array) -> Array:
    return jax.scipy.stats.norm.logpdf(row, mean, NOISE)


# These two λ add up to KL(q, standard normal prior) / SIZE.
problem = pdajax.Mixture(log_likelihood=log_likelihood, data=rows, lambda1=0.5 / SIZE, lambda2=1 / SIZE)


def fit(count: int = 256, num_steps: int = 50) -> pdajax.Solution:
    draws = pdajax.init_particles(problem, like=0.0, num_particles=count, key=jax.random.key(1))
    return pdajax.solve(problem, pdajax.AugmentedPDA(), draws, num_steps=num_steps, key=jax.random.key(2))
