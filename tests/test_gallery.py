"""Each example of the gallery, at a small size, against something computed apart from its solver."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import optimize, stats
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import rbf_kernel

import pdajax
from benchmarks import grids
from gallery import (
    capacity,
    compression,
    corrupted_labels,
    deconvolution,
    log_gas,
    max_entropy,
    mixing,
    parity,
    posterior,
    relu_network,
    sensitivity,
    torus,
    worst_case,
)
from support import assert_mean


def final_energy(problem, solution):
    assert solution.status == pdajax.Status.OK
    return solution.trace["risk"][-1] + problem.lambda1 * solution.trace["regularizer"][-1]


def lasso_bound(features, y, z, count, penalty):
    """For `Σ (z − y)²/(2·count) + penalty·‖w‖₁`: the dual's value at the residual, shrunk until it is feasible."""
    g = (z - y) * min(1, penalty * count / np.abs(features @ (z - y)).max())
    return -(g @ y + g @ g / 2) / count


def test_compression_beats_greedy_herding():
    sample = compression.spiral(256)
    solution, gamma = compression.fit(sample, 64), 0.5 / compression.BANDWIDTH**2
    gram, chosen = rbf_kernel(np.float64(sample), gamma=gamma), []
    for count in range(64):
        chosen.append(np.argmax(gram.mean(axis=1) - gram[:, chosen].sum(axis=1) / (count + 1)))

    def squared_discrepancy(points):
        return rbf_kernel(points, gamma=gamma).mean() - 2 * rbf_kernel(points, sample, gamma).mean() + gram.mean()

    found = squared_discrepancy(np.float64(solution.particles))
    np.testing.assert_allclose(2 * solution.trace["risk"][-1] + gram.mean(), found, atol=1e-6)
    assert found < squared_discrepancy(np.float64(sample)[chosen])


def test_no_new_point_would_raise_the_mixing_distributions_likelihood():
    """The logarithm of the largest mean likelihood ratio bounds what any distribution could gain."""
    rows = mixing.noisy_rows(100, 2)
    solution = mixing.fit(rows, 32)
    grid = np.stack(np.meshgrid(*np.linspace(rows.min(axis=0), rows.max(axis=0), 200).T), axis=-1).reshape(-1, 2)
    densities = solution.weights @ rbf_kernel(solution.particles, rows, 0.5)
    assert solution.status == pdajax.Status.OK
    assert np.log((rbf_kernel(grid, rows, 0.5) / densities[None]).mean(axis=1).max()) < 0.01

    areas = pdajax.plot.particles(solution).collections[0].get_sizes()
    np.testing.assert_allclose(areas / areas.sum(), solution.weights, atol=1e-6)
    plt.close()


def test_deconvolution_finds_the_spikes_and_meets_the_bound():
    solution, problem = deconvolution.fit(), deconvolution.problem
    near = np.abs(solution.particles["place"][:, None] - deconvolution.PLACES[None]) < 0.005
    heights = (solution.weights * solution.particles["sign"]) @ near
    np.testing.assert_allclose(heights, deconvolution.HEIGHTS, atol=0.03 + 4 * 0.02 / 16**0.5)  # shrinkage, and noise
    (frequencies, y), z = problem.data, solution.predict(problem.data[0])
    phases = 2 * np.pi * np.outer(np.linspace(0, 1, 10_000), frequencies)
    bound = lasso_bound(np.hstack([np.cos(phases), np.sin(phases)]), y.T.ravel(), z.T.ravel(), 16, 0.03)
    np.testing.assert_allclose(final_energy(problem, solution), bound, rtol=0.01)


@pytest.mark.heavy
def test_the_torus_anneals_to_the_optimum():
    solution, exact = torus.fit(), pdajax.quadrature.solve(torus.problem, like=np.zeros(2))
    assert_mean(torus_waves(solution.particles), np.tensordot(exact.mass, torus_waves(exact.points), 2))
    heat = torus.problem.lambda2  # a half for each dimension
    assert abs(final_energy(torus.problem, solution) - exact.risk) < heat / 2


def torus_waves(points):
    return np.concatenate([wave(k * points) for k in (1, 2, 3) for wave in (np.cos, np.sin)], axis=-1)


def test_the_posteriors_modes_share_the_mass_as_they_should():
    solution, exact = posterior.fit(), pdajax.quadrature.solve(posterior.problem, like=0.0)
    assert solution.status == pdajax.Status.OK
    assert_mean(solution.particles > 0.5, exact.mass[exact.grid > 0.5].sum())
    assert_mean(
        solution.particles[solution.particles > 0.5], np.average(exact.grid, weights=exact.mass * (exact.grid > 0.5))
    )


def test_the_log_gas_fills_the_semicircle():
    """So cold a gas is nearly a lattice, with each charge within about one place of its quantile."""
    solution = log_gas.fit(64)
    assert solution.status == pdajax.Status.OK
    assert stats.kstest(np.asarray(solution.particles), stats.semicircular(scale=2).cdf).statistic < 2 / 64


def test_the_relu_network_meets_the_bound():
    problem = relu_network.state(48, 3)
    solution, (x, y) = relu_network.fit(problem), problem.data
    features = np.maximum(stats.uniform_direction(3).rvs(100_000, random_state=0) @ np.asarray(x).T, 0)
    bound = lasso_bound(features, np.asarray(y), np.asarray(solution.predict(x)), 48, 0.01)
    np.testing.assert_allclose(final_energy(problem, solution), bound, rtol=0.02)
    np.testing.assert_allclose(np.linalg.norm(solution.particles["direction"], axis=1), 1, atol=1e-6)


@pytest.mark.heavy
def test_parity_is_learned():
    x, y = parity.examples(jax.random.key(9), 1000)
    assert np.mean(np.sign(parity.fit(parity.state(600), 64).predict(x)) == y) > 0.99


def test_the_capacity_under_a_limit_on_power_is_blahut_and_arimotos(float64):
    problem = capacity.state(3.0, 2.0)
    solution = capacity.fit(problem)
    price, found = solution.state.multipliers.values[0], final_energy(problem, solution)
    inputs = np.linspace(-3, 3, 121)
    densities, masses = stats.norm.pdf(capacity.OUTPUTS, inputs[:, None]), np.full(121, 1 / 121)
    for _ in range(10):
        masses, value = grids.arimoto_steps(densities, price * (inputs**2 - 2), masses, 1.0, capacity.SPACING)
    assert 0 < value + np.log(2 * np.pi * np.e) / 2 - found < np.log(121) / 1000  # Arimoto's bound on its error
    np.testing.assert_allclose(solution.weights @ solution.particles**2, 2, rtol=1e-12)


def test_the_worst_case_is_just_above_a_grids(float64):
    problem = worst_case.state(2)
    found = final_energy(problem, worst_case.fit(problem, 2))
    points = grids.box_grid(0, 3, 61, 2)
    payoffs, moments = (np.asarray(jax.vmap(f)(points)) for f in (worst_case.payoff, worst_case.moments))
    on_grid = optimize.linprog(-payoffs, A_eq=np.c_[moments, np.ones(61**2)].T, b_eq=[*problem.constraints[0].lower, 1])
    assert 0 < on_grid.fun - found < 0.05**2  # the square of the spacing


@pytest.mark.heavy
def test_the_chain_of_largest_entropy_is_the_transfer_matrixs():
    x = np.linspace(-3, 3, 121)

    def forward(nu):
        """The weight of each value of the last number."""
        own = np.exp(-(nu[0] * x**2 + nu[1] * x**4) / 10)
        return np.linalg.matrix_power(own[:, None] * np.exp(-nu[2] * np.outer(x, x) / 9), 9) @ own

    nu = optimize.minimize(lambda nu: np.log(forward(nu).sum()) + nu @ [1, 1.7, 0.5], [0, 2, 0]).x
    solution = max_entropy.fit(max_entropy.ten, 10, count=1024)
    assert solution.status == pdajax.Status.OK
    last, mass = np.asarray(solution.particles[:, -1]), forward(nu) / forward(nu).sum()
    assert_mean(np.c_[np.abs(last), last**2, last**6], mass @ np.c_[np.abs(x), x**2, x**6])


@pytest.mark.heavy
def test_learnt_weights_single_out_the_flipped_labels():
    assert roc_auc_score(corrupted_labels.is_flipped, -corrupted_labels.learn_weights()) > 0.9


def test_the_worst_price_changes_as_its_gradient_says(float64):
    steps, price = 1e-4 * np.eye(5), sensitivity.worst_price
    differences = [(price(sensitivity.KNOWN + step) - price(sensitivity.KNOWN - step)) / 2e-4 for step in steps]
    np.testing.assert_allclose(
        jax.grad(price)(sensitivity.KNOWN), differences, atol=2e-6
    )  # twice the gap over the step
