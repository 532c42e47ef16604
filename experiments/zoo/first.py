"""The part of the zoo on which the status rule was developed."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

import pdajax
from tasks import tanh_neuron
from zoo.parts import PARTICLES, Case, cloud, loss, regularizer, sides


def linear(random: np.random.Generator) -> Iterator[Case]:
    x = random.normal(size=(64, 4))
    signal = x @ [1, -1, 0.5, 2]
    y, labels = signal + 0.1 * random.normal(size=64), np.sign(signal + random.normal(size=64))
    alike = x @ (np.ones((4, 4)) + 0.05 * np.eye(4))
    counts = random.poisson(np.exp(0.4 * signal + 1))

    def case(name: str, x: Any, y: Any, of: Any, lambda2: float = 1e-3, spread: float = 1, centre: float = 0) -> Case:
        problem = pdajax.Problem(neuron=jnp.dot, loss=of, data=(x, y), lambda1=1e-2, lambda2=lambda2)
        return Case(f"linear, {name}", problem, cloud(random, 4, spread * np.sqrt(lambda2 / 2e-2), centre))

    yield case("year column", x + np.array([2000, 0, 0, 0]), y, loss(squared=1))
    yield case("wide column, constant", x * [1e3, 1, 1, 1], y, loss(squared=1, constant=100))
    yield case("collinear", alike, y, loss(squared=1))
    yield case("hot, from a point", x, y, loss(squared=1), lambda2=0.1, spread=0.01)
    yield case("absolute", x, y, loss(above=1, below=1))
    yield case("hinge, wide start", x, labels, loss(hinge=1), spread=8)
    yield case("Poisson", x, counts, loss(poisson=1))
    yield case("logistic, far start", x, labels, loss(logistic=1), lambda2=1e-2, centre=-5)


def planar(random: np.random.Generator) -> Iterator[Case]:
    x = 1.2 * random.normal(size=(64, 2))
    one = 0.8 * np.tanh(x @ [1.5, -1]) + 0.1 * random.normal(size=64)
    two = 0.5 * np.tanh(x @ [3, 0]) - 0.4 * np.tanh(x @ [1, 2])

    def case(name: str, y: Any, of: Any, lambda1: float, lambda2: float, start: np.ndarray, **more: Any) -> Case:
        problem = pdajax.Problem(neuron=tanh_neuron, loss=of, data=(x, y), lambda1=lambda1, lambda2=lambda2, **more)
        return Case(f"tanh, {name}", problem, start, radius=None if not more else 8 if lambda1 < 1 else 2)

    squared, wells = loss(squared=1), regularizer(quartic=1, square=-2)
    yield case("hot", one, squared, 1e-2, 1e-1, cloud(random, 2, 0.3))
    yield case("two teachers", two, squared, 1e-3, 1e-3, cloud(random, 2, 0.7))
    yield case("two teachers, cold", two, squared, 1e-3, 1e-4, cloud(random, 2, 3))
    yield case("Huber, far start", one, loss(huber=1), 3e-3, 1e-3, cloud(random, 2, 0.5, [-4, 4]))
    yield case("logistic", np.sign(one), loss(logistic=1), 1e-2, 1e-3, cloud(random, 2, 0.2))
    yield case("lasso", one, squared, 5e-2, 1e-2, cloud(random, 2, 1), regularizer=regularizer(rounded=1))
    yield case("quartic, hot", two, squared, 1e-2, 1e-1, cloud(random, 2, 0.05), regularizer=regularizer(quartic=1))
    yield case(
        "wells, 30% wrong", one, squared, 1, 2e-2, cloud(random, 2, 0.1, sides(0.3) * [1, -1]), regularizer=wells
    )
    yield case(
        "wells, 90% wrong", one, squared, 1, 5e-2, cloud(random, 2, 0.1, sides(0.9) * [1, -1]), regularizer=wells
    )


def _gaussian(mean: Array, x: Array) -> Array:
    return -jnp.sum((x - mean) ** 2) / (2 * 0.7**2)


def mixtures(random: np.random.Generator) -> Iterator[Case]:
    rows = random.normal(np.where(random.random((64, 1)) < 0.4, -1.5, 2.25), 0.7)
    for name, lambda2, start in [
        ("two modes", 2e-3, cloud(random, 1, 1)),
        ("lopsided start", 2e-3, cloud(random, 1, 0.2, 2 * sides(0.95))),
        ("hot", 0.3, cloud(random, 1, 5)),
    ]:
        problem = pdajax.Mixture(log_likelihood=_gaussian, data=rows, lambda1=lambda2 / 4, lambda2=lambda2)
        yield Case(f"mixture, {name}", problem, start)


def _von_mises(a: Array, b: Array) -> Array:
    return jnp.exp(2 * (jnp.cos(a - b) - 1).sum())


def _two_pits(a: Array) -> Array:
    return -0.7 * _von_mises(a, jnp.array([0.2])) - 0.3 * _von_mises(a, jnp.array([3.0]))


def circle(random: np.random.Generator) -> Iterator[Case]:
    for name, lambda2, start in [
        ("cold", 1e-3, random.uniform(0, 2 * np.pi, (PARTICLES, 1)).astype(np.float32)),
        ("warm, from one pit", 5e-2, cloud(random, 1, 0.1, 3)),
        ("hot, from a point", 2.0, cloud(random, 1, 0.01, 1)),
    ]:
        problem = pdajax.Interaction(
            kernel=_von_mises,
            potential=_two_pits,
            convex=True,
            lambda2=lambda2,
            domain=pdajax.domains.Torus(period=2 * np.pi),
        )
        yield Case(f"circle, {name}", problem, start)


FAMILIES = linear, planar, mixtures, circle
