"""The energy and the predictions of whatever a user holds."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from pdajax._base.checks import validating
from pdajax._base.compile import compiled
from pdajax._base.trees import PyTree, flatten
from pdajax._diagnostics.ensemble import ensemble_of, takes_sweeps
from pdajax._objectives.particles import masses, predict_with
from pdajax._objectives.prepare import objective_of, offers_of, prepare
from pdajax._objectives.statement import Statement


def weighed(problem: Statement, holder: Any, weights: Any, user: str) -> tuple[Statement, PyTree, Array | None]:
    """The problem, the particles and their masses, all checked."""
    particles, weights, _ = ensemble_of(holder, weights)
    problem, particles = prepare(problem, particles, constrained=True)
    if weights is not None and not problem._offers.first_variation:
        raise TypeError(f"A Functional knows nothing of masses, so {user} can't count weights: leave them out.")
    return problem, particles, masses(weights, particles)


@takes_sweeps
def energy(problem: Statement, particles: Any, *, weights: Any = None) -> Array:
    """The risk plus `λ₁·E r(θ)`: the objective without its entropy.

    Its gradient is right in the particles, the data and the neuron's floats. So it is the loss for the rest of a model.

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
    with validating() as is_valid:
        problem, particles, weights = weighed(problem, particles, weights, "energy")
    return _energy(particles, problem, weights, is_valid())


@compiled
def _energy(particles: PyTree, problem: Statement, weights: Array | None, is_valid: Array) -> Array:
    # A factor, and not a `where`, so that the gradient is NaN too, and `optax.apply_if_finite` sees it.
    return objective_of(problem, particles).energy(flatten(particles), weights) * jnp.where(is_valid, 1.0, jnp.nan)


@takes_sweeps
def predict(problem: Statement, particles: Any, x: PyTree, weights: Any = None) -> Array:
    """The network's outputs `Σᵣ wᵣ·h(θᵣ, x)` for each row of `x`, in bounded memory; or a mixture's log density.

    `particles` and `weights` are as for `energy`.

    Example:
        ```python
        assert pdajax.predict(problem, particles, x).shape == (32,)
        ```
    """
    offers_of(problem)
    particles, weights, _ = ensemble_of(particles, weights)
    return predict_with(problem._predictor(), particles, x, weights)
