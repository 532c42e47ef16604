"""The certificate, against exact values."""

import dataclasses
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy import special, stats

import pdajax
from grids import square
from pdajax import losses, quadrature
from pdajax._objectives.prepare import objective_of
from support import KEY, LIKE, PROBLEM, ROWS, assert_mean, start

X, Y = PROBLEM.data


def held(particles, dual):
    return SimpleNamespace(particles=particles, state=SimpleNamespace(dual=dual))


def wells(steepness, tilt, theta):
    """One well or two, in one program. With no steepness it is the default regulariser."""
    return steepness * (theta[0] ** 2 - 4) ** 2 + (steepness == 0) * theta[0] ** 2 + tilt * theta[0] + theta[1] ** 2


def in_wells(steepness, tilt, right):
    """`right` of 128 particles at +2, and the rest at −2."""
    particles = np.array([[2.0, 0.0]] * right + [[-2.0, 0.0]] * (128 - right))
    problem = dataclasses.replace(PROBLEM, regularizer=Partial(wells, steepness, tilt))
    return problem, np.random.default_rng(0).permutation(particles)


@pytest.mark.parametrize("shrink", [0.5, 1.0])
def test_certificate_covers_the_true_gap(shrink):
    (problem, particles), seeds, grid = in_wells(0.0, 0.0, 64), 20, square(9, 201)
    dual, h = shrink * quadrature.solve(PROBLEM, like=LIKE).dual, np.tanh(grid @ X.T)
    z = special.softmax(-h @ dual / 32 / 0.01 - (grid**2).sum(axis=1)) @ h
    keys = jax.random.split(KEY, seeds)
    found = [pdajax.certify(problem, held(particles, dual), key=key, num_steps=400) for key in keys]
    errors, stderr = np.array([(one.gap - np.mean((z - Y - dual) ** 2) / 2, one.stderr) for one in found]).T
    assert np.sum(np.abs(errors) <= 2 * stderr) >= stats.binom.ppf(1e-3, seeds, 0.95)
    assert all(one.mixed for one in found)
    assert_mean(errors, 0)


@pytest.mark.parametrize(("tilt", "right"), [(0.0, 96), (0.0, 128), (5.0, 128)])
def test_wells_with_the_wrong_shares_have_not_mixed(tilt, right):
    """The barrier is 160 temperatures high. With the tilt, every particle is in a well that should be empty."""
    problem, particles = in_wells(10.0, tilt, right)
    assert not pdajax.certify(problem, held(particles, jnp.zeros(32)), key=KEY).mixed


def test_cooling_finds_the_shares_of_wells_that_no_chain_can_cross():
    dual, grid = np.zeros(32), square(4, 401)
    mass = special.softmax(-wells(10.0, 0.3, grid.T))
    problem, particles = in_wells(10.0, 0.3, round(128 * mass @ (grid[:, 0] > 0)))
    truth = np.mean((mass @ np.tanh(grid @ X.T) - Y) ** 2) / 2
    found = [pdajax.certify(problem, held(particles, dual), key=jax.random.key(seed)) for seed in range(8)]
    assert sum(one.mixed for one in found) >= 6
    assert all(abs(one.gap - truth) < 4 * one.stderr for one in found)
    assert_mean([one.gap for one in found], truth)


def test_the_optimum_of_a_users_regularizer_has_no_gap():
    problem, particles = in_wells(0.05, 1.0, 64)
    exact = quadrature.solve(problem, like=LIKE)
    found = pdajax.certify(problem, held(particles, exact.dual), key=KEY)
    assert found.mixed and abs(found.gap) < 4 * found.stderr
    assert_mean(wells(0.05, 1.0, found.particles.T), exact.regularizer)


def test_weighted_labels_on_a_sphere(strict):
    shares, angles = np.random.default_rng(0).exponential(size=32), np.linspace(0, 2 * np.pi, 1000, endpoint=False)
    problem = dataclasses.replace(
        ROWS[3].task[0], sample_weight=shares, domain=pdajax.domains.Sphere(), lambda1=0, lambda2=0.1
    )
    shares, y, h = shares / shares.mean(), problem.data[1], np.tanh(np.stack([np.cos(angles), np.sin(angles)], 1) @ X.T)
    dual = -0.2 * y
    z = special.softmax(-h @ (shares * dual) / 32 / 0.1) @ h
    truth = np.mean(shares * (np.logaddexp(0, -y * z) - special.entr([0.2, 0.8]).sum() - dual * z))
    found = pdajax.certify(problem, held(start(problem, 64), dual), key=KEY)
    assert found.mixed and abs(found.gap - truth) < 4 * found.stderr < truth / 3


def test_a_mixture_whose_densities_underflow():
    x, grid = np.random.default_rng(0).normal(size=40) * 2, np.linspace(-12, 12, 2001)
    mixture = pdajax.Mixture(log_likelihood=lambda m, x: -((x - m) ** 2) / 2 - 500, data=x, lambda1=0.02, lambda2=0.3)
    particles, ratios = start(mixture, 64, 0.0), np.exp(-((x[None] - grid[:, None]) ** 2) / 2 + 1 + x[None] ** 2 / 20)
    z = special.softmax((ratios.mean(axis=1) - 0.02 * grid**2) / 0.3) @ ratios
    found = pdajax.certify(mixture, held(particles, 501 + x**2 / 20), key=KEY)
    assert found.mixed and abs(found.gap - np.mean(z - 1 - np.log(z))) < 4 * found.stderr < found.gap / 3
    hopeless = pdajax.certify(mixture, held(particles, np.zeros(40)), key=KEY)
    assert hopeless.gap == hopeless.stderr == np.inf and not hopeless.mixed


def own_softmax(z, y):
    return jax.nn.logsumexp(z) - z[y]


def hinge(z, y):
    return jnp.maximum(0, 1 - y * z)


@pytest.mark.parametrize(
    ("loss", "y", "dual", "projected", "conjugate"),
    [
        (losses.squared, 100.0, 3.0, 3.0, 304.5),
        (losses.huber, 1.0, -4.0, -1.0, -0.5),
        (losses.logistic, 1.0, -0.25, -0.25, -special.entr([0.25, 0.75]).sum()),
        (losses.logistic, 1.0, -3.0, -1.0, 0),
        (losses.logistic, 1.0, 0.5, 0.0, 0),
        (lambda z, _: -jnp.log(z), 0.0, -4.0, -4.0, -1 - np.log(4)),
        (hinge, 1.0, -0.3, -0.3, -0.3),
        (losses.softmax_cross_entropy, 0, [-1.5, 1.0, 0.5], [-1, 0.75, 0.25], -special.entr([0.75, 0.25]).sum()),
        (own_softmax, 0, [-0.5, 0.2, 0.3], [-0.5, 0.2, 0.3], -special.entr([0.5, 0.2, 0.3]).sum()),
    ],
)
def test_conjugates(loss, y, dual, projected, conjugate):
    problem, dual = dataclasses.replace(PROBLEM, loss=loss, data=(None, jnp.array([y]))), jnp.array([dual])
    outer = objective_of(problem, LIKE[None]).outer
    (u,), (g,) = jax.jit(lambda: outer.tangent(dual, jnp.ones_like(dual))[0][1:])()
    np.testing.assert_allclose(g, projected, atol=1e-4)
    np.testing.assert_allclose(jnp.sum(g * u) - loss(u, y), conjugate, atol=1e-4, rtol=1e-5)
