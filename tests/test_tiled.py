"""The exchange method in many dimensions, on the host and traced, against optima that are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pdajax
from pdajax.domains import Sphere
from support import KEY, compilations, may_end

SIZE = 14  # dimensions: too many for Newton's method
RANDOM = np.random.default_rng(0)
X, Y = np.float32(RANDOM.normal(size=(40, SIZE))), np.float32(RANDOM.normal(size=40))
AXIS = np.eye(SIZE, dtype=np.float32)[0]


def linear(**options):
    return pdajax.Problem(neuron=jnp.dot, loss=pdajax.losses.squared, data=(X, Y), lambda1=0.05, lambda2=0, **options)


def ridge(x=X, y=Y):
    """The lowest `mean (x·θ − y)²/2 + 0.05·‖θ‖²`. No distribution does better than its own mean."""
    theta = np.linalg.solve(x.T @ x / len(x) + 0.1 * np.eye(x.shape[1]), x.T @ y / len(x))
    return np.mean((x @ theta - y) ** 2) / 2 + 0.05 * theta @ theta


def apart():
    """Each row needs an atom of its own."""
    rows = 30 * X[:5]
    return pdajax.Mixture(log_likelihood=lambda mean, x: -jnp.sum((x - mean) ** 2) / 2, data=rows), np.log(5)


def held():
    limit = pdajax.Constraint(function=lambda theta: theta[0], lower=1.0, upper=1.0)
    return linear(constraints=[limit]), ridge(X[:, 1:], Y - X[:, 0]) + 0.05


def shrunk():
    """On the sphere a mass of `‖θ‖` gives any θ, so this is `min ‖θ − 3·e‖²/2n + λ₁·‖θ‖`."""
    problem = pdajax.Problem(
        neuron=jnp.dot,
        loss=pdajax.losses.squared,
        data=(np.eye(SIZE, dtype=np.float32), 3 * AXIS),
        regularizer=lambda _: 1.0,
        domain=Sphere(),
        free_mass=True,
        lambda1=1 / SIZE,
        lambda2=0,
    )
    return problem, 0.5 / SIZE + 2 / SIZE


CASES = {"plain": lambda: (linear(), ridge()), "mixture": apart, "constraint": held, "free mass": shrunk}


def solved(problem, count=16, steps=12):
    start = np.float32(np.random.default_rng(1).normal(size=(count, SIZE)))
    return pdajax.solve(problem, pdajax.ConicDescent(), start, num_steps=steps, key=KEY)


def assert_at(solution, lowest):
    np.testing.assert_allclose(solution.trace["energy"][-1], lowest, rtol=1e-4)
    assert solution.status == pdajax.Status.OK and np.all(
        solution.trace["gap"] >= solution.trace["energy"] - lowest - 1e-5
    )


@pytest.mark.parametrize("name", CASES)
def test_the_host_keeps_float32_where_float64_is_on(name, float64):
    problem, lowest = CASES[name]()
    solution = solved(problem)
    assert_at(solution, lowest)
    assert solution.particles.dtype == solution.weights.dtype == np.float32


def test_a_trace_reaches_the_same_optimum():
    assert_at(jax.jit(solved)(linear()), ridge())


def test_more_particles_than_are_weighed_together():
    assert_at(solved(linear(), count=400), ridge())


@may_end("NOT_CONVERGED")
def test_a_changing_support_compiles_nothing():
    problem, _ = apart()
    solved(problem)
    with compilations() as seen:
        support = solved(pdajax.Mixture(log_likelihood=problem.log_likelihood, data=X[:5] / 10)).trace["support"]
    assert not seen and support[-1] < 5
