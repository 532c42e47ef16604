"""Which estimate matters most to the worst price of an option on the dearer of two assets?"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import pdajax
from gallery.worst_case import moments, payoff

NAMES = "first mean", "second mean", "first deviation", "second deviation", "correlation"
KNOWN = np.array([1.0, 0.9, 0.2, 0.3, 0.3])


def worst_price(known: Array) -> Array:
    """Call it, or its gradient, under `jax.enable_x64()`."""
    means, deviations, correlation = known[:2], known[2:4], jnp.where(np.eye(2), 1, known[4])
    products = jnp.outer(means, means) + correlation * jnp.outer(deviations, deviations)
    wanted = jnp.concatenate([means, products[np.triu_indices(2)]])
    limits = [pdajax.Constraint(function=moments, lower=wanted, upper=wanted)]
    box = pdajax.domains.Box(lower=0, upper=3)
    problem = pdajax.Moments(features=payoff, loss=jnp.negative, domain=box, constraints=limits)
    prices = pdajax.init_particles(problem, like=np.zeros(2), num_particles=16, key=jax.random.key(0))
    worst = pdajax.solve(problem, pdajax.ConicDescent(), prices, num_steps=40, gap=1e-10, key=jax.random.key(1))
    return pdajax.expect(problem, worst, payoff)
