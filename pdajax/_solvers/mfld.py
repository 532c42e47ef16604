"""Mean-field Langevin dynamics."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_dataclass

from pdajax._checks import as_schedule, check_optional_counts
from pdajax._potentials import mean_field_target
from pdajax._problem import Problem
from pdajax._random import Purpose, key_for
from pdajax._samplers.kinetic import KineticLangevin
from pdajax._samplers.mala import MALA
from pdajax._samplers.sampler import Sampler, at_step, checked_sampler
from pdajax._samplers.target import start_chain
from pdajax._solvers.solver import Solver, after_move, heat_budget
from pdajax._solvers.state import State
from pdajax._solvers.verdict import verdict
from pdajax._trees import STATIC, Schedule, flatten, wrap_callables


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class MFLD(Solver):
    """Mean-field Langevin dynamics: a sampler at temperature λ₂ on

        V(θ) = mean ℓ′(zᵢ, yᵢ)·h(θ, xᵢ) + λ₁·r(θ)

    with `z` recomputed at every update. With `Langevin` this is noisy gradient descent. One outer step
    is `sampler.num_steps` updates.

    Attributes:
        sampler: `KineticLangevin` or `Langevin`.
        batch_size: Estimate each gradient from this many examples.
        anneal: A function of the outer step `t = 1, 2, …` that multiplies λ₂. Let it end at 1.
    """

    sampler: Sampler = field(default_factory=KineticLangevin)
    batch_size: int | None = field(default=None, metadata=STATIC)
    anneal: Schedule | None = None

    def __post_init__(self) -> None:
        wrap_callables(self, "anneal")

    def _advance(self, problem: Problem, state: State, t: Array) -> State:
        budget = None if self._watches_all(problem) else heat_budget(problem, state)
        target = mean_field_target(problem, state.particles, self._temperature(problem, t), self.batch_size, budget)
        key = key_for(state.seed, Purpose.SAMPLER, t)
        moved = self.sampler._run(target, flatten(state.particles), state.chain, t, key)
        return after_move(self._track_dual(problem, state, t), moved)

    def _temperature(self, problem: Problem, t: Array) -> Any:
        return problem.lambda2 * at_step(1 if self.anneal is None else self.anneal, t, jnp.result_type(problem.lambda2))

    def _start(self, problem: Problem, state: State) -> State:
        temperature = self._temperature(problem, state.step + 1)
        chain = start_chain(flatten(state.particles), temperature, key_for(state.seed, Purpose.START))
        return replace(state, chain=chain)

    def _batch_size(self) -> int | None:
        return self.batch_size

    def _verdict(self, problem: Problem, state: State) -> Array:
        return verdict(replace(problem, lambda2=self._temperature(problem, state.step)), state, self.batch_size)

    def _checked(self, problem: Problem, dtype: Any) -> Self:
        check_optional_counts(batch_size=self.batch_size)
        if isinstance(self.sampler, MALA):
            raise ValueError("MALA needs a fixed potential, and MFLD's moves: use KineticLangevin or Langevin.")
        anneal = as_schedule("anneal", self.anneal, dtype, allow_zero=True)
        return replace(self, sampler=checked_sampler(self.sampler, dtype), anneal=anneal)
