"""Particle Dual Averaging. `PDA._advance` is the paper's outer step. Its inner loop samples `gibbs_target`.

After the class come the three things that are added to it: a lead, a rescue, and a history for streams.
"""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import register_dataclass

from pdajax._base.checks import as_scalar, check_optional_counts, check_switch
from pdajax._base.limits import NUMBERS
from pdajax._base.random import Purpose, key_for, normal_beside, subkey
from pdajax._base.status import Status
from pdajax._base.trees import (
    STATIC,
    PyTree,
    Scalar,
    Schedule,
    flatten,
    length,
    quotient,
    row_size,
    unwrap,
    wrap_callables,
)
from pdajax._objectives.composite import Composite
from pdajax._objectives.objective import Objective
from pdajax._objectives.rows import Rows
from pdajax._objectives.statement import Offers, Statement, squared_norm
from pdajax._objectives.stream import drawn_size
from pdajax._samplers.kinetic import KineticLangevin
from pdajax._samplers.run import Moved, repeat, run
from pdajax._samplers.sampler import Sampler, as_schedule, checked_sampler
from pdajax._samplers.target import Target, start_chain
from pdajax._solvers.birth_death import JumpTest, birth_death, infinite_under_grad, undifferentiated
from pdajax._solvers.examples import Examples, dual_weight
from pdajax._solvers.memories import PDAMemory
from pdajax._solvers.offset import FRICTION, measure_offset, prior_draws
from pdajax._solvers.solver import BUDGET, Advice, Solver, after_move, require_dual, with_acceptance
from pdajax._solvers.state import State
from pdajax._solvers.targets import gibbs_target, subsampled_gibbs_target

LONGEST_LEAD = 10  # outer steps
MEMORY = 1 - 2 / LONGEST_LEAD  # of the running sums, from one outer step to the next: they span half the longest lead


class Additions(NamedTuple):
    """What is added to the published rule."""

    lead: bool
    rescue: bool
    calm: bool  # whether the friction is `offset.FRICTION`


def gibbs_factor(t: Array) -> Array:
    """`c`, which multiplies the potential."""
    return t / (t + 2)


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class PDA(Solver):
    """Particle Dual Averaging (Nitanda, Wu and Suzuki, 2021). With `s = t + offset`, outer step `t` is

        g ← g + 2/(s+1)·(ℓ′(z, y) − g)
        move the particles toward exp(−f),  f(θ) = s/((s+2)·λ₂)·[mean gᵢ·h(θ, xᵢ) + λ₁·r(θ)]

    `PDA(offset=0, sampler=Langevin(step_size=η, num_steps=K))` is the published algorithm. It takes a `Problem`,
    a `Mixture` or `Moments`.

    Attributes:
        sampler: The inner loop.
        offset: `t₀`, which damps the first steps. `None` measures it.
        restart: Begin each inner loop from new draws of the prior. It needs the default regulariser, and
            an inner loop long enough to reach equilibrium.
        batch_size: Update the dual on this many examples a step.
        inner_batch_size: Estimate each inner gradient from this many examples.
        repeats: A function of `t = 1, 2, …`: how many times to run the sampler at that step.
        history: How many batches of a `Stream` to keep, one for each step. Required with a stream.
        lead: Aim the particles a few steps ahead of the dual, which they lag behind. `None` does so unless one
            of the six options above is set. It needs every example at every step.
        rescue: Each step, let one particle that is trapped in a high well jump onto a low one. `None` chooses as
            for `lead`, and it needs the same. A jump has no derivative, so under `grad` `None` makes none.

    Example:
        ```python
        solution = pdajax.solve(problem, pdajax.PDA(), particles, num_steps=300, key=jax.random.key(0))
        ```
    """

    sampler: Sampler = field(default_factory=lambda: KineticLangevin(num_steps=2))
    offset: Scalar | None = None
    restart: bool = field(default=False, metadata=STATIC)
    batch_size: int | None = field(default=None, metadata=STATIC)
    inner_batch_size: int | None = field(default=None, metadata=STATIC)
    repeats: Schedule | None = None
    history: int | None = field(default=None, metadata=STATIC)
    lead: bool | None = field(default=None, metadata=STATIC)
    rescue: bool | None = field(default=None, metadata=STATIC)

    _gibbs: ClassVar[bool] = True

    def __post_init__(self) -> None:
        wrap_callables(self, "repeats")

    def _advance(self, objective: Any, state: State) -> State:
        examples = self._examples(objective)
        additions, s = self._additions(), state.step + state.offset
        batch, slopes = examples.slopes(state)
        state, seen, rows = _kept(state, batch) if self.history else (state, objective, batch.rows)

        dual = aim = seen.outer.average_in(state.dual, slopes, rows, dual_weight(s))
        if additions.lead:
            aim = seen.outer.average_in(dual, slopes, rows, self._weight_ahead(seen, state, s))
        moved = self._sample(seen, state, self._target(objective, seen, state, aim, gibbs_factor(s)))
        if additions.rescue:
            moved = _rescued(seen, moved, state.outputs, state.step, is_wanted=self.rescue is not None)

        new = examples.measured(after_move(objective, replace(state, dual=dual), moved))
        if not additions.lead:
            return new
        return replace(
            new, memory=PDAMemory(_residual_sums(seen, new.memory.residuals, dual, state.outputs, new.outputs))
        )

    def _additions(self) -> Additions:
        unset = self.offset, self.batch_size, self.inner_batch_size, self.repeats, self.history
        plain = not self.restart and all(option is None for option in unset)
        calm = self.offset is None and not self.restart if self.lead is None else self.lead
        return Additions(plain if self.lead is None else self.lead, plain if self.rescue is None else self.rescue, calm)

    def _weight_ahead(self, seen: Composite, state: State, s: Array) -> Array:
        theta = flatten(state.particles)
        confinement = gibbs_factor(s) / seen.lambda2 * seen.confinement(theta)
        stiffness = self.sampler._curvature_for(state.info["step_size"], theta.shape[1]) / confinement
        return jnp.minimum(_lead(state.memory.residuals, stiffness, self.sampler.num_steps) * dual_weight(s), 1)

    def _target(self, objective: Objective, seen: Composite, state: State, dual: Array, c: Array) -> Target:
        theta = flatten(state.particles)
        if self.inner_batch_size is None:
            target = gibbs_target(seen, dual, theta, c)
        else:
            budget = BUDGET * self._examples(objective).scale(state)
            target = subsampled_gibbs_target(seen, dual, theta, c, self.inner_batch_size, budget)
        return target._replace(friction=FRICTION) if self._additions().calm else target

    def _sample(self, seen: Composite, state: State, target: Target) -> Moved:
        t, theta, chain = state.step, flatten(state.particles), state.chain
        if self.restart:
            key = key_for(state.seed, Purpose.RESTART, t)
            theta = prior_draws(seen, normal_beside(subkey(key, 0), theta))
            chain = chain._replace(velocity=seen.space.tangent(theta, normal_beside(subkey(key, 1), theta)))
        key = key_for(state.seed, Purpose.SAMPLER, t)
        if self.repeats is None:
            return run(self.sampler, target, theta, chain, t, key, self.restart)
        count = jnp.ceil(self.repeats(t)).astype(jnp.int32)
        return repeat(self.sampler, target, theta, chain, t, key, count, self.restart)

    def _start(self, objective: Objective, state: State) -> State:
        theta, first, offset = flatten(state.particles), self._examples(objective).batch(state.seed, 1), self.offset
        chain = start_chain(objective.space, theta, 1.0, key_for(state.seed, Purpose.START))
        if offset is None:
            size = None if first.rows is ... else first.count
            offset = measure_offset(objective, theta, size, key_for(state.seed, Purpose.OFFSET))
        state = replace(state, chain=chain, offset=jnp.asarray(offset), memory=PDAMemory(jnp.zeros(2, theta.dtype)))
        return _with_slots(state, first, self.history) if self.history else state

    def _info(self, state: State) -> dict[str, Array]:
        return with_acceptance(state, self.sampler)

    def _advice(self, offers: Offers) -> Advice:
        fewer = "Start again with more outer steps and fewer inner steps, as the default PDA() takes."
        advice = [(Status.NOT_MIXED, fewer), (Status.HISTORY_FULL, "Start again with history at least num_steps.")]
        failures = (Status.DIVERGED, Status.NOT_CONVERGED) if self.offset is not None else ()
        return advice + super()._advice(offers) + [(to, "Leave offset=None to have it measured.") for to in failures]

    def _examples(self, objective: Objective) -> Examples:
        is_one_whole = None in (self.batch_size, self.inner_batch_size)
        return Examples(objective, self.batch_size, objective.offers.finite and is_one_whole)

    def _halt(self, state: State) -> Array:
        halt = super()._halt(state)
        if self.history is None:
            return halt
        return jnp.where((halt == Status.OK) & (state.step >= self.history), jnp.int32(Status.HISTORY_FULL), halt)

    def _check_objective(self, offers: Offers, name: str) -> None:
        require_dual(self, offers, name, streams=True)
        if not offers.rows and (self.batch_size, self.inner_batch_size) != (None, None):
            raise ValueError(
                f"batch_size and inner_batch_size draw examples, which {name} doesn't have: leave them out."
            )
        if not offers.finite and self.history is None:
            raise ValueError("PDA keeps every batch of a Stream: pass history, at least the number of steps.")
        if offers.finite and self.history is not None:
            raise ValueError("history is for a Stream, but this problem's data are finite: leave it out.")

    def _prepared(self, problem: Statement, particles: PyTree) -> tuple[Any, PyTree, Self]:
        prepared, particles, solver = super()._prepared(problem, particles)
        if self.history is not None:
            NUMBERS.check("history × the numbers in a batch", self.history, drawn_size(prepared.data))
        if self.inner_batch_size is not None:
            inputs = drawn_size(prepared.data) // prepared.data.batch_size if self.history else row_size(prepared.data)
            sides = self.inner_batch_size, length(particles), inputs
            NUMBERS.check("inner_batch_size × particles × the numbers in an example", *sides)
        return prepared, particles, solver

    def _checked(self, problem: Statement, dtype: Any) -> Self:
        counts = {"batch_size": self.batch_size, "inner_batch_size": self.inner_batch_size, "history": self.history}
        check_optional_counts(**counts)
        for switch, wanted in ("lead", self.lead), ("rescue", self.rescue):
            check_switch(switch, wanted, optional=True)
            if wanted and (given := [name for name, count in counts.items() if count is not None]):
                raise ValueError(f"{switch} needs every example at every step, so it can't be used with {given[0]}.")
        if self.restart and unwrap(problem.regularizer) is not squared_norm:
            raise ValueError("restart draws from the Gaussian prior, so it needs the default regularizer.")
        sampler = checked_sampler(self.sampler, dtype)
        if sampler._adjusted and self.inner_batch_size is not None:
            raise ValueError("MALA needs the exact potential, so it can't be used with inner_batch_size.")
        if self.repeats is not None:
            if not callable(self.repeats):
                raise TypeError(f"repeats must be a function of the outer step, got {self.repeats!r}.")
            as_scalar("repeats(1)", self.repeats(jnp.int32(1)), dtype)
        offset = None if self.offset is None else as_scalar("offset", self.offset, dtype, allow_zero=True)
        return replace(self, sampler=sampler, offset=offset, repeats=as_schedule("repeats", self.repeats, dtype))


def _residual_sums(objective: Composite, sums: Array, dual: Array, before: Array, now: Array) -> Array:
    """Running sums of the square of the residual `ℓ′ − g`, and of its change between two steps' predictions."""
    slopes = objective.outer.slopes(now)
    size, change = (
        objective.outer.mean((slopes - dual) ** 2),
        objective.outer.mean((slopes - objective.outer.slopes(before)) ** 2),
    )
    return MEMORY * sums + jnp.stack([size, change]) / 2


def _lead(sums: Array, stiffness: Array, inner_steps: int) -> Array:
    """How many outer steps to look ahead: no more than the residual lasts, or than the particles lag.

    They sample for `g + lead·w·(ℓ′ − g)`, the dual after `lead` more steps of weight `w` if `ℓ′` held still. At the
    optimum `ℓ′ = g`, so it stays where it is; around it, the extra term damps the predictions' noise.

    A residual that keeps a share ρ of itself each step has `size/change = 1/(2 − 2ρ)`, about half its life. Too
    long a lead makes it swing from side to side, which shortens the lead again. The slowest motion of the particles
    takes about `2√stiffness` updates, with the stiffness `Λ/μ`; where that is 1 they keep up, and need no lead.
    """
    size, change = sums
    lasts = quotient(size, change, jnp.where(size > 0, jnp.inf, 0)) - 1
    lag = 2 * (jnp.sqrt(stiffness) - 1) / inner_steps
    return lax.stop_gradient(jnp.clip(jnp.nan_to_num(jnp.minimum(lasts, lag)), 0, LONGEST_LEAD))


def _rescued(seen: Composite, moved: Moved, z: Array, t: Array, *, is_wanted: bool) -> Moved:
    """One jump. The dual lags, so `f` alone would go on sending mass after enough has arrived: `ℓ′` must agree."""
    moved = moved._replace(theta=undifferentiated(moved.theta)) if is_wanted else moved
    test = JumpTest(seen.potential(seen.outer.slopes(z)), z, infinite_under_grad(moved.theta))
    return birth_death(seen, moved, seen.lambda2 * moved.first.value, seen.lambda2, test, 1, t)


def _with_slots(state: State, first: Composite, slots: int) -> State:
    """On a stream the dual has an entry for every example seen, so each step's batch gets a slot of its own.

    Empty slots have no weight. They copy real inputs, on which the neuron is sure to be finite.
    """
    x, dual = jax.tree.map(lambda leaf: jnp.repeat(leaf, slots, axis=0), (first.x, state.outputs))
    return replace(state, dual=jnp.zeros_like(dual), memory=state.memory._replace(x=x))


def _kept(state: State, batch: Composite) -> tuple[State, Composite, Array]:
    """Put this step's batch in its slot. Also returns the objective on every slot, and the batch's rows there."""
    rows = (state.step - 1) * batch.count + jnp.arange(batch.count)
    x = jax.tree.map(lambda kept, new: kept.at[rows].set(new), state.memory.x, batch.x)
    return replace(state, memory=state.memory._replace(x=x)), batch.over(Rows(x)), rows
