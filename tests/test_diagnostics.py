"""The certificate, against exact values."""

import dataclasses
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import pdajax
from benchmarks.certificate import trial
from pdajax import losses, quadrature
from pdajax._diagnostics.conjugate import tangent_point
from support import KEY, LIKE, PROBLEM, ROWS, assert_mean, start


@pytest.mark.parametrize(("classify", "size", "steps"), [(False, 2, 10), (True, 2, 200), (False, 50, 10)])
def test_certificate_covers_the_true_gap(classify, size, steps):
    problem, seeds = ROWS[3 if classify else 0].task[0], 20
    truth, gap, stderr, mixed = np.array([trial(problem, size, steps, seed) for seed in range(seeds)]).T
    assert np.sum(np.abs(gap - truth) <= 2 * stderr) >= stats.binom.ppf(1e-3, seeds, 0.95)
    assert mixed.all()
    assert_mean(gap - truth, 0)


def test_chains_that_never_leave_their_wells_have_not_mixed():
    """Two equal wells under a barrier of 160 temperatures, with three quarters of the particles in one."""
    problem = dataclasses.replace(PROBLEM, regularizer=lambda t: 10 * (t[0] ** 2 - 4) ** 2 + t[1] ** 2)
    particles = jnp.array([[2.0, 0.0]] * 96 + [[-2.0, 0.0]] * 32)[np.random.default_rng(0).permutation(128)]
    solution = SimpleNamespace(particles=particles, state=SimpleNamespace(dual=jnp.zeros(32)))
    assert not pdajax.certify(problem, solution, key=KEY).mixed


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
        (hinge, 1.0, -0.3, -0.3, -0.3),
        (losses.softmax_cross_entropy, 0, [-1.5, 1.0, 0.5], [-1, 0.75, 0.25], -special.entr([0.75, 0.25]).sum()),
        (own_softmax, 0, [-0.5, 0.2, 0.3], [-0.5, 0.2, 0.3], -special.entr([0.5, 0.2, 0.3]).sum()),
    ],
)
def test_conjugates(loss, y, dual, projected, conjugate):
    problem, dual = dataclasses.replace(PROBLEM, loss=loss, data=(None, jnp.array([y]))), jnp.array([dual])
    (u,), (g,) = jax.jit(tangent_point)(problem, dual, jnp.zeros_like(dual))
    np.testing.assert_allclose(g, projected, atol=1e-4)
    np.testing.assert_allclose(jnp.sum(g * u) - loss(u, y), conjugate, atol=1e-4, rtol=1e-5)


def test_certificate_with_a_users_regularizer():
    problem = dataclasses.replace(PROBLEM, regularizer=lambda theta: jnp.sum(theta**4))
    exact = quadrature.solve(problem, like=LIKE)
    found = pdajax.certify(problem, SimpleNamespace(particles=start(), state=SimpleNamespace(dual=exact.dual)), key=KEY)
    assert found.mixed and abs(found.gap) < 4 * found.stderr
    assert_mean(jnp.sum(found.particles**4, axis=1), exact.regularizer)
