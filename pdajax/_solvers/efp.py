"""Entropic fictitious play."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_dataclass

from pdajax._checks import as_schedule, concrete
from pdajax._potentials import gibbs_target
from pdajax._problem import Problem, is_stream
from pdajax._random import Purpose, key_for
from pdajax._risk import slopes
from pdajax._samplers.kinetic import KineticLangevin
from pdajax._samplers.sampler import Sampler, at_step, checked_sampler
from pdajax._samplers.target import start_chain
from pdajax._solvers.offset import DAMPING, measure_offset
from pdajax._solvers.solver import Solver, after_move, dual_weight
from pdajax._solvers.state import State
from pdajax._solvers.verdict import verdict
from pdajax._trees import Scalar, Schedule, flatten, wrap_callables


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class EFP(Solver):
    """Entropic fictitious play, which averages predictions where PDA averages loss derivatives:

        u ← u + α·(z − u),  g = ℓ′(u, y),  then move the particles toward the Gibbs distribution of g

    It needs finite data.

    Attributes:
        sampler: The inner loop.
        step_size: `α` in (0, 1], or a function of the outer step `t = 1, 2, …`. `None` takes PDA's weight
            `2/(t + t₀ + 1)` with its measured offset, and fades `g` in from 0 as PDA does.
    """

    sampler: Sampler = field(default_factory=lambda: KineticLangevin(num_steps=2))
    step_size: Scalar | Schedule | None = None

    _gibbs: ClassVar[bool] = True

    def __post_init__(self) -> None:
        wrap_callables(self, "step_size")

    def _advance(self, problem: Problem, state: State, t: Array) -> State:
        (x, y), u, mass = problem.data, state.memory["average"], state.memory["mass"]
        alpha = dual_weight(t + state.offset) if self.step_size is None else at_step(self.step_size, t, u.dtype)
        mass = mass + alpha * (1 - mass)  # the weight that the predictions so far carry
        u = u + alpha / mass * (state.outputs - u)
        state = replace(state, dual=mass * slopes(problem, u, y), memory={"average": u, "mass": mass})
        target = gibbs_target(problem, x, state.dual, 1.0, state.particles)
        if self.step_size is None:
            target = target._replace(damping=DAMPING)
        key = key_for(state.seed, Purpose.SAMPLER, t)
        return after_move(state, self.sampler._run(target, flatten(state.particles), state.chain, t, key))

    def _start(self, problem: Problem, state: State) -> State:
        chain = start_chain(flatten(state.particles), 1.0, key_for(state.seed, Purpose.START))
        mass = jnp.full_like(state.offset, self.step_size is not None)
        state = replace(state, chain=chain, memory={"average": state.outputs, "mass": mass})
        if self.step_size is not None:
            return state
        key = key_for(state.seed, Purpose.OFFSET)
        return replace(state, offset=measure_offset(problem, state.particles, None, key))

    def _verdict(self, problem: Problem, state: State) -> Array:
        return verdict(problem, state, None)

    def _checked(self, problem: Problem, dtype: Any) -> Self:
        if is_stream(problem):
            raise ValueError("EFP averages predictions on fixed examples, so it can't take a Stream: use PDA or MFLD.")
        step_size = as_schedule("step_size", self.step_size, dtype)
        if step_size is not None and not callable(step_size) and (concrete(step_size) or 0) > 1:
            raise ValueError(f"EFP's step_size is an averaging weight, so at most 1; got {self.step_size}.")
        return replace(self, sampler=checked_sampler(self.sampler, dtype), step_size=step_size)
