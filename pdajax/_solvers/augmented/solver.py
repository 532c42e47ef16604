"""Augmented Particle Dual Averaging."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_dataclass

from pdajax._checks import check_optional_counts, check_switch
from pdajax._objectives.examples import Examples
from pdajax._objectives.objective import Objective
from pdajax._problem import AnyProblem
from pdajax._random import Purpose, key_for
from pdajax._samplers.kinetic import STRONG_DAMPING, KineticLangevin
from pdajax._samplers.run import Moved, run
from pdajax._samplers.sampler import Sampler, at_step, checked_sampler
from pdajax._samplers.target import Point, Target, start_chain
from pdajax._solvers.augmented.inertia import root_inertia
from pdajax._solvers.augmented.softening import ABOVE_CONFINEMENT, BELOW_STIFFEST, sketch, sketch_rank, softening
from pdajax._solvers.birth_death import birth_death, charged, crowding, falls, pair_count, thermal_range
from pdajax._solvers.solver import BUDGET, Solver, after_move, require_dual
from pdajax._solvers.state import State
from pdajax._trees import STATIC, flatten

AVERAGING = 0.3  # w over the damping. Linearised, the loop is stable only below 1


class Found(NamedTuple):
    """What an evaluation finds, beside the force."""

    dual: Array  # g
    aim: Array  # ĝ
    outputs: Array  # z
    heights: Array  # V with ĝ, at each particle
    withheld: Array  # the part of the loss's derivative that the particles don't feel
    unfelt: Array  # its integral along their path


def augmented_target(
    objective: Examples, state: State, soften: Callable[[Array], Array], root: Array, budget: Array
) -> Target:
    """The force of `V` with `ĝ = g + P·(ℓ′ − g)`, on `θ·root`.

    That force has no potential. The step rule gets the energy less the work that the particles didn't feel, whose
    change would equal the force's work if each move were exact.
    """

    def evaluate(scaled: Array, _: Array, before: Found) -> Point:
        theta = scaled / root
        risk, z = objective.measure(theta)
        slopes = objective.slopes(z)
        aim = before.dual + soften(slopes - before.dual)
        heights, gradient = objective.potential(aim)(theta)
        withheld = objective.rates(slopes, z) - objective.rates(aim, z)
        unfelt = before.unfelt + objective.mean((withheld + before.withheld) * (z - before.outputs)) / 2
        energy = risk + objective.lambda1 * objective.penalties(theta).mean()
        return Point(scaled, energy - unfelt, gradient / root, Found(before.dual, aim, z, heights, withheld, unfelt))

    def average(found: Found, damping: Array) -> Found:
        weight = AVERAGING * jnp.minimum(damping, STRONG_DAMPING)
        return found._replace(dual=found.dual + weight * (found.aim - found.dual))

    theta, zero = flatten(state.particles), jnp.zeros_like(state.outputs)
    start = Found(state.dual, state.dual, state.outputs, 0 * theta[:, 0], zero, jnp.zeros_like(budget))
    confinement = objective.confinement(theta)
    target = Target(evaluate, objective.space, objective.lambda2, confinement, coupled=True, budget=budget)
    return target._replace(extra=start, adapt=average)


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class AugmentedPDA(Solver):
    """The solver to try first. It moves as MFLD does, but averages as PDA does where MFLD would need small steps:

        ĝ = g + P·(ℓ′(z, y) − g),   update the particles on V with ĝ for ℓ′,   g ← g + w·(ĝ − g)

    `P` is near 1 on most patterns of the predictions, and small on the few that the particles can change fastest.
    At the optimum `g = ℓ′` whatever `P` is. It takes a `Problem` on finite data, or a `Mixture`.

    Attributes:
        sampler: `KineticLangevin` or `Langevin`. One outer step is `sampler.num_steps` updates, with one `P`.
        batch_size: Estimate each gradient from this many examples.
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

    def _advance(self, objective: Examples, state: State) -> State:
        t, theta, root = state.step, flatten(state.particles), state.memory["root_inertia"]
        budget = BUDGET * self._scale(objective, state)
        soften = self._softening(objective, state, budget)
        target = augmented_target(objective, state, soften, root, budget)
        moved = run(self.sampler, target, theta * root, state.chain, t, key_for(state.seed, Purpose.SAMPLER, t))
        last = moved.last
        moved = moved._replace(theta=moved.theta / root, grad_evals=moved.grad_evals + 1)  # the sketch costs about one
        if self.birth_death:
            moved = self._jumped(objective, moved, last._replace(gradient=last.gradient * root), soften, t)
        return self._measured(objective, after_move(objective, replace(state, dual=last.extra.dual), moved))

    def _softening(self, objective: Examples, state: State, budget: Array) -> Callable[[Array], Array]:
        """A softened mode's thermal motion adds `λ₂/2M` times its curvature over Λ* to the risk: keep to the budget."""
        theta, z, key = flatten(state.particles), state.outputs, key_for(state.seed, Purpose.SKETCH, state.step)
        y = sketch(objective, theta, z, 1 / state.memory["root_inertia"], sketch_rank(self.rank, theta, z), key)
        step, stiffest = self.sampler.step_size, state.chain.curvature
        if step is not None:  # then soften to what the user's step can take
            stiffest = self.sampler._curvature_for(at_step(step, state.step, theta.dtype), theta.shape[1])
        least = jnp.maximum(BELOW_STIFFEST * stiffest, ABOVE_CONFINEMENT * objective.confinement(theta))
        return softening(objective, y, z, least, objective.lambda2 / (2 * len(theta) * budget))

    def _jumped(self, objective: Examples, moved: Moved, last: Point, soften: Callable[..., Array], t: Array) -> Moved:
        """`g` must agree with `ĝ`. The other particles make up for a jump's stiff part, so only the rest costs."""
        found, theta, bend = last.extra, moved.theta, objective.bend(last.extra.outputs)

        def confirm(points: Array) -> tuple[Array, Array]:
            changes = falls(jnp.moveaxis(objective.feature_columns(points, found.outputs), -1, 0))
            answers = jax.vmap(lambda change: objective.weighted(soften(bend(change))))(changes)
            between = changes.reshape(len(changes), -1) @ answers.reshape(len(changes), -1).T / objective.count
            cost = charged(t * self.sampler.num_steps) * crowding(between, len(theta))
            return objective.potential(found.dual)(points)[0], cost

        threshold = thermal_range(theta, last.gradient, objective.lambda2)
        return birth_death(objective, moved, found.heights, threshold, confirm, pair_count(theta), t)

    def _start(self, objective: Examples, state: State) -> State:
        theta = flatten(state.particles)
        chain = start_chain(objective.space, theta, objective.lambda2, key_for(state.seed, Purpose.START))
        root = root_inertia(objective, theta, state.outputs, key_for(state.seed, Purpose.OFFSET))
        return replace(state, chain=chain, memory={"root_inertia": root})

    def _batch_size(self) -> int | None:
        return self.batch_size

    def _check_objective(self, kind: type[Objective], name: str) -> None:
        require_dual(self, kind, name)

    def _checked(self, problem: AnyProblem, dtype: Any) -> Self:
        check_optional_counts(batch_size=self.batch_size, rank=self.rank)
        check_switch("birth_death", self.birth_death)
        sampler = checked_sampler(self.sampler, dtype)
        if sampler._adjusted:
            raise ValueError("MALA needs a fixed potential, and AugmentedPDA's moves: use KineticLangevin or Langevin.")
        return replace(self, sampler=sampler)
