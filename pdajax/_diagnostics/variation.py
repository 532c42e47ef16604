"""The first variation, as a function that users can call."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.tree_util import Partial

from pdajax._base.checks import as_arrays, cast
from pdajax._base.compile import compiled
from pdajax._base.trees import PyTree, flatten, working_dtype
from pdajax._diagnostics.energy import weighed
from pdajax._diagnostics.ensemble import check_one_run, needed_multipliers
from pdajax._objectives.forms import one_row, shapes
from pdajax._objectives.lagrangian import Constraints
from pdajax._objectives.prepare import composite_of, objective_of
from pdajax._objectives.statement import Statement


def first_variation(problem: Statement, particles: Any, *, weights: Any = None) -> Callable[[PyTree], Array]:
    """The function `θ ↦ V(θ)`: the rate at which the energy changes as mass is added at θ, regulariser included.
    Constraints add their functions times their multipliers.

    At the optimum, the density is proportional to `exp(−V/λ₂)`. With λ₂ = 0, `V` is level where there is mass,
    and no lower anywhere else.

    Args:
        problem: A `Problem` on finite data, a `Mixture`, `Moments` or an `Interaction`.
        particles: They stand for the distribution: bare, or in a `Solution`, a state or `optax.Params`.
        weights: Their masses, in place of their own or of `1/M` each.

    Returns:
        A function of one particle, or of many stacked on leading axes, which JAX can transform.

    Example:
        ```python
        potential = pdajax.first_variation(problem, particles)
        assert potential(particles).shape == (64,) and jax.grad(potential)(jnp.zeros(2)).shape == (2,)
        ```
    """
    check_one_run(particles, "first_variation")
    holder = particles
    problem, particles, weights = weighed(problem, holder, weights, "first_variation")
    multipliers = needed_multipliers(holder, problem, "first_variation")
    return Partial(_at, problem, particles, weights, (own_dual(particles, problem, weights), multipliers))


@compiled
def own_dual(particles: PyTree, problem: Statement, weights: Array | None) -> Array | None:
    """Where there is one, it is all that `V` needs of the particles, so it is computed once."""
    if problem._offers.own_dual:
        composite = composite_of(problem, particles)
        return composite.outer.slopes(composite.outputs(flatten(particles), weights))
    objective_of(problem, particles).first_variation(
        flatten(particles), weights
    )  # an objective that has none says so now
    return None


def _at(problem: Statement, particles: PyTree, weights: Array | None, duals: Any, theta: PyTree) -> Array:
    one, theta = one_row(particles), as_arrays("theta", theta)
    first, model = jax.tree.leaves(theta)[0], jax.tree.leaves(one)[0]
    axes = first.shape[: max(first.ndim - model.ndim, 0)]
    if shapes(theta) != jax.tree.map(lambda leaf: axes + leaf.shape, one):
        raise ValueError(f"theta must be one particle, of shape {shapes(one)}, or a stack; got {shapes(theta)}.")
    stack = jax.tree.map(lambda a, b: cast(a, working_dtype(particles)).reshape(-1, *b.shape), theta, one)
    return _values(particles, problem, weights, duals, stack).reshape(axes)


@compiled
def _values(particles: PyTree, problem: Statement, weights: Array | None, duals: Any, stack: PyTree) -> Array:
    objective: Any = objective_of(problem, particles)
    (dual, multipliers), points = duals, flatten(stack)
    potential = objective.first_variation(flatten(particles), weights) if dual is None else objective.potential(dual)
    return potential(points)[0] + (0 if multipliers is None else Constraints(objective).at(points) @ multipliers.values)
