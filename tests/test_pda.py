"""PDA against the published update, quadrature and scikit-learn."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.linear_model import LogisticRegression, Ridge

import pdajax
import tasks
from pdajax import PDA
from support import KEY, PLANAR, PROBLEM, ROWS, assert_mean, assert_optimal, may_end, published_pda, start

pytestmark = pytest.mark.usefixtures("strict")
LINEAR = pdajax.neurons.Simple(activation=lambda a: a)


def ridge(lambda1=0.05, lambda2=0.01):
    data = tuple(map(tasks.standardised, load_diabetes(return_X_y=True)))
    return pdajax.Problem(
        neuron=LINEAR, loss=pdajax.losses.squared, data=data, lambda1=lambda1, lambda2=lambda2
    ), jnp.zeros(10)


def assert_gaussian(problem, solution, mean):
    """With a linear neuron, the optimum is the prior, moved."""
    variance, deviation = problem.lambda2 / (2 * problem.lambda1), np.asarray(solution.particles) - mean
    assert solution.status == pdajax.Status.OK
    assert_mean(solution.particles, mean)
    assert_mean(deviation[:, :, None] * deviation[:, None, :], variance * np.eye(len(mean)))


def test_is_the_published_update():
    solver = pdajax.PDA(offset=0, sampler=pdajax.Langevin(step_size=0.02, num_steps=3))
    solution = pdajax.solve(PROBLEM, solver, start(count=64), num_steps=5, key=KEY)
    np.testing.assert_allclose(solution.particles, published_pda(PROBLEM, start(count=64), 0.02, 3, 5, KEY), atol=1e-4)
    assert solution.trace["grad_evals"].tolist() == [3, 6, 9, 12, 15]
    theta = np.asarray(solution.particles)
    slope = np.tanh(theta @ PROBLEM.data[0].T).mean(axis=0) - PROBLEM.data[1]
    np.testing.assert_allclose(solution.trace["risk"][-1], np.mean(slope**2) / 2, rtol=1e-4)
    np.testing.assert_allclose(
        solution.trace["residual"][-1], np.mean((slope - np.asarray(solution.state.dual)) ** 2) / 2, rtol=1e-4
    )
    np.testing.assert_allclose(solution.trace["regularizer"][-1], (theta**2).sum(axis=1).mean(), rtol=1e-5)


@pytest.mark.parametrize("solver", [pdajax.PDA, pdajax.MFLD, pdajax.AugmentedPDA])
@pytest.mark.parametrize("row", ROWS)
def test_untuned_reaches_the_reference(row, solver):
    solution = tasks.run(row.task, solver(), 2000 // solver().sampler.num_steps, KEY, 1024)
    assert solution.status == pdajax.Status.OK
    assert_optimal(solution.particles, row)


@pytest.mark.parametrize(("sampler", "inflation"), [(pdajax.Langevin(), 0.05), (pdajax.MALA(), 0)])
def test_other_samplers_reach_it(sampler, inflation):
    solution = tasks.run(PLANAR, pdajax.PDA(sampler=sampler), 300, KEY, 1024)
    assert solution.status == pdajax.Status.OK
    assert_optimal(solution.particles, inflation=inflation)


@pytest.mark.parametrize(("lambda1", "lambda2"), [(0.05, 0.01), (5e-3, 1e-3)])
@pytest.mark.heavy
def test_ridge(lambda1, lambda2):
    problem, _ = task = ridge(lambda1, lambda2)
    solution, (x, y) = tasks.run(task, pdajax.PDA(), 4000, KEY), problem.data
    assert_gaussian(problem, solution, Ridge(2 * len(y) * lambda1, fit_intercept=False).fit(x, y).coef_)
    assert solution.trace["risk"].max() < 0.5  # that of predicting 0: it never overshoots
    kappa = np.linalg.eigvalsh(x.T @ x / len(y))[-1] / (2 * lambda1)
    np.testing.assert_allclose(solution.state.offset, kappa, rtol=4 * (2 / 512) ** 0.5)  # a variance, from 512 draws


@pytest.mark.heavy
def test_ridge_overflows_with_no_offset_and_the_advice_cures_it():
    sampler = pdajax.KineticLangevin()
    with pytest.warns(pdajax.ConvergenceWarning, match="DIVERGED.*offset=None"):
        failed = tasks.run(ridge(), pdajax.PDA(offset=0, sampler=sampler), 800, KEY)
    cured = tasks.run(ridge(), pdajax.PDA(offset=None, sampler=sampler), 800, KEY)
    assert cured.status == pdajax.Status.OK
    assert tasks.energy(ridge()[0], cured)[-1] < 0.31 < tasks.energy(ridge()[0], failed)[-1]


def test_logistic_regression():
    x, y = load_breast_cancer(return_X_y=True)
    x, y = tasks.standardised(x[:, :5]), 2 * y - 1
    problem = dataclasses.replace(ridge()[0], loss=pdajax.losses.logistic, data=(x, y))
    reference = LogisticRegression(C=1 / (2 * len(y) * problem.lambda1), fit_intercept=False, tol=1e-8).fit(x, y)
    assert_gaussian(problem, tasks.run((problem, jnp.zeros(5)), pdajax.PDA(), 800, KEY), reference.coef_[0])


@pytest.mark.heavy
def test_frees_trapped_particles():
    """With no such move it stalls 8% above the lowest energy, 0.2552."""
    solution = tasks.run(tasks.circles(), pdajax.PDA(), 1500, KEY)
    assert solution.status == pdajax.Status.OK
    assert tasks.energy(tasks.circles()[0], solution)[-1] < 1.02 * 0.2552


@pytest.mark.heavy
@may_end("NOT_CONVERGED")
def test_leading_the_dual_damps_the_noise():
    """An explicit offset turns the lead off. Neighbouring steps are alike, so compare means of long stretches."""
    led = tasks.run(tasks.friedman(), pdajax.PDA(), 1500, KEY, 128)
    sampler = pdajax.KineticLangevin(num_steps=2, friction=10 * 20**0.5)  # the default's
    plain = tasks.run(tasks.friedman(), pdajax.PDA(offset=led.state.offset, sampler=sampler), 1500, KEY, 128)
    gains = (plain.trace["residual"] - led.trace["residual"])[500:].reshape(10, -1).mean(axis=1)
    assert gains.mean() > 4 * gains.std(ddof=1) / 10**0.5


@may_end("NOT_CONVERGED")
def test_schedules_count_from_one_without_the_offset():
    sampler = pdajax.Langevin(step_size=lambda t: 0.01 / t, num_steps=2)
    trace = tasks.run(PLANAR, pdajax.PDA(offset=50, sampler=sampler, repeats=lambda t: t**2), 3, KEY, 8).trace
    np.testing.assert_allclose(trace["step_size"], [0.01, 0.005, 0.01 / 3], rtol=1e-6)
    assert trace["grad_evals"].tolist() == [2, 10, 28]


@pytest.mark.parametrize("solver", [pdajax.PDA(batch_size=8, inner_batch_size=8), pdajax.MFLD(batch_size=8)])
def test_a_batched_step_never_meets_every_example(solver):
    problem = dataclasses.replace(PROBLEM, data=(jnp.ones((7003, 2)), jnp.ones(7003)))
    program = str(jax.make_jaxpr(lambda p: pdajax.solve(p, solver, start(count=37), num_steps=3, key=KEY))(problem))
    assert "[37,8" in program
    assert "37,7003" not in program and "7003,37" not in program


def poisson(z, y):
    return jnp.exp(z) - y * z


def test_the_offset_allows_for_a_loss_that_is_stiffer_at_its_floor():
    random = np.random.default_rng(0)
    x = np.column_stack([np.ones(64), 0.5 * random.normal(size=64)])
    y = random.poisson(np.exp(x @ [3, 0.4]))
    problem = pdajax.Problem(neuron=jnp.dot, loss=poisson, data=(x, y), lambda1=1e-2, lambda2=1e-4)
    best = optimize.root(lambda mean: x.T @ (np.exp(x @ mean) - y) / 64 + 2e-2 * mean, [3, 0.4]).x
    solution = pdajax.solve(problem, PDA(), start(problem, 256), num_steps=3000, key=KEY)
    assert solution.status == pdajax.Status.OK
    assert_mean(solution.particles, best)
