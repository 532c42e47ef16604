"""`AugmentedPDA` on many examples: the warm-up on batches, and the Langevin moves that it hands over to."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pdajax
import tasks
from pdajax import AugmentedPDA, Status
from pdajax._objectives.prepare import objective_of, prepare
from pdajax._objectives.rows import rows_in_turn
from pdajax._solvers.augmented.whitening import times, whitening
from support import KEY, assert_mean, may_end, start

FEW = tasks.planar(lambda2=2e-3)[0]
X, Y = (jnp.asarray(rows, jnp.float32) for rows in FEW.data)
MANY = replace(FEW, data=(X.repeat(160, axis=0), Y.repeat(160)))  # the same objective, on 5,120 sorted rows


def some_rows(key, size):
    rows = jax.random.randint(key, (size,), 0, len(Y))
    return X[rows], Y[rows]


STREAM = replace(FEW, data=pdajax.Stream(sample=some_rows, batch_size=32))


@pytest.mark.parametrize("n", [5000, 2**13, 999_999_937])
def test_a_cycle_of_batches_meets_each_row_once(n):
    first = 2**31 - 2000  # where a product of 32 bits would overflow
    rows = np.ravel(jax.vmap(lambda k: rows_in_turn(KEY, n, 8, k))(first + jnp.arange(1024)))[:n]
    assert len(set(rows.tolist())) == len(rows) and rows.min() >= 0 and rows.max() < n
    assert len(set((np.diff(np.int64(rows)) % n).tolist())) == 1


@pytest.mark.parametrize(
    ("problem", "batch_size", "steps"),
    [(MANY, None, 50), (FEW, 8, 300), (STREAM, None, 300)],
    ids=["own", "given", "stream"],
)
@pytest.mark.heavy
def test_it_ends_at_the_optimum_with_its_heat(problem, batch_size, steps):
    solver, exact = AugmentedPDA(batch_size=batch_size), pdajax.quadrature.solve(FEW, like=X[0])
    state = solver.init(problem, start(FEW, 512), key=KEY)
    solution = pdajax.resume(problem, solver, state, num_steps=steps)
    assert state.is_warming_up and not solution.state.is_warming_up and solution.status == Status.OK
    points, mass = exact.points.reshape(-1, 2), exact.mass.ravel()
    assert_mean(solution.particles, mass @ points)
    assert_mean((solution.particles - mass @ points) ** 2, mass @ (points - mass @ points) ** 2)


@may_end("NOT_CONVERGED")
def test_it_resumes_exactly_on_both_sides_of_the_handover(tmp_path):
    problem, solver = replace(MANY, lambda2=1e-7), AugmentedPDA()
    whole = pdajax.solve(problem, solver, start(FEW, 32), num_steps=44, key=KEY)
    part = pdajax.solve(problem, solver, start(FEW, 32), num_steps=1, key=KEY)
    assert part.state.is_warming_up and not whole.state.is_warming_up
    for _ in range(43):
        pdajax.save(tmp_path / "run.npz", part)
        part = pdajax.resume(problem, solver, pdajax.load(tmp_path / "run.npz", like=part).state, num_steps=1)
    np.testing.assert_array_equal(part.particles, whole.particles)
    assert np.diff(np.log(whole.trace["energy"])).max() < 0.03  # a swing is undone


def ridge(x, y, lambda1):
    """A linear neuron's problem, its lowest energy, and the energy of any particles."""
    problem = pdajax.Problem(neuron=jnp.dot, loss=pdajax.losses.squared, data=(x, y), lambda1=lambda1, lambda2=0.0)

    def energy(particles):
        particles = np.float64(particles)
        return np.mean((x @ particles.mean(axis=0) - y) ** 2) / 2 + lambda1 * np.mean(particles**2) * x.shape[1]

    mean = np.linalg.solve(x.T @ x / len(y) + 2 * lambda1 * np.eye(x.shape[1]), x.T @ y / len(y))
    return problem, energy(mean[None]), energy


@pytest.mark.parametrize("units", [1, 1e-4, 1e4, [1, 1, 3e3, 1]], ids=["plain", "small", "large", "one raw"])
@pytest.mark.heavy
def test_a_tolerance_stops_it_near_the_closed_form_in_a_few_passes_whatever_the_units(units):
    random = np.random.default_rng(0)
    x = random.normal(size=(200_000, 4))
    y = x @ [1, -1, 0.5, 2] + 0.3 * random.normal(size=len(x))
    problem, lowest, energy = ridge(x * units, y, 1e-5 * np.min(units) ** 2)
    particles = np.float32(0.1 * random.normal(size=(16, 4)) / np.min(units))
    solution = pdajax.solve(problem, AugmentedPDA(), particles, num_steps=200, tolerance=0.01, key=KEY)
    assert solution.status == Status.OK and energy(solution.particles) < 1.01 * lowest
    assert solution.trace["grad_evals"][-1] < 10


@pytest.mark.parametrize("count", [5, 64, 128])
def test_the_whitening_is_the_inverse_root_of_the_covariance(count):
    """For a linear neuron every particle has one gradient, so the covariance has the single direction (1, …, 1)."""
    x = np.float32(np.random.default_rng(0).normal(size=(512, 3)))
    problem, particles = jax.device_put(prepare(ridge(x, x[:, 0], 0.0)[0], np.zeros((count, 3), np.float32)))
    whiten, unwhiten = whitening(objective_of(problem, particles), particles, jnp.ones(3), 10.0, 0.0)
    ones, other = np.ones((count, 1), np.float32), np.zeros((count, 1), np.float32)
    other[:2, 0] = 1, -1
    np.testing.assert_allclose(times(whiten, ones), ones, rtol=1e-2)
    np.testing.assert_allclose(times(whiten, other), (1 + min(count, 64) * 100 / 1.1) ** 0.5 * other, atol=0.2)
    np.testing.assert_allclose(times(unwhiten, times(whiten, other)), other, atol=1e-3)


def test_a_sweep_hands_each_member_over_at_its_own_time():
    def run(lambda2):
        return pdajax.solve(replace(MANY, lambda2=lambda2), AugmentedPDA(), start(FEW, 32), num_steps=2, key=KEY)

    values = np.float32([1e-9, 0.1])
    swept = jax.jit(jax.vmap(run))(values)
    assert swept.state.is_warming_up.tolist() == [True, False]
    for member, value in enumerate(values):
        np.testing.assert_allclose(swept.trace["risk"][member], run(value).trace["risk"], rtol=1e-2)


def test_it_keeps_to_a_domain_and_heeds_sample_weights():
    """Only the rows whose target is the first input count, so the best direction is the first axis."""
    x = np.random.default_rng(0).normal(size=(6000, 3))
    counts = np.arange(len(x)) % 2
    problem = replace(ridge(x, np.where(counts, 2 * x[:, 0], -5 * x[:, 1]), 0.0)[0], sample_weight=counts)
    problem = replace(problem, domain=pdajax.domains.Sphere())
    solution = pdajax.solve(problem, AugmentedPDA(), start(problem, 32, jnp.zeros(3)), num_steps=10, key=KEY)
    np.testing.assert_allclose(np.linalg.norm(solution.particles, axis=1), 1, atol=1e-5)
    assert solution.particles[:, 0].min() > 0.99


def negative_log(z, y):
    return z - y * jnp.log(z)


@pytest.mark.heavy
def test_a_step_that_leaves_the_domain_of_the_loss_is_undone():
    """A Poisson rate, whose best value is the sum of the counts over the sum of the exposures."""
    random = np.random.default_rng(0)
    x = random.uniform(1, 2, (5000, 1))
    y = 1e-3 * x[:, 0] * random.uniform(0.5, 1.5, len(x))
    problem = pdajax.Problem(neuron=jnp.dot, loss=negative_log, data=(x, y), lambda1=0.0, lambda2=0.0)
    solution = pdajax.solve(problem, AugmentedPDA(), np.ones((16, 1), np.float32), num_steps=100, key=KEY)
    assert solution.trace["risk"][0] > 1 and solution.status == Status.OK
    np.testing.assert_allclose(solution.particles.mean(), y.sum() / x.sum(), rtol=0.05)


def noisy_line(key, size):
    normal = jax.random.normal(key, (size, 3))
    return normal[:, 1:], normal @ jnp.array([1.0, 2.0, -1.0])


@pytest.mark.heavy
def test_a_tolerance_stops_it_on_a_stream():
    """The energy is `(1 + ‖E θ − (2, −1)‖²)/2`."""
    stream = pdajax.Stream(sample=noisy_line, batch_size=64)
    problem = pdajax.Problem(neuron=jnp.dot, loss=pdajax.losses.squared, data=stream, lambda1=0.0, lambda2=0.0)
    solution = pdajax.solve(problem, AugmentedPDA(), start(FEW, 16), num_steps=200, tolerance=0.01, key=KEY)
    assert solution.status == Status.OK and solution.state.step < 50
    assert np.sum((np.mean(solution.particles, axis=0) - np.array([2, -1])) ** 2) < 0.01


@may_end("NOT_CONVERGED")
def test_a_run_that_ends_in_its_warm_up_traces_no_langevin_move(monkeypatch):
    monkeypatch.setattr(pdajax.KineticLangevin, "_update", None)
    solution = pdajax.solve(replace(MANY, lambda2=1e-7), AugmentedPDA(), start(FEW, 24), num_steps=2, key=KEY)
    assert solution.state.is_warming_up and solution.trace["energy"][1] < solution.trace["energy"][0]


def bump(theta, x):
    return x * jnp.exp(-((theta - 5) ** 2))


@pytest.mark.parametrize("birth_death", [True, False])
def test_its_jumps_each_lower_the_energy_and_end_for_good_with_one_that_does_not(birth_death):
    """The best share of the particles on the bump is 1/4. No force takes one there from 0."""
    x = np.resize(np.float32([-1, 1]), 6000)
    problem = pdajax.Problem(neuron=bump, loss=pdajax.losses.squared, data=(x, x / 4), lambda1=1e-4, lambda2=0.0)
    solver, first = AugmentedPDA(birth_death=birth_death), 5 * (np.arange(64) < 6) + 0.01 * np.sin(np.arange(64))
    states = [solver.init(problem, np.float32(first), key=KEY)]
    for _ in range(24):
        states.append(solver.step(problem, states[-1])[0])
    arrivals = np.diff([np.sum(state.particles > 2.5) for state in states])
    falls = -np.diff([pdajax.energy(problem, state.particles) for state in states])
    goes_on = np.array([state.record.acceptance > 0 for state in states[1:]])
    assert states[-1].is_warming_up and arrivals.any() == birth_death and goes_on[-1] != birth_death
    assert np.all(falls[arrivals != 0] > 0) and not arrivals[~goes_on].any()
