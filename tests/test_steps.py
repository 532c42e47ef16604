"""The automatic step on problems that make a fixed rule run away or crawl. Each is run with five seeds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import minimize

import pdajax
import tasks
from pdajax import MFLD, AugmentedPDA, KineticLangevin, Langevin, Status
from support import KEY, PROBLEM, assert_mean, may_end, short_run, start

SEEDS = range(5)
RANDOM = np.random.default_rng(7)
X = np.c_[RANDOM.normal(size=(120, 2)), np.ones(120)]
Y = X @ [2, -1, 0.5] + 0.1 * RANDOM.normal(size=120)
COUNTS = RANDOM.poisson(np.exp(X @ [0.6, -0.4, 3])).astype(float)


def one_of_three(z, row):
    """Each row says which loss it has, so that all these cases share a program. A constant must change nothing."""
    y, kind = row[0], row[1]
    poisson = jnp.exp(jnp.where(kind == 2, z, 0)) - y * z
    return jnp.select([kind == 0, kind == 1], [(z - y) ** 2 / 2 + row[2], jnp.abs(z - y) + 0.6 * (z - y)], poisson)


def linear(x, y, kind, constant=0.0):
    """With a linear neuron the optimum is the prior, moved to the minimum of a convex function of its mean."""
    rows = y, np.full_like(y, kind), np.full_like(y, constant)
    problem = pdajax.Problem(neuron=jnp.dot, loss=one_of_three, data=(x, rows), lambda1=1e-2, lambda2=1e-3)
    size = np.sqrt((x**2).mean(axis=0))

    def energy(mean):
        z = x @ (mean / size)
        losses = ((z - y) ** 2 / 2 + constant, abs(z - y) + 0.6 * (z - y), np.exp(np.minimum(z, 50)) - y * z)[kind]
        return losses.mean() + 1e-2 * np.sum((mean / size) ** 2)

    lowest = minimize(energy, minimize(energy, np.zeros(3)).x, method="Nelder-Mead", options={"fatol": 1e-9}).fun
    return problem, energy(np.zeros(3)), lowest + 3 * 1e-3 / 2


def runs(problem, solver, particles, num_steps=100):
    for seed in SEEDS:
        solution = pdajax.solve(problem, solver, particles, num_steps=num_steps, key=jax.random.key(seed))
        yield solution, tasks.energy(problem, solution)


def assert_reaches(problem, solver, best):
    """To within 2% of the scale, which is four times the heating that the step rule aims to stay under."""
    for solution, energies in runs(problem, solver, start(problem, 128, jnp.zeros(3))):
        assert solution.status == Status.OK
        assert abs(energies[-20:].mean() - best) < 0.02 * pdajax.diagnose(problem, solution).scale
        yield energies


@pytest.mark.parametrize("solver", [MFLD(), AugmentedPDA()], ids=["MFLD", "AugmentedPDA"])
@pytest.mark.parametrize(("y", "kind"), [(Y, 1), (COUNTS, 2)], ids=["quantile", "poisson"])
def test_a_kinked_or_steep_loss_never_rises(y, kind, solver):
    problem, first, best = linear(X, y, kind)
    for energies in assert_reaches(problem, solver, best):
        assert energies.max() < first + 0.1 * (first - best)


@pytest.mark.parametrize(
    ("x", "constant"),
    [(X + np.array([1990, 0, 0]), 0), (X * [1, 3e4, 1], 0), (X * [500, 1, 1], 100)],
    ids=["year", "wide", "shifted"],
)
def test_a_raw_column(x, constant):
    problem, _, best = linear(x, Y, 0, constant)
    assert len(list(assert_reaches(problem, AugmentedPDA(), best))) == 5


def wave(theta, mode):
    return jnp.stack([jnp.cos(theta @ mode), jnp.sin(theta @ mode)])


def discrepancy(modes, points, lambda2):
    y = jax.vmap(lambda mode: wave(points, mode).mean(axis=1))(modes)
    return pdajax.Problem(neuron=wave, loss=pdajax.losses.squared, data=(modes, y), lambda1=0.0, lambda2=lambda2)


@pytest.mark.parametrize(("lambda2", "step"), [(0.01, 0.1), (1e-4, 0.5)], ids=["hot", "open"])
@may_end("NOT_CONVERGED")
@may_end("NOT_MIXED")
def test_unconfined_particles_neither_overheat_nor_fly_off(lambda2, step):
    """Against Langevin's small fixed step, which has no momentum to do either."""
    random = np.random.default_rng(1)
    modes = random.integers(-2, 3, (64, 2)) if lambda2 > 1e-3 else random.normal(size=(64, 2))
    problem = discrepancy(np.float32(modes), np.float32(random.uniform(-3, 3, (5, 2))), lambda2)
    particles = 2 * jax.random.normal(KEY, (64, 2))
    plain = [e[-150:].mean() for _, e in runs(problem, MFLD(sampler=Langevin(step_size=step)), particles, 300)]
    ours = [e[-150:].mean() for _, e in runs(problem, MFLD(), particles, 300)]
    assert np.mean(ours) < np.mean(plain) + 4 * np.sqrt((np.var(plain, ddof=1) + np.var(ours, ddof=1)) / 5)


def free_relu(theta, x):
    return theta[-1] * jax.nn.relu(x @ theta[:-1])


@pytest.mark.parametrize("solver", [MFLD(), AugmentedPDA()], ids=["MFLD", "AugmentedPDA"])
@pytest.mark.parametrize("lambda2", [0, 1e-6])
def test_a_curvature_that_grows_from_nothing(lambda2, solver):
    """The teacher is one neuron, which costs `2λ₁·|a|·‖b‖` to copy. No optimum costs more than that and the heat."""
    teacher = np.array([2.0, -1, 2])
    data = X, np.maximum(X @ teacher, 0)
    problem = pdajax.Problem(neuron=free_relu, loss=pdajax.losses.squared, data=data, lambda1=1e-3, lambda2=lambda2)
    for _, energies in runs(problem, solver, 0.02 * jax.random.normal(KEY, (64, 4))):
        assert energies.max() < 2 * np.mean(data[1] ** 2) / 2
        assert energies[-1] < 1.02 * (2e-3 * np.linalg.norm(teacher) + 2 * lambda2)


@may_end("DIVERGED")
def test_a_given_step_is_taken_however_bad():
    solution = short_run(solver=MFLD(sampler=KineticLangevin(step_size=30.0)))
    assert solution.trace["step_size"][0] == 30 and solution.trace["grad_evals"][0] == 10  # with no probe
    assert solution.trace["regularizer"][0] > 100 * np.mean(np.sum(start(count=64) ** 2, axis=1))


@pytest.mark.parametrize("sampler", [KineticLangevin, Langevin, pdajax.MALA])
def test_a_schedule_at_zero_moves_nothing(sampler):
    solver = pdajax.PDA(sampler=sampler(step_size=lambda t: 0.1 * (t == 3)), rescue=False)
    solution = short_run(solver=solver)
    sizes = np.r_[np.mean(np.sum(start(count=64) ** 2, axis=1)), solution.trace["regularizer"]]
    assert solution.status != Status.DIVERGED and (abs(np.diff(sizes)) > 1e-5).tolist() == [0, 0, 1, 0, 0]


def test_mala_reports_its_acceptance_rate():
    """On a standard normal it is `(2/π)·arctan(8/(2η)^(3/2))`, by the energy error of one leapfrog step."""
    flat = pdajax.Problem(neuron=jnp.multiply, loss=lambda z, y: 0 * z, data=([0.0], None), lambda1=0.5, lambda2=1.0)
    solver = pdajax.PDA(offset=1e6, sampler=pdajax.MALA(step_size=0.8))
    trace = pdajax.solve(flat, solver, jax.random.normal(KEY, (1000,)), num_steps=30, key=KEY).trace
    assert_mean(trace["acceptance"], 2 / np.pi * np.arctan(8 / 1.6**1.5))
    assert "acceptance" not in short_run(PROBLEM).trace
