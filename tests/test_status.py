"""A bad run never says OK, and each warning's advice helps."""

import dataclasses

import jax
import numpy as np
import pytest

import pdajax
import tasks
from pdajax import MFLD, PDA, ConvergenceWarning, KineticLangevin, Langevin, Status
from support import KEY, PROBLEM, ROWS, short_run

TEN = KineticLangevin(num_steps=10)


@pytest.mark.parametrize("offset", [0, None])
@pytest.mark.parametrize(
    ("task", "bad"), [(tasks.circles(), 1.1 * 0.2552), (tasks.friedman(), 3 * 0.0074)], ids=["circles", "friedman"]
)
def test_no_bad_run_says_ok(task, bad, offset):
    runs = [tasks.run(task, PDA(offset=offset, sampler=TEN), 300, jax.random.key(seed)) for seed in range(5)]
    failed = [run for run in runs if tasks.energy(task[0], run)[-1] > bad]
    assert offset is None or failed
    assert all(run.status != Status.OK for run in failed)


def test_a_run_near_the_optimum_says_ok():
    """MFLD leaves a few particles in high wells, which a first-order bound would count for half the energy."""
    run = tasks.run(tasks.circles(), MFLD(), 100, KEY)
    assert run.status == Status.OK and tasks.energy(tasks.circles()[0], run)[-1] < 1.05 * 0.2552


def test_trapped_particles_are_named_and_the_advice_frees_them():
    problem, _ = task = tasks.circles()
    with pytest.warns(ConvergenceWarning, match=r"NOT_MIXED.*default PDA\(\)"):
        trapped = tasks.run(task, PDA(offset=0, sampler=TEN), 300, KEY)
    assert not pdajax.certify(problem, trapped, key=KEY).mixed
    assert tasks.energy(problem, tasks.run(task, PDA(), 1500, KEY))[-1] < 0.95 * tasks.energy(problem, trapped)[-1]


@pytest.mark.parametrize("solver", [PDA(), MFLD(sampler=Langevin(step_size=0.01))], ids=["PDA", "MFLD"])
def test_an_unfinished_run_is_named_and_resuming_helps(solver):
    problem = ROWS[2].task[0]
    with pytest.warns(ConvergenceWarning, match=r"NOT_CONVERGED.*resume\(\)"):
        early = short_run(problem, solver)
    later = early
    for _ in range(40):
        later = pdajax.resume(problem, solver, later.state, num_steps=5)
    assert tasks.energy(problem, later)[-1] < tasks.energy(problem, early)[-1]


@pytest.mark.parametrize(
    "solver",
    [
        PDA(sampler=Langevin(step_size=1e3)),
        PDA(sampler=pdajax.MALA(step_size=1e4)),
        MFLD(sampler=Langevin(step_size=1e4)),
        pdajax.GradientDescent(step_size=1e9),
    ],
)
def test_a_huge_step_diverges_and_freezes(solver):
    with pytest.warns(ConvergenceWarning, match="DIVERGED.*smaller step_size") as caught:
        solution = short_run(solver=solver)
    assert f"step {solution.state.step + 1} " in str(caught[0].message)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(solution))
    again = pdajax.resume(PROBLEM, solver, solution.state, num_steps=5)
    assert again.status == Status.DIVERGED
    np.testing.assert_array_equal(again.particles, solution.particles)


@pytest.mark.parametrize("solver", [PDA(), MFLD()], ids=["PDA", "MFLD"])
def test_huge_features_point_to_scaling(solver):
    problem = dataclasses.replace(PROBLEM, data=(1e6 * PROBLEM.data[0], PROBLEM.data[1]))
    with pytest.warns(ConvergenceWarning, match="standardise"):
        assert np.isfinite(short_run(problem, solver).particles).all()
