"""The contract of every solver: it reaches the optimum, and works under vmap, resume and sharding."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import pdajax
from grids import square
from pdajax import EFP, MFLD, PDA, AugmentedPDA, GradientDescent, KineticLangevin, Langevin, Status
from released import STREAM
from support import KEY, PROBLEM, ROWS, assert_mean, assert_optimal, assert_stationary, short_run, start

pytestmark = pytest.mark.usefixtures("strict")


STEPS, COUNT = 100, 256
CASES = {
    "PDA": (PROBLEM, PDA()),
    "restart": (PROBLEM, PDA(restart=True, sampler=KineticLangevin(num_steps=20), repeats=lambda t: 1 + t // 50)),
    "batch": (PROBLEM, PDA(batch_size=8)),
    "both batches": (PROBLEM, PDA(batch_size=8, inner_batch_size=8, sampler=KineticLangevin())),
    "stream": (STREAM, PDA(history=2 * STEPS)),
    "augmented": (PROBLEM, AugmentedPDA()),
    "EFP": (PROBLEM, EFP()),
    "MFLD, annealed batches": (PROBLEM, MFLD(sampler=Langevin(), batch_size=16, anneal=lambda t: 1 + 5 * 0.9**t)),
    "MFLD stream": (STREAM, MFLD()),
    "conic": (PROBLEM, pdajax.ConicDescent()),
    "gradient descent": (PROBLEM, GradientDescent(step_size=2.0)),
}


def assert_best_network(theta, weights):
    """No point of a fine grid has a first variation below the network's own mean."""
    (x, y), points = PROBLEM.data, np.concatenate([theta, square(3, 201)])
    h = np.tanh(points @ x.T)
    v = h @ (weights @ h[: len(theta)] - y) / len(y) + PROBLEM.lambda1 * np.sum(points**2, axis=1)
    assert weights @ v[: len(theta)] - v.min() < 1e-5


@pytest.mark.parametrize("name", CASES)
def test_contract(name, tmp_path):
    """A run that is sharded, stopped, saved and resumed equals the first member of an unbroken sweep."""
    (problem, solver), is_conic = CASES[name], name == "conic"
    particles, steps = start(count=16 if is_conic else COUNT), 4 if is_conic else STEPS
    sweep = jax.vmap(lambda key: pdajax.solve(problem, solver, particles, num_steps=2 * steps, key=key))
    keys = jax.random.split(KEY, 2)
    whole = sweep(keys)
    assert whole.status.tolist() == [Status.OK] * 2
    for member, weights in zip(whole.particles, whole.weights, strict=True):
        if is_conic:
            assert_best_network(member, weights)
        else:
            assert_stationary(member) if name == "gradient descent" else assert_optimal(member)

    sharding = NamedSharding(jax.make_mesh((2,), ("i",)), PartitionSpec("i"))
    half = pdajax.solve(problem, solver, jax.device_put(particles, sharding), num_steps=steps, key=keys[0])
    pdajax.save(tmp_path / "state.npz", half.state)
    rest = pdajax.resume(problem, solver, pdajax.load(tmp_path / "state.npz", like=half.state), num_steps=steps)
    assert rest.particles.sharding.is_equivalent_to(sharding, 2)
    for entry in "risk", "regularizer", "grad_evals":
        joined = np.concatenate([half.trace[entry], rest.trace[entry]])
        if not is_conic:  # whose descents each end when rounding hides their gains
            np.testing.assert_allclose(joined[:5], whole.trace[entry][0, :5], rtol=1e-4)
        if not is_conic or entry != "grad_evals":
            np.testing.assert_allclose(joined, whole.trace[entry][0], rtol=0.02)  # rounding grows over a long run


@pytest.mark.parametrize("solver", [EFP(step_size=0.05), AugmentedPDA(batch_size=8)], ids=["EFP", "AugmentedPDA"])
def test_other_options_reach_the_optimum(solver):
    assert_optimal(pdajax.solve(PROBLEM, solver, start(count=COUNT), num_steps=3 * STEPS, key=KEY).particles)


@pytest.mark.heavy
def test_a_full_history_stops_the_run():
    def run(history):
        solution = pdajax.solve(STREAM, PDA(history=history), start(count=COUNT), num_steps=STEPS, key=KEY)
        risk = np.mean((solution.predict(PROBLEM.data[0]) - PROBLEM.data[1]) ** 2) / 2
        return solution, risk + PROBLEM.lambda1 * solution.trace["regularizer"][-1]

    with pytest.warns(pdajax.ConvergenceWarning, match="HISTORY_FULL.*3 batches.*history at least num_steps"):
        full, stopped = run(3)
    assert full.status == Status.HISTORY_FULL and full.state.step == 3
    assert full.trace["risk"][2] == full.trace["risk"][-1]
    advised, finished = run(STEPS)
    assert advised.state.step == STEPS and advised.status == Status.OK and finished < stopped


@pytest.mark.heavy
def test_a_subsampled_gradient_gets_a_smaller_step():
    """At the full-batch step, subsamples of 8 leave E‖θ‖² 7% high, which 8,192 particles would show."""
    solver = PDA(inner_batch_size=8, sampler=KineticLangevin())
    solution = pdajax.solve(PROBLEM, solver, start(count=8192), num_steps=150, key=KEY)
    assert_mean(jnp.sum(solution.particles**2, axis=1), ROWS[0].regularizer)


def test_gradient_descent_follows_the_ordinary_gradient():
    theta, (x, y) = np.asarray(start(count=64), float), PROBLEM.data
    for _ in range(5):
        h = np.tanh(theta @ x.T)
        theta = theta - 0.5 * (((1 - h**2) * (h.mean(axis=0) - y)) @ x / 32 + 0.02 * theta)
    np.testing.assert_allclose(short_run(solver=GradientDescent(step_size=0.5)).particles, theta, atol=1e-5)


def test_a_step_by_hand_is_a_step_of_solve():
    state = PDA().init(PROBLEM, start(count=64), key=KEY)
    for _ in range(5):
        state, info = PDA().step(PROBLEM, state)
    solution = short_run()
    chex.assert_trees_all_equal_shapes_and_dtypes(state, solution.state)
    chex.assert_trees_all_close(info, {name: solution.trace[name][-1] for name in info}, rtol=1e-4)


def test_mfld_takes_lambdas_of_zero():
    problem = dataclasses.replace(PROBLEM, lambda1=0, lambda2=0)
    risk = short_run(problem, MFLD()).trace["risk"]
    assert risk[-1] < 0.1 * np.mean(PROBLEM.data[1] ** 2) / 2
