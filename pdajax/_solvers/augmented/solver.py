"""Augmented Particle Dual Averaging."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_dataclass

from pdajax._base.checks import check_optional_counts, check_switch
from pdajax._base.random import Purpose, key_for, subkey
from pdajax._base.trees import STATIC, PyTree, Schedule, choose, flatten, only_if, select, wrap_callables
from pdajax._objectives.composite import Composite
from pdajax._objectives.objective import Objective
from pdajax._objectives.statement import Offers, Statement
from pdajax._samplers.kinetic import KineticLangevin
from pdajax._samplers.run import Moved, run
from pdajax._samplers.sampler import Sampler, as_schedule, at_step, checked_sampler
from pdajax._samplers.target import start_chain
from pdajax._solvers.augmented.jumps import tested, with_jumps
from pdajax._solvers.augmented.preconditioning import (
    BELOW_STIFFEST,
    Softening,
    augmented_target,
    root_inertia,
    sketch,
    sketch_rank,
)
from pdajax._solvers.augmented.warm_up import (
    GAUGE,
    Averaging,
    Plan,
    Updates,
    calmed,
    first_chain,
    gauge,
    is_finite,
    is_steady,
    next_chain,
    remembered,
    updated,
)
from pdajax._solvers.birth_death import JumpTest, birth_death, pair_count, undifferentiated
from pdajax._solvers.examples import Examples
from pdajax._solvers.memories import AugmentedMemory, WarmUpMemory
from pdajax._solvers.mfld import MFLD
from pdajax._solvers.solver import BUDGET, Solver, after_move, annealed, one_move, require_dual
from pdajax._solvers.state import State

ABOVE_CONFINEMENT = 5.0  # Λ* over μ. The loss is then met to within a fifth even before the dual has learnt
WATCHED = 4096  # examples, which give a risk to within a few per cent. With no more, the warm-up would save little
WIDE = 32  # numbers in a particle. From here on, the first Langevin steps are slow, and a quarter as many rows repay it
BATCH_SIZE = 256  # a smaller batch takes nearly as long, and a larger one gains less for each example
UPDATES_PER_MOVE = 10  # of the warm-up, for each of the sampler's in an outer step


def _is_plain(objective: Objective) -> bool:
    """Whether it needs moves that only `MFLD` makes."""
    return bool(objective.problem.constraints or objective.space.choices)


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class AugmentedPDA(Solver):
    """The solver to try first. It moves as MFLD does, but averages as PDA does where MFLD would need small steps:

        ĝ = g + P·(ℓ′(z, y) − g),   update the particles on V with ĝ for ℓ′,   g ← g + w·(ĝ − g)

    `P` is near 1 on most patterns of the predictions, and small on the few that the particles can change fastest.
    At the optimum `g = ℓ′` whatever `P` is. It takes a `Problem`, a `Mixture` or `Moments`. With constraints or a
    `Finite` leaf it is `MFLD` with birth–death.

    On a `Problem` of some thousands of examples, or a `Stream`, it warms up with cold moves on small batches, and the
    trace's `risk` is then that of a fixed sample.

    Attributes:
        sampler: `KineticLangevin` or `Langevin`. One outer step is `sampler.num_steps` updates, with one `P`.
        batch_size: Estimate every gradient from this many examples. `None` is best, unless a pass is too dear.
        rank: How many patterns `P` can soften; at most one for each particle. `None` chooses it from the shapes.
        birth_death: After each outer step, let particles that are trapped in high wells jump onto low ones.
        anneal: A function of the outer step `t = 1, 2, …` that multiplies λ₂. Let it end at 1.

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
    anneal: Schedule | None = None

    _constrains: ClassVar[bool] = True

    def __post_init__(self) -> None:
        wrap_callables(self, "anneal")

    def _advance(self, objective: Composite, state: State) -> State:
        """A trace can't know the phase, so it holds both."""
        warm_up, sampling = (functools.partial(kind(**vars(self))._advance, objective) for kind in (WarmUp, Sampling))
        if not self._warms_up(objective):
            return sampling(state)
        return only_if(~state.is_warming_up, sampling, only_if(state.is_warming_up, warm_up, state))

    def _on_host(self, stated: Statement, problem: Statement, particles: PyTree) -> Callable[[State], Solver]:
        """Each phase compiles only when it is reached."""

        def phase(state: State) -> Solver:
            chain = jax.device_get(state.chain._replace(velocity=None, direction=None))
            warms_up = replace(state, chain=chain).is_warming_up and self.sampler.step_size is None
            return (WarmUp if warms_up else Sampling)(**vars(self))

        return phase

    def _heated(self, objective: Composite, state: State, t: Array) -> tuple[Composite, State]:
        if self.anneal is None:
            return objective, state
        state = annealed(state, self.anneal, t)
        return objective.heated(state.record.anneal), state

    def _warms_up(self, objective: Objective) -> bool:
        """A step that the user gave is taken as given, from the first."""
        fewest = WATCHED if objective.space.dimension < WIDE else WATCHED // 4
        is_worthwhile = objective.problem._is_larger_than(self.batch_size or fewest, objective.like)
        is_possible = objective.offers.additive and not _is_plain(objective)
        return is_possible and is_worthwhile and self.sampler.step_size is None

    def _watched(self, objective: Any, state: State) -> State:
        """Measured, with the risk on one fixed sample. Predictions on all the examples wait for `Sampling`."""
        examples = self._examples(objective)
        risk, z = objective.sample(WATCHED, key_for(state.seed, Purpose.VERDICT)).measure(flatten(state.particles))
        if not examples.predicts_all:
            z = examples.batch(state.seed, state.step + 1).outputs(flatten(state.particles))
        elif objective.problem._is_larger_than(WATCHED, objective.like):
            z = jnp.zeros((objective.count, *z.shape[1:]), z.dtype) if state.outputs is None else state.outputs
        return examples.measured(state, (risk, z))

    def _refreshed(self, objective: Objective, state: State) -> State:
        measured = self._examples(objective).measured
        if not self._warms_up(objective):
            return measured(state)
        state = self._watched(objective, state)
        return state if state.chain is None else only_if(~state.is_warming_up, measured, state)

    def _for_batches(self) -> Self:
        return one_move(self)

    def _start(self, objective: Composite, state: State) -> State:
        (objective, state), theta = self._heated(objective, state, state.step + 1), flatten(state.particles)
        chain = start_chain(objective.space, theta, objective.lambda2, key_for(state.seed, Purpose.START))
        if self._warms_up(objective):
            chain = first_chain(objective, theta, chain, key_for(state.seed, Purpose.SAMPLER))
        if objective.offers.one_batch:
            return replace(state, chain=chain, memory=WarmUpMemory(state.offset, state.offset))
        if not self._examples(objective).predicts_all:
            return replace(state, chain=chain)
        root = root_inertia(objective, theta, state.outputs, key_for(state.seed, Purpose.OFFSET))
        return replace(state, chain=chain, memory=AugmentedMemory(root))

    def _examples(self, objective: Any) -> Examples:
        is_whole = objective.offers.finite and (self.batch_size is None or self.batch_size >= objective.count)
        return Examples(objective, self.batch_size, is_whole)

    def _check_objective(self, offers: Offers, name: str) -> None:
        require_dual(self, offers, name, streams=True)

    def _checked(self, problem: Statement, dtype: Any) -> Self:
        check_optional_counts(batch_size=self.batch_size, rank=self.rank)
        check_switch("birth_death", self.birth_death)
        sampler = checked_sampler(self.sampler, dtype)
        if sampler._adjusted:
            raise ValueError("MALA needs a fixed potential, and AugmentedPDA's moves: use KineticLangevin or Langevin.")
        return replace(self, sampler=sampler, anneal=as_schedule("anneal", self.anneal, dtype, allow_zero=True))


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class WarmUp(AugmentedPDA):
    """The first phase: cold moves on small batches."""

    def _lasts(self, state: State) -> Array:
        return state.is_warming_up

    def _advance(self, objective: Any, state: State) -> State:
        (objective, state), is_single = self._heated(objective, state, state.step), objective.offers.one_batch
        size: Any = self.batch_size or (BATCH_SIZE if objective.offers.finite else None)
        count = 1 if is_single else UPDATES_PER_MOVE * self.sampler.num_steps
        theta, plan = flatten(state.particles), Plan(state.step, count, size, key_for(state.seed, Purpose.RESTART))
        sample = objective.sample(GAUGE, subkey(plan.key, plan.t))
        past, (scale, risk) = Averaging.stored_in(state.chain), gauge(sample, theta)
        if is_single:
            memory = remembered(objective.batch, theta, past.offset, scale, state.memory, plan.t)
            state, scale = replace(state, memory=memory), memory.scale
        # The particles' heights take a pass over the examples, which must cost less than the step itself.
        may_jump = self.birth_death and objective.offers.finite and objective.count <= count * size
        theta, offset, has_jumped = (
            with_jumps(objective, state, plan, scale) if may_jump else (theta, past.offset, None)
        )
        made = updated(objective, sample, theta, past._replace(offset=offset), plan, scale, risk)
        new = self._ended(objective, state, made, plan)
        return new if has_jumped is None else tested(objective, state, new, plan, has_jumped)

    def _ended(self, objective: Any, state: State, made: Updates, plan: Plan) -> State:
        """With the updates kept if they were steady, and the chain for the next step."""
        past, is_single = Averaging.stored_in(state.chain), objective.offers.one_batch
        examples = self._examples(objective)
        gradients: Any = plan.moves * (plan.size / objective.count if examples.predicts_all else 1)
        state = state if examples.predicts_all else examples.track_dual(state)
        moved = Moved(made.theta, state.chain, made.step, gradients, state.record.acceptance, jnp.bool_(False))
        new = self._watched(objective, after_move(objective, state, moved))
        before, after = state.energy(objective), new.energy(objective)
        is_sound = is_finite(made, before - after)
        has_swung = is_sound & ~is_steady(made, before - after, plan)
        new = choose(is_sound & ~has_swung, new, state)

        fall = made.friction * state.memory.slope if is_single else before - after
        made, key = made._replace(theta=flatten(new.particles)), key_for(state.seed, Purpose.START, plan.t)
        chain = next_chain(objective, past.share, made, fall, is_sound, plan, key)
        new = replace(new, chain=select(has_swung, calmed(past), chain))
        return replace(new, record=select(new.is_warming_up, new.record, new.record.with_short_memory()))


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Sampling(AugmentedPDA):
    """The second phase: Langevin moves, and birth–death."""

    def _advance(self, objective: Composite, state: State) -> State:
        objective, state = self._heated(objective, state, state.step)
        return self._langevin_step(objective, self._caught_up(objective, state) if self._warms_up(objective) else state)

    def _caught_up(self, objective: Composite, state: State) -> State:
        """Before the first Langevin step, the predictions and the dual catch up with the particles."""

        def caught_up(state: State) -> State:
            z = objective.outputs(flatten(state.particles))
            return replace(state, outputs=z, dual=jnp.where(state.step > 1, objective.outer.slopes(z), state.dual))

        predicts_all = self._examples(objective).predicts_all
        return only_if(state.chain.curvature == 0, caught_up, state) if predicts_all else state

    def _langevin_step(self, objective: Composite, state: State) -> State:
        examples = self._examples(objective)
        if not examples.predicts_all or _is_plain(objective):
            plain = MFLD(
                sampler=self.sampler,
                batch_size=None if examples.predicts_all else self.batch_size,
                birth_death=self.birth_death,
            )
            new = plain._advance(objective, state)
            return replace(new, record=new.record._replace(anneal=state.record.anneal))
        t, theta, root = state.step, flatten(state.particles), state.memory.root_inertia
        budget = BUDGET * examples.scale(state)
        soften = self._softening(objective, state, budget)
        target = augmented_target(objective, theta, state.dual, state.outputs, soften, root, budget)
        moved = run(self.sampler, target, theta * root, state.chain, t, key_for(state.seed, Purpose.SAMPLER, t))
        state = replace(state, dual=moved.last.extra.dual)
        moved = moved._replace(theta=moved.theta / root, grad_evals=moved.grad_evals + 1)  # the sketch costs about one
        if self.birth_death:
            found, moved = moved.last.extra, moved._replace(theta=undifferentiated(moved.theta))
            test = JumpTest(objective.potential(found.dual), found.outputs, relief=soften.__call__, budget=budget)
            moved = birth_death(objective, moved, found.heights, objective.lambda2, test, pair_count(theta), t)
        return examples.measured(after_move(objective, state, moved))

    def _softening(self, objective: Composite, state: State, budget: Array) -> Softening:
        theta, z, key = flatten(state.particles), state.outputs, key_for(state.seed, Purpose.SKETCH, state.step)
        y = sketch(objective, theta, z, state.memory.root_inertia, sketch_rank(self.rank, theta, z), key)
        step, stiffest = self.sampler.step_size, state.chain.curvature
        if step is not None:  # then soften to what the user's step can take
            stiffest = self.sampler._curvature_for(at_step(step, state.step, theta.dtype), theta.shape[1])
        least = jnp.maximum(BELOW_STIFFEST * stiffest, ABOVE_CONFINEMENT * objective.confinement(theta))
        # A softened mode's thermal motion adds λ₂/2M, times its curvature over Λ*, to the risk.
        share = jnp.where(objective.lambda2 > 0, objective.lambda2 / (2 * len(theta) * budget), 0)
        return Softening.of(objective, y, z, least, share)
