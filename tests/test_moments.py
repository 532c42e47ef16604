"""`Moments`, against an optimal design in closed form and against quadrature."""

from dataclasses import replace
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

import pdajax
from pdajax import Moments, Status
from support import KEY, assert_mean, start


def information(x):
    powers = x ** jnp.arange(4)
    return {"matrix": jnp.outer(powers, powers)}


def volume(means):
    return -2 * jnp.log(jnp.diag(jnp.linalg.cholesky(means["matrix"]))).sum()


CUBIC = Moments(features=information, loss=volume, domain=pdajax.domains.Box(lower=-1, upper=1))
SUPPORT = np.array([-1, -(5**-0.5), 5**-0.5, 1])  # the ends, and the zeros of the third Legendre polynomial's slope
OPTIMUM = -np.linalg.slogdet(np.vander(SUPPORT).T @ np.vander(SUPPORT) / 4)[1]


@pytest.mark.as_users
def test_the_d_optimal_design_for_a_cubic():
    solution = pdajax.solve(CUBIC, pdajax.ConicDescent(), start(CUBIC, 16, 0.0), num_steps=10, key=KEY)
    assert solution.status == Status.OK and abs(solution.trace["risk"][-1] - OPTIMUM) < 1e-4
    masses = solution.weights @ (abs(solution.particles[:, None] - SUPPORT) < 0.02)
    np.testing.assert_allclose(masses, 0.25, atol=0.01)
    assert OPTIMUM - 0.02 < pdajax.certify_energy(CUBIC, solution, key=KEY, num_steps=200).lower_bound < OPTIMUM + 1e-5


@pytest.mark.parametrize("solver", [pdajax.PDA(), pdajax.AugmentedPDA()], ids=range(2))
def test_a_warm_design_has_the_law_of_quadrature(solver):
    problem = replace(CUBIC, lambda2=1.0)
    exact = pdajax.quadrature.solve(problem, like=0.0)
    solution = pdajax.solve(problem, solver, start(problem, 512, 0.0), num_steps=300, key=KEY)
    assert solution.status == Status.OK
    assert_mean(solution.particles[:, None] ** np.arange(1, 5), exact.mass @ exact.points ** np.arange(1, 5))


def test_the_duality_gap_is_that_of_quadrature():
    """At `g = −U⁻¹` the conjugate of `−log det` is `log det U − 4`."""
    problem = replace(CUBIC, lambda2=1.0)
    exact = pdajax.quadrature.solve(problem, like=0.0)
    dual, powers = 0.7 * exact.dual.reshape(4, 4), exact.points ** np.arange(4)
    mass = exact.mass / exact.density * np.exp(-np.einsum("ij,ri,rj->r", dual, powers, powers))
    means = powers.T * (mass / mass.sum()) @ powers
    gap = -np.linalg.slogdet(-dual @ means)[1] - 4 - np.sum(dual * means)
    held = SimpleNamespace(particles=start(problem, 512, 0.0), state=SimpleNamespace(dual=dual.reshape(1, 16)))
    certificate = pdajax.certify(problem, held, key=KEY)
    assert certificate.mixed and abs(certificate.gap - gap) < 4 * certificate.stderr < gap


@pytest.mark.parametrize(
    ("changes", "solver", "message"),
    [
        ({"loss": lambda means: means["matrix"]}, pdajax.MFLD(), "loss must return a scalar"),
        ({"loss": lambda means: means["other"]}, pdajax.MFLD(), "loss can't take the features' means"),
        ({"features": lambda x: jnp.exp(1j * x)}, pdajax.MFLD(), "complex"),
        ({"features": lambda x: None}, pdajax.MFLD(), "no numbers"),
        ({}, pdajax.MFLD(batch_size=4), "batch_size"),
        ({"lambda2": 1}, pdajax.PDA(inner_batch_size=4), "inner_batch_size"),
    ],
    ids=range(6),
)
def test_errors_name_the_cause(changes, solver, message):
    with pytest.raises(ValueError, match=message):
        pdajax.solve(replace(CUBIC, **changes), solver, np.zeros(4), num_steps=1, key=KEY)
