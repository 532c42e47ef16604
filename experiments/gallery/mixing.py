"""The maximum-likelihood mixing distribution: the hidden means behind rows that each carry Gaussian noise."""

import jax
from jax import Array

import pdajax


def noisy_rows(size: int, dimension: int) -> Array:
    """From five hidden means."""
    means = 4 * jax.random.normal(jax.random.key(0), (5, dimension)) / dimension**0.25
    return jax.random.choice(jax.random.key(1), means, (size,)) + jax.random.normal(
        jax.random.key(2), (size, dimension)
    )


def log_likelihood(mean: Array, row: Array) -> Array:
    return jax.scipy.stats.norm.logpdf(row, mean).sum()


def fit(rows: Array, count: int = 64, num_steps: int = 10) -> pdajax.Solution:
    problem = pdajax.Mixture(log_likelihood=log_likelihood, data=rows)
    return pdajax.solve(problem, pdajax.ConicDescent(), rows[:count], num_steps=num_steps, key=jax.random.key(3))
