"""The exchange method: its weighing, and its host and traced forms against each other and against known optima."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import entr
from scipy import optimize

import pdajax
from pdajax import ConicDescent, Constraint, Status
from pdajax._exchange.weighing import Limits, quadratic, weigh
from pdajax.domains import Box, Finite
from support import KEY

CHANNEL = np.array([[1, 0, 0, 0], [0.4, 0.6, 0, 0], [0, 0.2, 0.8, 0]])


def least_squares(xp, a, b, row, most, free_mass):
    """The masses that fit best with `row·x ≤ most`."""
    start = xp.full(a.shape[1], 1 / a.shape[1])
    means = (row @ start)[None]
    limits = Limits(row[None] - means * (not free_mass), means, xp.full(1, -np.inf), most[None], xp.zeros(1))
    model, size = quadratic(start, a.T @ (a @ start - b), a.T @ a), b @ b
    return weigh(xp, model, start, start < 0, limits, 1e-15 * size, size, free_mass=free_mass)


@pytest.mark.parametrize("seed", range(5))
def test_masses_are_those_of_non_negative_least_squares(seed, float64):
    random = np.random.default_rng(seed)
    a, b = random.normal(size=(60, 40)) * 10 ** random.uniform(-1, 1, 40), random.normal(size=60)
    best = optimize.nnls(a, b)[0]
    for xp, solve in (np, least_squares), (jnp, jax.jit(least_squares, static_argnums=(0, 5))):
        found = solve(xp, a, b, np.ones(40), np.float64(1e3), True)
        np.testing.assert_allclose(found.x, best, atol=1e-9)
        assert (found.is_heavy == (best > 0)).all() and not found.multipliers.any()


@pytest.mark.parametrize("seed", range(5))
def test_a_weighing_meets_the_conditions_of_kuhn_and_tucker(seed):
    random = np.random.default_rng(seed)
    a, b, row = random.normal(size=(10, 30)), 3 * random.normal(size=10), random.normal(size=30)
    x, [multiplier], is_heavy = least_squares(np, a, b, row, most := 0.9 * row.min(), False)
    potential = a.T @ (a @ x - b) + multiplier * row
    np.testing.assert_allclose([x.sum(), row @ x], [1, most], rtol=1e-12)
    assert multiplier > 0 and np.ptp(potential[is_heavy]) < 1e-9 and x @ potential - potential.min() < 1e-9


def option(mean, deviation, strike):
    """Scarf's bound on a call's price."""
    moments = [mean, mean**2 + deviation**2]
    known = Constraint(function=lambda x: jnp.stack([x, x**2]), lower=moments, upper=moments)
    payoff = pdajax.Moments(
        features=lambda x: jnp.maximum(x - strike, 0),
        loss=jnp.negative,
        domain=Box(lower=0, upper=10 * mean),
        constraints=[known],
    )
    return payoff, jnp.linspace(0, 10 * mean, 16), -(np.hypot(deviation, strike - mean) + mean - strike) / 2


def channel():
    """One output never occurs. The capacity is that of a square matrix, by Muroga's formula."""
    rows = jnp.asarray(CHANNEL)
    information = pdajax.Moments(
        features=lambda x: (rows[x.astype(int)], entr(rows[x.astype(int)]).sum()),
        loss=lambda means: means[1] - entr(means[0]).sum(),
        domain=Finite(values=[0, 1, 2]),
    )
    capacity = np.log(np.exp(-np.linalg.solve(CHANNEL[:, :3], np.asarray(entr(rows).sum(axis=1)))).sum())
    return information, jnp.zeros(8), -capacity


def extrapolation(at):
    """A parabola's variance at a point: 1 inside the region, with a singular matrix, and `(2·at² − 1)²` outside."""
    design = pdajax.Moments(
        features=lambda x: jnp.outer(x ** jnp.arange(3), x ** jnp.arange(3)),
        loss=lambda information: at ** jnp.arange(3) @ jnp.linalg.solve(information, at ** jnp.arange(3)),
        domain=Box(lower=-1, upper=1),
    )
    return design, jnp.linspace(-1, 1, 16), jnp.maximum(2 * at**2 - 1, 1) ** 2


def two_rows():
    """Rows that are far apart each get an atom."""
    mixture = pdajax.Mixture(log_likelihood=lambda mean, x: -((x - mean) ** 2) / 2, data=jnp.array([-30.0, 30, 30]))
    return mixture, jnp.zeros(8), np.log(3) - 2 / 3 * np.log(2)


def closed(problem, particles, gap=1e-8):
    return pdajax.solve(problem, ConicDescent(), particles, num_steps=30, gap=gap, key=KEY)


def assert_optimal(solution, optimum, gap=1e-8):
    energy, found = solution.trace["energy"][solution.state.step - 1], solution.trace["gap"][solution.state.step - 1]
    assert solution.status == Status.OK and abs(energy - optimum) <= found <= gap


@pytest.mark.parametrize(
    "known", [lambda: option(100, 20, 110), channel, two_rows], ids=["option", "channel", "mixture"]
)
def test_the_host_and_a_trace_reach_the_same_optimum(known, float64):
    problem, particles, optimum = known()
    solutions = closed(problem, particles), jax.jit(lambda particles: closed(problem, particles))(particles)
    for solution in solutions:
        assert_optimal(solution, optimum)
    host, traced = (pdajax.atoms(problem, solution) for solution in solutions)
    np.testing.assert_allclose([host.particles, host.weights], [traced.particles, traced.weights], rtol=1e-4)


def test_singular_and_regular_optima_in_one_vmap(float64):
    places = jnp.array([0.3, -0.77, 1.5])
    solutions = jax.vmap(lambda at: closed(*extrapolation(at)[:2]))(places)
    for index, at in enumerate(places):
        problem, particles, optimum = extrapolation(at)
        assert_optimal(jax.tree.map(lambda leaf, index=index: leaf[index], solutions), optimum)
        assert_optimal(closed(problem, particles), optimum)


def test_moments_that_nearly_cancel_in_float64(float64):
    problem, particles, optimum = option(100, 0.1, 100)
    assert_optimal(closed(problem, particles), optimum)


def test_moments_that_nearly_cancel_in_float32():
    problem, particles, optimum = option(2005, 2, 2006)
    assert_optimal(closed(problem, particles, 1e-3), optimum, 1e-3)


@pytest.mark.parametrize("known", [channel, two_rows])
def test_a_run_with_no_gap_is_ok_at_the_optimum(known):
    problem, particles, optimum = known()
    solution = pdajax.solve(problem, ConicDescent(), particles, num_steps=8, key=KEY)
    assert solution.status == Status.OK and abs(solution.trace["energy"][-1] - optimum) < 1e-5


def test_an_optimum_whose_predictions_are_all_equal():
    x = jnp.linspace(-1, 1, 20)[:, None]
    problem = pdajax.Problem(
        neuron=lambda theta, x: jnp.tanh(theta[0] * x[0] + theta[1]),
        loss=lambda z, y: (z - y) ** 2 / 2,
        data=(x, jnp.full(20, 0.5)),
        lambda1=0,
        lambda2=0,
    )
    solution = pdajax.solve(problem, ConicDescent(), jax.random.normal(KEY, (16, 2)), num_steps=10, key=KEY)
    assert solution.status == Status.OK and solution.trace["energy"][-1] < 1e-9


def test_a_tiny_mass_far_out_can_meet_a_third_moment(float64):
    """It costs the first two moments nearly nothing, so the bound is nearly Scarf's."""
    problem, _, scarf = option(1000, 300, 900)
    third = Constraint(function=lambda x: x**3, lower=1.3e9, upper=1.3e9)
    problem = replace(problem, domain=Box(lower=0, upper=1e6), constraints=[*problem.constraints, third])
    solution = closed(problem, jnp.linspace(0, 1e6, 16), 1e-6)
    assert solution.status == Status.OK and 0 < pdajax.energy(problem, solution) - scarf < 0.1


@pytest.mark.heavy
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["host", "traced"])
def test_a_loss_with_a_kink_at_the_optimum_is_followed_to_it(float64, wrap):
    """Of three directions that span the plane, one pays against any pure strategy, and none against an even one."""
    angles = 2 * np.pi * np.array([0.1, 0.4, 0.75])
    game = pdajax.Moments(features=lambda x: jnp.cos(x - angles), loss=jnp.max, domain=Box(lower=0, upper=7))
    solution = wrap(lambda x: pdajax.solve(game, ConicDescent(), x, num_steps=20, gap=1e-7, key=KEY))(jnp.zeros(8))
    assert solution.status == pdajax.Status.OK and abs(solution.trace["energy"][-1]) < 1e-7


def test_a_pinball_loss_under_a_constraint_against_a_linear_program(float64):
    sites, grid = np.linspace(0, 1, 12), np.linspace(0, 1, 4001)
    heights = np.random.default_rng(0).uniform(0, 0.5, len(sites))

    def bumps(x):
        return jnp.exp(-((x - sites) ** 2) / 0.02)

    problem = pdajax.Moments(
        features=bumps,
        loss=lambda m: jnp.where(m > heights, 0.3 * (m - heights), 0.7 * (heights - m)).sum(),
        domain=Box(lower=0, upper=1),
        constraints=[pdajax.Constraint(function=lambda x: x, upper=0.3)],
    )
    solution = pdajax.solve(problem, ConicDescent(), jnp.zeros(32), num_steps=40, gap=1e-6, key=KEY)
    one, none = np.eye(len(sites)), np.zeros(2 * len(sites))
    sums = np.r_[np.c_[jax.vmap(bumps)(grid).T, -one, one], [np.r_[1 + 0 * grid, none]]]
    costs = np.r_[0 * grid, np.repeat([0.3, 0.7], len(sites))]
    best = optimize.linprog(costs, [np.r_[grid, none]], [0.3], sums, np.r_[heights, 1]).fun
    assert solution.status == Status.OK
    assert abs(pdajax.energy(problem, solution) - best) < 1e-5  # the grid's error


@pytest.mark.parametrize(
    "loss",
    [lambda m: -jnp.linalg.eigvalsh(m)[0], lambda m: jnp.linalg.svdvals(9 * jnp.eye(3) - m)[0] - 9],
    ids=["eigenvalue", "singular value"],
)
def test_a_kink_where_two_eigenvalues_meet(loss, float64):
    """A parabola's information on [−2, 2] has a least eigenvalue of at most 3/4, which is then double."""
    problem = pdajax.Moments(
        features=lambda x: jnp.outer(x ** jnp.arange(3), x ** jnp.arange(3)), loss=loss, domain=Box(lower=-2, upper=2)
    )
    solution = pdajax.solve(problem, ConicDescent(), jnp.linspace(-1, 2, 16), num_steps=40, gap=1e-6, key=KEY)
    assert solution.status == Status.OK and abs(pdajax.energy(problem, solution) + 0.75) < 1e-6
