"""Giving a solution, which was found with no derivative, that of the optimum."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pdajax._base.checks import concrete
from pdajax._base.compile import compiled
from pdajax._base.derivatives import (
    Changes,
    changes_of,
    is_traced_float,
    mapped_with,
    refusing,
    undefined,
    with_undefined_derivative,
)
from pdajax._base.status import is_frozen
from pdajax._base.trees import PyTree, cast_like, flatten, length, one_or_other, unflatten
from pdajax._derivatives.conditions import Displacement, Regime, Support, tangent
from pdajax._derivatives.pooling import multipliers_in, pooled
from pdajax._diagnostics.status import as_state
from pdajax._objectives.prepare import objective_of
from pdajax._objectives.statement import Statement
from pdajax._solvers.response import Response
from pdajax._solvers.solution import Solution, equal_masses
from pdajax._solvers.solver import Solver
from pdajax._solvers.state import State

OR_PATH = 'Or pass derivative="path" to follow the steps.'
NOT_TWICE = f"The optimum has only its first derivative here. Take differences of that. {OR_PATH}"
NO_STREAM = f"The optimum's derivative needs finite data: replace the Stream by a large sample from it. {OR_PATH}"
NO_MASSES = (
    "At lambda2 > 0 the optimum's derivative reweights the particles, which a Functional doesn't allow: state the "
    f"objective as a Problem, a Mixture, Moments or an Interaction. {OR_PATH}"
)
NO_POLE = (
    "At lambda2 > 0 the optimum's derivative reweights the particles, so it needs a kernel that is finite where two of "
    f"them meet: smooth it. {OR_PATH}"
)
NOT_SMOOTH = (
    "The optimum sits on a kink or a jump, of the loss or of a function of the particles, where its conditions have no "
    "derivative. Smooth that function, as losses.huber does the absolute error."
)


class Carriers(NamedTuple):
    """The parts of a solution that can have the derivative."""

    particles: PyTree
    weights: Array | None
    response: Response | None


def _cold_regime(solver: Solver | None, state: State) -> Regime:
    """A solver that can't pass mass between wells gets the derivative of the optimum with its masses."""
    moves_mass = state.weights is not None or getattr(solver, "birth_death", False)
    return Regime(False, moves_mass, bounces=state.chain is not None)


@compiled
def _tangent(problem: Statement, changes: Changes, like: PyTree, at: Support, *, regime: Regime) -> Displacement:
    return tangent(problem, changes, like, at, regime)


@compiled
def _has_pole(problem: Statement, particles: PyTree) -> Array:
    return objective_of(problem, particles).is_singular(flatten(particles))


def _covered(is_covered: Array, reason: str, is_asked: Any) -> Array:
    """Raise unless it is. A traced case that isn't can only get NaN."""
    if (known := concrete(is_covered | ~jnp.asarray(is_asked))) is not None and not known:
        raise ValueError(reason)
    return is_covered


def _when_cold(problem: Statement, changes: Changes, solver: Any, state: State, is_asked: Any) -> tuple[Any, ...]:
    """The atoms; their tangents; and whether those hold."""
    weights = equal_masses(state.particles, 0) if state.weights is None else state.weights
    at = Support(flatten(state.particles), weights, multipliers_in(state))
    found = _tangent(problem, changes, state.particles, at, regime=_cold_regime(solver, state))
    return Response(*at[:2]), Response(*found[:2]), _covered(found.is_smooth, NOT_SMOOTH, is_asked)


def _when_hot(
    problem: Statement, changes: Changes, solver: Any, state: State, is_asked: Any, steps: int
) -> tuple[Any, ...]:
    """The same, of a pool."""
    if not problem._offers.first_variation:
        raise ValueError(NO_MASSES)
    holds = not problem._offers.kernel or _covered(~_has_pole(problem, state.particles), NO_POLE, is_asked)
    at, is_drawn = pooled(problem, solver, state, steps=steps)
    found = _tangent(problem, changes, state.particles, at, regime=Regime(True, True))
    return Response(*at[:2]), Response(*found[:2]), _covered(found.is_smooth, NOT_SMOOTH, is_asked) & holds & is_drawn


def _repeated(atoms: Response, steps: int) -> Response:
    return Response(jnp.tile(atoms.theta, (steps, 1)), jnp.tile(atoms.weights, steps) / steps)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _at_optimum(is_hot: bool | None, problem: Statement, solver: Any, state: State, parts: Carriers) -> Carriers:
    """`is_hot` is `None` if only a traced λ₂ can tell."""
    return parts


@functools.partial(_at_optimum.defjvp, symbolic_zeros=True)
def _at_optimum_jvp(is_hot: bool | None, primals: Any, tangents: Any) -> tuple[Carriers, Carriers]:
    (problem, solver, state, parts), changes = primals, changes_of(tangents[0])
    problem, is_live = refusing(NOT_TWICE, problem), ~is_frozen(state.status)
    if not problem._offers.finite:
        raise ValueError(NO_STREAM)
    if is_hot is None and (lambda2 := concrete(problem.lambda2)) is not None:
        is_hot = bool(lambda2 > 0)
    count = length(parts.particles)
    steps = 1 if parts.response is None else len(parts.response.weights) // count

    def cold(is_asked: Any = is_live) -> tuple[Any, ...]:
        atoms, change, holds = _when_cold(problem, changes, solver, state, is_asked)
        return _repeated(atoms, steps), _repeated(change, steps), holds, change.theta

    def hot(is_asked: Any = is_live) -> tuple[Any, ...]:
        warm = replace(problem, lambda2=jnp.where(problem.lambda2 > 0, problem.lambda2, 1))  # a sweep takes both
        return *_when_hot(warm, changes, solver, state, is_asked, steps), undefined(flatten(parts.particles), changes)

    if is_hot is None:
        pool, change, holds, moves = one_or_other(problem.lambda2 > 0, lambda: hot(False), lambda: cold(False))
    else:
        pool, change, holds, moves = hot() if is_hot else cold()
    unknown = undefined((pool, flatten(parts.particles)), changes)
    change, moves = jax.tree.map(functools.partial(jnp.where, holds & is_live), (change, moves), unknown)
    moves = cast_like(unflatten(moves, parts.particles), parts.particles)
    if parts.response is None:
        return parts, Carriers(moves, None if parts.weights is None else change.weights, None)
    return parts._replace(response=pool), Carriers(moves, None, change)


def with_room_for_response(solution: Solution, problem: Statement, solver: Solver | None) -> Solution:
    """Unless the particles and their own masses can carry the derivative."""
    if solution._moved_weights is not None or not getattr(solver, "_entropic", True):
        return solution
    return replace(solution, _response=Response.room_for(solution.particles, paired=problem._offers.kernel))


def differentiable(solution: Solution, problem: Statement, solver: Solver | None, inputs: PyTree) -> Solution:
    """The `solver` is `None` for a user's. What has no derivative in the `inputs`, such as the trace, gets NaN."""
    state, trace = with_undefined_derivative((solution.state, solution.trace), inputs)
    parts = Carriers(solution.particles, solution._moved_weights, solution._response)
    if any(map(is_traced_float, jax.tree.leaves(problem))):
        lambda2 = concrete(problem.lambda2) if parts.response else 0
        is_hot = True if getattr(solver, "_gibbs", False) else None if lambda2 is None else bool(lambda2 > 0)
        ended = replace(as_state(problem, solution.state, solution.particles), status=vars(solution)["status"])
        parts = _at_optimum(is_hot, problem, solver, ended, mapped_with(parts, (problem, ended)))
    if isinstance(state, State):
        memory = state.memory if parts.weights is None else state.memory._replace(weights=parts.weights)
        state = replace(state, particles=parts.particles, memory=memory)
    return replace(solution, particles=parts.particles, state=state, trace=trace, _response=parts.response)
