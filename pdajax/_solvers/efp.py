"""Entropic fictitious play."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_dataclass

from pdajax._base.checks import require
from pdajax._base.random import Purpose, key_for
from pdajax._base.trees import Scalar, Schedule, flatten, wrap_callables
from pdajax._objectives.composite import Composite
from pdajax._objectives.statement import Offers, Statement
from pdajax._samplers.kinetic import KineticLangevin
from pdajax._samplers.run import run
from pdajax._samplers.sampler import Sampler, as_schedule, at_step, checked_sampler
from pdajax._samplers.target import start_chain
from pdajax._solvers.examples import dual_weight
from pdajax._solvers.memories import EFPMemory
from pdajax._solvers.offset import FRICTION, measure_offset
from pdajax._solvers.solver import Solver, after_move, require_dual, with_acceptance
from pdajax._solvers.state import State
from pdajax._solvers.targets import gibbs_target


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class EFP(Solver):
    """Entropic fictitious play, which averages predictions where PDA averages loss derivatives:

        u ← u + α·(z − u),  g = ℓ′(u, y),  then move the particles toward the Gibbs distribution of g

    It takes a `Problem` on finite data, a `Mixture` or `Moments`.

    Attributes:
        sampler: The inner loop.
        step_size: `α` in (0, 1], or a function of the outer step `t = 1, 2, …`. `None` takes PDA's weight
            `2/(t + t₀ + 1)` with its measured offset, and lets `g` grow from 0 as PDA's does.
    """

    sampler: Sampler = field(default_factory=lambda: KineticLangevin(num_steps=2))
    step_size: Scalar | Schedule | None = None

    _gibbs: ClassVar[bool] = True

    def __post_init__(self) -> None:
        wrap_callables(self, "step_size")

    def _advance(self, objective: Composite, state: State) -> State:
        t, theta, (u, mass) = state.step, flatten(state.particles), state.memory
        alpha = dual_weight(t + state.offset) if self.step_size is None else at_step(self.step_size, t, u.dtype)
        mass = mass + alpha * (1 - mass)  # the weight that the predictions so far carry
        # Negated, a mixture's outputs are a dual.
        u = -objective.outer.average_in(-u, -state.outputs, ..., alpha / mass)
        dual = objective.outer.average_in(objective.outer.first_dual(u), objective.outer.slopes(u), ..., mass)
        target = gibbs_target(objective, dual, theta)
        if self.step_size is None:
            target = target._replace(friction=FRICTION)
        moved = run(self.sampler, target, theta, state.chain, t, key_for(state.seed, Purpose.SAMPLER, t))
        state = replace(state, dual=dual, memory=EFPMemory(u, mass))
        return self._examples(objective).measured(after_move(objective, state, moved))

    def _start(self, objective: Composite, state: State) -> State:
        theta = flatten(state.particles)
        chain = start_chain(objective.space, theta, 1.0, key_for(state.seed, Purpose.START))
        mass = jnp.full_like(state.offset, self.step_size is not None)
        state = replace(state, chain=chain, memory=EFPMemory(state.outputs, mass))
        if self.step_size is not None:
            return state
        return replace(state, offset=measure_offset(objective, theta, None, key_for(state.seed, Purpose.OFFSET)))

    def _remembering(self, state: State) -> State:
        return replace(state, memory=state.memory._replace(average=state.outputs))

    def _info(self, state: State) -> dict[str, Array]:
        return with_acceptance(state, self.sampler)

    def _check_objective(self, offers: Offers, name: str) -> None:
        require_dual(self, offers, name)

    def _checked(self, problem: Statement, dtype: Any) -> Self:
        step_size = as_schedule("step_size", self.step_size, dtype)
        if step_size is not None and not callable(step_size):
            message = "EFP's step_size is an averaging weight, so at most 1; got {}."
            require(lambda weight: weight <= 1, step_size, message=lambda *_: message.format(self.step_size))
        return replace(self, sampler=checked_sampler(self.sampler, dtype), step_size=step_size)
