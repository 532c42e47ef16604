"""What our solvers share: checking, starting, measuring, and freezing on failure."""

import abc
from dataclasses import fields, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from pdajax._checks import check_key
from pdajax._compile import compiled
from pdajax._objectives.examples import Examples
from pdajax._objectives.objective import Objective, mean_over
from pdajax._objectives.prepare import check_first_draw, objective_class, objective_of, prepare
from pdajax._problem import AnyProblem
from pdajax._random import Purpose, key_for, raw_seed
from pdajax._samplers.run import Moved
from pdajax._samplers.sampler import Sampler
from pdajax._solvers.state import State, bare_state
from pdajax._status import Status, is_frozen
from pdajax._trees import PyTree, all_finite, choose, flatten, working_dtype

BUDGET = 0.005  # of the objective's scale: the energy that inexact steps may add, a tenth of what the status allows


class Solver(abc.ABC):
    """A subclass gives `_advance`, its outer rule; `_checked`; and `_start`, if it has more to remember."""

    _gibbs: ClassVar[bool] = False  # whether it samples a dual's Gibbs distribution, and so needs both λ
    _entropic: ClassVar[bool] = True  # whether it heeds λ₂
    _weighs: ClassVar[bool] = False  # whether it moves the particles' masses, `memory["weights"]`

    def init(self, problem: AnyProblem, particles: PyTree, *, key: Array) -> State:
        """The state before the first step."""
        check_key(key)
        problem, particles, solver = self._prepared(problem, particles)
        check_first_draw(problem, key)
        return start(particles, problem, solver, raw_seed(key))

    def step(self, problem: AnyProblem, state: State) -> tuple[State, dict[str, Array]]:
        """Take one outer step. Returns the new state, and a dict that describes it."""
        problem, _, solver = self._prepared(problem, state.particles)
        state = _step(state, problem, solver)
        return state, solver._info(state)

    @abc.abstractmethod
    def _checked(self, problem: AnyProblem, dtype: Any) -> Self:
        """The solver with its numbers in one dtype, or an error that names a bad one."""

    @abc.abstractmethod
    def _advance(self, objective: Any, state: State) -> State:
        """The outer rule for step `t = state.step`, counting from 1. It ends with `_measured`."""

    def _start(self, objective: Any, state: State) -> State:
        """Add what this solver alone needs to a new state."""
        return state

    def _remembering(self, state: State) -> State:
        """Add what this solver alone keeps for each example, to a state that has lost it."""
        return state

    def _info(self, state: State) -> dict[str, Array]:
        return state.info

    def _halt(self, state: State) -> Array:
        """The status that forbids another step, or `OK`."""
        return jnp.where(is_frozen(state.status), state.status, jnp.int32(Status.OK))

    def _batch_size(self) -> int | None:
        return None

    def _predicts_all(self, objective: Objective) -> bool:
        """Whether a step can afford to predict on every example."""
        return objective.finite and self._batch_size() is None

    def _batch(self, objective: Objective, seed: Array, t: Array | int) -> Any:
        """The objective on step `t`'s batch."""
        return objective.draw(self._batch_size(), key_for(seed, Purpose.BATCH, t))

    def _predicted(self, objective: Objective, seed: Array, t: Array | int) -> Any:
        """The objective on the examples that are predicted before step `t`: all of them, or else its batch."""
        return objective if self._predicts_all(objective) else self._batch(objective, seed, t)

    def _slopes(self, objective: Objective, state: State) -> tuple[Examples, Array]:
        """This step's batch, and `ℓ′` on it."""
        batch = self._batch(objective, state.seed, state.step)
        return batch, batch.slopes(state.outputs[batch.rows] if self._predicts_all(objective) else state.outputs)

    def _track_dual(self, objective: Any, state: State) -> State:
        """PDA's running mean of `ℓ′`, for solvers that don't move by it: the status and `certify` read it."""
        if state.dual is None:
            return state
        batch, slopes = self._slopes(objective, state)
        weight = dual_weight(state.step.astype(slopes.dtype))
        return replace(state, dual=objective.average_in(state.dual, slopes, batch.rows, weight))

    def _scale(self, objective: Objective, state: State) -> Array:
        """The size of the energy before this step."""
        predicted = self._predicted(objective, state.seed, state.step)
        return jax.lax.stop_gradient(predicted.scale(flatten(state.particles), state.outputs, state.weights))

    def _measured(self, objective: Objective, state: State, known: tuple[Array, Any] | None = None) -> State:
        """With the predictions and the trace's row for its particles. The risk and the outputs may be `known`."""
        predicted, theta = self._predicted(objective, state.seed, state.step + 1), flatten(state.particles)
        risk, outputs = known or predicted.measure(theta, state.weights)
        info = {"risk": risk, "regularizer": mean_over(objective.penalties(theta), state.weights)}
        if "residual" in state.info:
            info["residual"] = predicted.mean((predicted.slopes(outputs) - state.dual[predicted.rows]) ** 2) / 2
        return replace(state, outputs=outputs, info=state.info | info)

    def _prepared(self, problem: AnyProblem, particles: PyTree) -> tuple[Any, PyTree, Self]:
        plain = self._as_pytree()
        if getattr(problem, "free_mass", False) and not self._weighs:
            raise ValueError(f"{type(self).__name__} keeps every mass at 1/M: for free_mass, use ConicDescent().")
        plain._check_objective(objective_class(problem), type(problem).__name__)
        problem, particles = prepare(problem, particles, gibbs=self._gibbs)
        return problem, particles, plain._checked(problem, working_dtype(particles))

    def _check_objective(self, kind: type[Objective], name: str) -> None:
        """Raise unless it can take this kind of objective."""
        if self._batch_size() is not None and not has_examples(kind):
            raise ValueError(f"batch_size draws examples, which this {name} doesn't have: leave it out.")

    def _as_pytree(self) -> Any:
        """A user's subclass is no pytree, so the methods that it inherits compile for the class that they came from."""
        if not jax.tree_util.all_leaves([self]):
            return self
        ours: Any = next(kind for kind in type(self).__mro__ if kind.__module__.startswith("pdajax."))
        return ours(**{entry.name: getattr(self, entry.name) for entry in fields(ours)})


def has_examples(kind: type[Objective]) -> bool:
    return issubclass(kind, Examples) or not kind.finite


def require_dual(solver: Solver, kind: type[Objective], name: str, *, streams: bool = False) -> None:
    """Raise unless the objective has examples, whose loss derivatives this solver averages."""
    own = type(solver).__name__
    if not has_examples(kind):
        raise TypeError(
            f"{own} averages a loss's derivatives, so it takes a Problem or a Mixture. "
            f"For this {name}, use MFLD() or GradientDescent(...)."
        )
    if not (kind.finite or streams):
        raise ValueError(f"{own} keeps an average for each example, so it can't take a Stream: use PDA or MFLD.")


@compiled
def start(particles: PyTree, problem: AnyProblem, solver: Solver, seed: Array) -> State:
    objective, zero = objective_of(problem, particles), jnp.zeros((), working_dtype(particles))
    state = replace(
        bare_state(objective.particles(objective.space.project(flatten(particles))), entropic=solver._entropic),
        seed=seed,
        info={"step_size": zero, "grad_evals": zero},
        independent=solver._gibbs,
    )
    state = solver._measured(objective, state)
    if isinstance(objective, Examples):
        predicted = solver._predicted(objective, seed, 1)
        first = objective.first_dual(state.outputs)
        # Examples outside the first batch start from its mean.
        dual = jnp.broadcast_to(first.mean(axis=0), (objective.count, *first.shape[1:])).at[predicted.rows].set(first)
        state = replace(state, dual=first if predicted.rows is ... else dual)
        if solver._gibbs:
            known = state.info["risk"], state.outputs
            state = solver._measured(objective, replace(state, info=state.info | {"residual": zero}), known)
    return solver._start(objective, state)


@compiled
def with_rows(state: State, problem: AnyProblem, solver: Solver) -> State:
    """Undo `State.without_rows`, as nearly as the particles allow: at the optimum, the dual is their slopes."""
    objective = objective_of(problem, state.particles)
    z = objective.outputs(flatten(state.particles), state.weights)
    outputs = z[solver._predicted(objective, state.seed, state.step + 1).rows]
    return solver._remembering(replace(state, dual=objective.slopes(z), outputs=outputs))


@compiled
def _step(state: State, problem: AnyProblem, solver: Solver) -> State:
    """One step; or, if that fails or the run is frozen, the same state with a status that says why."""
    counted = replace(state, step=state.step + 1, status=jnp.int32(Status.OK))
    new = solver._advance(objective_of(problem, state.particles), counted)
    sound = (new.status == Status.OK) & all_finite((new.particles, new.dual, new.chain, new.info))
    halt = solver._halt(state)
    status = jnp.where((halt == Status.OK) & ~sound, jnp.int32(Status.DIVERGED), halt)
    return replace(choose(status == Status.OK, new, state), status=status)


def dual_weight(t: Array) -> Array:
    """The share of step `t` in a mean that weights step `s` by `s`."""
    return 2 / (t + 1)


def after_move(objective: Objective, state: State, moved: Moved) -> State:
    return replace(
        state,
        particles=objective.particles(moved.theta),
        chain=moved.chain,
        status=jnp.where(moved.failed, jnp.int32(Status.DIVERGED), state.status),
        info=state.info | {"step_size": moved.step_size, "grad_evals": state.info["grad_evals"] + moved.grad_evals},
        record=state.record._replace(acceptance=moved.acceptance),
    )


def with_acceptance(state: State, sampler: Sampler) -> dict[str, Array]:
    """The trace's row, with the acceptance rate of a sampler that has one."""
    return state.info | {"acceptance": state.record.acceptance} if sampler._adjusted else state.info
