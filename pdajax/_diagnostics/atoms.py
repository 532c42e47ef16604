"""The distinct points of a distribution of a few."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.tree_util import register_dataclass

from pdajax._base.compile import compiled, is_tracing
from pdajax._base.trees import PyTree, length, unflatten, working_dtype
from pdajax._diagnostics.energy import weighed
from pdajax._diagnostics.ensemble import check_one_run, multipliers_of
from pdajax._exchange.choice import host_program, iterate_of, running, traced_program
from pdajax._exchange.merging import distinct
from pdajax._exchange.program import Program
from pdajax._objectives.statement import Statement

ROUNDINGS = 64  # of the energy, by which joining two particles may change it


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Atoms:
    """What `atoms` returns."""

    particles: PyTree
    weights: Array


def atoms(problem: Statement, solution: Any) -> Atoms:
    """The distinct support, heaviest first. Its size varies, so this is not for `jit`.

    Massless particles are dropped. Each other one joins the nearest that is heavier, if no ridge of `V` parts them and
    the energy changes by no more than rounding.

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
    stated, (problem, particles, weights) = problem, weighed(problem, solution, None, "atoms")
    if not (problem._offers.first_variation and problem._offers.finite):
        raise TypeError("atoms weighs particles by the exact energy, so it can't take a Functional or a Stream.")
    if is_tracing((problem, particles)):
        raise TypeError("The number of atoms varies, so call atoms outside jit and vmap, on one run.")
    problem._check_masses(particles, "atoms")
    masses = np.full(count := length(particles), 1 / count) if weights is None else weights
    given: tuple[Any, ...] = particles, masses, multipliers_of(solution, problem)
    if program := host_program(stated, problem, particles, aims=True):
        with running(program):
            theta, weights = _distinct(program, *jax.device_get(given))
    else:
        theta, weights = jax.device_get(_distinct_on_devices(problem, *given))
    kept, dtype = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)], working_dtype(particles)
    found = jax.tree.map(lambda new, old: new.astype(old.dtype), unflatten(theta[kept], particles), particles)
    return jax.device_put(Atoms(particles=found, weights=weights[kept].astype(dtype)))


def _distinct(program: Program, particles: PyTree, weights: Array, multipliers: Any) -> tuple[Array, Array]:
    at = iterate_of(program, particles, weights, multipliers)
    at = distinct(program, at, ROUNDINGS * program.precision / program.eps * program.search_tolerance(at))
    return program.space.project(at.points), at.weights


@compiled
def _distinct_on_devices(
    problem: Statement, particles: PyTree, weights: Array, multipliers: Any
) -> tuple[Array, Array]:
    return _distinct(traced_program(problem, particles, aims=True), particles, weights, multipliers)
