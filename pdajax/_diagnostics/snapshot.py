"""From any solver's state to its status."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from pdajax._compile import compiled
from pdajax._diagnostics.status import Diagnosis, Snapshot, assess, decide
from pdajax._objectives.prepare import dual_shape, objective_of
from pdajax._problem import AnyProblem
from pdajax._solvers.state import State, bare_state
from pdajax._status import is_frozen
from pdajax._trees import flatten


def as_state(problem: AnyProblem, state: Any) -> State:
    """Ours as it is. Of a user's, the particles, and the dual if it is shaped as the predictions."""
    if isinstance(state, State):
        return state
    bare, dual = bare_state(state.particles), getattr(state, "dual", None)
    if getattr(dual, "shape", ()) != dual_shape(problem, state.particles):
        return bare
    return replace(bare, dual=jnp.asarray(dual, bare.offset.dtype), independent=True)


@compiled
def judge(state: State, problem: AnyProblem) -> tuple[Array, Diagnosis]:
    """The status of a run that ended at this state, and the figures behind it."""
    objective, record = objective_of(problem, state.particles), state.record
    snapshot = Snapshot(
        theta=flatten(state.particles),
        weights=state.weights,
        dual=state.dual if objective.finite else None,
        entropic=record.entropic,
        independent=state.independent,
        anneal=record.anneal,
    )
    diagnosis = assess(objective, snapshot)
    return jnp.where(is_frozen(state.status), state.status, decide(diagnosis)), diagnosis
