"""What our solvers share: checking, starting, measuring, and freezing on failure."""

import abc
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from pdajax._base.checks import check_key, validating
from pdajax._base.compile import compiled, is_tracing
from pdajax._base.random import raw_seed
from pdajax._base.status import Status, is_frozen
from pdajax._base.trees import PyTree, all_finite, changed_leaves, choose, flatten, working_dtype
from pdajax._objectives.objective import Objective
from pdajax._objectives.prepare import composite_of, objective_of, offers_of, prepare
from pdajax._objectives.statement import Offers, Statement
from pdajax._objectives.stream import also_drawing
from pdajax._samplers.run import Moved
from pdajax._samplers.sampler import Sampler, at_step, checked_sampler
from pdajax._solvers.examples import Examples
from pdajax._solvers.first_births import may_be_hopeless, may_be_infinite, with_births, with_finite_energy
from pdajax._solvers.multipliers import first_multipliers
from pdajax._solvers.state import State, bare_state

Advice = list[tuple[Status, str]]

BUDGET = 0.005  # of the objective's scale: the energy that inexact steps may add, a tenth of what the status allows


class Solver(abc.ABC):
    """A subclass gives `_advance`, its outer rule; `_checked`; and `_start`, if it has more to remember."""

    _gibbs: ClassVar[bool] = False  # whether it samples a dual's Gibbs distribution, and so needs both λ
    _entropic: ClassVar[bool] = True  # whether it heeds λ₂
    _weighs: ClassVar[bool] = False  # whether it moves the particles' masses, `memory.weights`
    _constrains: ClassVar[bool] = False  # whether it honours constraints

    def init(self, problem: Statement, particles: PyTree, *, key: Array) -> State:
        """The state before the first step."""
        check_key(key)
        with validating() as is_valid:
            problem, particles, solver = self._prepared(problem, particles)
        return marked(first_state(solver, problem, particles, key), is_valid())

    def step(self, problem: Statement, state: State) -> tuple[State, dict[str, Array]]:
        """Take one outer step. Returns the new state, and a dict that describes it."""
        prepared, particles, solver = self._prepared(problem, state.particles)
        if not is_tracing(state) and (ahead := solver._on_host(problem, prepared, particles)):
            solver = ahead(state)
        state = _compiled_step(state, prepared, solver)
        return state, solver._info(state)

    @abc.abstractmethod
    def _checked(self, problem: Statement, dtype: Any) -> Self:
        """The solver with its numbers in one dtype, or an error that names a bad one."""

    @abc.abstractmethod
    def _advance(self, objective: Any, state: State) -> State:
        """The outer rule for step `t = state.step`, counting from 1. It ends with `Examples.measured`."""

    def _start(self, objective: Any, state: State) -> State:
        """Add what this solver alone needs to a new state."""
        return state

    def _on_host(self, stated: Statement, problem: Statement, particles: PyTree) -> Callable[[State], "Solver"] | None:
        """Outside `jit`, what gives a solver to go on from a state, with less to compile than this one has."""
        return None

    def _lasts(self, state: State) -> Any:
        """For a solver that `_on_host` gave, whether it serves for the step after this state too."""
        return True

    def _remembering(self, state: State) -> State:
        """Add what this solver alone keeps for each example, to a state that has lost it."""
        return state

    def _advice(self, offers: Offers) -> Advice:
        """Which of its settings to change, after each kind of failure."""
        sampler, advice = getattr(self, "sampler", None), []
        if getattr(sampler, "step_size", None) is not None:
            advice += [
                (Status.DIVERGED, "Give the sampler a smaller step_size, or step_size=None to have it measured.")
            ]
            advice += [(Status.NOT_CONVERGED, "Leave the sampler's step_size=None to have it measured.")]
        if offers.first_variation and not getattr(self, "birth_death", False):
            advice += [(Status.NOT_MIXED, "MFLD(birth_death=True) moves particles between wells.")]
        if offers.first_variation and offers.finite and not self._weighs:
            advice += [(Status.NOT_MIXED, "ConicDescent() finds wells that hold no particle.")]
        if getattr(self, "anneal", None) is not None:
            advice += [(Status.NOT_CONVERGED, "The anneal schedule must have reached 1 by the end.")]
        if self._gibbs:
            advice += [
                (Status.NOT_CONVERGED, "If diagnose() shows much particle_noise, add particles or use AugmentedPDA().")
            ]
        return advice + [(Status.NOT_MIXED, "A larger lambda2 helps particles to cross.")] * self._entropic

    def _info(self, state: State) -> dict[str, Array]:
        return state.info

    def _halt(self, state: State) -> Array:
        """The status that forbids another step, or `OK`."""
        return jnp.where(is_frozen(state.status), state.status, jnp.int32(Status.OK))

    def _examples(self, objective: Objective) -> Examples:
        size = getattr(self, "batch_size", None)
        return Examples(objective, size, objective.offers.finite and size is None)

    def _refreshed(self, objective: Objective, state: State) -> State:
        """With the predictions and the risk worked out again, for a state that has none."""
        return self._examples(objective).measured(state)

    def _aiming(self, offers: Offers, gap: Array) -> "Solver":
        """The solver for a run that is to stop at this duality gap."""
        raise ValueError(f"{type(self).__name__} works out no gap: use ConicDescent(), or stop it by a tolerance.")

    def _for_batches(self) -> Self:
        """The solver that makes one move on each batch that a user's loader delivers."""
        raise ValueError(
            f"{type(self).__name__} remembers the examples, so it can't take batches=True: "
            "use AugmentedPDA() or MFLD()."
        )

    def _prepared(self, problem: Statement, particles: PyTree) -> tuple[Any, PyTree, Self]:
        plain = as_pytree(self)
        if getattr(problem, "free_mass", False) and not self._weighs:
            raise ValueError(f"{type(self).__name__} keeps every mass at 1/M: for free_mass, use ConicDescent().")
        plain._check_objective(offers_of(problem), type(problem).__name__)
        if problem.constraints and not self._constrains:
            raise ValueError(
                f"{type(self).__name__} can't honour constraints: use ConicDescent() at no temperature, or else MFLD()."
            )
        prepared, particles = prepare(problem, particles, gibbs=self._gibbs, constrained=True)
        if self._weighs:
            prepared._check_masses(particles, type(self).__name__)
        solver = plain._checked(prepared, working_dtype(particles))
        if (size := getattr(solver, "batch_size", None)) is not None:
            prepared = also_drawing(prepared, problem, size)
        return prepared, particles, solver

    def _check_objective(self, offers: Offers, name: str) -> None:
        """Raise unless it can take this kind of objective."""
        if getattr(self, "batch_size", None) is not None and not offers.rows:
            raise ValueError(f"batch_size draws examples, which this {name} doesn't have: leave it out.")


def as_pytree(solver: Any) -> Any:
    """A user's subclass is no pytree, so the methods that it inherits compile for the class that they came from."""
    if not jax.tree_util.all_leaves([solver]):
        return solver
    ours: Any = next(kind for kind in type(solver).__mro__ if kind.__module__.startswith("pdajax."))
    return ours(**{entry.name: getattr(solver, entry.name) for entry in fields(ours)})


def require_dual(solver: Solver, offers: Offers, name: str, *, streams: bool = False) -> None:
    """Raise unless the objective has a dual, which this solver averages."""
    own = type(solver).__name__
    if not offers.dual:
        raise TypeError(
            f"{own} averages a loss's derivatives, so it takes a Problem, a Mixture or Moments. "
            f"For this {name}, use MFLD() or GradientDescent(...)."
        )
    if not (offers.finite or streams):
        raise ValueError(f"{own} keeps an average for each example, so for a Stream use AugmentedPDA, PDA or MFLD.")


@compiled
def start(particles: PyTree, problem: Statement, solver: Solver, key: Array) -> State:
    seed = raw_seed(key)
    objective, zero = objective_of(problem, particles), jnp.zeros((), working_dtype(particles))
    state = replace(
        bare_state(objective.particles(objective.space.project(flatten(particles))), entropic=solver._entropic),
        seed=seed,
        info={"step_size": zero, "grad_evals": zero},
        independent=solver._gibbs,
        multipliers=first_multipliers(objective),
    )
    state = solver._refreshed(objective, state)
    if objective.offers.own_dual:
        predicted = solver._examples(objective).predicted(seed, 1)
        first = predicted.outer.first_dual(state.outputs)
        # Examples outside the first batch start from its mean.
        dual = jnp.broadcast_to(first.mean(axis=0), problem._dual_shape(particles)).at[predicted.rows].set(first)
        state = replace(state, dual=first if predicted.rows is ... else dual)
        if solver._gibbs:
            known = state.info["risk"], state.outputs
            state = solver._examples(objective).measured(replace(state, info=state.info | {"residual": zero}), known)
    return solver._start(objective, state)


def first_state(solver: Any, problem: Statement, particles: PyTree, key: Array) -> State:
    """`init`, once all three are prepared."""
    with validating() as is_valid:
        problem._check_first_draw(key)
    state = start(particles, problem, solver, key)
    if solver._weighs and may_be_infinite(state):
        state = start(with_finite_energy(state, problem), problem, solver, key)
    if getattr(solver, "birth_death", False) and may_be_hopeless(problem, state):
        state = start(with_births(state, problem).particles, problem, solver, key)
    return marked(state, is_valid())


@compiled
def with_rows(state: State, problem: Statement, solver: Solver) -> State:
    """Undo `State.without_rows`, as nearly as the particles allow: at the optimum, the dual is their slopes."""
    objective = composite_of(problem, state.particles)
    z = objective.outputs(flatten(state.particles), state.weights)
    outputs = z[solver._examples(objective).predicted(state.seed, state.step + 1).rows]
    return solver._remembering(replace(state, dual=objective.outer.slopes(z), outputs=outputs))


def take_step(state: State, problem: Statement, solver: Solver) -> State:
    """One step; or, if that fails or the run is frozen, the same state with a status that says why."""
    if bool(problem.constraints) != (state.multipliers is not None):
        raise ValueError("A run can't gain or lose its constraints: start a new one from these particles.")
    counted = replace(state, step=state.step + 1, status=jnp.int32(Status.OK))
    new = solver._advance(objective_of(problem, state.particles), counted)
    dual = changed_leaves(new.dual, state.dual)
    sound = (new.status == Status.OK) & all_finite((flatten(new.particles), dual, new.chain, new.info, new.multipliers))
    halt = solver._halt(state)
    status = jnp.where((halt == Status.OK) & ~sound, jnp.int32(Status.DIVERGED), halt)
    return replace(choose(status == Status.OK, new, state), status=status)


_compiled_step = compiled(take_step)


def marked(state: State, is_valid: Any) -> State:
    """Frozen as `INVALID`, unless the traced values were all allowed."""
    if is_valid is True:
        return state
    return replace(state, status=jnp.where(is_valid, state.status, jnp.int32(Status.INVALID)))


def after_move(objective: Objective, state: State, moved: Moved) -> State:
    return replace(
        state,
        particles=objective.particles(moved.theta),
        chain=moved.chain,
        status=jnp.where(moved.failed, jnp.int32(Status.DIVERGED), state.status),
        info=state.info | {"step_size": moved.step_size, "grad_evals": state.info["grad_evals"] + moved.grad_evals},
        record=state.record._replace(acceptance=moved.acceptance),
    )


def annealed(state: State, anneal: Any, t: Array) -> State:
    """With the multiple of λ₂ for step `t` in its record."""
    factor = at_step(1 if anneal is None else anneal, t, state.offset.dtype)
    return replace(state, record=state.record._replace(anneal=factor))


def one_move(solver: Any) -> Any:
    """`_for_batches`, for a solver that has a sampler. More moves on one batch would fit its noise."""
    if solver.batch_size is not None:
        raise ValueError("With batches=True your loader chooses the batches: leave the solver's batch_size out.")
    return replace(solver, sampler=replace(checked_sampler(solver.sampler, float), num_steps=1))


def with_acceptance(state: State, sampler: Sampler) -> dict[str, Array]:
    """The trace's row, with the acceptance rate of a sampler that has one."""
    return state.info | {"acceptance": state.record.acceptance} if sampler._adjusted else state.info
