"""The distinct points of a distribution of a few."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import register_dataclass

from pdajax._base.compile import compiled, is_tracing
from pdajax._base.random import Purpose, key_for
from pdajax._base.trees import PyTree, flatten
from pdajax._diagnostics.energy import weighed
from pdajax._diagnostics.held import check_one_run, multipliers_of
from pdajax._objectives.lagrangian import Multipliers, lagrangian
from pdajax._objectives.prepare import objective_of
from pdajax._objectives.statement import Statement
from pdajax._solvers.solution import equal_masses
from pdajax._weighted.finish import merged
from pdajax._weighted.multipliers import stiffest
from pdajax._weighted.network import weighted


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Atoms:
    """What `atoms` returns."""

    particles: PyTree
    weights: Array


def atoms(problem: Statement, solution: Any) -> Atoms:
    """The distinct support, heaviest first. Its size varies, so this is not for `jit`.

    Massless particles are dropped. Each other one joins its nearest, if that raises the energy by no more than rounding
    and lowers it by next to nothing.

    Returns:
        `.particles` and `.weights`. `energy`, `predict` and the diagnostics take the result as it is.

    Example:
        ```python
        mixture = pdajax.Mixture(log_likelihood=lambda mean, x: -((x - mean) ** 2) / 2, data=jnp.array([-3.0, 3, 3]))
        solution = pdajax.solve(mixture, pdajax.ConicDescent(), jnp.zeros(8), num_steps=5, key=jax.random.key(0))
        assert jnp.allclose(pdajax.atoms(mixture, solution).particles, jnp.array([3, -3]), atol=1e-3)
        ```
    """
    check_one_run(solution, "atoms")
    problem, particles, weights = weighed(problem, solution, None, "atoms")
    if not (problem._offers.first_variation and problem._offers.finite):
        raise TypeError("atoms weighs particles by the exact energy, so it can't take a Functional or a Stream.")
    if is_tracing((problem, particles)):
        raise TypeError("The number of atoms varies, so call atoms outside jit and vmap, on one run.")
    problem._check_masses(particles, "atoms")
    weights = equal_masses(particles, 0) if weights is None else weights
    particles, weights = jax.device_get(_merged(particles, weights, problem, multipliers_of(solution, problem)))
    kept = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)]
    return jax.device_put(Atoms(particles=jax.tree.map(lambda leaf: leaf[kept], particles), weights=weights[kept]))


@compiled
def _merged(particles: PyTree, weights: Array, problem: Statement, own: Multipliers | None) -> tuple[PyTree, Array]:
    objective, theta = objective_of(problem, particles), flatten(particles)
    if problem.constraints:
        key = key_for(jnp.zeros(2, jnp.uint32), Purpose.VERDICT)
        objective = lagrangian(objective, stiffest(objective, theta, weights, own, key))
    # Two particles that a solver has yet to bring together hold more than rounding, but only half the digits.
    theta, weights, _ = merged(objective, weighted(objective, theta, weights), jnp.finfo(theta.dtype).eps ** 0.5)
    return objective.particles(theta), weights
