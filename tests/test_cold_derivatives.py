"""`grad` and `jvp` through `solve` at no temperature, against closed forms and differences of exact optima."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pdajax
from gallery import capacity
from pdajax import ConicDescent, Constraint
from pdajax.domains import Box, Simplex, Sphere
from support import KEY, PROBLEM, may_end, start

pytestmark = pytest.mark.usefixtures("float64")


def exactly(problem, particles, **options):
    return pdajax.solve(problem, ConicDescent(), particles, num_steps=40, gap=1e-11, key=KEY, **options)


def differences(function, at, step=1e-3):
    """Richardson's, whose error is of fourth order."""

    def central(unit, h):
        return (function(at + h * unit) - function(at - h * unit)) / (2 * h)

    return np.stack([(4 * central(unit, step / 2) - central(unit, step)) / 3 for unit in np.eye(len(at))], axis=-1)


def test_a_mean_that_the_loss_pins():
    def mean(c):
        problem = pdajax.Moments(
            features=lambda t: jnp.array([t, t**2]),
            loss=lambda m: (m[0] - c) ** 2 + (m[1] - 1) ** 2,
            domain=Box(lower=-1, upper=1),
        )
        solution = pdajax.solve(problem, ConicDescent(), jnp.linspace(-0.9, 0.9, 8), num_steps=10, key=KEY)
        return solution.weights @ solution.particles

    np.testing.assert_allclose([jax.grad(mean)(0.3), jax.jvp(mean, (0.3,), (1.0,))[1]], 1, rtol=1e-6)


def channel(sigma, peak):
    def minus_information(output):
        return capacity.SPACING * output @ jnp.log(output) + jnp.log(2 * np.pi * np.e * sigma**2) / 2

    def density(theta):
        return jax.scipy.stats.norm.pdf(capacity.OUTPUTS, theta, sigma)

    return pdajax.Moments(features=density, loss=minus_information, domain=Box(lower=-peak, upper=peak))


def test_a_capacity_and_its_atoms():
    def figures(sigma, peak):
        solution = exactly(problem := channel(sigma, peak), jnp.linspace(-3, 3, 16))
        inner = solution.weights @ ((solution.particles > 0) & (solution.particles < 2))
        return jnp.array([-pdajax.energy(problem, solution), inner])

    by_sigma, by_peak = jax.jacrev(figures, (0, 1))(1.0, 3.0)
    np.testing.assert_allclose([*by_sigma, by_peak[0]], [-0.588022, -0.273809, 0.19601], atol=3e-6)


def test_a_sweep_of_worst_cases_under_jit():
    """Scarf's bound on `E max(θ − K, 0)`, from a mean and a deviation. The third constraint doesn't bind."""

    def worst(moments):
        mean, deviation, strike, cap = moments
        known = jnp.array([mean, mean**2 + deviation**2])
        limits = [Constraint(function=lambda t: jnp.array([t, t**2]), lower=known, upper=known)]
        problem = pdajax.Moments(
            features=lambda t: jnp.maximum(t - strike, 0),
            loss=jnp.negative,
            domain=Box(lower=0, upper=3),
            constraints=[*limits, Constraint(function=lambda t: t**3, upper=cap)],
        )
        return -pdajax.energy(problem, exactly(problem, jnp.linspace(0, 3, 8)))

    def scarf(moments):
        mean, deviation, strike, _ = moments
        return (jnp.hypot(deviation, mean - strike) + mean - strike) / 2

    cases = jnp.array([[1, 0.2, 1.1, 5], [1.2, 0.3, 1.0, 9]])
    np.testing.assert_allclose(jax.jit(jax.vmap(jax.grad(worst)))(cases), jax.vmap(jax.grad(scarf))(cases), atol=1e-7)


def poisson_rates(p):
    """One atom is on the wall at 0, where the likelihood's gradient is 0·∞."""
    counts = np.array([0, 0, 0, 0, 0, 1, 3, 4, 5, 11.0])
    return pdajax.Mixture(
        log_likelihood=lambda rate, k: jax.scipy.special.xlogy(k, rate) - p[0] * rate,
        data=counts,
        sample_weight=jnp.ones(10).at[5].set(p[1]),
        domain=Box(lower=0, upper=9 * p[2]),
    ), np.linspace(0.5, 8, 8)


def limited_power(p):
    return replace(channel(1.0, 3.0), constraints=[Constraint(function=jnp.square, upper=2 * p[0])]), np.linspace(
        -3, 3, 16
    )


def on_a_sphere(p):
    problem = pdajax.Moments(
        features=lambda t: jnp.exp(t * jnp.array([1, p[0], 2])),
        loss=lambda m: -jnp.log(m).sum() + p[1] * m[2],
        domain=Sphere(),
    )
    return problem, np.random.default_rng(0).normal(size=(8, 3))


def on_a_simplex(p):
    problem = pdajax.Moments(
        features=lambda t: jnp.append(t, t @ t),
        loss=lambda m: jnp.sum((m[:3] - jnp.array([0.9 * p[0], 0.5, -0.4])) ** 2) + 0.3 * p[1] * m[3],
        domain=Simplex(),
    )
    return problem, np.random.default_rng(0).dirichlet(np.ones(3), 8)


def repelling(p):
    problem = pdajax.Interaction(
        kernel=lambda a, b: jnp.exp(-p[0] * (a - b) ** 2), convex=True, lambda1=0.6 * p[1], lambda2=0.0
    )
    return problem, np.linspace(-1, 1, 8)


def small_network(p):
    x, y = PROBLEM.data
    return replace(PROBLEM, data=(x, p[0] * y), lambda1=1e-2 * p[1], lambda2=0.0), np.float64(start(count=8))


@pytest.mark.parametrize(
    ("stated", "count"),
    [(poisson_rates, 3), (limited_power, 1), (on_a_sphere, 2), (on_a_simplex, 2), (repelling, 2), (small_network, 2)],
)
def test_it_is_that_of_exact_optima(stated, count):
    def moment(p):
        problem, particles = stated(p)
        return pdajax.expect(problem, exactly(problem, particles), lambda t: jnp.sum(jnp.cos(t + 1)))

    exact = differences(moment, np.ones(count), step=0.01)
    np.testing.assert_allclose(jax.grad(moment)(jnp.ones(count)), exact, atol=1e-6 * abs(exact).max())


@pytest.mark.parametrize("solver", [pdajax.GradientDescent(step_size=0.5), pdajax.AugmentedPDA()], ids=type)
def test_equal_masses_have_it_in_their_particles(solver):
    """Ridge regression. There are too many unknowns for a matrix of them."""
    x, y = PROBLEM.data

    def mean(lambda1):
        problem = replace(PROBLEM, neuron=jnp.dot, lambda1=lambda1, lambda2=0.0)
        solution = pdajax.solve(problem, solver, np.float64(start(count=300)), num_steps=200, key=KEY)
        return solution.weights @ solution.particles

    inverse = np.linalg.inv(x.T @ x / len(y) + 0.2 * np.eye(2))
    np.testing.assert_allclose(jax.jacfwd(mean)(0.1), -2 * inverse @ inverse @ x.T @ y / len(y), rtol=1e-6)


@may_end("NOT_CONVERGED")
def test_an_atom_on_a_kink_and_a_path_are_refused():
    def mean(corner, **options):
        problem = pdajax.Moments(features=lambda t: jnp.abs(t - corner), loss=lambda m: m, domain=Box(lower=0, upper=1))
        return pdajax.expect(problem, exactly(problem, np.linspace(0, 1, 4), **options), lambda t: t)

    with pytest.raises(ValueError, match="kink"):
        jax.grad(mean)(0.3)
    with pytest.raises(ValueError, match="ConicDescent's steps"):
        jax.grad(mean)(0.3, derivative="path")
