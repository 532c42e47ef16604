"""Any solver, in the one form that the loop runs: a pytree whose `step` takes and gives a `State`.

Ours have that form. A user's promises only `init`, `step` and `state.particles`, so its state is kept inside one.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial, register_dataclass

from pdajax._checks import check_same_form
from pdajax._compile import compiled
from pdajax._diagnostics.snapshot import as_state
from pdajax._objectives.objective import mean_over
from pdajax._objectives.prepare import dual_shape, objective_of, prepare
from pdajax._problem import AnyProblem
from pdajax._random import Purpose, key_for
from pdajax._solvers.solver import Solver, start, with_rows
from pdajax._solvers.state import State
from pdajax._status import Status, is_frozen
from pdajax._trees import PyTree, all_finite, choose, flatten


@register_dataclass
@dataclass(frozen=True)
class Ours:
    solver: Solver

    def enter(self, problem: AnyProblem, state: Any) -> State:
        return state

    def step(self, problem: AnyProblem, state: State) -> tuple[State, dict[str, Array]]:
        return self.solver.step(problem, state)

    def leave(self, state: State) -> Any:
        return state

    def is_judged(self, state: State) -> bool:
        return True

    def resumable(self, problem: AnyProblem, particles: PyTree, state: Any) -> Any:
        """The state, checked, and with its dual rebuilt if it has lost that."""
        if isinstance(state, State) and state.dual is None and dual_shape(problem, particles) is not None:
            state = with_rows(state, problem, self.solver)
        expected = jax.eval_shape(start, particles, problem, self.solver, jax.ShapeDtypeStruct((2,), jnp.uint32))
        check_same_form(state, expected, "The state doesn't fit this problem and solver")
        return state


@register_dataclass
@dataclass(frozen=True)
class Theirs:
    their_step: Any

    def enter(self, problem: AnyProblem, state: Any) -> State:
        if not hasattr(state, "particles"):
            raise TypeError("A solver's state must have a `particles` attribute.")
        return _entered(state, problem, self.their_step)

    def step(self, problem: AnyProblem, state: State) -> tuple[State, dict[str, Array]]:
        """The run is frozen when the particles or their energy stop being finite."""
        inner, info = self.their_step(problem, state.memory["inner"])
        new = _around(problem, inner, info)
        new = replace(new, record=new.record._replace(energies=state.record.energies))
        new = new if isinstance(inner, State) else replace(new, step=state.step + 1)
        sound = all_finite((new.particles, new.info["risk"], new.info["regularizer"]))
        status = jnp.where(is_frozen(state.status), state.status, jnp.int32(Status.DIVERGED))
        state = choose(sound & ~is_frozen(state.status), new, replace(state, status=status))
        return state, state.info

    def leave(self, state: State) -> Any:
        inner = state.memory["inner"]
        return replace(inner, status=state.status, record=state.record) if isinstance(inner, State) else inner

    def is_judged(self, state: State) -> bool:
        """A solver with no dual may be minimising something else, such as the energy with no entropy."""
        return state.dual is not None or isinstance(state.memory["inner"], State)

    def resumable(self, problem: AnyProblem, particles: PyTree, state: Any) -> Any:
        """Only the solver knows what its state should hold."""
        return state


def _around(problem: AnyProblem, inner: Any, info: dict[str, Array]) -> State:
    """On a stream the risk is that of one fixed batch, which the solver never sees."""
    state, objective = as_state(problem, inner), objective_of(problem, inner.particles)
    theta, fixed = flatten(state.particles), objective.draw(None, key_for(jnp.zeros(2, jnp.uint32), Purpose.BATCH))
    risk, penalty = fixed.measure(theta, state.weights)[0], mean_over(objective.penalties(theta), state.weights)
    return replace(state, info=info | {"risk": risk, "regularizer": penalty}, memory=state.memory | {"inner": inner})


@compiled
def _entered(inner: Any, problem: AnyProblem, step: Any) -> State:
    info = jax.eval_shape(step, problem, inner)[1]
    if not isinstance(info, dict):
        raise TypeError(f"A solver's step must return (state, info), with info a dict; got {type(info).__name__}.")
    return _around(problem, inner, jax.tree.map(jnp.zeros_like, info))


def adopt(problem: AnyProblem, solver: Any, particles: PyTree) -> tuple[AnyProblem, PyTree, Ours | Theirs]:
    """Check all three. A solver that is a pytree compiles once; any other may have changed since the last call."""
    if not (hasattr(solver, "init") and hasattr(solver, "step")) or isinstance(solver, type):
        raise TypeError(f"solver must be an object with init and step, such as pdajax.PDA(); got {solver!r}.")
    if getattr(solver.step, "__func__", None) is Solver.step:
        problem, particles, solver = solver._prepared(problem, particles)
        return problem, particles, Ours(solver)
    if jax.tree_util.all_leaves([solver]):
        return *prepare(problem, particles), Theirs(Partial(lambda problem, state: solver.step(problem, state)))
    return *prepare(problem, particles), Theirs(Partial(type(solver).step, solver))
