"""The whole objective, entropy included, from particles."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_dataclass

from pdajax._base.compile import compiled
from pdajax._base.trees import PyTree, flatten, length
from pdajax._diagnostics.energy import weighed
from pdajax._diagnostics.ensemble import takes_sweeps
from pdajax._diagnostics.entropy import entropy
from pdajax._objectives.objective import mean_over
from pdajax._objectives.prepare import objective_of
from pdajax._objectives.statement import Statement


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Estimate:
    """`value = risk + λ₁·regularizer + λ₂·negative_entropy`."""

    value: Array
    risk: Array
    regularizer: Array
    negative_entropy: Array


@takes_sweeps
def estimate_objective(problem: Statement, particles: Any, *, weights: Any = None) -> Estimate:
    """Estimate the objective of the distribution that the particles were drawn from.

    The entropy comes from the distance of each particle to its nearest neighbour in the domain (Kozachenko and
    Leonenko), in bounded memory and `O(M²p)` time. It can be trusted up to about ten dimensions, for particles that
    are nearly independent. Particles that coincide give an infinite `negative_entropy`.
    `particles` and `weights` are as for `energy`.

    Returns:
        `.value`, `.risk`, `.regularizer` and `.negative_entropy`.

    Example:
        ```python
        estimate = pdajax.estimate_objective(problem, particles)
        print(estimate.value, estimate.negative_entropy)
        ```
    """
    problem, particles, weights = weighed(problem, particles, weights, "estimate_objective")
    if length(particles) < 2:
        raise ValueError("An entropy estimate needs at least 2 particles.")
    return _estimate(particles, problem, weights)


@compiled
def _estimate(particles: PyTree, problem: Statement, weights: Array | None) -> Estimate:
    objective = objective_of(problem, particles)
    theta = objective.space.project(flatten(particles))
    risk, penalty = objective.measure(theta, weights)[0], mean_over(objective.penalties(theta), weights)
    negative_entropy = -entropy(theta, objective.space, weights).astype(theta.dtype)
    heat = jnp.where(problem.lambda2 > 0, problem.lambda2 * negative_entropy, 0)
    value = risk + problem.lambda1 * penalty + heat
    return Estimate(value=value, risk=risk, regularizer=penalty, negative_entropy=negative_entropy)
