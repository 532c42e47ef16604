"""The most that an option on the dearest of some assets can be worth, if only their first two moments are known."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import pdajax

MEAN, VARIANCE, CORRELATION, STRIKE = 1.0, 0.04, 0.3, 1.1


def moments(prices: Array) -> Array:
    return jnp.concatenate([prices, jnp.outer(prices, prices)[np.triu_indices(len(prices))]])


def payoff(prices: Array) -> Array:
    return jnp.maximum(prices.max() - STRIKE, 0)


def state(assets: int) -> pdajax.Moments:
    products = MEAN**2 + VARIANCE * np.where(np.eye(assets), 1, CORRELATION)
    known = np.r_[[MEAN] * assets, products[np.triu_indices(assets)]]
    limits = [pdajax.Constraint(function=moments, lower=known, upper=known)]
    return pdajax.Moments(
        features=payoff, loss=jnp.negative, domain=pdajax.domains.Box(lower=0, upper=3), constraints=limits
    )


def fit(problem: pdajax.Moments, assets: int, gap: float = 1e-9) -> pdajax.Solution:
    """Call it under `jax.enable_x64()`."""
    prices = pdajax.init_particles(problem, like=np.zeros(assets), num_particles=16, key=jax.random.key(0))
    return pdajax.solve(problem, pdajax.ConicDescent(), prices, num_steps=40, gap=gap, key=jax.random.key(1))
