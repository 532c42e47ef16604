"""Neurons, losses, and the tiled sums, against plain NumPy and autodiff."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import pdajax
from pdajax import losses, neurons
from pdajax._base.trees import flatten
from pdajax._objectives import tiles
from pdajax._objectives.prepare import objective_of, prepare
from pdajax._objectives.rows import random_rows
from support import KEY, assert_mean

pytestmark = pytest.mark.usefixtures("strict")
NEURONS = {
    "simple": (neurons.Simple(scale=2.0), {}, lambda t, x: 2 * np.tanh(x @ t)),
    "paired": (neurons.Paired(), {}, lambda t, x: (np.maximum(x @ t[0], 0) - np.maximum(x @ t[1], 0)) / 2),
    "bounded": (neurons.Bounded(), {}, lambda t, x: 10 * np.tanh(t["a"]) * np.tanh(x @ t["b"] + t["c"])),
    "vector": (
        neurons.Bounded(),
        {"num_outputs": 4},
        lambda t, x: 10 * np.outer(np.tanh(x @ t["b"] + t["c"]), np.tanh(t["a"])),
    ),
}


@pytest.mark.parametrize("rows", [5, 53])  # one tile, and four that overlap
@pytest.mark.parametrize("name", NEURONS)
def test_tiled_sums(name, rows, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_ENTRIES", 1)
    monkeypatch.setattr(tiles, "UNSPLIT", 1)
    (neuron, options, formula), random = NEURONS[name], np.random.default_rng(rows)
    x = random.normal(size=(rows, 3)).astype(np.float32)
    particles = jax.tree.map(lambda a: random.normal(size=(7, *a.shape)).astype(np.float32), neuron.like(3, **options))
    z = np.mean([formula(jax.tree.map(lambda a, r=r: a[r], particles), x) for r in range(7)], axis=0)
    problem = pdajax.Problem(neuron=neuron, loss=losses.squared, data=(x, 0 * z), lambda1=0, lambda2=0)
    value, gradient, _, outputs = jax.jit(objective_of(*prepare(problem, particles)).field)(flatten(particles))
    np.testing.assert_allclose(outputs, z, atol=1e-5)

    def potential(theta):
        return jnp.sum(np.float32(z) * jax.vmap(neuron, (None, 0))(theta, x)) / rows

    expected = jax.jit(jax.vmap(jax.value_and_grad(potential)))(particles)
    np.testing.assert_allclose(value, expected[0], atol=1e-4)
    np.testing.assert_allclose(gradient, flatten(expected[1]), atol=1e-4)


def test_losses():
    for z, y in np.random.default_rng(0).normal(scale=3, size=(10, 2, 3)):
        np.testing.assert_allclose(losses.squared(z, y), np.sum((z - y) ** 2) / 2, rtol=1e-5)
        np.testing.assert_allclose(losses.huber(z, y), special.huber(1, z - y).sum(), rtol=1e-5)
        np.testing.assert_allclose(losses.logistic(z, np.sign(y)), -special.log_expit(z * np.sign(y)).sum(), rtol=1e-5)
        np.testing.assert_allclose(losses.softmax_cross_entropy(z, 1), -special.log_softmax(z)[1], atol=1e-5)


def test_batches_are_distinct_rows_and_fair():
    rows = np.asarray(jax.vmap(lambda key: random_rows(key, 11, 4))(jax.random.split(KEY, 4000)))
    counts = np.eye(11)[rows].sum(axis=1)
    assert counts.max() == 1
    assert_mean(counts, 4 / 11)


def test_synthetic_tasks():
    x, y = pdajax.datasets.circles(KEY, 10, noise=0.0)
    np.testing.assert_allclose(np.linalg.norm(x, axis=1), np.where(y > 0, 0.5, 1), rtol=1e-5)
    assert_mean(pdajax.datasets.friedman(KEY, 4000)[1], 14.4133)
    x, y = pdajax.datasets.teacher(KEY, 10, weights=jnp.array([1.0, 0.0]), noise=0.0)
    np.testing.assert_allclose(y, 0.8 * np.tanh(2 * x[:, 0]), rtol=1e-5)
