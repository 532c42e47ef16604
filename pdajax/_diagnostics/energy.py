"""The energy, the predictions and other means of whatever a user holds."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pdajax._base.checks import prepare_particles, validating
from pdajax._base.compile import compiled
from pdajax._base.trees import PyTree, flatten, length, widened, working_dtype
from pdajax._diagnostics.ensemble import ensemble_of, sweep_shape, takes_sweeps
from pdajax._objectives.forms import checked_function, one_row
from pdajax._objectives.particles import masses
from pdajax._objectives.prepare import objective_of, offers_of, prepare
from pdajax._objectives.statement import Statement
from pdajax._objectives.tiles import map_points
from pdajax._solvers.response import Response, evaluated
from pdajax._solvers.solution import Solution, predict_with


def weighed(problem: Statement, holder: Any, weights: Any, user: str) -> tuple[Statement, PyTree, Array | None]:
    """The problem, the particles and their masses, all checked."""
    particles, weights, _ = ensemble_of(holder, weights)
    problem, particles = prepare(problem, particles, constrained=True)
    if weights is not None and not problem._offers.first_variation:
        raise TypeError(f"A Functional knows nothing of masses, so {user} can't count weights: leave them out.")
    return problem, particles, masses(weights, particles)


def _response_of(holder: Any, weights: Any) -> Response | None:
    return holder._response if isinstance(holder, Solution) and weights is None else None


@takes_sweeps
def energy(problem: Statement, particles: Any, *, weights: Any = None) -> Array:
    """The risk plus `λ₁·E r(θ)`: the objective without its entropy.

    Its gradient is right in the particles, the data and the neuron's floats. So it is the loss for the rest of a model.
    A `Solution` adds the optimum's own derivative.

    Args:
        problem: Any but one on a `Stream`.
        particles: Bare particles, or a `Solution`, a state or `optax.Params`, whose masses then count.
        weights: The particles' masses, in place of their own or of `1/M` each.

    Returns:
        A number, or one for each member of a sweep. It is NaN if a traced value would have been refused.

    Example:
        ```python
        value, gradient = jax.value_and_grad(pdajax.energy, 1)(problem, particles)
        assert pdajax.energy(problem, particles - gradient) < value
        ```
    """
    response = _response_of(particles, weights)
    with validating() as is_valid:
        problem, particles, weights = weighed(problem, particles, weights, "energy")
    return evaluated(_energy, particles, weights, response, (problem, is_valid()))


@compiled
def _energy(particles: PyTree, weights: Array | None, checked: tuple[Statement, Array]) -> Array:
    problem, is_valid = checked
    # A factor, and not a `where`, so that the gradient is NaN too, and `optax.apply_if_finite` sees it.
    return objective_of(problem, particles).energy(flatten(particles), weights) * jnp.where(is_valid, 1.0, jnp.nan)


def predict(problem: Any, particles: Any, x: PyTree, weights: Any = None) -> Array:
    """The network's outputs `Σᵣ wᵣ·h(θᵣ, x)` for each row of `x`, in bounded memory; or a mixture's log density.

    A neuron may stand in for the problem. `particles` and `weights` are as for `energy`.

    Example:
        ```python
        assert pdajax.predict(problem, particles, x).shape == (32,)
        assert (pdajax.predict(problem.neuron, particles, x) == pdajax.predict(problem, particles, x)).all()
        ```
    """
    if not isinstance(problem, Statement) and (not callable(problem) or isinstance(problem, type)):
        raise TypeError(f"predict takes a Problem, a Mixture, or a neuron such as neurons.Bounded(); got {problem!r}.")
    if sweep_shape(particles):
        return jax.vmap(lambda member: predict(problem, member, x, weights))(particles)
    predictor = problem._predictor() if isinstance(problem, Statement) else problem
    given = ensemble_of(particles, weights)
    return predict_with(predictor, given.particles, x, given.weights, _response_of(particles, weights))


@takes_sweeps
def expect(problem: Statement, solution: Any, function: Callable[[PyTree], PyTree]) -> PyTree:
    """The mean of `function(θ)` over the particles, counting their masses. It carries the optimum's derivative.

    Args:
        problem: The problem that was solved.
        solution: A `Solution`. A state or bare particles give the same value, and at λ₂ > 0 a derivative of NaN.
        function: Of one particle. Returns an array, or a pytree of them.

    Example:
        ```python
        solution = pdajax.solve(problem, pdajax.MFLD(), particles, num_steps=50, key=jax.random.key(0))
        assert jnp.allclose(pdajax.expect(problem, solution, lambda theta: theta), solution.particles.mean(axis=0))
        ```
    """
    offers_of(problem)
    if not callable(function):
        raise TypeError(f"expect needs a function of one particle, got {function!r}.")
    particles, weights, _ = ensemble_of(solution)
    particles = prepare_particles(particles)
    function = checked_function("function", function, one_row(particles, working_dtype(particles)))
    return evaluated(_mean, particles, masses(weights, particles), _response_of(solution, None), function)


@compiled
def _mean(particles: PyTree, weights: Array | None, function: Any) -> PyTree:
    count, dtype = length(particles), working_dtype(particles)
    weights = jnp.full(count, 1 / count, dtype) if weights is None else weights
    values = map_points(function, widened(particles))
    return jax.tree.map(lambda leaf: jnp.tensordot(weights, leaf.astype(dtype), 1), values)
