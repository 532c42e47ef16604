"""The part of the zoo that was written once the status rule was final."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

import pdajax
from zoo.parts import PARTICLES, Case, cloud, loss, sides


def _as_functional(kernel: Any, potential: Any, particles: Array) -> Array:
    pairs = jax.vmap(jax.vmap(kernel, (None, 0)), (0, None))(particles, particles)
    return pairs.mean() / 2 + jax.vmap(potential)(particles).mean()


def _hidden(name: str, kernel: Any, potential: Any, start: np.ndarray, radius: float | None, **common: Any) -> Case:
    """An `Interaction`, which the solvers get as a `Functional`."""
    problem = pdajax.Functional(energy=Partial(_as_functional, Partial(kernel), Partial(potential)), **common)
    twin = pdajax.Interaction(kernel=kernel, potential=potential, convex=True, **common)
    return Case(name, problem, start, radius=radius, twin=twin)


def _bell(a: Array, b: Array) -> Array:
    return jnp.exp(-2 * jnp.sum((a - b) ** 2))


def _three_clusters(a: Array) -> Array:
    return -jax.vmap(_bell, (None, 0))(a, jnp.array([[-2.5], [0.0], [2.5]])) @ jnp.array([0.2, 0.3, 0.5])


def discrepancies(random: np.random.Generator) -> Iterator[Case]:
    for name, lambda2, start in [
        ("cold", 2e-3, cloud(random, 1, 2)),
        ("from the left", 5e-3, cloud(random, 1, 1.5, -2)),
        ("warm, from a point", 0.1, cloud(random, 1, 0.05, -2.5)),
    ]:
        yield _hidden(f"clusters, {name}", _bell, _three_clusters, start, 16, lambda1=lambda2 / 10, lambda2=lambda2)


def _cosine(a: Array, b: Array) -> Array:
    return 0.2 * jnp.cos(a - b).sum()


def _pits(a: Array) -> Array:
    return jnp.sum(0.4 * jnp.sin(a) - jnp.cos(4 * a))


def rotors(random: np.random.Generator) -> Iterator[Case]:
    circle = pdajax.domains.Torus(period=2 * np.pi)
    for name, lambda2 in ("cold", 2e-2), ("warm", 0.15), ("hot", 1.0):
        start = random.uniform(0, 2 * np.pi, (PARTICLES, 1)).astype(np.float32)
        yield _hidden(f"rotors, {name}", _cosine, _pits, start, None, lambda2=lambda2, domain=circle)


def _minus_distance(a: Array, b: Array) -> Array:
    return -jnp.abs(a - b).sum()


def _distance_to_points(a: Array) -> Array:
    return jnp.abs(a - jnp.array([-1.0, -0.8, 0.3, 1.5])).mean()


def energy_distance(random: np.random.Generator) -> Iterator[Case]:
    for name, lambda2, start, radius in [
        ("cold", 1e-2, cloud(random, 1, 0.1, 3), 9),
        ("hot", 0.5, cloud(random, 1, 4), 12),
    ]:
        problem = pdajax.Interaction(
            kernel=_minus_distance, potential=_distance_to_points, convex=True, lambda1=lambda2 / 5, lambda2=lambda2
        )
        yield Case(f"energy distance, {name}", problem, start, radius=radius)


def _wave(theta: Array, x: Array) -> Array:
    return 2 * jnp.tanh(theta[0]) * jnp.sin(theta[1] * x + 0.5)


def waves(random: np.random.Generator) -> Iterator[Case]:
    x = random.uniform(-3, 3, 56)
    y = 0.7 * np.sin(x + 0.5) - 0.5 * np.sin(2.5 * x + 0.5) + 0.1 * random.normal(size=56)
    for name, targets, of, lambda1, lambda2, start in [
        ("two tones", y, loss(squared=1), 3e-3, 2e-3, cloud(random, 2, [1, 2])),
        ("low start", y, loss(squared=1, constant=7), 3e-3, 5e-3, cloud(random, 2, [0.5, 1])),
        ("Huber", y, loss(huber=3), 1e-2, 1e-2, cloud(random, 2, 2)),
        ("signs", np.sign(y), loss(logistic=1), 1e-2, 3e-3, cloud(random, 2, [0.1, 2])),
    ]:
        problem = pdajax.Problem(neuron=_wave, loss=of, data=(x, targets), lambda1=lambda1, lambda2=lambda2)
        yield Case(f"waves, {name}", problem, start)


def _heavy_tailed(theta: Array, x: Array) -> Array:
    return jax.scipy.stats.t.logpdf(x, 4, theta[0], 0.4 * jnp.exp(jnp.tanh(theta[1])))


def widths(random: np.random.Generator) -> Iterator[Case]:
    rows = np.concatenate([random.normal(-2, 0.2, 20), random.normal(1, 1, 44)])
    for name, lambda2, start in [
        ("cold", 3e-2, cloud(random, 2, 1.5)),
        ("lopsided", 5e-2, cloud(random, 2, 0.2, sides(0.9) * [2, 0])),
        ("hot", 0.4, cloud(random, 2, 0.1)),
    ]:
        problem = pdajax.Mixture(log_likelihood=_heavy_tailed, data=rows, lambda1=lambda2 / 3, lambda2=lambda2)
        yield Case(f"means and widths, {name}", problem, start)


def sparse_linear(random: np.random.Generator) -> Iterator[Case]:
    """Fewer rows than columns, most entries 0, and columns of very different sizes."""
    x = random.normal(size=(10, 12)) * (random.random((10, 12)) < 0.4) * np.logspace(-1, 1.5, 12)
    y = random.normal(size=10)
    for name, targets, of, lambda2, spread in [
        ("squared", y, loss(squared=1), 1e-4, 1),
        ("separable", np.sign(y), loss(logistic=1), 1e-3, 0.1),
        ("quantile", y, loss(above=0.75, below=0.25), 1e-3, 3),
    ]:
        problem = pdajax.Problem(neuron=jnp.dot, loss=of, data=(x, targets), lambda1=2e-2, lambda2=lambda2)
        yield Case(f"sparse, {name}", problem, cloud(random, 12, spread))


FAMILIES = discrepancies, rotors, energy_distance, waves, widths, sparse_linear
