"""Proved bounds, against exact optima, hidden wells, and whatever any distribution reaches."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import pdajax
from gallery import capacity
from pdajax import ConicDescent, Constraint
from pdajax.domains import Box, Finite, Simplex, Sphere, Torus
from support import KEY, ROWS, may_end

WELL = 0.6180339


def same(mean):
    return mean


def dot(direction):
    return lambda theta: jnp.asarray(direction) @ theta


# Each has its lowest value, and the integral of exp(−value).
LINEAR = {
    "box": (Box(lower=-1, upper=2), 0.0, same, -1, np.e - np.exp(-2)),
    "torus": (Torus(period=2 * np.pi), 0.0, jnp.cos, -1, 2 * np.pi * special.i0(1)),
    "sphere": (Sphere(), np.ones(3), dot([2, -1, 2]), -3, 4 * np.pi * np.sinh(3) / 3),
    "simplex": (Simplex(), np.ones(3), dot([1, 0, 0]), 0, 1 / np.e),
    "finite": (
        Finite(values=[0, 1, 2]),
        0.0,
        lambda k: jnp.array([3, -1.0, 2])[k.astype(int)],
        -1,
        np.exp([-3, 1, -2]).sum(),
    ),
    "free": (None, np.zeros(2), lambda x: jnp.sum((x - 30) ** 2), 0, np.pi),
}


@pytest.mark.parametrize("name", LINEAR)
def test_each_domain_is_covered(name):
    domain, like, features, lowest, integral = LINEAR[name]
    problem, particles = pdajax.Moments(features=features, loss=same, domain=domain), np.stack([like] * 4)
    proof = pdajax.prove(problem, particles, gap=1e-6)
    assert not proof.closed and lowest - 0.02 * (proof.value - lowest) <= proof.lower_bound <= lowest
    assert features(jnp.asarray(proof.witness)) < lowest + 0.02 * (proof.value - lowest)

    proof = pdajax.prove(replace(problem, lambda2=1), particles, gap=1e-2)
    assert proof.closed and proof.lower_bound <= -np.log(integral) <= proof.value


@pytest.mark.parametrize("row", ROWS)
def test_the_papers_objective_is_bounded_from_both_sides(row):
    problem, like = row.task
    exact = pdajax.quadrature.solve(problem, like=like)
    state = replace(pdajax.PDA().init(problem, np.zeros((4, 2)), key=KEY), dual=exact.dual)
    proof = pdajax.prove(problem, state, gap=1e-3)
    assert proof.closed and proof.lower_bound <= row.objective <= proof.value
    poor = pdajax.prove(problem, state, gap=1e-3, max_boxes=200)
    assert not poor.closed and poor.lower_bound <= row.objective <= poor.value and poor.boxes <= 200


def with_a_hidden_well(theta):
    return (theta + 0.5) ** 2 - 2 * jnp.exp(-(((theta - WELL) / 1e-4) ** 2))


@may_end("NOT_CONVERGED")
def test_a_well_that_the_search_misses_is_found_and_put_back(float64):
    problem = pdajax.Moments(features=with_a_hidden_well, loss=same, domain=Box(lower=-50, upper=50))
    solution, lowest = (
        pdajax.solve(problem, ConicDescent(), jnp.zeros(4), num_steps=2, key=KEY),
        with_a_hidden_well(WELL),
    )
    assert solution.trace["energy"][-1] > lowest + 0.7  # it was missed
    proof = pdajax.prove(problem, solution, gap=1e-6)
    assert not proof.closed and proof.lower_bound < lowest and abs(proof.witness - WELL) < 1e-4

    bound = pdajax.certify_energy(problem, solution, key=KEY, num_steps=20)
    assert bound.proved and lowest - 0.02 < bound.lower_bound < lowest

    again = pdajax.solve(problem, ConicDescent(), solution.particles.at[0].set(proof.witness), num_steps=2, key=KEY)
    assert pdajax.prove(problem, again, gap=1e-6).closed


def test_a_design_takes_in_the_witness():
    def spiked(x, p):
        return p[0] * (x + 30 * jnp.exp(-(((x - WELL) / 1e-4) ** 2)))

    found = pdajax.design.optimal(spiked, parameters=[1], region=Box(lower=-3, upper=20))
    proved = found.prove()
    assert found.points == [20] and abs(proved.points - WELL) < 1e-6 and proved.efficiency_bound > 1 - 2e-6


def test_a_limit_on_power_is_heeded(float64):
    problem = capacity.state(3.0, 2.0)
    solution = capacity.fit(problem)
    proof = pdajax.prove(problem, solution, gap=1e-6)
    assert proof.closed and proof.witness is None and proof.lower_bound <= solution.trace["energy"][-1]
    too_loud = pdajax.prove(problem, np.array([-3.0, -1, 1, 3]), gap=1)
    assert not too_loud.closed and too_loud.lower_bound <= solution.trace["energy"][-1]


def neuron(theta, x):
    return jnp.tanh(theta[0] * x + theta[1])


def cauchy(theta, x):
    return theta[1] - jnp.log1p((jnp.exp(theta[1]) * (x - theta[0])) ** 2)


@pytest.mark.parametrize("kind", ["network", "mixture"])
def test_nothing_that_a_solver_finds_is_below_a_bound(kind):
    for seed in range(4):
        x, y, first = np.random.default_rng(seed).normal(size=(3, 12))
        problem = (
            pdajax.Problem(neuron=neuron, loss=pdajax.losses.squared, data=(x, y), lambda1=0.01, lambda2=0)
            if kind == "network"
            else pdajax.Mixture(
                log_likelihood=cauchy, data=3 * x, sample_weight=y**2, domain=Box(lower=-9, upper=[9, 1])
            )
        )
        best = pdajax.solve(problem, ConicDescent(), np.resize(first, (16, 2)), num_steps=12, key=KEY)
        lowest = pdajax.prove(problem, best, gap=1e-3)
        assert lowest.closed
        for holder, budget in (best, 1), (best, 100), (np.resize(first, (16, 2)), 3000):
            assert pdajax.prove(problem, holder, gap=1e-9, max_boxes=budget).lower_bound <= lowest.value


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"features": lambda x: jnp.sort(x)[0]}, NotImplementedError, "primitive `sort`"),
        ({"constraints": [Constraint(function=jnp.argmax, upper=1)]}, NotImplementedError, "primitive `argmax`"),
        ({"domain": Box(lower=1, upper=0)}, ValueError, "lower must be below"),
    ],
)
def test_errors_name_the_cause(change, error, message):
    problem = replace(pdajax.Moments(features=jnp.sum, loss=same, domain=Box(lower=0, upper=1)), **change)
    with pytest.raises(error, match=message):
        pdajax.prove(problem, np.zeros((4, 2)), gap=1e-3)


def test_a_concave_loss_and_a_trace_get_no_proof():
    problem = pdajax.Moments(features=same, loss=lambda mean: -(mean**2), domain=Box(lower=-1, upper=2))
    with pytest.warns(pdajax.ConvergenceWarning, match="not to be convex"):
        assert pdajax.prove(problem, -np.ones(4), gap=1e-3).lower_bound == -np.inf
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda particles: pdajax.prove(problem, particles, gap=1e-3))(np.ones(4))
