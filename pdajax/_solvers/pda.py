"""Particle Dual Averaging."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_dataclass

from pdajax._checks import as_scalar, check_optional_counts
from pdajax._potentials import gibbs_target, subsampled_gibbs_target
from pdajax._problem import Problem, has_gaussian_prior, is_stream, prior_scale
from pdajax._random import Purpose, key_for, normal_beside
from pdajax._risk import slopes
from pdajax._samplers.kinetic import KineticLangevin
from pdajax._samplers.mala import MALA
from pdajax._samplers.sampler import Moved, Sampler, checked_sampler
from pdajax._samplers.target import Target, start_chain
from pdajax._solvers.lead import lead, track
from pdajax._solvers.offset import DAMPING, measure_offset
from pdajax._solvers.solver import Solver, after_move, average_in, dual_weight, heat_budget
from pdajax._solvers.state import State
from pdajax._solvers.verdict import verdict
from pdajax._solvers.wells import rescue
from pdajax._status import Status
from pdajax._trees import STATIC, Scalar, Schedule, flatten, wrap_callables


def gibbs_factor(t: Array) -> Array:
    """`c`, which multiplies the potential."""
    return t / (t + 2)


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class PDA(Solver):
    """Particle Dual Averaging (Nitanda, Wu and Suzuki, 2021). With `s = t + offset`, outer step `t` is

        g ← g + 2/(s+1)·(ℓ′(z, y) − g)
        move the particles toward exp(−f),  f(θ) = s/((s+2)·λ₂)·[mean gᵢ·h(θ, xᵢ) + λ₁·r(θ)]

    `PDA(offset=0, sampler=Langevin(step_size=η, num_steps=K))` is the published algorithm.

    Attributes:
        sampler: The inner loop.
        offset: `t₀`, which damps the first steps. `None` measures it; and, unless an option below is set,
            also aims the particles a few steps ahead of the dual, and frees those trapped in high wells.
        restart: Begin each inner loop from new draws of the prior. It needs the default regulariser, and
            an inner loop long enough to reach equilibrium.
        batch_size: Update the dual on this many examples a step.
        inner_batch_size: Estimate each inner gradient from this many examples.
        repeats: A function of `t = 1, 2, …`: how many times to run the sampler at that step.
        history: How many batches of a `Stream` to keep, one for each step. Required with a stream.
    """

    sampler: Sampler = field(default_factory=lambda: KineticLangevin(num_steps=2))
    offset: Scalar | None = None
    restart: bool = field(default=False, metadata=STATIC)
    batch_size: int | None = field(default=None, metadata=STATIC)
    inner_batch_size: int | None = field(default=None, metadata=STATIC)
    repeats: Schedule | None = None
    history: int | None = field(default=None, metadata=STATIC)

    _gibbs: ClassVar[bool] = True

    def __post_init__(self) -> None:
        wrap_callables(self, "repeats")

    def _advance(self, problem: Problem, state: State, t: Array) -> State:
        s = t + state.offset
        batch, slope = self._slopes(problem, state, t)
        rows = batch.rows
        if is_stream(problem):
            rows = (t - 1) * len(slope) + jnp.arange(len(slope))
            x = jax.tree.map(lambda kept, new: kept.at[rows].set(new), state.memory["x"], batch.x)
            state = replace(state, memory=state.memory | {"x": x})
        aim = state = replace(state, dual=average_in(state.dual, slope, rows, dual_weight(s)))
        if self._assisted():
            stiffness = state.chain.curvature / self._target(problem, state, gibbs_factor(s)).confinement
            ahead = lead(state.memory["residuals"], stiffness, self.sampler.num_steps) * dual_weight(s)
            aim = replace(state, dual=average_in(state.dual, slope, rows, jnp.minimum(ahead, 1)))
        moved = self._sample(problem, state, self._target(problem, aim, gibbs_factor(s)), t)
        if self._assisted():
            moved = rescue(problem, batch.x, slope, flatten(state.particles), moved, state.particles)
        return after_move(state, moved)

    def _measure(self, problem: Problem, state: State) -> State:
        new = super()._measure(problem, state)
        if not (self._assisted() and state.memory):  # which is empty before the first step
            return new
        before, now = (slopes(problem, z, problem.data[1]) - state.dual for z in (state.outputs, new.outputs))
        return replace(new, memory={"residuals": track(state.memory["residuals"], before, now)})

    def _assisted(self) -> bool:
        """Whether to lead and to rescue, which take exact potentials and warm starts."""
        options = self.offset, self.batch_size, self.inner_batch_size, self.repeats, self.history
        return not self.restart and all(option is None for option in options)

    def _target(self, problem: Problem, state: State, c: Array) -> Target:
        x = state.memory["x"] if is_stream(problem) else problem.data[0]
        potential = problem, x, state.dual, c, state.particles
        if self.inner_batch_size is None:
            target = gibbs_target(*potential)
        else:
            target = subsampled_gibbs_target(*potential, self.inner_batch_size, heat_budget(problem, state))
        return target._replace(damping=DAMPING) if self.offset is None and not self.restart else target

    def _sample(self, problem: Problem, state: State, target: Target, t: Array) -> Moved:
        theta, chain, key = flatten(state.particles), state.chain, key_for(state.seed, Purpose.SAMPLER, t)
        if self.restart:
            for_theta, for_velocity = jax.random.split(key_for(state.seed, Purpose.RESTART, t))
            theta = prior_scale(problem) * normal_beside(for_theta, theta)
            chain = chain._replace(velocity=normal_beside(for_velocity, theta))
        if self.repeats is None:
            return self.sampler._run(target, theta, chain, t, key, self.restart)
        count = jnp.ceil(self.repeats(t)).astype(jnp.int32)
        return self.sampler._repeat(target, theta, chain, t, key, count, self.restart)

    def _start(self, problem: Problem, state: State) -> State:
        chain = start_chain(flatten(state.particles), 1.0, key_for(state.seed, Purpose.START))
        first = self._batch(problem, state.seed, 1)
        offset = self.offset
        if offset is None:
            size = None if first.rows is ... else len(jax.tree.leaves(first.x)[0])
            offset = measure_offset(problem, state.particles, size, key_for(state.seed, Purpose.OFFSET))
        memory = {"residuals": jnp.zeros(2, state.offset.dtype)}
        state = replace(state, chain=chain, offset=jnp.asarray(offset), memory=memory)
        if (history := self.history) is None:
            return state
        # Empty slots have no weight. They copy real inputs, on which the neuron is sure to be finite.
        x, dual = jax.tree.map(lambda a: jnp.repeat(a, history, axis=0), (first.x, state.outputs))
        return replace(state, dual=jnp.zeros_like(dual), memory=memory | {"x": x})

    def _batch_size(self) -> int | None:
        return self.batch_size

    def _watches_all(self, problem: Problem) -> bool:
        return not is_stream(problem) and None in (self.batch_size, self.inner_batch_size)

    def _halt(self, state: State) -> Array:
        halt = super()._halt(state)
        if self.history is None:
            return halt
        return jnp.where((halt == Status.OK) & (state.step >= self.history), jnp.int32(Status.HISTORY_FULL), halt)

    def _verdict(self, problem: Problem, state: State) -> Array:
        return verdict(problem, state, self.batch_size)

    def _checked(self, problem: Problem, dtype: Any) -> Self:
        check_optional_counts(batch_size=self.batch_size, inner_batch_size=self.inner_batch_size, history=self.history)
        if is_stream(problem) and self.history is None:
            raise ValueError("PDA keeps every batch of a Stream: pass history, at least the number of steps.")
        if not is_stream(problem) and self.history is not None:
            raise ValueError("history is for a Stream, but this problem's data are finite: leave it out.")
        if self.restart and not has_gaussian_prior(problem):
            raise ValueError("restart draws from the Gaussian prior, so it needs the default regularizer.")
        if isinstance(self.sampler, MALA) and self.inner_batch_size is not None:
            raise ValueError("MALA needs the exact potential, so it can't be used with inner_batch_size.")
        if self.repeats is not None:
            if not callable(self.repeats):
                raise TypeError(f"repeats must be a function of the outer step, got {self.repeats!r}.")
            as_scalar("repeats(1)", self.repeats(jnp.int32(1)), dtype)
        offset = None if self.offset is None else as_scalar("offset", self.offset, dtype, allow_zero=True)
        return replace(self, sampler=checked_sampler(self.sampler, dtype), offset=offset)
