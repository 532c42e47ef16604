"""Finite leaves and the simplex, alone and beside others, against exact laws and known optima."""

import itertools
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats

import pdajax
from pdajax import MFLD, ConicDescent, Constraint, Status
from pdajax.domains import Finite, Simplex
from support import ERRORS, KEY, assert_mean, start

COUNT = 1000
FACES, POWERS = np.arange(1.0, 7), np.array([0.0, 1, 3])
LIKE = {"shares": np.zeros(3, np.float32), "face": np.float32(0)}
ODDS = special.softmax(0.4 * FACES)


def minus_log_density(theta):
    return -POWERS @ jnp.log(theta["shares"] + 1e-6) - 0.4 * theta["face"]


def same(mean):
    return mean


# With a linear loss, the optimum is Dirichlet's law beside a loaded die.
TILTED = pdajax.Moments(
    features=minus_log_density, loss=same, lambda2=1, domain={"shares": Simplex(), "face": Finite(values=FACES)}
)


def assert_law(particles, powers=POWERS, odds=ODDS):
    np.testing.assert_allclose(particles["shares"].sum(axis=1), 1, atol=1e-6)
    for column, a in zip(np.asarray(particles["shares"]).T, powers + 1, strict=True):
        assert stats.kstest(column, stats.beta(a, (powers + 1).sum() - a).cdf).pvalue > 1e-3
    assert_mean(particles["face"][:, None] == FACES, odds)


def huddled():
    return {"shares": jnp.full((COUNT, 3), 1 / 3), "face": jnp.ones(COUNT)}


def test_particles_start_uniform():
    assert_law(start(TILTED, COUNT, LIKE), 0 * POWERS, np.full(6, 1 / 6))


@pytest.mark.heavy
@pytest.mark.parametrize("sampler", [pdajax.KineticLangevin, pdajax.MALA])
def test_samplers_draw_a_law_that_presses_on_the_faces(sampler):
    problem = replace(TILTED, features=lambda theta: theta["shares"][0] * theta["face"])
    exact = pdajax.quadrature.solve(problem, like=LIKE)
    draws = pdajax.sample_gibbs(problem, [[1.0]], huddled(), sampler=sampler(num_steps=400), key=KEY)
    mass = (FACES - 1 + np.exp(-FACES)) / FACES**2  # of each face: ∫(1 − s)·exp(−face·s)
    np.testing.assert_allclose(exact.objective, -np.log(mass.sum()), atol=1e-9)
    assert_mean(draws["face"][:, None] == FACES, mass / mass.sum())
    assert_mean(draws["shares"], np.tensordot(exact.mass, exact.points[..., 1:], 3))


@pytest.mark.heavy
@pytest.mark.parametrize("solver", [pdajax.AugmentedPDA, pdajax.PDA])
def test_solvers_reach_the_law_and_the_status_knows_it(solver):
    solution = pdajax.solve(TILTED, solver(), huddled(), num_steps=300, key=KEY)
    assert solution.status == Status.OK
    assert_law(solution.particles)
    for wrong in {"face": jnp.full(COUNT, 6.0)}, {"shares": jnp.tile(POWERS / 4, (COUNT, 1))}:
        assert pdajax.diagnose(TILTED, solution.particles | wrong).status != Status.OK


def test_the_entropy_is_estimated():
    random = np.random.default_rng(0)
    draws = {"shares": random.dirichlet(POWERS + 1, 4000), "face": random.choice(FACES, 4000, p=ODDS)}
    exact = stats.dirichlet(POWERS + 1).entropy() + stats.entropy(ODDS)
    assert abs(pdajax.estimate_objective(TILTED, draws).negative_entropy + exact) < ERRORS * (3 / 4000) ** 0.5
    die = pdajax.Moments(features=same, loss=same, lambda2=1, domain=Finite(values=FACES))
    error = pdajax.estimate_objective(die, draws["face"]).negative_entropy + stats.entropy(ODDS)
    assert abs(error) < ERRORS * np.log(ODDS).std() / 4000**0.5


def test_the_discrepancy_on_a_simplex_tells_the_law_from_another():
    problem = replace(TILTED, features=lambda shares: -POWERS @ jnp.log(shares), domain=Simplex())
    right, wrong = (np.random.default_rng(0).dirichlet(powers + 1, COUNT) for powers in (POWERS, POWERS[::-1]))
    found, far = (pdajax.kernel_gradient_discrepancy(problem, draws) for draws in (right, wrong))
    assert found < ERRORS * 2 / COUNT**0.5 < far  # the kernel's diagonal is under 4


@pytest.mark.heavy
def test_the_die_of_largest_entropy_with_a_mean_of_four_and_a_half():
    mean = Constraint(function=same, lower=4.5, upper=4.5)
    die = pdajax.Moments(
        features=jnp.zeros_like, loss=same, lambda2=1, domain=Finite(values=range(1, 7)), constraints=[mean]
    )
    solution = pdajax.solve(die, MFLD(), jnp.ones(2048), num_steps=100, key=KEY)
    assert solution.status == Status.OK
    assert_mean(solution.particles[:, None] == FACES, [0.05435, 0.07877, 0.11416, 0.16545, 0.23977, 0.34749])
    certificate = pdajax.certify(die, solution, key=KEY, num_steps=100)
    assert certificate.mixed and -ERRORS * certificate.stderr < certificate.gap < 0.05


@pytest.mark.heavy
def test_a_stiff_loss_does_not_make_the_hops_overshoot():
    problem = pdajax.Moments(features=same, loss=lambda m: 50 * (m - 5) ** 2, lambda2=0.1, domain=Finite(values=FACES))
    slope = optimize.brentq(lambda g: 100 * (special.softmax(-g * FACES / 0.1) @ FACES - 5) - g, -1, 1)
    solution = pdajax.solve(problem, MFLD(), jnp.ones(COUNT), num_steps=300, key=KEY)
    assert solution.status == Status.OK
    assert_mean(solution.particles[:, None] == FACES, special.softmax(-slope * FACES / 0.1))


def minus_log_det(information):
    return -jnp.linalg.slogdet(information)[1]


@pytest.mark.heavy
def test_a_design_on_a_simplex_and_two_finite_factors():
    """Scheffé's quadratic is best on the vertices and the edges' middles. Added effects are best on a product."""

    def information(x):
        shares, level, sign = x
        row = jnp.concatenate([shares, shares * jnp.roll(shares, 1), level, sign[None]])
        return jnp.outer(row, row)

    corners = [*itertools.product([-1, 0, 1], repeat=2)]
    domain = Simplex(), Finite(values=corners), Finite(values=[-1, 1])
    problem = pdajax.Moments(features=information, loss=minus_log_det, domain=domain)
    particles = start(problem, 48, (np.zeros(3), np.zeros(2), 0.0))
    solution = pdajax.solve(problem, ConicDescent(), particles, num_steps=10, key=KEY)
    assert solution.status == Status.OK
    np.testing.assert_allclose(solution.trace["energy"][-1], 6 * np.log(6) + 3 * np.log(16), atol=1e-3)


def test_a_search_changes_one_of_many_choices_at_a_time():
    """There are 2¹⁸ combinations, and the best is the signs of the slopes."""
    slopes = np.random.default_rng(0).normal(size=18)
    problem = pdajax.Moments(features=lambda bits: slopes @ jnp.stack(bits), loss=same, domain=Finite(values=[-1, 1]))
    solution = pdajax.solve(problem, ConicDescent(), (jnp.ones(4),) * 18, num_steps=2, key=KEY)
    np.testing.assert_allclose(solution.trace["energy"][-1], -np.abs(slopes).sum(), rtol=1e-5)


@pytest.mark.parametrize(
    ("domain", "solver", "words"),
    [
        (Finite(values=[]), MFLD(), "Finite's values are empty"),
        (Finite(values=[[1, 2]]), MFLD(), r"rows of the leaf's shape, \(\), but have shape \(1, 2\)"),
        (Finite(values=[1, np.nan]), MFLD(), "row 1 is not finite"),
        (Finite(values=["a", "b"]), MFLD(), "domain"),
        (Simplex(), MFLD(), "at least 2 numbers"),
        (Finite(values=[1, 2]), pdajax.GradientDescent(step_size=1), "no gradient.*ConicDescent"),
    ],
)
def test_errors_name_the_cause(domain, solver, words):
    with pytest.raises((ValueError, TypeError), match=words):
        solver.init(pdajax.Moments(features=same, loss=same, domain=domain), jnp.ones(4), key=KEY)
