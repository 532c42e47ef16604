"""Interactions, functionals, mixtures and example weights, solved and checked against exact answers."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from scipy import stats

import pdajax
from pdajax import Functional, Interaction, Mixture, Status
from support import KEY, LIKE, PROBLEM, assert_mean, may_end, start

X, Y = PROBLEM.data
COUNT = 256
LAMBDAS = {"lambda1": 0.25, "lambda2": 0.1}


def half_square(a, b):
    return jnp.sum((a - b) ** 2) / 2


def closeness(mean, x):
    return -half_square(mean, x)


OBJECTIVES = {  # the first two have the same energy
    "Interaction": Interaction(kernel=half_square, **LAMBDAS),
    "Functional": Functional(energy=lambda particles: particles.var(axis=0).sum() / 2, **LAMBDAS),
    "Mixture": Mixture(log_likelihood=closeness, data=X, **LAMBDAS),
}


def run(problem, solver=None, particles=None, num_steps=100):
    particles = start(count=COUNT) if particles is None else particles
    return pdajax.solve(problem, solver or pdajax.MFLD(), particles, num_steps=num_steps, key=KEY)


@pytest.mark.parametrize("name", ["Interaction", "Functional"])
@may_end("NOT_CONVERGED")
def test_a_quadratic_kernel_has_a_gaussian_optimum(name):
    solution = run(OBJECTIVES[name], particles=start(count=COUNT) + 5)
    assert solution.status == Status.OK
    assert_mean(solution.particles**2, 0.1 / (1 + 2 * 0.25))
    np.testing.assert_allclose(solution.trace["risk"][-1], solution.particles.var(axis=0).sum() / 2, rtol=1e-4)
    assert run(OBJECTIVES[name], particles=start(count=COUNT) + 5, num_steps=1).status == Status.NOT_CONVERGED


def test_a_mixture_reaches_the_optimum_and_predicts_its_log_density():
    solution, exact = run(OBJECTIVES["Mixture"]), pdajax.quadrature.solve(OBJECTIVES["Mixture"], like=LIKE)
    densities = np.exp(-((solution.particles[:, None] - X) ** 2).sum(axis=2) / 2)
    assert solution.status == Status.OK
    assert_mean(densities, np.exp(exact.predictions))
    np.testing.assert_allclose(solution.predict(X), np.log(densities.mean(axis=0)), atol=1e-5)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_a_saved_run_resumes_as_if_unbroken(name, tmp_path):
    first, whole = run(OBJECTIVES[name], num_steps=2), run(OBJECTIVES[name], num_steps=5)
    pdajax.save(tmp_path / "run.npz", first)
    state = pdajax.load(tmp_path / "run.npz", like=whole).state
    chex.assert_trees_all_equal(pdajax.resume(OBJECTIVES[name], pdajax.MFLD(), state, num_steps=3).state, whole.state)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_a_sharded_sweep_equals_single_runs(name):
    def at(lambda2, particles=None):
        return run(dataclasses.replace(OBJECTIVES[name], lambda2=lambda2), particles=particles, num_steps=2).particles

    sharding = NamedSharding(jax.make_mesh((4,), ("particles",)), PartitionSpec("particles"))
    swept = jax.vmap(at, (0, None))(jnp.array([0.1, 0.3]), jax.device_put(start(count=COUNT), sharding))
    assert swept.sharding.spec[1] == "particles"
    np.testing.assert_allclose(swept, [at(0.1), at(0.3)], atol=2e-3)  # a probe's secant holds half the digits


def repulsion(power, a, b):
    distance = jnp.linalg.norm(a - b)
    return -distance if power else -jnp.log(distance)


@pytest.mark.parametrize(("power", "size"), [(0, 2), (1, 1)], ids=["logarithm", "distance"])
def test_a_singular_kernel_spreads_the_particles_evenly_over_the_unit_ball(power, size):
    """In its own dimension each is Coulomb's kernel, so the charge inside a radius balances the well there."""
    problem = Interaction(kernel=lambda a, b: repulsion(power, a, b), lambda1=0.5, lambda2=1e-4)
    particles = np.random.default_rng(0).normal(size=(COUNT, size)).astype(np.float32)
    particles[1] = particles[0]
    solution = run(problem, particles=particles)
    assert solution.status == Status.OK
    assert stats.kstest(np.linalg.norm(solution.particles, axis=1) ** size, "uniform").pvalue > 1e-3


@pytest.mark.parametrize("lambda2", [0.02, 0.3, 5.0])
def test_a_hot_log_gas_on_a_line_is_not_stalled_by_near_misses(lambda2):
    """The virial theorem gives `2λ₁·E θ² = λ₂ + 1/2`. A variance 10% off costs under 1% of the heat and the pairs."""
    problem = Interaction(kernel=lambda a, b: -jnp.log(jnp.abs(a - b)).sum(), lambda1=0.5, lambda2=lambda2)
    particles = 0.2 * np.random.default_rng(0).normal(size=(COUNT, 1)).astype(np.float32)
    solution = pdajax.solve(problem, pdajax.MFLD(), particles, num_steps=150, key=jax.random.key(0))
    assert solution.status == Status.OK
    np.testing.assert_allclose(solution.trace["regularizer"][75:].mean(), lambda2 + 0.5, rtol=0.1)


def test_fifty_thousand_particles_need_far_less_memory_than_their_pairs():
    problem = Interaction(kernel=lambda a, b: repulsion(0, a, b), **LAMBDAS)
    program = jax.jit(lambda particles: run(problem, particles=particles)).lower(jnp.zeros((50_000, 3))).compile()
    assert program.memory_analysis().temp_size_in_bytes < 1e9


def gaussian(mean, x):
    return jax.scipy.stats.norm.logpdf(x, mean).sum()


@pytest.mark.parametrize("solver", [pdajax.PDA, pdajax.AugmentedPDA])
def test_a_mixture_in_200_dimensions(solver):
    """Three quarters of the rows are at one point and the rest at another. No density ever passes `exp(−180)`."""
    centres, shares = np.random.default_rng(0).normal(size=(2, 200)), np.array([0.75, 0.25])
    problem = Mixture(log_likelihood=gaussian, data=np.repeat(centres, [6, 2], axis=0), lambda1=1e-3, lambda2=1e-3)
    solution = run(problem, solver(), start(problem, 64, np.zeros(200, np.float32)), 400)
    cost, heat = (centres**2).sum(axis=1) * 1e-3 / 1.002, 200 * 1e-3 / 2  # of a particle at its best, and of its motion
    optimum = 100 * np.log(2 * np.pi) + stats.entropy(shares) + shares @ cost + heat
    excess = solution.trace["risk"][-1] + 1e-3 * solution.trace["regularizer"][-1] - optimum
    assert solution.particles.dtype == np.float32 and abs(excess) < 1  # it begins over 100 above
    assert solution.status == Status.OK and abs(excess) < heat / 2


COUNTS = np.random.default_rng(0).multinomial(32, np.arange(32) ** 3 / (np.arange(32) ** 3).sum())
WEIGHTED = dataclasses.replace(PROBLEM, sample_weight=COUNTS)
REPEATED = dataclasses.replace(PROBLEM, data=(np.repeat(X, COUNTS, axis=0), np.repeat(Y, COUNTS)))


def test_whole_weights_take_the_steps_of_repeated_rows():
    tenfold = dataclasses.replace(PROBLEM, sample_weight=10 * COUNTS)
    weighted, scaled, repeated = (run(problem, num_steps=2) for problem in (WEIGHTED, tenfold, REPEATED))
    np.testing.assert_allclose(weighted.particles, scaled.particles, atol=1e-6)
    np.testing.assert_allclose(weighted.particles, repeated.particles, atol=2e-3)
    np.testing.assert_allclose(weighted.trace["risk"], repeated.trace["risk"], rtol=2e-3)


def test_whole_weights_on_batches_reach_the_optimum_of_repeated_rows():
    solver = pdajax.PDA(batch_size=16)
    exact, particles = pdajax.quadrature.solve(REPEATED, like=LIKE), run(WEIGHTED, solver, num_steps=500).particles
    assert_mean(np.tanh(particles @ REPEATED.data[0].T), exact.predictions)


@pytest.mark.parametrize(
    ("problem", "solver", "message"),
    [
        (OBJECTIVES["Interaction"], pdajax.PDA(), "use MFLD"),
        (OBJECTIVES["Interaction"], pdajax.EFP(), "use MFLD"),
        (OBJECTIVES["Functional"], pdajax.AugmentedPDA(), "use MFLD"),
        (OBJECTIVES["Functional"], pdajax.MFLD(birth_death=True), "Functional doesn't give"),
        (OBJECTIVES["Interaction"], pdajax.MFLD(batch_size=4), "batch_size draws examples"),
        (Mixture(log_likelihood=closeness, data=X), pdajax.PDA(), "lambda1 must be finite and positive"),
        (dataclasses.replace(PROBLEM, free_mass=True), None, "ConicDescent"),
        (Interaction(kernel=jnp.subtract, lambda2=1), None, r"kernel must return a scalar, but gave shape \(2,\)"),
        (Interaction(kernel=jnp.sum, lambda2=1), None, "kernel can't take"),
        (Interaction(kernel=np.eye(2), lambda2=1), None, "kernel must be a function"),
        (Interaction(kernel=half_square, potential=jnp.sin, lambda2=1), None, "potential must return a scalar"),
        (Functional(energy=jnp.sin, lambda2=1), None, "energy must return a scalar"),
        (Mixture(log_likelihood=jnp.subtract, data=X), None, "log_likelihood must return a scalar"),
        (Mixture(log_likelihood=closeness, data=np.ones((4, 3))), None, "log_likelihood can't take"),
        (Mixture(log_likelihood=closeness, data=[[0, 1], [np.nan, 0]]), None, "data is not finite in row 1"),
        (dataclasses.replace(PROBLEM, sample_weight=COUNTS[1:]), None, "one number for each example"),
        (dataclasses.replace(PROBLEM, sample_weight=COUNTS - 1), None, "zero or more, but is -1 in row 0"),
        (dataclasses.replace(PROBLEM, sample_weight=0 * COUNTS), None, "zero for every example"),
        (half_square, None, "must be a pdajax.Problem, Mixture, Interaction or Functional"),
    ],
)
def test_errors_name_the_cause(problem, solver, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run(problem, solver)
