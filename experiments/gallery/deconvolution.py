"""Sparse deconvolution off the grid: signed spikes on a circle, from their lowest Fourier coefficients."""

import jax
import jax.numpy as jnp
from jax import Array

import pdajax
from pdajax.domains import Box, Torus

PLACES, HEIGHTS = jnp.array([0.09, 0.27, 0.38, 0.66, 0.83]), jnp.array([1.0, -0.6, 0.8, 0.9, -0.7])
FREQUENCIES = jnp.arange(16.0)


def coefficient(spike: dict[str, Array], frequency: Array) -> Array:
    phase = 2 * jnp.pi * frequency * spike["place"]
    return spike["sign"] * jnp.stack([jnp.cos(phase), jnp.sin(phase)])


exact = jax.vmap(coefficient, (None, 0))({"place": PLACES, "sign": HEIGHTS}, FREQUENCIES).sum(axis=2)
problem = pdajax.Problem(
    neuron=coefficient,
    loss=pdajax.losses.squared,
    data=(FREQUENCIES, exact + 0.02 * jax.random.normal(jax.random.key(0), exact.shape)),
    regularizer=lambda _: 1.0,  # each unit of mass costs λ₁, as in the lasso
    lambda1=0.03,
    lambda2=0,
    domain={"place": Torus(period=1), "sign": Box(lower=-1, upper=1)},
    free_mass=True,
)


def fit(count: int = 16, num_steps: int = 10) -> pdajax.Solution:
    spikes = pdajax.init_particles(
        problem, like={"place": 0.0, "sign": 0.0}, num_particles=count, key=jax.random.key(1)
    )
    return pdajax.solve(problem, pdajax.ConicDescent(), spikes, num_steps=num_steps, key=jax.random.key(2))
