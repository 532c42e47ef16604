"""Descent on particles that have masses."""

import functools
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_dataclass

from pdajax._base.random import Purpose, key_for, subkey
from pdajax._base.trees import flatten, only_if, select
from pdajax._objectives.lagrangian import Constraints, Multipliers, lagrangian
from pdajax._objectives.objective import Objective
from pdajax._objectives.prepare import objective_of
from pdajax._objectives.statement import Offers, Statement
from pdajax._solvers.memories import ConicMemory
from pdajax._solvers.solver import Solver
from pdajax._solvers.state import State
from pdajax._weighted.ballast import HEAVIEST, ballast_points, ballast_share, is_on_edge, loaded, unloaded
from pdajax._weighted.descent import descended
from pdajax._weighted.gap import is_seen_concave, lower_bound
from pdajax._weighted.improve import BIRTH_REACH, SLIDE_STEPS
from pdajax._weighted.multipliers import STIFF, followed, stiffness
from pdajax._weighted.network import Weighted, weighted
from pdajax._weighted.region import Region, column_lengths, region_of
from pdajax._weighted.search import CARRIED, MOST_STARTS, Found, search

FEWEST_STARTS = 32  # of a search. Up to `MOST_STARTS`, it has one for each particle.


class _Progress(NamedTuple):
    network: Weighted
    multipliers: Any  # those that its energy is for
    ballast: Any
    points: Any  # where that would lie
    gradients: Array


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class ConicDescent(Solver):
    """Particles with masses, at no temperature: for optima that are a few points, such as sparse ones.

    Each step searches for the minima of `V` and offers a birth at each, solves for the best masses, and then
    descends on positions and masses together (Chizat, 2019). Without constraints the energy never rises. There is
    nothing to tune. Ten or twenty steps are often enough. Read the masses from `solution.weights`: those not needed
    are exactly 0.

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
    _finishes: ClassVar[bool] = False  # each step by Newton's method, which constraints need anyway

    def _start(self, objective: Objective, state: State) -> State:
        theta = flatten(state.particles)
        weights = jnp.full(len(theta), 1 / len(theta), theta.dtype)
        info = {name: value for name, value in state.info.items() if name != "step_size"}
        unknown = jnp.asarray(jnp.finfo(theta.dtype).max)
        info |= {"mass": weights.sum(), "support": jnp.int32(len(theta)), "gap": unknown}
        carried, ballast = (
            jnp.resize(theta, (CARRIED, theta.shape[1])),
            state.offset if objective.offers.edged else None,
        )
        return replace(state, info=info, memory=ConicMemory(weights, carried, ballast))

    def _advance(self, objective: Any, state: State) -> State:
        theta, weights, multipliers = flatten(state.particles), state.memory.weights, state.multipliers
        key = key_for(state.seed, Purpose.SAMPLER, state.step)
        if multipliers is not None:
            rho = stiffness(objective, theta, weights, STIFF, key_for(state.seed, Purpose.OFFSET))
            multipliers = multipliers._replace(stiffness=rho)
        felt, starts = lagrangian(objective, multipliers and _slack(multipliers, state.step)), self._starts(theta)
        old = weighted(felt, theta, weights)
        region, scanned = _region(objective, old, BIRTH_REACH), self._scanned()
        found = search(felt, region, old, state.memory.carried, starts, subkey(key, 0), scanned)
        bound = self._bound(objective, felt, old, found, state)

        points = ballast_points(objective, old, key_for(state.seed, Purpose.START))
        start = _Progress(old, multipliers, state.memory.ballast, points, jnp.asarray(0))
        new, multipliers, ballast, _, gradients = self._improved(objective, start, found, bound, subkey(key, 1))
        state = replace(
            state,
            particles=objective.particles(new.theta),
            memory=ConicMemory(new.weights, found.lowest(), ballast),
            multipliers=multipliers and followed(objective, multipliers, new.theta, new.weights),
        )
        state = self._measured(objective, state)
        energy = state.energy(objective)
        gradients += found.gradients * starts / len(theta)
        info = {
            "grad_evals": state.info["grad_evals"] + gradients.astype(energy.dtype),
            "mass": new.weights.sum(),
            "support": jnp.sum(new.weights > 0, dtype=jnp.int32),
            "gap": jnp.fmin(_gap(energy, new.energy, bound), jnp.finfo(energy.dtype).max),
        }
        state = replace(state, info=state.info | info)
        return state if state.dual is None else replace(state, dual=objective.outer.slopes(state.outputs))

    def _starts(self, theta: Array) -> int:
        return min(max(len(theta), FEWEST_STARTS), MOST_STARTS)

    def _scanned(self) -> Array | None:
        return None

    def _bound(self, objective: Objective, felt: Objective, old: Weighted, found: Found, state: State) -> Array:
        if not objective.offers.convex:
            return jnp.full_like(old.energy, -jnp.inf)
        return lower_bound(objective, felt, old, found.excess.min(), found.level)

    def _improved(self, objective: Objective, at: _Progress, found: Found, bound: Array, key: Array) -> _Progress:
        """A step that comes to an edge of the loss without ballast is undone, and the next has some."""
        if at.ballast is None:
            return self._descended(objective, at, found, key)
        points, share = at.points, ballast_share(at.ballast, at.network, found)
        problem = objective.problem._ballasted(objective.shaped(points), share)
        bare = at._replace(network=at.network._replace(weights=unloaded(at.network.weights, points, at.ballast)))
        new = self._descended(objective_of(problem, objective.like), bare, found, key)
        needs_ballast = is_on_edge(objective, new.network, points, share)
        theta, weights = select(needs_ballast, loaded(new.network, points, share), new.network[:2])
        theta, weights, multipliers = select(
            needs_ballast & (share == 0), (*at.network[:2], at.multipliers), (theta, weights, new.multipliers)
        )
        network = weighted(lagrangian(objective, multipliers), theta, weights)
        share = jnp.where(needs_ballast, jnp.where(share == 0, HEAVIEST, share), 0)
        return new._replace(network=network, multipliers=multipliers, ballast=share)

    def _descended(self, objective: Objective, at: _Progress, found: Found, key: Array) -> _Progress:
        is_known = at.multipliers is None and at.ballast is None
        old = at.network if is_known else weighted(lagrangian(objective, at.multipliers), *at.network[:2])
        new, multipliers, gradients = descended(
            objective, at.multipliers, _region(objective, old), old, found, key, SLIDE_STEPS, finishes=self._finishes
        )
        return at._replace(network=new, multipliers=multipliers, gradients=gradients)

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


def _slack(multipliers: Multipliers, t: Array) -> Multipliers:
    """For the search. After a step the multipliers answer the particles' miss already, and it mustn't count twice."""
    eps = jnp.finfo(multipliers.values.dtype).eps
    return multipliers._replace(stiffness=jnp.where(t > 1, eps, 1) * multipliers.stiffness)


def _region(objective: Objective, network: Weighted, farthest: float = jnp.inf) -> Region:
    return region_of(objective.space, column_lengths(objective.space, network.theta, network.weights), farthest)


def _gap(energy: Array, felt: Array, bound: Array) -> Array:
    """Particles that miss a constraint may lie below the bound, so what the Lagrangian adds counts with either sign."""
    return jnp.abs(felt - bound) + jnp.abs(energy - felt)


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Aimed(ConicDescent):
    """For a run that will be called `OK` on its gap alone. So it does more.

    It searches harder, checks that the loss is convex, and ends each step by Newton's method.
    """

    goal: Any
    scanned: Any = None  # particles at which every search looks

    _finishes: ClassVar[bool] = True

    def _starts(self, theta: Array) -> int:
        return MOST_STARTS

    def _scanned(self) -> Array | None:
        return None if self.scanned is None else flatten(self.scanned)

    def _bound(self, objective: Objective, felt: Objective, old: Weighted, found: Found, state: State) -> Array:
        is_void = is_seen_concave(objective, old.theta, old.weights, key_for(state.seed, Purpose.VERDICT))
        return jnp.where(is_void, -jnp.inf, super()._bound(objective, felt, old, found, state))

    def _improved(self, objective: Objective, at: _Progress, found: Found, bound: Array, key: Array) -> _Progress:
        """A step whose search shows that the gap is closed ends there."""
        theta, weights, felt = at.network
        is_there = _gap(objective.energy(theta, weights), felt, bound) <= self.goal
        if objective.problem.constraints:
            is_there &= ~Constraints(objective).beyond_rounding(theta, weights).any()
        return only_if(
            ~is_there, functools.partial(super()._improved, objective, found=found, bound=bound, key=key), at
        )
