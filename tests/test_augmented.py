"""AugmentedPDA, birth–death and the tolerance."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special

import pdajax
import tasks
from pdajax import MFLD, PDA, AugmentedPDA, Status
from pdajax._objectives.prepare import objective_of, prepare
from pdajax._solvers.augmented.preconditioning import Softening, sketch
from support import ERRORS, KEY, PLANAR, PROBLEM, ROWS, assert_mean, assert_optimal, may_end, start

pytestmark = pytest.mark.usefixtures("strict")


def logits(theta, x):
    return x @ theta


def test_the_sketch_is_unbiased_and_softens_as_the_formula_says():
    weights = np.linspace(0.5, 1.5, 32)
    problem, theta = prepare(dataclasses.replace(ROWS[3].task[0], sample_weight=weights), start(count=16))
    objective, x = objective_of(jax.device_put(problem), theta), np.asarray(problem.data[0])
    z = objective.outputs(theta)
    sketches = jax.vmap(lambda key: sketch(objective, theta, z, jnp.ones((1, 2)), 8, key))(jax.random.split(KEY, 500))
    slopes = 1 - np.tanh(theta @ x.T) ** 2
    kernel = slopes.T @ slopes / 16 * (x @ x.T)
    assert_mean(np.einsum("ksi,ksj->kij", sketches[..., :4], sketches[..., :4]), kernel[:4, :4] / 32)

    y, curvature = np.asarray(sketches[0]), special.expit(z) * special.expit(-z)
    expected = np.linalg.solve(np.eye(32) + np.asarray(curvature)[:, None] * (y.T @ y) * weights[None] / 0.01, x[:, 0])
    np.testing.assert_allclose(Softening.of(objective, sketches[0], z, 0.01, 0.0)(x[:, 0]), expected, atol=1e-4)


def test_vector_outputs_reach_the_closed_form():
    """With a linear neuron the optimum is the prior, moved to the multinomial regression's weights."""
    random = np.random.default_rng(0)
    x, y = random.normal(size=(60, 2)) * [1, 5], random.integers(0, 3, 60)
    loss = pdajax.losses.softmax_cross_entropy
    problem = pdajax.Problem(neuron=logits, loss=loss, data=(x, y), lambda1=1e-2, lambda2=1e-3)

    def energy(w):
        return -special.log_softmax(x @ w.reshape(2, 3), axis=1)[np.arange(60), y].mean() + 1e-2 * w @ w

    solution = tasks.run((problem, jnp.zeros((2, 3))), AugmentedPDA(), 40, KEY)
    deviation = np.asarray(solution.particles).reshape(-1, 6) - optimize.minimize(energy, np.zeros(6)).x
    assert solution.status == Status.OK
    assert_mean(deviation, 0)
    assert_mean(deviation**2, 1e-3 / 2e-2)


def test_memory_is_linear():
    x, y, theta = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((100_000, 2), (100_000,), (4096, 2)))
    run = jax.jit(lambda problem, theta: pdajax.solve(problem, AugmentedPDA(), theta, num_steps=5, key=KEY))
    program = run.lower(dataclasses.replace(PROBLEM, data=(x, y)), theta).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**30 / 4


@pytest.mark.parametrize("row", ROWS[:3])
def test_birth_death_leaves_the_optimum_where_it_is(row):
    assert_optimal(tasks.run(row.task, MFLD(birth_death=True), 200, KEY, 1024).particles, row)


def density(mean, x):
    return jax.scipy.stats.norm.pdf(x, mean, 0.5)


def log_loss(z, _):
    return -jnp.log(z)


@pytest.mark.parametrize(("solver", "steps"), [(AugmentedPDA(), 60), (MFLD(birth_death=True), 60), (MFLD(), 60)])
@pytest.mark.heavy
@may_end("NOT_MIXED")
def test_two_distant_wells_get_their_shares(solver, steps):
    random = np.random.default_rng(0)
    samples = np.r_[random.normal(-1.5, 0.5, 60), random.normal(1.5, 0.5, 140)]
    problem = pdajax.Problem(neuron=density, loss=log_loss, data=(samples, None), lambda1=5e-4, lambda2=1e-3)
    exact = pdajax.quadrature.solve(problem, like=0.0)
    share = float(exact.mass[exact.grid > 0].sum())
    error = abs(np.mean(tasks.run((problem, 0.0), solver, steps, KEY, 1024).particles > 0) - share)
    assert (error < ERRORS * np.sqrt(share * (1 - share) / 1024)) == solver.birth_death


@pytest.mark.heavy
def test_jumps_come_to_an_end_where_no_room_can_be_made():
    """On the circles every output weight is at its bound. `certify_energy` puts the lowest energy at 0.2550."""
    problem, _ = task = tasks.circles()
    assert tasks.energy(problem, tasks.run(task, AugmentedPDA(), 60, KEY))[-10:].mean() < 1.02 * 0.2550


@pytest.mark.parametrize("task", [tasks.breast_cancer, tasks.teacher])
@pytest.mark.heavy
def test_a_tolerance_stops_near_where_five_times_the_steps_would_end(task):
    problem, _ = task = task()
    stopped = tasks.run(task, AugmentedPDA(), 200, KEY, 128, tolerance=0.01)
    steps, energies = int(stopped.state.step), tasks.energy(problem, stopped)
    assert steps < 50 and len(energies) == 200 and (energies[steps - 1 :] == energies[-1]).all()
    longer = pdajax.resume(problem, AugmentedPDA(), stopped.state, num_steps=4 * steps, tolerance=1e-12)
    assert longer.state.step == 5 * steps and stopped.status == Status.OK
    # One step's energy is a thermal draw, whose spread the longer run shows.
    late = tasks.energy(problem, longer)[-steps:]
    assert energies[-1] < 1.02 * late.mean() + ERRORS * late.std()


def test_a_tolerance_stops_each_member_of_a_sweep_where_it_would_alone():
    def run(lambda1):
        problem = dataclasses.replace(PROBLEM, lambda1=lambda1, lambda2=1e-4)
        return pdajax.solve(problem, MFLD(), start(count=64) / 5, num_steps=80, tolerance=0.02, key=KEY)

    values = np.float32([1e-1, 3e-4])
    swept = jax.jit(jax.vmap(run))(values)
    assert swept.state.step[0] < swept.state.step[1] < 80
    for member, value in enumerate(values):
        alone = run(value)
        assert alone.state.step == swept.state.step[member]
        np.testing.assert_allclose(alone.trace["risk"], swept.trace["risk"][member], rtol=1e-2)


@may_end("NOT_CONVERGED")
def test_a_tolerance_does_not_stop_a_run_that_only_crawls():
    crawling = MFLD(sampler=pdajax.Langevin(step_size=1e-5))
    assert tasks.run(PLANAR, crawling, 20, KEY, 64, tolerance=0.01).state.step == 20


def test_lead_and_rescue_decide_whatever_the_offset():
    def run(**options):
        return tasks.run(PLANAR, PDA(**options), 30, KEY, 64)

    default = run()
    offset = default.state.offset
    np.testing.assert_allclose(run(offset=offset, lead=True, rescue=True).particles, default.particles, atol=1e-4)
    plain = run(offset=offset).particles
    np.testing.assert_allclose(run(lead=False, rescue=False).particles, plain, atol=1e-4)
    assert abs(plain - default.particles).max() > 0.01
