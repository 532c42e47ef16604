"""The exchange method as a solver."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import register_dataclass

from pdajax._base.arrays import when, while_loop
from pdajax._base.random import Purpose, key_for, subkey
from pdajax._base.trees import PyTree, flatten, rounding, select
from pdajax._exchange.choice import host_program, iterate_of, running, traced_program
from pdajax._exchange.dense import Dense
from pdajax._exchange.merging import distinct
from pdajax._exchange.program import Program
from pdajax._exchange.rounds import CARRIED, Progress, advanced, first_progress
from pdajax._objectives.objective import Objective
from pdajax._objectives.statement import Offers, Statement
from pdajax._solvers.memories import ConicMemory
from pdajax._solvers.solver import Solver
from pdajax._solvers.state import State

CONFIRMATIONS = 3  # rounds in one step, at most


class Outcome(NamedTuple):
    """Of a round, for a state of a fixed number of particles."""

    theta: Array
    weights: Array
    multipliers: Array
    carried: Array
    bound: Array
    gap: Array
    gradients: Array


def _aimed(program: Program, start: Progress, count: int, key: Any, goal: Array) -> Progress:
    """A round; and if that seems to close the gap, another, whose searches must confirm it."""
    xp = program.xp

    def goes_on(now: Progress) -> Array:
        seems_closed = (program.gap(now.at, now.bound) <= goal) & (now.rounds < CONFIRMATIONS)
        return (now.rounds == 0) | seems_closed & ~now.is_closed

    end = while_loop(xp, goes_on, lambda now: advanced(program, now, count, subkey(key, now.rounds), goal), start)
    spare = goal - program.gap(end.at, end.bound)
    if isinstance(program, Dense):
        end = end._replace(at=when(xp, end.is_closed, lambda at: distinct(program, at, spare / 2), end.at))
    return end._replace(bound=xp.where(end.is_closed | (spare < 0), end.bound, -np.inf))


def _round(program: Program, state: State, key: Any, goal: Array | None) -> Outcome:
    count, memory = len(state.memory.weights), state.memory
    at = iterate_of(program, state.particles, memory.weights, state.multipliers)
    start = first_progress(program, at, memory.carried.astype(at.points.dtype))
    end = advanced(program, start, count, key) if goal is None else _aimed(program, start, count, key, goal)
    figures = end.carried, end.bound, program.gap(end.at, end.bound), end.gradients / count
    at = program.padded(end.at, count)
    return Outcome(at.points, at.weights, at.multipliers, *figures)


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class ConicDescent(Solver):
    """Particles with masses, at no temperature: for optima that are a few points, such as sparse ones.

    Each step is a round of the exchange method. It searches for the minima of `V`, solves for the best masses on those
    and the particles, and then moves positions and masses together: by Newton's method in a few dimensions, and else by
    conic descent (Chizat, 2019). There is nothing to tune.
    Ten or twenty steps are often enough. Read the masses from `solution.weights`: those not needed are exactly 0.

    It takes a `Problem` on finite data, with or without `free_mass`; a `Mixture`; `Moments`; or an `Interaction` whose
    kernel is finite everywhere. It ignores λ₂. The trace gains `mass`, the total; `support`, how many particles
    have any; and `gap`, the energy less the lower bound that the step's search gives for a convex loss.

    Example:
        ```python
        mixture = pdajax.Mixture(log_likelihood=lambda mean, x: -((x - mean) ** 2) / 2, data=jnp.array([-3.0, 3, 3]))
        solution = pdajax.solve(mixture, pdajax.ConicDescent(), jnp.zeros(8), num_steps=5, key=jax.random.key(0))
        assert abs(solution.weights @ (solution.particles > 0) - 2 / 3) < 1e-3
        ```
    """

    _entropic: ClassVar[bool] = False
    _weighs: ClassVar[bool] = True
    _constrains: ClassVar[bool] = True

    @property
    def _goal(self) -> Array | None:
        return None

    def _start(self, objective: Objective, state: State) -> State:
        theta = flatten(state.particles)
        weights = jnp.full(len(theta), 1 / len(theta), theta.dtype)
        info = {name: value for name, value in state.info.items() if name != "step_size"}
        unknown = jnp.asarray(jnp.finfo(theta.dtype).max)
        info |= {"mass": weights.sum(), "support": jnp.int32(len(theta)), "gap": unknown}
        return replace(state, info=info, memory=ConicMemory(weights, jnp.resize(theta, (CARRIED, theta.shape[1]))))

    def _on_host(self, stated: Statement, problem: Statement, particles: PyTree) -> Callable[[State], Solver] | None:
        if (program := host_program(stated, problem, particles, aims=self._goal is not None)) is None:
            return None

        def ahead(state: State) -> Solver:
            state, goal = jax.device_get((state, self._goal))
            key = np.random.default_rng([*state.seed, int(state.step)])
            with running(program):
                outcome = _round(program, state, key, None if goal is None else goal.astype(program.space.dtype))
                return Taken(outcome=jax.tree.map(functools.partial(np.asarray, dtype=state.offset.dtype), outcome))

        return ahead

    def _outcome(self, objective: Objective, state: State) -> Outcome:
        program = traced_program(objective.problem, objective.like, aims=self._goal is not None)
        return _round(program, state, key_for(state.seed, Purpose.SAMPLER, state.step), self._goal)

    def _advance(self, objective: Any, state: State) -> State:
        """A round in wider floats may end where the loss is not finite in these. It is then taken back."""
        new, multipliers, old = self._outcome(objective, state), state.multipliers, state
        state = replace(
            state,
            particles=objective.particles(new.theta),
            memory=ConicMemory(new.weights, new.carried),
            multipliers=multipliers and multipliers._replace(values=new.multipliers),
        )
        state = self._examples(objective).measured(state)
        energy = state.energy(objective)
        gap = jnp.maximum(new.gap, jnp.abs(energy - new.bound) + rounding(energy))
        info = {
            "grad_evals": state.info["grad_evals"] + new.gradients,
            "mass": new.weights.sum(),
            "support": jnp.sum(new.weights > 0, dtype=jnp.int32),
            "gap": jnp.fmin(gap, jnp.finfo(gap.dtype).max),
        }
        state = replace(state, info=state.info | info)
        if state.dual is not None:
            state = replace(state, dual=jnp.nan_to_num(objective.outer.slopes(state.outputs), posinf=0.0, neginf=0.0))
        return select(jnp.isfinite(old.energy(objective)) & ~jnp.isfinite(energy), old, state)

    def _info(self, state: State) -> dict[str, Array]:
        """A state holds only finite numbers."""
        gap = state.info["gap"]
        return state.info | {"gap": jnp.where(gap == jnp.finfo(gap.dtype).max, jnp.inf, gap)}

    def _aiming(self, offers: Offers, gap: Array) -> Solver:
        if not offers.convex:
            raise ValueError("A gap holds only for a convex energy. If this Interaction is one, pass convex=True.")
        return Aimed(goal=gap)

    def _check_objective(self, offers: Offers, name: str) -> None:
        if not offers.first_variation:
            raise TypeError(
                f"ConicDescent moves masses, which a {name} knows nothing of: it takes a Problem, a Mixture, Moments "
                f"or an Interaction. For this {name}, use MFLD() or GradientDescent(...)."
            )
        if not offers.finite:
            raise ValueError("ConicDescent compares exact energies, so it can't take a Stream: use MFLD or PDA.")

    def _checked(self, problem: Statement, dtype: Any) -> Self:
        return self


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Aimed(ConicDescent):
    """For a run that is called `OK` on its gap alone. So it searches harder, and checks that the loss is convex."""

    goal: Any

    @property
    def _goal(self) -> Array:
        return self.goal


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Taken(ConicDescent):
    """It records a round that the host has taken."""

    outcome: Outcome

    def _lasts(self, state: State) -> bool:
        return False

    def _outcome(self, objective: Objective, state: State) -> Outcome:
        return self.outcome
