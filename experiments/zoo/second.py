"""The part of the zoo on which the rule for a Functional's wells was developed."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

import pdajax
from zoo.parts import PARTICLES, Case, cloud, loss, regularizer, sides


def weighted_linear(random: np.random.Generator) -> Iterator[Case]:
    plain, shares = random.normal(size=(96, 8)), random.exponential(size=96)
    turn = np.linalg.qr(random.normal(size=(8, 8)))[0]
    skewed, signal = plain * np.logspace(-1.5, 1.5, 8) @ turn, plain @ random.normal(size=8) / 2
    noisy, labels = signal + 0.3 * random.standard_t(3, size=96), np.sign(signal + 0.5 * random.normal(size=96))

    def case(name: str, x: Any, y: Any, of: Any, lambda2: float, spread: float = 1, batch: int | None = None) -> Case:
        problem = pdajax.Problem(
            neuron=jnp.dot, loss=of, data=(x, y), sample_weight=shares, lambda1=5e-3, lambda2=lambda2
        )
        return Case(f"weighted, {name}", problem, cloud(random, 8, spread * np.sqrt(lambda2 / 1e-2)), batch_size=batch)

    yield case("skewed", skewed, noisy, loss(squared=1), 1e-5)
    yield case("skewed, hinge", skewed, labels, loss(hinge=1), 1e-4)
    yield case("quantile", plain, noisy, loss(above=0.1, below=0.9), 1e-4, spread=20)
    yield case("Huber, hot", plain, noisy, loss(huber=1, constant=-30), 2e-2, spread=3)
    yield case("Poisson, narrow start", plain, random.poisson(np.exp(signal / 2)), loss(poisson=1), 1e-2, spread=0.1)
    yield case("batches", plain, noisy, loss(squared=1), 1e-3, batch=24)
    yield case("batches, logistic", plain, labels, loss(logistic=1), 1e-4, spread=10, batch=24)


def _bump(theta: Array, x: Array) -> Array:
    return 3 * jnp.tanh(theta[0]) * jnp.exp(-2 * (x - theta[1]) ** 2)


def bumps(random: np.random.Generator) -> Iterator[Case]:
    x = np.sort(random.uniform(-2.5, 2.5, 48))
    wave = 0.6 * np.sin(2 * x) + 0.05 * random.normal(size=48)

    def case(name: str, y: Any, of: Any, lambda1: float, lambda2: float, start: np.ndarray) -> Case:
        problem = pdajax.Problem(neuron=_bump, loss=of, data=(x, y), lambda1=lambda1, lambda2=lambda2)
        return Case(f"bumps, {name}", problem, start)

    yield case("wave", wave, loss(squared=1), 3e-3, 1e-3, cloud(random, 2, 1))
    yield case("wave, hot", wave, loss(squared=1), 1e-2, 3e-2, cloud(random, 2, 0.1))
    yield case("wave, from one side", wave, loss(huber=1), 1e-3, 1e-3, cloud(random, 2, [0.5, 1], [0, 1.5]))
    yield case("signs", np.sign(wave), loss(logistic=1), 5e-3, 2e-3, cloud(random, 2, 2))
    yield case("counts", random.poisson(np.exp(wave)), loss(poisson=1), 1e-2, 5e-3, cloud(random, 2, 0.5))


def _rectified(theta: Array, x: Array) -> Array:
    return jax.nn.relu(theta @ x)


def sphere(random: np.random.Generator) -> Iterator[Case]:
    x = random.normal(size=(48, 3))
    y = np.maximum(x @ [[1, -0.6], [0, 0.8], [0, 0]], 0) @ [0.7, 0.3] + 0.05 * random.normal(size=48)
    for name, lambda2, start in [
        ("cold", 2e-3, cloud(random, 3, 1)),
        ("from a pole", 1e-2, cloud(random, 3, 0.2, [0, 0, 1])),
        ("hot, from a point", 0.5, cloud(random, 3, 0.02, [1, 0, 0])),
    ]:
        problem = pdajax.Problem(
            neuron=_rectified,
            loss=pdajax.losses.squared,
            data=(x, y),
            lambda1=0.0,
            lambda2=lambda2,
            domain=pdajax.domains.Sphere(),
        )
        yield Case(f"sphere, {name}", problem, start / np.linalg.norm(start, axis=1, keepdims=True))


def _poisson(rate: Array, count: Array) -> Array:
    return count * jnp.log(rate[0]) - rate[0]


def rates(random: np.random.Generator) -> Iterator[Case]:
    counts = random.poisson(random.choice([0.3, 4, 11], 64))
    for name, lambda2, low, high in ("cold", 5e-3, 0.5, 15), ("from the top", 2e-2, 12, 15), ("hot", 0.5, 0.5, 0.6):
        problem = pdajax.Mixture(
            log_likelihood=_poisson, data=counts, lambda2=lambda2, domain=pdajax.domains.Box(lower=0.5, upper=15)
        )
        yield Case(f"rates in a box, {name}", problem, random.uniform(low, high, (PARTICLES, 1)).astype(np.float32))


def _squared_mean(strength: Array, particles: Array) -> Array:
    return strength / 2 * jnp.sum(particles.mean(axis=0) ** 2)


def _product(strength: Array, a: Array, b: Array) -> Array:
    return strength * a @ b


def balanced_wells(random: np.random.Generator) -> Iterator[Case]:
    """A `Functional`, which quadrature takes in the form of an `Interaction`."""
    for name, strength, tilt, lambda2, start in [
        ("warm", 1.0, 0.0, 0.5, cloud(random, 1, 0.1, 2)),
        ("lopsided", 1.0, 0.0, 0.05, cloud(random, 1, 0.1, sides(0.8))),
        ("tilted", 0.1, 0.3, 0.05, cloud(random, 1, 1)),
        ("held only by entropy", 0.0, 0.0, 0.1, cloud(random, 1, 0.1, sides(0.95))),
    ]:
        common = {"lambda1": 1.0, "lambda2": lambda2, "regularizer": regularizer(quartic=1, square=-2, tilt=tilt)}
        problem = pdajax.Functional(energy=Partial(_squared_mean, strength), **common)
        twin = pdajax.Interaction(kernel=Partial(_product, strength), convex=True, **common)
        yield Case(f"wells, {name}", problem, start, radius=2.5, twin=twin)


FAMILIES = weighted_linear, bumps, sphere, rates, balanced_wells
