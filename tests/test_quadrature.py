"""Quadrature, against closed forms and sums done apart from it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import pdajax
from pdajax import losses, quadrature
from pdajax.domains import Box, Sphere, Torus
from support import LIKE, PROBLEM, ROWS


@pytest.mark.parametrize("row", ROWS)
def test_quadrature_gives_the_reference(row):
    exact = quadrature.solve(row.task[0], like=LIKE)
    np.testing.assert_allclose([exact.objective, exact.risk], [row.objective, row.risk], atol=6e-9)
    found = [exact.regularizer, exact.negative_entropy, *exact.predictions[:2]]
    np.testing.assert_allclose(found, [row.regularizer, row.negative_entropy, *row.predictions], atol=6e-7)
    np.testing.assert_allclose(exact.density.sum() * np.diff(exact.grid)[0] ** 2, 1)
    assert exact.dual.dtype == np.float64 and not jax.config.jax_enable_x64


def test_quadrature_gives_the_exact_iterates():
    gaps = quadrature.pda(PROBLEM, like=LIKE, num_steps=100).objective - quadrature.solve(PROBLEM, like=LIKE).objective
    np.testing.assert_allclose(
        gaps[[0, 1, 2, 3, 10, 100]], [1.93713e-1, 8.22121e-2, 2.26745e-1, 1.75115e-1, 3.40167e-3, 1.87242e-6], rtol=5e-6
    )


def test_quadrature_in_three_dimensions_with_vector_outputs():
    """A linear neuron's optimum has the ridge mean, here far outside the prior's reach."""
    x = np.random.default_rng(0).normal(size=(6, 3))
    problem = pdajax.Problem(neuron=lambda t, x: t * x, loss=losses.squared, data=(x, 3 * x), lambda1=0.1, lambda2=0.02)
    square = (x**2).mean(axis=0)
    np.testing.assert_allclose(
        quadrature.solve(problem, like=np.zeros(3)).predictions, x * 3 * square / (square + 0.2), atol=1e-6
    )


def well(potential, **options):
    """No interaction, so the optimum is `exp(−potential)`."""
    return pdajax.Interaction(kernel=lambda a, b: 0.0, potential=potential, convex=True, lambda2=1.0, **options)


def mean(exact):
    return np.tensordot(exact.mass, exact.points, exact.mass.ndim)


def test_von_mises_laws_on_the_circle_and_the_torus():
    def log_normaliser(kappa, period):
        return np.log(period * special.i0(kappa))

    circle = quadrature.solve(well(lambda t: -3 * t[1], domain=Sphere()), like=np.zeros(2))
    np.testing.assert_allclose(circle.objective, -log_normaliser(3, 2 * np.pi), atol=1e-10)
    np.testing.assert_allclose(mean(circle), [0, special.i1(3) / special.i0(3)], atol=1e-10)
    waves = well(lambda t: jnp.cos(2 * jnp.pi * t[0]) + 2 * jnp.sin(jnp.pi * t[1]), domain=Torus(period=[1, 2]))
    torus = quadrature.solve(waves, like=np.zeros(2))
    np.testing.assert_allclose(torus.objective, -log_normaliser(1, 1) - log_normaliser(2, 2), atol=1e-10)


def test_the_von_mises_fisher_law_on_the_sphere():
    pole = np.array([2, -1, 2]) / 3
    exact = quadrature.solve(well(lambda t: -5 * t @ pole, domain=Sphere()), like=np.zeros(3))
    law = stats.vonmises_fisher(pole, 5)
    np.testing.assert_allclose(exact.density, law.pdf(exact.points), rtol=1e-8)
    np.testing.assert_allclose(exact.negative_entropy, -law.entropy(), atol=1e-9)


def test_a_box_beside_a_free_leaf():
    problem = well(None, lambda1=0.5, domain={"free": None, "walled": Box(lower=-0.5, upper=2)})
    exact, cut = quadrature.solve(problem, like={"free": 0.0, "walled": 0.0}), stats.truncnorm(-0.5, 2)
    np.testing.assert_allclose(mean(exact), [0, cut.mean()], atol=1e-9)
    np.testing.assert_allclose(exact.negative_entropy, -cut.entropy() - stats.norm.entropy(), atol=1e-9)


def test_a_repulsive_quadratic_kernel_has_a_gaussian_optimum():
    """The kernel is not positive definite, only convex; and nothing but the potential confines the particles."""
    problem = pdajax.Interaction(
        kernel=lambda a, b: -jnp.sum((a - b) ** 2) / 2,
        potential=lambda a: 1.5 * jnp.sum((a - 1) ** 2),
        convex=True,
        lambda2=0.5,
    )
    exact, variance = quadrature.solve(problem, like=np.zeros(2)), 0.5 / (3 - 1)
    np.testing.assert_allclose(exact.density, stats.norm(1, variance**0.5).pdf(exact.points).prod(axis=-1), atol=1e-7)
    np.testing.assert_allclose(exact.risk, -2 * variance / 2 + 3 * variance, atol=1e-7)


def test_a_kernel_with_a_kink_meets_the_optimality_condition():
    """`λ₂·log q + V` is level at the optimum."""
    problem = pdajax.Interaction(kernel=lambda a, b: -abs(a - b), convex=True, lambda1=0.5, lambda2=0.05)
    exact = quadrature.solve(problem, like=0.0)
    potential = -np.abs(exact.grid[:, None] - exact.grid) @ exact.mass + exact.grid**2 / 2
    assert np.ptp(0.05 * np.log(exact.density) + potential) < 1e-8


def test_a_mixture_meets_the_optimality_condition_though_its_densities_underflow():
    rows = np.random.default_rng(0).normal(np.repeat([-2, 3], 15), 0.5)
    problem = pdajax.Mixture(log_likelihood=lambda m, x: -2 * (x - m) ** 2 - 1e3, data=rows, lambda1=0.01, lambda2=0.01)
    exact = quadrature.solve(problem, like=0.0)
    likelihood = np.exp(-2 * (rows - exact.grid[:, None]) ** 2)
    z = exact.mass @ likelihood
    np.testing.assert_allclose(exact.predictions, np.log(z) - 1e3, atol=1e-9)
    assert np.ptp(0.01 * np.log(exact.density) - (likelihood / z).mean(axis=1) + 0.01 * exact.grid**2) < 1e-7
    warm = dataclasses.replace(problem, lambda1=0.1, lambda2=1.0)
    gaps = quadrature.pda(warm, like=0.0, num_steps=100).objective - quadrature.solve(warm, like=0.0).objective
    assert 0 < gaps[100] < gaps[10] / 10


def test_whole_weights_equal_repeated_rows():
    counts = np.random.default_rng(0).multinomial(32, np.ones(32) / 32)
    weighted = quadrature.solve(dataclasses.replace(PROBLEM, sample_weight=counts), like=LIKE)
    data = tuple(np.repeat(array, counts, axis=0) for array in PROBLEM.data)
    repeated = quadrature.solve(dataclasses.replace(PROBLEM, data=data), like=LIKE)
    np.testing.assert_allclose(weighted.density, repeated.density, atol=1e-9)
    np.testing.assert_allclose(weighted.objective, repeated.objective, atol=1e-12)


@pytest.mark.parametrize("seed", [0, 2, 4])  # from the prior, Newton's method stalls on each
def test_a_cold_problem_that_stalls_is_solved_by_cooling(seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(32, 1))
    y = 0.8 * np.tanh(1.5 * x[:, 0]) + 0.1 * random.normal(size=32)
    problem = pdajax.Problem(
        neuron=lambda theta, x: jnp.tanh(theta @ x),
        loss=lambda z, y: pdajax.losses.huber(z, y, delta=0.1),
        data=(x, y),
        lambda1=1e-5,
        lambda2=1e-6,
    )
    exact = quadrature.solve(problem, like=np.zeros(1))

    # The dual objective is a lower bound, which only the optimum meets.
    potential = np.tanh(np.outer(exact.grid, x)) @ exact.dual / 32 + 1e-5 * exact.grid**2
    log_partition = special.logsumexp(-potential / 1e-6, b=np.diff(exact.grid)[0])
    conjugate = exact.dual * y + exact.dual**2 / 2
    np.testing.assert_allclose(exact.objective, -conjugate.mean() - 1e-6 * log_partition, atol=1e-8)


def pairs(kernel, convex=True):
    return pdajax.Interaction(kernel=kernel, convex=convex, lambda1=1.0, lambda2=1.0)


@pytest.mark.parametrize(
    ("problem", "options", "message"),
    [
        (PROBLEM, {"radius": 2}, "hold the mass"),
        (PROBLEM, {"num_points": 11}, "resolve"),
        (dataclasses.replace(PROBLEM, loss=lambda z, y: abs(z - y)), {}, "grid of 101 points .* no kink"),
        (pairs(jnp.dot), {"like": np.zeros(4)}, "at most 3 dimensions, but these particles move in 4"),
        (pairs(jnp.dot, convex=False), {}, "needs convex=True"),
        (pairs(lambda a, b: jnp.sum((a - b) ** 2)), {}, "not convex"),
        (pairs(lambda a, b: -jnp.log(abs(a - b))), {"like": 0.0}, "finite where two particles meet"),
        (dataclasses.replace(pairs(jnp.dot), lambda2=0), {}, "lambda2 must be finite and positive"),
        (pdajax.Functional(energy=jnp.var, lambda1=1.0, lambda2=1.0), {}, "unequal masses"),
    ],
)
def test_quadrature_refuses(problem, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        quadrature.solve(problem, **{"like": LIKE} | options)
