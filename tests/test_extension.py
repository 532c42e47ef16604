"""A new objective and a new domain, each stated in one file, work under every solver and diagnostic."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, optimize

import pdajax
from new_domain import Segment
from new_objective import Tilted
from support import KEY, assert_mean, start

LAMBDA2, GOAL, COUNT = 0.05, 1.5, 512
PROBLEM = Tilted(goal=GOAL, lambda2=LAMBDA2, domain=Segment(upper=4.0))


def mean_under(dual, function):
    def integral(f):
        return integrate.quad(lambda t: f(t) * np.exp(-dual * t / LAMBDA2), 0, 4)[0]

    return integral(function) / integral(lambda _: 1)


DUAL = optimize.brentq(lambda g: g - (mean_under(g, lambda t: t) - GOAL), -1, 1)


@pytest.mark.parametrize(
    "solver", [pdajax.PDA(), pdajax.EFP(), pdajax.MFLD(birth_death=True), pdajax.AugmentedPDA()], ids=range(4)
)
def test_each_sampling_solver(solver):
    solution = pdajax.solve(PROBLEM, solver, start(PROBLEM, COUNT, 0.0), num_steps=300, key=KEY)
    assert solution.status == pdajax.Status.OK
    assert_mean(solution.particles, mean_under(DUAL, lambda t: t))
    assert_mean(solution.particles**2, mean_under(DUAL, np.square))


@pytest.mark.parametrize("solver", [pdajax.ConicDescent(), pdajax.GradientDescent(step_size=0.5)], ids=range(2))
def test_each_cold_solver(solver):
    solution = pdajax.solve(PROBLEM, solver, start(PROBLEM, 16, 0.0), num_steps=40, key=KEY)
    assert solution.status == pdajax.Status.OK and abs(solution.weights @ solution.particles - GOAL) < 1e-3


def test_each_diagnostic():
    exact = pdajax.quadrature.solve(PROBLEM, like=0.0)
    np.testing.assert_allclose(exact.dual, [[DUAL]], rtol=1e-5)
    solution = pdajax.solve(PROBLEM, pdajax.PDA(), start(PROBLEM, COUNT, 0.0), num_steps=300, key=KEY)
    theta, certificate = solution.particles, pdajax.certify(PROBLEM, solution, key=KEY)
    dual = float(solution.state.dual[0, 0])
    gap = (mean_under(dual, lambda t: t) - GOAL - dual) ** 2 / 2
    assert certificate.mixed and abs(certificate.gap - gap) < 4 * certificate.stderr
    assert -1e-4 < pdajax.certify_energy(PROBLEM, solution, key=KEY, num_steps=100).lower_bound <= 0
    entropy_error = LAMBDA2 * (2.2 / COUNT) ** 0.5  # a nearest neighbour's log distance has a variance of about 2.2
    assert abs(pdajax.estimate_objective(PROBLEM, theta).value - exact.objective) < 4 * entropy_error
    np.testing.assert_allclose(
        pdajax.first_variation(PROBLEM, theta)(jnp.float32(2)), 2 * (theta.mean() - GOAL), atol=1e-5
    )
    assert pdajax.kernel_gradient_discrepancy(PROBLEM, theta) < pdajax.kernel_gradient_discrepancy(PROBLEM, theta / 2)
