"""A bad run never says OK, and each warning's advice is for its caller, and helps."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pdajax
import tasks
from pdajax import MFLD, PDA, ConvergenceWarning, GradientDescent, KineticLangevin, Langevin, Status
from pdajax._base.status import explain
from pdajax._driver.advice import advice_for
from support import KEY, PROBLEM, ROWS, may_end, short_run, start

TEN = KineticLangevin(num_steps=10)
CIRCLES, FRIEDMAN = 0.2552, 0.0074  # the lowest energies known


def last_energy(task, solution):
    return tasks.energy(task[0], solution)[-1]


def test_trapped_particles_are_named_and_the_advice_frees_them():
    task = tasks.circles()
    with pytest.warns(ConvergenceWarning, match=r"NOT_MIXED.*birth_death=True"):
        runs = [tasks.run(task, PDA(offset=0, sampler=TEN), 300, jax.random.key(seed), 64) for seed in range(5)]
    bad = [run for run in runs if last_energy(task, run) > 1.2 * CIRCLES]
    assert bad and all(run.status != Status.OK for run in bad)
    advised = tasks.run(task, MFLD(birth_death=True), 100, KEY, 64)
    assert advised.status == Status.OK and last_energy(task, advised) < 1.05 * CIRCLES


def test_an_unfinished_run_is_named_and_resuming_helps():
    problem, _ = task = tasks.friedman()
    with pytest.warns(ConvergenceWarning, match=r"NOT_CONVERGED.*resume\(\)"):
        early = tasks.run(task, MFLD(), 5, KEY, 64)
    later = pdajax.resume(problem, MFLD(), early.state, num_steps=300)
    assert last_energy(task, early) > 2 * FRIEDMAN and last_energy(task, later) < 1.2 * FRIEDMAN
    figures = pdajax.diagnose(problem, later)
    assert later.status == Status.OK and figures.unsettled < 0.01 * figures.scale


def cooling(t):
    return jnp.maximum(1.5 - t / 200, 1)


def test_a_run_has_not_converged_until_its_anneal_reaches_1():
    solver = MFLD(anneal=cooling)
    with pytest.warns(ConvergenceWarning, match="NOT_CONVERGED.*anneal"):
        warm = pdajax.solve(PROBLEM, solver, start(count=64), num_steps=60, key=KEY)
    assert pdajax.diagnose(PROBLEM, warm).status == Status.NOT_CONVERGED
    assert pdajax.resume(PROBLEM, solver, warm.state, num_steps=60).status == Status.OK


@pytest.mark.parametrize(
    "solver",
    [
        PDA(sampler=Langevin(step_size=1e3)),
        PDA(sampler=pdajax.MALA(step_size=1e4)),
        MFLD(sampler=Langevin(step_size=1e4)),
        GradientDescent(step_size=1e9),
    ],
)
@may_end("DIVERGED")
def test_a_huge_step_diverges_and_freezes(solver):
    with pytest.warns(ConvergenceWarning, match="DIVERGED.*smaller step_size") as caught:
        solution = short_run(solver=solver)
    assert f"step {solution.state.step + 1} " in str(caught[0].message) and caught[0].filename.endswith("support.py")
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(solution))
    again = pdajax.resume(PROBLEM, solver, solution.state, num_steps=5)
    assert again.status == Status.DIVERGED
    np.testing.assert_array_equal(again.particles, solution.particles)


@pytest.mark.parametrize("solver", [PDA(), MFLD()], ids=["PDA", "MFLD"])
def test_huge_features_point_to_scaling(solver):
    problem = replace(PROBLEM, data=(1e6 * PROBLEM.data[0], PROBLEM.data[1]))
    with pytest.warns(ConvergenceWarning, match="standardise"):
        assert np.isfinite(short_run(problem, solver).particles).all()


def test_a_loss_that_is_infinite_at_the_start_is_named():
    far = (PROBLEM.data[0] + 100, None)
    problem = replace(
        PROBLEM, neuron=lambda m, x: jnp.exp(-jnp.sum((x - m) ** 2)), loss=lambda z, _: -jnp.log(z), data=far
    )
    with pytest.warns(
        ConvergenceWarning, match="DIVERGED: the risk is inf at the starting particles.*Mixture"
    ) as caught:
        short_run(problem, GradientDescent(step_size=0.1))
    assert "step_size" not in str(caught[0].message)


@pytest.mark.parametrize(
    ("solver", "problem", "never"),
    [
        (GradientDescent(step_size=1.0), PROBLEM, ["step_size=None", "offset", "lambda2", "anneal"]),
        (MFLD(), PROBLEM, ["step_size", "offset", "anneal"]),
        (MFLD(birth_death=True), PROBLEM, ["birth_death"]),
        (PDA(), PROBLEM, ["step_size", "offset", "anneal"]),
        (pdajax.ConicDescent(), PROBLEM, ["step_size", "offset", "lambda2"]),
        (MFLD(), pdajax.Functional(energy=jnp.sum, lambda2=1), ["birth_death", "PDA", "features"]),
        (GradientDescent(step_size=1.0), pdajax.Interaction(kernel=jnp.dot, lambda2=1), ["PDA", "features"]),
        (object(), PROBLEM, ["step_size", "offset", "anneal"]),
    ],
)
def test_advice_names_only_what_the_caller_can_do(solver, problem, never):
    advice = " ".join(advice_for(solver, problem._offers).values())
    assert [word for word in never if word in advice] == []


def test_a_caller_with_other_controls_gives_its_own_advice():
    assert explain(Status.NOT_CONVERGED, 7, {Status.NOT_CONVERGED: "Raise max_iter."}).endswith(
        "7 steps. Raise max_iter."
    )


class Wrapped(NamedTuple):
    particles: Any
    dual: Any
    inner: Any


@dataclass
class UsersPDA:
    def init(self, problem, particles, *, key):
        state = PDA().init(problem, particles, key=key)
        return Wrapped(state.particles, state.dual, state)

    def step(self, problem, state):
        state, info = PDA().step(problem, state.inner)
        return Wrapped(state.particles, state.dual, state), info


@may_end("NOT_CONVERGED")
def test_a_users_solver_with_a_dual_is_judged_as_ours_is():
    solver = jax.tree_util.register_dataclass(UsersPDA)()
    for steps, expected in (1, Status.NOT_CONVERGED), (200, Status.OK):
        runs = [
            pdajax.solve(ROWS[2].task[0], one, start(count=64), num_steps=steps, key=KEY) for one in (PDA(), solver)
        ]
        assert runs[0].status == runs[1].status == expected
        ours, theirs = (pdajax.diagnose(ROWS[2].task[0], run) for run in runs)
        np.testing.assert_allclose(jax.tree.leaves(theirs), jax.tree.leaves(ours), atol=0.01 * ours.scale)


def test_diagnose_takes_a_sweep_that_was_saved(tmp_path):
    lambdas = np.float32([1e-3, 1e-1])
    runs = [short_run(replace(PROBLEM, lambda1=lambda1), MFLD()) for lambda1 in lambdas]
    sweep = jax.tree.map(lambda *leaves: np.stack(leaves), *runs)
    pdajax.save(tmp_path / "sweep.npz", sweep)
    figures = pdajax.diagnose(replace(PROBLEM, lambda1=lambdas), pdajax.load(tmp_path / "sweep.npz", like=sweep))
    np.testing.assert_array_equal(figures.status, sweep.status)
    for member, (lambda1, run) in enumerate(zip(lambdas, runs, strict=True)):
        alone = pdajax.diagnose(replace(PROBLEM, lambda1=lambda1), run)
        np.testing.assert_allclose(
            np.array(jax.tree.leaves(figures))[:, member], jax.tree.leaves(alone), atol=0.01 * alone.scale
        )
    with pytest.raises(ValueError, match="predictions' shape"):
        pdajax.diagnose(replace(PROBLEM, data=jax.tree.map(lambda rows: rows[:8], PROBLEM.data)), runs[0])
