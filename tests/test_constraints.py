"""Constraints and the last digits, against exact answers."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import pdajax
from gallery.capacity import fit, minus_information
from gallery.capacity import state as channel
from pdajax import MFLD, ConicDescent, Constraint, Status
from pdajax.domains import Box
from support import KEY, PROBLEM, assert_mean, may_end, start


def equal(function, value):
    return Constraint(function=function, lower=value, upper=value)


def first_two(theta):
    return jnp.stack([theta, theta**2])


def negative(mean):
    return -mean


def largest_exp(mean=0.3, square=0.15, most=0.9):
    constraints = [equal(first_two, jnp.array([mean, square])), Constraint(function=jnp.sin, upper=most)]
    return pdajax.Moments(features=jnp.exp, loss=negative, domain=Box(lower=0, upper=1), constraints=constraints)


def closed(problem, seed=0, count=16, gap=1e-9, num_steps=20):
    particles = pdajax.init_particles(problem, like=0.0, num_particles=count, scale=1, key=jax.random.key(seed))
    return pdajax.solve(problem, ConicDescent(), particles, num_steps=num_steps, gap=gap, key=jax.random.key(seed))


@pytest.mark.heavy
def test_the_worst_case_under_two_moments(float64):
    problem = largest_exp()
    for seed in range(10):
        solution = closed(problem, seed)
        found = pdajax.atoms(problem, solution)
        assert solution.status == Status.OK and solution.trace["gap"][-1] <= 1e-9
        np.testing.assert_allclose([found.particles, found.weights], [[3 / 14, 1], [49 / 55, 6 / 55]], atol=1e-7)


@pytest.mark.heavy
def test_multipliers_are_the_rates_at_which_the_optimum_falls(float64):
    def optimum(*ends):
        return closed(largest_exp(*ends)).trace["energy"][-1]

    figures, step = pdajax.diagnose(largest_exp(), closed(largest_exp())), 1e-4
    ends = np.array([0.3, 0.15])
    rates = [(optimum(*ends - by) - optimum(*ends + by)) / (2 * step) for by in step * np.eye(2)]
    np.testing.assert_allclose(figures.multipliers[0], rates, rtol=1e-5)
    assert figures.multipliers[1] == 0 and figures.violation < 1e-14 and figures.status == Status.OK


@pytest.mark.heavy
@may_end("NOT_CONVERGED")
def test_what_cannot_be_met_is_named(float64):
    with pytest.warns(
        pdajax.ConvergenceWarning, match=r"INFEASIBLE.*At fault: constraints\[0\] at entries \[0, 1\]\.$"
    ):
        assert closed(largest_exp(0.5, 0.2)).status == Status.INFEASIBLE
    with pytest.warns(pdajax.ConvergenceWarning, match=r"At fault: constraints\[1\]\.$|and constraints\[1\]"):
        assert closed(largest_exp(most=-0.1)).status == Status.INFEASIBLE
    assert closed(largest_exp(), num_steps=1).status == Status.NOT_CONVERGED


@pytest.mark.heavy
def test_the_bound_heeds_the_constraints():
    problem, exact = largest_exp(), -(49 * np.exp(3 / 14) + 6 * np.e) / 55
    for key in jax.random.split(KEY, 4):
        bound = pdajax.certify_energy(problem, jnp.linspace(0.5, 1, 8), key=key)
        assert bound.energy < exact - 1e-4 < bound.lower_bound <= exact + 1e-6


def test_a_flat_optimum_ends_with_its_constraint_met(float64):
    """With so high a peak the best input is nearly normal, whose capacity is Shannon's."""
    problem = channel(5.0, 3.0)
    solution = jax.jit(fit)(problem)
    assert solution.status == Status.OK and solution.weights @ solution.particles**2 <= 3 + 1e-13
    assert 0 < np.log(1 + 3) / 2 + solution.trace["energy"][-1] < 1e-3


@pytest.mark.heavy
def test_a_capacity_curve_is_one_call(float64):
    """Smith (1971). Two atoms become three at a peak of 1.66593."""
    peaks, counts = jnp.array([1, 2, 3, 1.66, 1.67]), [2, 3, 4, 2, 3]
    sweep = jax.jit(jax.vmap(lambda peak, seed: closed(channel(peak), seed), (0, None)))
    for seed in range(10):
        curve = sweep(peaks, seed)
        np.testing.assert_allclose(-curve.trace["energy"][:3, -1], [0.3368308, 0.6528688, 0.8813610], atol=1e-7)
        assert (curve.status == Status.OK).all() and curve.state.step.max() < 20
        assert [len(pdajax.atoms(channel(p), one).weights) for p, one in zip(peaks, curve, strict=True)] == counts


@pytest.mark.parametrize(
    ("problem", "options", "words"),
    [
        (channel(3.0), {}, "Rounding in float32 forbids.*enable float64"),
        (channel(6.0), {"count": 3, "gap": 1e-3}, "All 3 particles have mass"),
        (replace(channel(3.0), loss=lambda density: -minus_information(density)), {"gap": 1e-3}, "not to be convex"),
    ],
    ids=["rounding", "too few", "concave"],
)
def test_a_gap_that_stays_open_is_explained(problem, options, words):
    with pytest.warns(pdajax.ConvergenceWarning, match=words):
        assert closed(problem, num_steps=4, **options).status == Status.NOT_CONVERGED


@pytest.mark.heavy
def test_a_design_from_a_start_of_infinite_energy(float64):
    design = pdajax.Moments(
        features=lambda x: jnp.outer(x ** jnp.arange(4), x ** jnp.arange(4)),
        loss=lambda information: -jnp.linalg.slogdet(information)[1],
        domain=Box(lower=-1, upper=1),
    )
    found = pdajax.atoms(design, pdajax.solve(design, ConicDescent(), jnp.zeros(8), num_steps=10, gap=1e-9, key=KEY))
    np.testing.assert_allclose(np.sort(found.particles), [-1, -(0.2**0.5), 0.2**0.5, 1], atol=1e-7)


@pytest.mark.heavy
def test_an_optimum_where_the_loss_has_no_slope(float64):
    """To predict a parabola at a point, every run goes there, for a variance of 1. Its matrix has a rank of 1."""
    design = pdajax.Moments(
        features=lambda x: jnp.outer(x ** jnp.arange(3), x ** jnp.arange(3)),
        loss=lambda information: 0.3 ** np.arange(3) @ jnp.linalg.solve(information, 0.3 ** np.arange(3)),
        domain=Box(lower=-1, upper=1),
    )
    for seed in range(10):
        solution = closed(design, seed)
        assert solution.status == Status.OK and abs(pdajax.energy(design, solution) - 1) < 1e-8
        assert solution.weights.max() > 1 - 1e-7 and abs(solution.particles[solution.weights.argmax()] - 0.3) < 1e-7


@pytest.mark.heavy
def test_a_tail_meets_cantellis_bound(float64):
    tail = pdajax.Moments(features=lambda x: 1.0 * (x > 2), loss=negative, constraints=[equal(first_two, [0, 1])])
    for seed in range(10):
        solution = closed(tail, seed)
        assert solution.status == Status.OK and abs(solution.trace["energy"][-1] + 1 / 5) < 1e-9


def test_the_largest_entropy_of_a_given_variance_is_normal():
    limits = [equal(jnp.square, 1.0), Constraint(function=jnp.abs, upper=5.0)]
    problem = pdajax.Moments(features=jnp.zeros_like, loss=negative, lambda2=0.3, constraints=limits)
    solution = pdajax.solve(problem, MFLD(), 5 * jax.random.uniform(KEY, (2048,)), num_steps=150, key=KEY)
    assert solution.status == Status.OK
    assert_mean(solution.particles[:, None] ** np.arange(1, 5), [0, 1, 0, 3])
    error = 0.15 * (2 / 2048) ** 0.5  # of λ₂/2 over a variance that is estimated from these particles
    np.testing.assert_allclose(pdajax.diagnose(problem, solution).multipliers, [0.15, 0], atol=4 * error)
    certificate = pdajax.certify(problem, solution, key=KEY, num_steps=200)
    assert certificate.mixed and 0 <= certificate.gap < 4 * error + 4 * certificate.stderr
    assert pdajax.diagnose(problem, 1.2 * solution.particles).status == Status.NOT_CONVERGED


@pytest.mark.heavy
def test_a_network_under_a_limit_is_the_free_one_with_that_multiplier_as_its_penalty():
    def tilted(nu):
        problem = replace(PROBLEM, regularizer=lambda theta: theta @ theta + nu / 0.01 * theta[0])
        exact = pdajax.quadrature.solve(problem, like=np.zeros(2))
        return exact.points.reshape(-1, 2), exact.mass.ravel()

    points, mass = tilted(0.03)
    problem = replace(PROBLEM, constraints=[Constraint(function=lambda theta: theta[0], upper=mass @ points[:, 0])])
    solution = pdajax.solve(problem, pdajax.AugmentedPDA(), start(), num_steps=100, key=KEY)
    assert solution.status == Status.OK
    assert_mean(solution.particles**2, mass @ points**2)
    assert_mean(solution.particles, mass @ points)


@pytest.mark.heavy
def test_a_mixture_with_weights_and_a_known_mean():
    """The likelihood is that of two points, whose mean is 0."""
    rows, counts = np.array([-3.0, 3.0, 1e30]), [1, 3, 0]
    problem = pdajax.Mixture(log_likelihood=lambda m, x: -((x - m) ** 2) / 2, data=rows, sample_weight=counts)
    repeated = replace(problem, data=rows.repeat(counts), sample_weight=None)
    particles = jnp.linspace(-4, 4, 8)
    np.testing.assert_allclose(pdajax.energy(problem, particles), pdajax.energy(repeated, particles), rtol=1e-6)

    def risk(v):
        left, mass = v
        points = np.array([left, -left * mass / (1 - mass)])
        return -np.log(np.exp(-((rows[:2, None] - points) ** 2) / 2) @ [mass, 1 - mass]) @ counts[:2] / 4

    problem = replace(problem, constraints=[equal(jnp.positive, 0.0)], domain=Box(lower=-4, upper=4))
    exact = optimize.minimize(risk, [-3, 0.5], bounds=[(-4, 0), (0.1, 0.9)]).fun
    solution = pdajax.solve(problem, ConicDescent(), particles, num_steps=10, key=KEY)
    assert solution.status == Status.OK and abs(solution.trace["energy"][-1] - exact) < 1e-4


@pytest.mark.parametrize(
    ("constraints", "words"),
    [
        ([Constraint(function=jnp.sum, lower=2, upper=1)], r"constraints\[0\] has its lower above its upper"),
        ([Constraint(function=jnp.sin, upper=[1, 2, 3])], r"upper has shape \(3,\), which doesn't fit .* \(2,\)"),
        ([Constraint(function=jnp.sum)], "neither a lower nor an upper"),
        ([Constraint(function=jnp.sum, lower=np.nan)], "lower must be a number"),
        (Constraint(function=jnp.sum, lower=0), "must be a list"),
        ([jnp.sum], r"constraints\[0\] must be a pdajax.Constraint"),
    ],
)
def test_a_bad_constraint_is_named(constraints, words):
    with pytest.raises((TypeError, ValueError), match=words):
        pdajax.solve(replace(PROBLEM, constraints=constraints), MFLD(), start(count=8), num_steps=1, key=KEY)


def test_what_cannot_honour_constraints_or_a_gap_says_so():
    problem, particles = replace(PROBLEM, constraints=[equal(jnp.sum, 0)]), start(count=8)
    for call in [
        *(lambda s=s: s.init(problem, particles, key=KEY) for s in (pdajax.PDA(), pdajax.EFP())),
        lambda: pdajax.GradientDescent(step_size=1).init(problem, particles, key=KEY),
        lambda: pdajax.quadrature.solve(problem, like=particles[0]),
        lambda: pdajax.optax.init_params(problem, particles),
    ]:
        with pytest.raises(ValueError, match=r"can't honour constraints.*MFLD\(\)"):
            call()
    with pytest.raises(ValueError, match="gain or lose its constraints"):
        MFLD().step(problem, MFLD().init(PROBLEM, particles, key=KEY))
    with pytest.raises(ValueError, match="needs their multipliers"):
        pdajax.first_variation(problem, particles)
    with pytest.raises(ValueError, match=r"no gap: use ConicDescent"):
        pdajax.solve(PROBLEM, MFLD(), particles, num_steps=1, gap=1e-3, key=KEY)
