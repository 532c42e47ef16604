"""Mean-field Langevin dynamics."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax.tree_util import register_dataclass

from pdajax._base.checks import check_optional_counts, check_switch
from pdajax._base.random import Purpose, key_for
from pdajax._base.status import Status
from pdajax._base.trees import STATIC, Schedule, flatten, wrap_callables
from pdajax._objectives.lagrangian import lagrangian
from pdajax._objectives.objective import Objective
from pdajax._objectives.statement import Offers, Statement
from pdajax._samplers.kinetic import KineticLangevin
from pdajax._samplers.run import Moved, run
from pdajax._samplers.sampler import Sampler, as_schedule, checked_sampler
from pdajax._samplers.target import Target, start_chain
from pdajax._solvers.birth_death import JumpTest, birth_death, pair_count, undifferentiated
from pdajax._solvers.hops import hop_together
from pdajax._solvers.multipliers import followed, stiffened
from pdajax._solvers.solver import BUDGET, Advice, Solver, after_move, annealed, one_move
from pdajax._solvers.state import State
from pdajax._solvers.targets import mean_field_target

BATCH_ERRORS = 4.0  # standard deviations of a batch's error in V, which a jump's fall must also pass


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class MFLD(Solver):
    """Mean-field Langevin dynamics: a sampler at temperature λ₂ on the first variation, which for a `Problem` is

        V(θ) = mean ℓ′(zᵢ, yᵢ)·h(θ, xᵢ) + λ₁·r(θ)

    with `z` recomputed at every update. It takes every objective. With `Langevin` this is noisy gradient descent.
    One outer step is `sampler.num_steps` updates.

    Attributes:
        sampler: `KineticLangevin` or `Langevin`.
        batch_size: Estimate each gradient from this many examples.
        anneal: A function of the outer step `t = 1, 2, …` that multiplies λ₂. Let it end at 1.
        birth_death: After each outer step, let particles that are trapped in high wells jump onto low ones.
            A `Functional` doesn't say which are high, so it can't be used with one.

    Example:
        ```python
        solution = pdajax.solve(problem, pdajax.MFLD(), particles, num_steps=50, key=jax.random.key(0))
        ```
    """

    sampler: Sampler = field(default_factory=KineticLangevin)
    batch_size: int | None = field(default=None, metadata=STATIC)
    anneal: Schedule | None = None
    birth_death: bool = field(default=False, metadata=STATIC)

    _constrains: ClassVar[bool] = True

    def __post_init__(self) -> None:
        wrap_callables(self, "anneal")

    def _advance(self, objective: Objective, state: State) -> State:
        examples = self._examples(objective)
        t, theta, state = state.step, flatten(state.particles), annealed(state, self.anneal, state.step)
        temperature, scale = objective.lambda2 * state.record.anneal, examples.scale(state)
        if (multipliers := state.multipliers) is not None:
            multipliers = stiffened(objective, theta, multipliers, temperature, scale, state.chain.curvature, t)
        tilted = lagrangian(objective, multipliers)
        if objective.space.choices:
            key = key_for(state.seed, Purpose.HOPS, t)
            theta = hop_together(tilted, theta, temperature, self.batch_size, self.sampler.num_steps, t, key)
        target = mean_field_target(tilted, theta, temperature, state.chain.curvature, self.batch_size, BUDGET * scale)
        moved = run(self.sampler, target, theta, state.chain, t, key_for(state.seed, Purpose.SAMPLER, t))
        state = examples.track_dual(state)
        if self.birth_death:
            moved = self._jumped(tilted, state, moved._replace(theta=undifferentiated(moved.theta)), target)
        if multipliers is not None:
            damping = self.sampler._pace(target, theta, moved.step_size).damping * self.sampler.num_steps
            state = replace(state, multipliers=followed(objective, moved.theta, multipliers, damping, t))
        seen = None if moved.last is None or target.subsampled or tilted is not objective else moved.last.extra
        return examples.measured(after_move(objective, state, moved), seen and (seen.risk, seen.outputs))

    def _jumped(self, objective: Any, state: State, moved: Moved, target: Target) -> Moved:
        """The averaged dual must agree with `V`, which a passing oscillation may have tilted."""
        theta, examples = moved.theta, self._examples(objective)
        batch, other = (
            objective.halves()
            if objective.offers.one_batch
            else (examples.batch(state.seed, state.step + ahead) for ahead in (0, 1))
        )
        if examples.predicts_all and moved.last is not None:
            now, evals = moved.last.extra, 0
        else:
            now, evals = batch.field(theta), 1
        if not examples.predicts_all:
            second_opinion = other.first_variation(theta)
            test = JumpTest(second_opinion, now.outputs, BATCH_ERRORS * jnp.std(second_opinion(theta)[0] - now.value))
        else:
            is_averaged = state.dual is not None and state.multipliers is None
            test = JumpTest(batch.potential(state.dual) if is_averaged else batch.first_variation(theta), now.outputs)
        moved = moved._replace(grad_evals=moved.grad_evals + evals)
        return birth_death(batch, moved, now.value, target.temperature, test, pair_count(theta), state.step)

    def _for_batches(self) -> Self:
        return one_move(self)

    def _start(self, objective: Objective, state: State) -> State:
        state = annealed(state, self.anneal, state.step + 1)
        temperature, key = objective.lambda2 * state.record.anneal, key_for(state.seed, Purpose.START)
        return replace(state, chain=start_chain(objective.space, flatten(state.particles), temperature, key))

    def _advice(self, offers: Offers) -> Advice:
        start_hot = [(Status.NOT_MIXED, "So does an anneal schedule that starts hot.")]
        return super()._advice(offers) + start_hot * (not offers.first_variation)

    def _check_objective(self, offers: Offers, name: str) -> None:
        super()._check_objective(offers, name)
        if self.birth_death and not offers.first_variation:
            raise TypeError(
                "birth_death compares the first variation between particles, which a Functional doesn't give: "
                "use MFLD(), or state the objective as a Problem, a Mixture, Moments or an Interaction."
            )

    def _checked(self, problem: Statement, dtype: Any) -> Self:
        check_optional_counts(batch_size=self.batch_size)
        check_switch("birth_death", self.birth_death)
        sampler = checked_sampler(self.sampler, dtype)
        if sampler._adjusted:
            raise ValueError("MALA needs a fixed potential, and MFLD's moves: use KineticLangevin or Langevin.")
        return replace(self, sampler=sampler, anneal=as_schedule("anneal", self.anneal, dtype, allow_zero=True))
