"""Any solver, in the one form that the loop runs: a pytree whose `step` takes and gives a `State`.

Ours have that form. A user's promises only `init`, `step` and `state.particles`, so its state is kept inside one.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial, register_dataclass

from pdajax._base.checks import check_same_form
from pdajax._base.compile import compiled
from pdajax._base.random import Purpose, fixed_key
from pdajax._base.status import Status, is_frozen
from pdajax._base.traced import traced
from pdajax._base.trees import PyTree, all_finite, choose, flatten
from pdajax._diagnostics.status import as_state
from pdajax._objectives.objective import mean_over
from pdajax._objectives.prepare import objective_of, prepare, with_own_functions
from pdajax._objectives.statement import Statement
from pdajax._solvers.solver import Solver, first_state, start, take_step, with_rows
from pdajax._solvers.state import State


@register_dataclass
@dataclass(frozen=True)
class Ours:
    solver: Solver

    @property
    def anneals(self) -> bool:
        return getattr(self.solver, "anneal", None) is not None

    def init(self, given: Any, stated: Statement, problem: Statement, particles: PyTree, key: Array) -> Any:
        """What is prepared already isn't checked again, unless a subclass has its own `init`."""
        if getattr(given.init, "__func__", None) is Solver.init:
            return first_state(self.solver, problem, particles, key)
        return given.init(with_own_functions(problem, stated, particles), particles, key=key)

    def on_host(self, stated: Statement, problem: Statement, particles: PyTree) -> Callable[[State], "Ours"] | None:
        ahead = self.solver._on_host(stated, problem, particles)
        return ahead and (lambda state: Ours(ahead(state)))

    def lasts(self, state: State) -> Any:
        return self.solver._lasts(state)

    def traced_for(self, state: Any) -> "Ours":
        return self

    def enter(self, problem: Statement, state: Any) -> State:
        return state

    def aiming(self, problem: Statement, gap: Array) -> "Ours":
        return Ours(self.solver._aiming(problem._offers, gap))

    def moved_to(self, problem: Statement, state: State, particles: PyTree) -> State:
        """With other particles, and nothing kept that depends on them or on the data."""
        return self.solver._refreshed(objective_of(problem, particles), replace(state, particles=particles))

    def step(self, problem: Statement, state: State) -> tuple[State, dict[str, Array]]:
        state = take_step(state, problem, self.solver)
        return state, self.solver._info(state)

    def leave(self, state: State) -> Any:
        return state

    def resumable(self, problem: Statement, particles: PyTree, state: Any) -> Any:
        """The state, checked, and with its dual rebuilt if it has lost that."""
        if isinstance(state, State) and state.dual is None and problem._dual_shape(particles) is not None:
            state = with_rows(state, problem, self.solver)
        expected = start.form(particles, problem, self.solver, jax.eval_shape(jax.random.key, 0))
        check_same_form(state, expected, "The state doesn't fit this problem and solver")
        return state


class Wrapped(NamedTuple):
    """The memory of a user's solver."""

    inner: Any  # its own state
    weights: Array | None


@register_dataclass
@dataclass(frozen=True)
class Theirs:
    their_step: Any  # of the problem and its state; or, once it is traced, of that state alone
    problem: Any = None  # with the user's own functions, until then

    anneals: ClassVar[bool] = False

    def init(self, given: Any, stated: Statement, problem: Statement, particles: PyTree, key: Array) -> Any:
        return given.init(self.problem, particles, key=key)

    def on_host(self, stated: Statement, problem: Statement, particles: PyTree) -> None:
        """Its own step decides that."""

    def lasts(self, state: State) -> bool:
        return True

    def traced_for(self, state: Any) -> "Theirs":
        if not hasattr(state, "particles"):
            raise TypeError("A solver's state must have a `particles` attribute.")
        return Theirs(traced("solver's step", Partial(operator.call, self.their_step, self.problem), state))

    def enter(self, problem: Statement, state: Any) -> State:
        return _entered(state, problem, self.their_step)

    def aiming(self, problem: Statement, gap: Array) -> "Ours":
        raise ValueError("Only ConicDescent() works out a gap. Stop a solver of your own by a tolerance.")

    def moved_to(self, problem: Statement, state: State, particles: PyTree) -> State:
        """What else it keeps is its own affair."""
        inner = state.memory.inner
        inner = getattr(type(inner), "_replace", replace)(inner, particles=particles)  # a named tuple or a dataclass
        return replace(state, particles=particles, memory=state.memory._replace(inner=inner))

    def step(self, problem: Statement, state: State) -> tuple[State, dict[str, Array]]:
        """The run is frozen when the particles or their energy stop being finite."""
        inner, info = self.their_step(state.memory.inner)
        try:
            chex.assert_trees_all_equal_shapes_and_dtypes(inner.particles, state.particles)
        except AssertionError as error:
            raise ValueError(f"A solver's step must keep the particles' shapes and dtypes. {error}") from None
        new = _around(problem, inner, info)
        new = replace(new, record=new.record._replace(energies=state.record.energies))
        new = new if isinstance(inner, State) else replace(new, step=state.step + 1)
        sound = all_finite((new.particles, new.info["risk"], new.info["regularizer"]))
        status = jnp.where(is_frozen(state.status), state.status, jnp.int32(Status.DIVERGED))
        state = choose(sound & ~is_frozen(state.status), new, replace(state, status=status))
        return state, state.info

    def leave(self, state: State) -> Any:
        inner = state.memory.inner
        return replace(inner, status=state.status, record=state.record) if isinstance(inner, State) else inner

    def resumable(self, problem: Statement, particles: PyTree, state: Any) -> Any:
        """Only the solver knows what its state should hold."""
        return state


def _around(problem: Statement, inner: Any, info: dict[str, Array]) -> State:
    """On a stream the risk is that of one fixed batch, which the solver never sees."""
    state, objective = as_state(problem, inner, inner.particles), objective_of(problem, inner.particles)
    theta, fixed = flatten(state.particles), objective.draw(None, fixed_key(jnp, Purpose.BATCH))
    risk, penalty = fixed.measure(theta, state.weights)[0], mean_over(objective.penalties(theta), state.weights)
    return replace(state, info=info | {"risk": risk, "regularizer": penalty}, memory=Wrapped(inner, state.weights))


@compiled
def _entered(inner: Any, problem: Statement, step: Any) -> State:
    info = jax.eval_shape(step, inner)[1]
    if not isinstance(info, dict):
        raise TypeError(f"A solver's step must return (state, info), with info a dict; got {type(info).__name__}.")
    return _around(problem, inner, jax.tree.map(jnp.zeros_like, info))


def in_one_form(solver: Any) -> Solver | Theirs:
    if not (hasattr(solver, "init") and hasattr(solver, "step")) or isinstance(solver, type):
        raise TypeError(f"solver must be an object with init and step, such as pdajax.PDA(); got {solver!r}.")
    if isinstance(solver, Theirs) or getattr(solver.step, "__func__", None) is Solver.step:
        return solver
    if jax.tree_util.all_leaves([solver]):
        return Theirs(Partial(solver.step))
    return Theirs(Partial(type(solver).step, solver))


def adopt(problem: Statement, solver: Any, particles: PyTree) -> tuple[Statement, PyTree, Ours | Theirs]:
    """Check all three."""
    if isinstance(solver := in_one_form(solver), Theirs):
        prepared, particles = prepare(problem, particles, constrained=True)
        return prepared, particles, Theirs(solver.their_step, with_own_functions(prepared, problem, particles))
    problem, particles, solver = solver._prepared(problem, particles)
    return problem, particles, Ours(solver)
