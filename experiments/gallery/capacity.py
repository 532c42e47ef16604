"""The capacity of the channel `y = θ + N(0, 1)`, under limits on the input's peak and on its mean power."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import pdajax

OUTPUTS, SPACING = np.linspace(-13, 13, 105, retstep=True)  # for so smooth a density, a sum is as good as an integral


def density(theta: Array) -> Array:
    return jax.scipy.stats.norm.pdf(OUTPUTS, theta)


def minus_information(output: Array) -> Array:
    return SPACING * output @ jnp.log(output) + np.log(2 * np.pi * np.e) / 2


def state(peak: float | Array, power: float | None = None) -> pdajax.Moments:
    limits = [] if power is None else [pdajax.Constraint(function=jnp.square, upper=power)]
    box = pdajax.domains.Box(lower=-peak, upper=peak)
    return pdajax.Moments(features=density, loss=minus_information, domain=box, constraints=limits)


def fit(problem: pdajax.Moments, gap: float = 1e-9) -> pdajax.Solution:
    """Call it under `jax.enable_x64()`."""
    inputs = problem.domain.upper * jnp.linspace(-1, 1, 16)
    return pdajax.solve(problem, pdajax.ConicDescent(), inputs, num_steps=30, gap=gap, key=jax.random.key(0))
