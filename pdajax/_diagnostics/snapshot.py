"""From any solver's state to its status."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from pdajax._base.status import is_frozen
from pdajax._base.trees import PyTree, flatten
from pdajax._diagnostics.status import Diagnosis, Snapshot, assess
from pdajax._objectives.prepare import objective_of
from pdajax._objectives.statement import Statement
from pdajax._solvers.state import State, bare_state


def as_state(problem: Statement, state: Any, particles: PyTree) -> State:
    """Ours as it is. Of a user's, the particles, and the dual if it is shaped as the predictions."""
    if isinstance(state, State):
        return state
    bare, dual = bare_state(particles), getattr(state, "dual", None)
    if getattr(dual, "shape", ()) != problem._dual_shape(particles):
        return bare
    return replace(bare, dual=jnp.asarray(dual, bare.offset.dtype), independent=True)


def verdict(state: State, problem: Statement) -> Diagnosis:
    """The status of a run that ended at this state, and the figures behind it."""
    objective, record = objective_of(problem, state.particles), state.record
    snapshot = Snapshot(
        theta=flatten(state.particles),
        weights=state.weights,
        dual=state.dual if objective.offers.finite else None,
        entropic=record.entropic,
        independent=state.independent,
        anneal=record.anneal,
        multipliers=state.multipliers,
    )
    diagnosis = assess(objective, snapshot)
    return replace(diagnosis, status=jnp.where(is_frozen(state.status), state.status, diagnosis.status))
