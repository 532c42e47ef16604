"""What is computed from particles alone: the objective, the first variation and the discrepancy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import pdajax
from pdajax._objectives import tiles
from pdajax.domains import Box, Sphere, Torus
from support import ERRORS, LIKE, PROBLEM, ROWS, assert_mean

RUNS, COUNT = 20, 500
POLE = np.array([2, -1, 2]) / 3


def test_the_objective_of_draws_from_the_optimum_is_the_reference():
    exact, random = pdajax.quadrature.solve(PROBLEM, like=LIKE), np.random.default_rng(0)
    spacing = exact.grid[1] - exact.grid[0]
    draws = random.choice(exact.points.reshape(-1, 2), (RUNS, 2000), p=exact.mass.ravel())
    draws += spacing * random.uniform(-0.5, 0.5, draws.shape)
    found = [pdajax.estimate_objective(PROBLEM, particles) for particles in draws]
    sampling = 1 / (2 * 2000)  # a prediction's variance is below 1/M, and half of it adds to the risk
    widening = 2 * spacing**2 / 12
    assert_mean([e.value for e in found], ROWS[0].objective, sampling + PROBLEM.lambda1 * widening)
    assert_mean([e.risk for e in found], ROWS[0].risk, sampling)
    assert_mean([e.regularizer for e in found], ROWS[0].regularizer, widening)


def uniform(shape, random):
    return random.uniform(size=(RUNS, COUNT, *shape))


def directions(size, random):
    return stats.uniform_direction(size).rvs((RUNS, COUNT), random_state=random)


@pytest.mark.parametrize(
    ("domain", "draw", "entropy"),
    [
        (None, lambda r: 100 + r.normal(0, [0.1, 3], (RUNS, COUNT, 2)), stats.norm(0, [0.1, 3]).entropy().sum()),
        (Box(lower=1, upper=3), lambda r: 1 + 2 * uniform([6], r), 6 * np.log(2)),
        (Torus(period=2 * np.pi), lambda r: r.vonmises(0, 4, (RUNS, COUNT, 2)), 2 * stats.vonmises(4).entropy()),
        (
            Sphere(),
            lambda r: stats.vonmises_fisher(POLE, 5).rvs((RUNS, COUNT), random_state=r),
            stats.vonmises_fisher(POLE, 5).entropy(),
        ),
        (
            (None, Sphere(), Torus(period=3)),
            lambda r: (r.normal(size=(RUNS, COUNT)), directions(2, r), 3 * uniform([], r)),
            stats.norm.entropy() + np.log(2 * np.pi * 3),
        ),
    ],
    ids=["free", "box", "torus", "sphere", "mixed"],
)
def test_the_entropy_is_relative_to_the_domains_volume(domain, draw, entropy):
    problem = pdajax.Functional(energy=lambda _: 1.0, lambda2=2.0, domain=domain)
    found = jax.lax.map(lambda draws: pdajax.estimate_objective(problem, draws), draw(np.random.default_rng(0)))
    assert_mean(found.value, 1 - 2 * entropy)


def test_the_risks_of_an_interaction_and_a_mixture():
    theta, rows = np.random.default_rng(0).normal(size=(2, 50))
    pairs = pdajax.Interaction(kernel=lambda a, b: -abs(a - b), potential=jnp.cos, lambda2=1.0)
    risk = np.cos(theta).mean() - np.abs(theta - theta[:, None]).mean() / 2
    np.testing.assert_allclose(pdajax.estimate_objective(pairs, theta).risk, risk, atol=1e-6)
    mixture = pdajax.Mixture(log_likelihood=jax.scipy.stats.norm.logpdf, data=rows)
    risk = -np.log(stats.norm.pdf(theta, rows[:, None]).mean(axis=1)).mean()
    np.testing.assert_allclose(pdajax.estimate_objective(mixture, theta).value, risk, atol=1e-6)


def kink(a, b):
    return -jnp.linalg.norm(a - b)


X, Y = PROBLEM.data
ENERGIES = {  # each problem, and its risk for particles with masses
    "problem": (PROBLEM, lambda t, w: jnp.mean((w @ jnp.tanh(t @ X.T) - Y) ** 2) / 2),
    "mixture": (
        pdajax.Mixture(log_likelihood=kink, data=X, lambda1=0.01),
        lambda t, w: -jnp.log(w @ jnp.exp(-jnp.linalg.norm(t[:, None] - X, axis=-1))).mean(),
    ),
    "interaction": (
        pdajax.Interaction(kernel=kink, potential=jnp.prod, lambda1=0.01, lambda2=0),
        lambda t, w: w @ t.prod(axis=1) - w @ jnp.linalg.norm(t[:, None] - t, axis=-1) @ w / 2,
    ),
}


@pytest.mark.parametrize("name", ENERGIES)
def test_the_first_variation_is_the_energys_derivative_in_a_mass(name):
    (problem, risk), random = ENERGIES[name], np.random.default_rng(0)
    theta, masses = random.normal(size=(12, 2)), np.append(random.dirichlet(np.ones(8)), np.zeros(4))
    expected = jax.jit(jax.grad(risk, 1))(theta, masses) + 0.01 * (theta**2).sum(axis=1)
    potential = pdajax.first_variation(problem, theta[:8], weights=masses[:8])
    np.testing.assert_allclose(potential(theta.reshape(3, 4, 2)), expected.reshape(3, 4), atol=1e-5)


def test_the_first_variation_has_a_gradient_at_a_particle_though_the_kernel_has_a_kink_there():
    potential = pdajax.first_variation(pdajax.Interaction(kernel=kink, lambda2=0), [[0.0, 0.0], [3.0, 4.0]])
    np.testing.assert_allclose(jax.grad(potential)(jnp.zeros(2)), [0.3, 0.4], rtol=1e-6)
    with pytest.raises(ValueError, match=r"one particle, of shape \(2,\)"):
        potential(jnp.zeros(3))
    with pytest.raises(TypeError, match="Functional doesn't give"):
        pdajax.first_variation(pdajax.Functional(energy=jnp.var, lambda2=1), [0.0, 1.0])


def test_the_discrepancy_is_the_stein_kernels_mean(monkeypatch):
    monkeypatch.setattr(tiles, "TILE_ENTRIES", 1)
    monkeypatch.setattr(tiles, "UNSPLIT", 1)
    theta = np.random.default_rng(0).normal(size=(37, 2))
    score = -jax.grad(lambda t: 37 * ENERGIES["problem"][1](t, jnp.ones(37) / 37) + 0.01 * jnp.sum(t**2))(theta) / 0.01

    def kernel(a, b):
        return (1 + jnp.sum((a - b) ** 2) / 0.7**2) ** -0.5

    def stein(a, s, b, r):
        by_a, by_b = jax.grad(kernel, (0, 1))(a, b)
        return s @ r * kernel(a, b) + s @ by_b + r @ by_a + jnp.trace(jax.jacfwd(jax.grad(kernel), 1)(a, b))

    pairs = jax.jit(jax.vmap(jax.vmap(stein, (0, 0, None, None)), (None, None, 0, 0)))(theta, score, theta, score)
    found = pdajax.kernel_gradient_discrepancy(PROBLEM, theta, bandwidth=0.7)
    np.testing.assert_allclose(found, np.sqrt(pairs.mean()), rtol=1e-5)


def test_the_discrepancy_falls_as_one_over_root_m_at_the_optimum_alone():
    """On three domains at once. Unlike pairs then have a mean of 0, which leaves each particle with itself."""

    def energy(particles):
        return jnp.mean(particles[0] ** 2 / 2 - 5 * particles[1] @ POLE - 2 * jnp.cos(2 * particles[2]))

    def squares(draws):
        return jax.vmap(lambda particles: pdajax.kernel_gradient_discrepancy(problem, particles) ** 2)(draws)

    def unlike_pairs(draws):
        alone = squares(jax.tree.map(lambda a: a.reshape(-1, 1, *a.shape[2:]), draws)).reshape(shape)
        return 100 * squares(draws) - alone.mean(axis=1)

    domain = Box(lower=-0.5, upper=2), Sphere(), Torus(period=np.pi)
    problem, random, shape = (
        pdajax.Functional(energy=energy, lambda2=1.0, domain=domain),
        np.random.default_rng(0),
        (200, 100),
    )
    right = (
        stats.truncnorm(-0.5, 2).rvs(shape, random_state=random),
        stats.vonmises_fisher(POLE, 5).rvs(shape, random_state=random),
        random.vonmises(0, 2, shape) / 2 % np.pi,
    )
    assert_mean(unlike_pairs(right), 0)
    piled_at_the_walls = unlike_pairs((np.clip(random.normal(size=shape), -0.5, 2), *right[1:]))
    assert piled_at_the_walls.mean() > ERRORS * stats.sem(piled_at_the_walls)
    with pytest.raises(ValueError, match="lambda2 must be finite and positive"):
        pdajax.kernel_gradient_discrepancy(ENERGIES["interaction"][0], np.zeros((4, 2)))
