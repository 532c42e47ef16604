"""Augmented Particle Dual Averaging."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_dataclass

from pdajax._base.checks import check_optional_counts, check_switch
from pdajax._base.random import Purpose, key_for
from pdajax._base.trees import STATIC, flatten
from pdajax._objectives.composite import Composite
from pdajax._objectives.statement import Offers, Statement
from pdajax._samplers.kinetic import KineticLangevin
from pdajax._samplers.run import run
from pdajax._samplers.sampler import Sampler, at_step, checked_sampler
from pdajax._samplers.target import start_chain
from pdajax._solvers.augmented.inertia import root_inertia
from pdajax._solvers.augmented.softening import Softening, sketch, sketch_rank
from pdajax._solvers.augmented.target import BELOW_STIFFEST, augmented_target
from pdajax._solvers.birth_death import Doubts, birth_death, pair_count, undifferentiated
from pdajax._solvers.memories import AugmentedMemory
from pdajax._solvers.mfld import MFLD
from pdajax._solvers.solver import BUDGET, Solver, after_move, require_dual
from pdajax._solvers.state import State

ABOVE_CONFINEMENT = 5.0  # Λ* over μ. The loss is then met to within a fifth even before the dual has learnt


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class AugmentedPDA(Solver):
    """The solver to try first. It moves as MFLD does, but averages as PDA does where MFLD would need small steps:

        ĝ = g + P·(ℓ′(z, y) − g),   update the particles on V with ĝ for ℓ′,   g ← g + w·(ĝ − g)

    `P` is near 1 on most patterns of the predictions, and small on the few that the particles can change fastest.
    At the optimum `g = ℓ′` whatever `P` is. It takes a `Problem` on finite data, a `Mixture` or `Moments`.

    Attributes:
        sampler: `KineticLangevin` or `Langevin`. One outer step is `sampler.num_steps` updates, with one `P`.
        batch_size: Estimate each gradient from this many examples. Their noise then limits the step, so `P` is 1.
        rank: How many patterns `P` can soften; at most one for each particle. `None` chooses it from the shapes.
        birth_death: After each outer step, let particles that are trapped in high wells jump onto low ones.

    Example:
        ```python
        solver = pdajax.AugmentedPDA()
        solution = pdajax.solve(problem, solver, particles, num_steps=200, tolerance=0.01, key=jax.random.key(0))
        ```
    """

    sampler: Sampler = field(default_factory=KineticLangevin)
    batch_size: int | None = field(default=None, metadata=STATIC)
    rank: int | None = field(default=None, metadata=STATIC)
    birth_death: bool = field(default=True, metadata=STATIC)

    def _advance(self, objective: Composite, state: State) -> State:
        if not self._predicts_all(objective):
            plain = MFLD(sampler=self.sampler, batch_size=self.batch_size, birth_death=self.birth_death)
            return plain._advance(objective, state)
        t, theta, root = state.step, flatten(state.particles), state.memory.root_inertia
        budget = BUDGET * self._scale(objective, state)
        soften = self._softening(objective, state, budget)
        target = augmented_target(objective, theta, state.dual, state.outputs, soften, root, budget)
        moved = run(self.sampler, target, theta * root, state.chain, t, key_for(state.seed, Purpose.SAMPLER, t))
        state = replace(state, dual=moved.last.extra.dual)
        moved = moved._replace(theta=moved.theta / root, grad_evals=moved.grad_evals + 1)  # the sketch costs about one
        if self.birth_death:
            found, moved = moved.last.extra, moved._replace(theta=undifferentiated(moved.theta))
            doubts = Doubts(objective.potential(found.dual), found.outputs, relief=soften.__call__, budget=budget)
            moved = birth_death(objective, moved, found.heights, objective.lambda2, doubts, pair_count(theta), t)
        return self._measured(objective, after_move(objective, state, moved))

    def _softening(self, objective: Composite, state: State, budget: Array) -> Softening:
        theta, z, key = flatten(state.particles), state.outputs, key_for(state.seed, Purpose.SKETCH, state.step)
        y = sketch(objective, theta, z, state.memory.root_inertia, sketch_rank(self.rank, theta, z), key)
        step, stiffest = self.sampler.step_size, state.chain.curvature
        if step is not None:  # then soften to what the user's step can take
            stiffest = self.sampler._curvature_for(at_step(step, state.step, theta.dtype), theta.shape[1])
        least = jnp.maximum(BELOW_STIFFEST * stiffest, ABOVE_CONFINEMENT * objective.confinement(theta))
        # A softened mode's thermal motion adds λ₂/2M, times its curvature over Λ*, to the risk.
        return Softening.of(objective, y, z, least, objective.lambda2 / (2 * len(theta) * budget))

    def _start(self, objective: Composite, state: State) -> State:
        theta = flatten(state.particles)
        chain = start_chain(objective.space, theta, objective.lambda2, key_for(state.seed, Purpose.START))
        if not self._predicts_all(objective):
            return replace(state, chain=chain)
        root = root_inertia(objective, theta, state.outputs, key_for(state.seed, Purpose.OFFSET))
        return replace(state, chain=chain, memory=AugmentedMemory(root))

    def _batch_size(self) -> int | None:
        return self.batch_size

    def _predicts_all(self, objective: Any) -> bool:
        return self.batch_size is None or self.batch_size >= objective.count

    def _check_objective(self, offers: Offers, name: str) -> None:
        require_dual(self, offers, name)

    def _checked(self, problem: Statement, dtype: Any) -> Self:
        check_optional_counts(batch_size=self.batch_size, rank=self.rank)
        check_switch("birth_death", self.birth_death)
        sampler = checked_sampler(self.sampler, dtype)
        if sampler._adjusted:
            raise ValueError("MALA needs a fixed potential, and AugmentedPDA's moves: use KineticLangevin or Langevin.")
        return replace(self, sampler=sampler)
