"""`certify_energy`, against convex programs on fine grids and closed forms."""

import dataclasses
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy import optimize, special

import pdajax
from grids import best_on_grid, likelihood_risk, square, squared_risk
from support import KEY, PROBLEM

X, Y = PROBLEM.data
GRID = square(4, 201)
LOSSES = {
    "squared": lambda z, y: (z - y) ** 2 / 2,
    "poisson": lambda z, y: jnp.exp(z) - y * z,
    "absolute": lambda z, y: jnp.abs(z - y),
}


def neuron(linear, theta, x):
    return jnp.where(linear, theta @ x, jnp.tanh(theta @ x))


def loss(index, z, y):
    return jax.lax.switch(index, list(LOSSES.values()), z, y)


def family(name="squared", linear=False, y=Y, lambda1=1e-2, shares=(1.0,) * 32):
    """Problems that differ only in their numbers, and so share one compiled program."""
    return pdajax.Problem(
        neuron=Partial(neuron, linear),
        loss=Partial(loss, list(LOSSES).index(name)),
        data=(X, y),
        sample_weight=shares,
        lambda1=lambda1,
        lambda2=0,
    )


def bound_from(problem, particles=None, num_steps=800, seed=0):
    particles = np.random.default_rng(seed).normal(size=(16, 2)) if particles is None else particles
    return pdajax.certify_energy(problem, SimpleNamespace(particles=particles), key=KEY, num_steps=num_steps)


def assert_brackets(found, optimum, within=1e-3):
    """`within` is a share of the optimum: a grid's own error is below it."""
    assert found.lower_bound <= min(optimum, found.best_energy) and found.best_energy <= found.energy
    np.testing.assert_allclose([found.lower_bound, found.best_energy], optimum, rtol=within)


@pytest.mark.parametrize("seed", range(3))
def test_random_problems_against_a_grid(seed, strict):
    random = np.random.default_rng(seed)
    y, shares, lambda1 = Y + 0.3 * random.normal(size=32), random.exponential(size=32), 10 ** random.uniform(-2.3, -1.5)
    problem = family(y=y, lambda1=lambda1, shares=shares)
    risk = squared_risk(y, shares / shares.mean())
    optimum = best_on_grid(risk, np.tanh(GRID @ X.T), lambda1 * (GRID**2).sum(axis=1))
    found = bound_from(problem, seed=seed)
    assert_brackets(found, optimum)
    theta, weights = np.asarray(found.particles, float), np.asarray(found.weights, float)
    assert weights.min() >= 0 and abs(weights.sum() - 1) < 1e-6
    energy = risk(weights @ np.tanh(theta @ X.T))[0] + lambda1 * weights @ (theta**2).sum(axis=1)
    np.testing.assert_allclose(found.best_energy, energy, rtol=1e-5)
    assert bound_from(problem, num_steps=1).lower_bound <= optimum


def test_a_linear_neuron_is_ridge_regression():
    mean = np.linalg.solve(X.T @ X / 32 + 0.02 * np.eye(2), X.T @ Y / 32)
    assert_brackets(bound_from(family(linear=True)), np.mean((X @ mean - Y) ** 2) / 2 + 0.01 * mean @ mean)


def test_a_loss_that_grows_exponentially():
    y = np.random.default_rng(0).poisson(np.exp(X @ [1.5, -1.0])).astype(float)
    optimum = optimize.minimize(lambda m: np.mean(np.exp(X @ m) - y * (X @ m)) + 0.01 * m @ m, np.zeros(2)).fun
    assert_brackets(bound_from(family("poisson", linear=True, y=y)), optimum)


def test_a_loss_with_a_kink():
    """The dual of a linear neuron's absolute loss is a quadratic program in a box."""

    def minus_dual(g):
        pull = X.T @ g / 32
        return g @ Y / 32 + pull @ pull / 0.04, Y / 32 + X @ pull / (32 * 0.02)

    dual = optimize.minimize(minus_dual, np.zeros(32), jac=True, bounds=[(-1, 1)] * 32, tol=1e-14)
    assert_brackets(bound_from(family("absolute", linear=True)), -dual.fun)


def test_with_no_regularizer_only_a_bounded_neuron_has_a_bound():
    assert bound_from(family(linear=True, lambda1=0.0)).lower_bound == -np.inf
    found = bound_from(family(lambda1=0.0))
    assert -1e-3 < found.lower_bound <= found.best_energy < 3e-3


def double_well(theta):
    return jnp.sum((theta**2 - 1) ** 2)


def test_a_run_in_the_wrong_well_is_exposed_under_jit():
    """Nine tenths of the mass at +1 and the rest at −1 fit exactly, at no cost."""
    x = np.random.default_rng(0).normal(size=(64, 1))
    y = 0.8 * np.tanh(x[:, 0])
    problem = dataclasses.replace(PROBLEM, data=(x, y), lambda1=1.0, regularizer=double_well)
    found = jax.jit(bound_from)(problem, -1 + 0.01 * jax.random.normal(KEY, (400, 1)))
    assert -1e-5 < found.lower_bound <= 0 <= found.best_energy < 1e-5 and found.energy > 0.5
    np.testing.assert_allclose(found.weights @ (found.particles[:, 0] > 0), 0.9, atol=1e-3)


def logits(theta, x):
    return 3 * jnp.stack([jnp.tanh(theta[0] * x[0]), jnp.tanh(theta[1] * x[1]), theta[0] * theta[1] * x[0] * x[1]])


def test_vector_outputs_in_a_box():
    labels, grid = np.digitize(Y, [-0.3, 0.3]), square(1, 101)
    box, classes = pdajax.domains.Box(lower=-1, upper=1), pdajax.losses.softmax_cross_entropy
    problem = pdajax.Problem(neuron=logits, loss=classes, data=(X, labels), lambda1=0, lambda2=0, domain=box)

    def risk(z):
        logs, chosen = special.log_softmax(z.reshape(32, 3), axis=1), np.eye(3)[labels]
        return -np.sum(chosen * logs) / 32, (np.exp(logs) - chosen).ravel() / 32

    products = grid[:, None] * X[None]
    features = 3 * np.dstack([np.tanh(products), products.prod(axis=2)]).reshape(len(grid), -1)
    found = bound_from(problem, np.zeros((16, 2)))
    assert_brackets(found, best_on_grid(risk, features, np.zeros(len(grid))))
    assert np.abs(found.particles).max() <= 1


def test_a_mixture_from_a_start_hundreds_of_nats_out():
    random, grid = np.random.default_rng(0), np.linspace(-6, 8, 1401)
    x = random.choice([-2.0, 0.0, 4.0], 100) + random.normal(size=100)
    mixture = pdajax.Mixture(log_likelihood=lambda mean, x: -((x - mean) ** 2) / 2, data=x)
    optimum = best_on_grid(likelihood_risk, np.exp(-((x[None] - grid[:, None]) ** 2) / 2), 0 * grid)
    assert_brackets(bound_from(mixture, np.full(8, 30.0)), optimum)


def test_the_energy_distance_is_least_at_its_sample():
    """The kernel is positive only on changes that keep the mass, and `V` levels off far away."""
    sample = jnp.array([-1.0, 0.5, 0.7, 2.0, 3.0])
    problem = pdajax.Interaction(
        kernel=lambda a, b: -jnp.sqrt((a - b) ** 2 + 0.1),
        potential=lambda a: jnp.sqrt((a - sample) ** 2 + 0.1).mean(),
        convex=True,
        lambda2=0,
    )
    optimum = np.sqrt(np.subtract.outer(sample, sample) ** 2 + 0.1).mean() / 2
    assert_brackets(bound_from(problem, np.linspace(-1, 0, 8)), optimum)


@pytest.mark.parametrize(
    ("problem", "error", "message"),
    [
        (pdajax.Functional(energy=jnp.var, lambda2=0), TypeError, "Functional"),
        (pdajax.Interaction(kernel=jnp.dot, lambda2=0), ValueError, "convex=True"),
        (pdajax.Interaction(kernel=lambda a, b: 1 / abs(a - b).sum(), convex=True, lambda2=0), ValueError, "finite"),
        (
            dataclasses.replace(PROBLEM, data=pdajax.Stream(sample=lambda *_: (X, Y), batch_size=32)),
            ValueError,
            "Stream",
        ),
    ],
)
def test_what_has_no_bound_is_refused(problem, error, message):
    with pytest.raises(error, match=message):
        bound_from(problem)
