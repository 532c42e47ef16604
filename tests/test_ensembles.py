"""The diagnostics on whatever a user holds, and sweeps as people use them."""

import pickle
from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.tree_util import Partial

import pdajax
from pdajax import MFLD, Status
from support import KEY, PROBLEM, assert_mean, may_end, short_run, start

X, Y = (jnp.asarray(rows, jnp.float32) for rows in PROBLEM.data)
START = start(count=64)
LAMBDAS = np.float32([0.01, 0.03, 0.1])


def by_hand(theta, x, gain=1.0, weights=None):
    weights = jnp.full(len(theta), 1 / len(theta)) if weights is None else weights
    return jnp.mean((gain * jnp.tanh(x @ theta.T) @ weights - Y) ** 2) / 2 + 0.01 * weights @ jnp.sum(theta**2, axis=1)


def stated(x, gain):
    return replace(PROBLEM, data=(x, Y), neuron=Partial(lambda gain, theta, x: gain * jnp.tanh(theta @ x), gain))


def test_the_energy_and_the_loss_train_the_rest_of_a_model():
    arguments, params = (START, X, jnp.float32(1.5)), pdajax.optax.init_params(PROBLEM, START)
    wanted = jax.value_and_grad(by_hand, (0, 1, 2))(*arguments)
    found = jax.value_and_grad(lambda theta, *rest: pdajax.energy(stated(*rest), theta), (0, 1, 2))(*arguments)
    chex.assert_trees_all_close(found, wanted, atol=1e-6)
    found = jax.grad(lambda *rest: pdajax.optax.loss(params, stated(*rest)), (0, 1))(*arguments[1:])
    chex.assert_trees_all_close(found, wanted[1][1:], atol=1e-6)
    assert jnp.isnan(jax.jit(pdajax.energy)(replace(PROBLEM, lambda1=-1.0), START))


def test_every_diagnostic_takes_what_is_held():
    solution = short_run()
    params, judged = pdajax.optax.Params(solution.particles, solution.state.dual), pdajax.diagnose(PROBLEM, solution)
    for holder in solution.state, params:
        chex.assert_trees_all_close(pdajax.diagnose(PROBLEM, holder), judged)
    assert judged.status == solution.status
    bound = pdajax.certify_energy(PROBLEM, params, key=KEY, num_steps=50)
    for holder in solution, solution.state, params, solution.particles:
        for value in pdajax.energy(PROBLEM, holder), solution.trace["energy"][-1], bound.energy:
            np.testing.assert_allclose(value, by_hand(solution.particles, X), rtol=1e-5)
        np.testing.assert_array_equal(pdajax.predict(PROBLEM, holder, X), solution.predict(X))
        assert np.isfinite(pdajax.first_variation(PROBLEM, holder)(X[0]))
    np.testing.assert_allclose(pdajax.energy(PROBLEM, bound), bound.best_energy, rtol=1e-5)


def test_bare_particles_are_judged_at_the_problems_temperature():
    solution = pdajax.solve(PROBLEM, MFLD(), START, num_steps=50, key=KEY)
    chex.assert_trees_all_close(pdajax.diagnose(PROBLEM, solution.particles), pdajax.diagnose(PROBLEM, solution))
    cold = jnp.tile(solution.particles.mean(axis=0), (64, 1)) + 0.01 * START
    assert solution.status == Status.OK and pdajax.diagnose(PROBLEM, cold).status == Status.NOT_CONVERGED


def test_masses_count_in_metrics():
    def metrics(particles, weights):
        return {"passed on": pdajax.energy(PROBLEM, particles), "gap": by_hand(particles, X, weights=weights)}

    solution = short_run(solver=pdajax.ConicDescent(), particles=START[:8], metrics=metrics)
    for name in "passed on", "gap":
        np.testing.assert_allclose(solution.trace[name], solution.trace["energy"], rtol=1e-5)
    np.testing.assert_array_equal(pdajax.predict(PROBLEM, solution, X), solution.predict(X))


def test_masses_count_in_the_estimates():
    """Wide draws, weighted to a standard normal, which is the optimum here."""
    problem = pdajax.Moments(features=lambda t: t, loss=lambda mean: 0 * mean.sum(), lambda1=0.5, lambda2=1.0)
    draws = 1.5 * jax.random.normal(KEY, (16, 512, 1))
    weights = jax.nn.softmax(-(draws[..., 0] ** 2) * (1 - 1 / 1.5**2) / 2)
    values = jax.vmap(lambda theta, w: pdajax.estimate_objective(problem, theta, weights=w).value)(draws, weights)
    assert_mean(values, -np.log(2 * np.pi) / 2)
    twice, doubled = jnp.concatenate([START, START[:32]]), np.r_[[2] * 32, [1] * 32] / 96
    found = pdajax.kernel_gradient_discrepancy(PROBLEM, START, weights=doubled)
    np.testing.assert_allclose(found, pdajax.kernel_gradient_discrepancy(PROBLEM, twice), rtol=1e-4)


def test_a_users_own_energy_keeps_its_name():
    assert short_run(metrics=lambda particles, weights=7.0: {"energy": weights}).trace["energy"].tolist() == [7] * 5


@pytest.mark.parametrize("kind", [MFLD, pdajax.AugmentedPDA])
@may_end("NOT_CONVERGED")
def test_annealing_sets_the_temperature(kind):
    """With no loss, the variance is the temperature over 2λ₁."""
    problem = replace(PROBLEM, loss=lambda z, y: 0 * z)
    solution = pdajax.solve(problem, kind(anneal=lambda t: 4 + 0 * t), start(), num_steps=20, key=KEY)
    np.testing.assert_allclose(solution.trace["temperature"], 0.04, rtol=1e-6)
    assert_mean(solution.particles**2, 2.0)
    assert solution.status == Status.NOT_CONVERGED


@pytest.fixture(scope="module")
def sweep():
    return jax.vmap(lambda value: short_run(replace(PROBLEM, lambda1=value), pdajax.PDA(offset=100 * value)))(LAMBDAS)


def test_a_sweep_has_members(sweep):
    assert len(sweep) == len(list(sweep)) == 3 and len(sweep[1:]) == len(sweep[LAMBDAS > 0.02]) == 2
    np.testing.assert_array_equal(sweep[jnp.argmax(LAMBDAS)].predict(X), sweep[-1].predict(X))
    np.testing.assert_array_equal(jax.jit(lambda index: sweep[index].particles)(1), sweep.particles[1])
    grid = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), sweep)
    assert grid[:, 1].status.shape == (2,) and grid[1, 2].state.step == 5 and len(grid.summary()["steps"]) == 6
    with pytest.raises(IndexError):
        sweep[3]
    with pytest.raises(TypeError, match="one run"):
        len(sweep[0])
    with pytest.raises(ValueError, match=r"solutions\[0\]"):
        pdajax.certify_energy(PROBLEM, sweep, key=KEY)


def test_a_sweep_resumes_all_together_or_one_by_one(sweep):
    swept = replace(PROBLEM, lambda1=LAMBDAS)
    more = pdajax.resume(swept, pdajax.PDA(offset=100 * LAMBDAS), sweep.state, num_steps=3)
    one = pdajax.resume(replace(PROBLEM, lambda1=LAMBDAS[2]), pdajax.PDA(offset=10.0), sweep[2].state, num_steps=3)
    np.testing.assert_allclose(more.particles[2], one.particles, atol=1e-4)
    np.testing.assert_allclose(pdajax.energy(swept, more), more.trace["energy"][:, -1], rtol=1e-5)
    with pytest.raises(ValueError, match=r"sweep's shape, \(3,\)"):
        pdajax.resume(replace(PROBLEM, lambda1=LAMBDAS[:2]), pdajax.PDA(), sweep.state, num_steps=3)


def test_a_sweep_makes_a_table_and_prints_by_name(sweep):
    table, names = pd.DataFrame(sweep.summary()), [Status(int(code)).name for code in sweep.status]
    assert table.status.tolist() == names and table.steps.tolist() == [5] * 3
    np.testing.assert_array_equal(table.energy, sweep.trace["energy"][:, -1])
    member = pickle.loads(pickle.dumps(sweep[0]))
    assert f"{member.status}" == str(sweep.status[0]) == names[0] and f"{member.status:d}" == str(int(member.status))
    assert str(member.status == member.status) == "True" and len(pd.DataFrame(member.summary())) == 1
    assert all(names[0] in repr(shown) and repr(shown).count("\n") < 8 for shown in (sweep, member))
