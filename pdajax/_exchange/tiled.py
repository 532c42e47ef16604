"""A program that is summed a tile at a time, for networks, interactions and many rows. Only Gram matrices are held."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from pdajax._base.arrays import Array, either, wanted_rows, while_loop, with_rows
from pdajax._base.random import Purpose, fixed_key, normal_like, subkey
from pdajax._base.trees import PyTree, rounding
from pdajax._exchange import tangent
from pdajax._exchange.program import Found, Iterate, Program, Values, values_of
from pdajax._exchange.region import WIDEST, column_lengths, region_of
from pdajax._exchange.rounds import is_seen_concave
from pdajax._exchange.rows import fit_rows
from pdajax._exchange.scan import lowest_excess
from pdajax._exchange.search import MOST_STARTS, search
from pdajax._exchange.slide import slide
from pdajax._exchange.stiffness import STIFF, stiffness
from pdajax._exchange.weighing import Limits, quadratic, weigh
from pdajax._numerics.quasi_newton import Minima
from pdajax._objectives.evaluator import Evaluator, kernel
from pdajax._objectives.lagrangian import Constraints, Multipliers
from pdajax._objectives.objective import Objective, Potential

BLOCK = 320  # the most particles whose masses are solved for together, at a cost that is cubic in their number
SLIDE_STEPS = 48  # enough for the memory to pay, and few enough that births come often
TWINS = 100  # roundings, within which two particles have the same effect
DISTINCT = 1e-3  # lengths, between the ends of descents that have found different wells
BACKTRACKS = 10  # each to a third of the step before
RIDGE = 64  # roundings added to a Gram matrix's diagonal, which is about what summing it loses


def _limited(objective: Objective, points: Array) -> Array:
    """The constraints' functions, with a row for each point."""
    return Constraints(objective).at(points) if objective.problem.constraints else points[:, :0]


@kernel
def _terms(objective: Objective, points: Array, weights: Array) -> tuple[Array, Array, Array]:
    """The risk; and at each point `r` and the constraints' functions."""
    return objective.measure(points, weights)[0], objective.penalties(points), _limited(objective, points)


@kernel
def _second_order(objective: Objective, points: Array, weights: Array, block: Array) -> tuple[Array, Array, Array]:
    """On a block of the points: the first variation, the second, and the constraints' functions."""
    field = objective.field(points, weights)
    gram = objective.second_variation(points[block], field.outputs)
    return field.value[block], gram, _limited(objective, points[block])


@kernel
def _stiffness(objective: Objective, theta: Array, weights: Array) -> Array:
    return stiffness(objective, theta, weights, STIFF, fixed_key(jnp, Purpose.SAMPLER))


def _merged_twins(xp: Any, weights: Array, gram: Array) -> Array:
    """Each particle's mass goes to the heaviest that has the same effect, which frees its place for a birth."""
    own, places = xp.diag(gram), np.arange(len(weights))
    near = own[:, None] + own[None] - 2 * gram < TWINS * np.finfo(own.dtype).eps * (abs(own[:, None]) + abs(own[None]))
    heirs = xp.argmax(xp.where(near | (places[:, None] == places[None]), weights[None], -1), axis=1)
    # A scatter would add them in any order on a GPU, and a run would not repeat.
    return xp.where(heirs[None] == places[:, None], weights[None], 0).sum(axis=1)


def _centred(hessian: Array, weights: Array) -> Array:
    """The same form on changes that keep the total mass. It is positive for kernels such as `−‖θ − θ′‖` too."""
    shares = weights / weights.sum()
    mean = hessian @ shares
    return hessian - mean[:, None] - mean[None] + shares @ mean


def _are_copies(xp: Any, points: Array) -> Array:
    """Which are within `DISTINCT` of an earlier one."""
    return xp.tril(xp.abs(points[:, None] - points[None]).max(axis=2) < DISTINCT, -1).any(axis=1)


class Tiled(Program):
    """Its arrays keep their lengths on the host too, as each length compiles.

    Attributes:
        starts: Of a search.
        slide_steps: The most gradients in a move.
        reach: Of a search along free columns, in lengths.
        least_lengths: Of the columns.
        ends_weighed: Whether a round weighs once more after its move, which leaves a gap of second order.
    """

    searches: Any = 2

    def __init__(
        self, xp: Any, problem: Any, like: PyTree, starts: int = MOST_STARTS, *, ends_weighed: bool = False
    ) -> None:
        self.objective = Evaluator(xp, problem, like)
        super().__init__(xp, self.objective.constraints, self.objective.space)
        self.starts, self.ends_weighed = starts, ends_weighed or len(self.lower) > 0
        self.slide_steps: Any = np.int32(SLIDE_STEPS)
        self.reach: Any = WIDEST
        self.least_lengths: Any = 0

    def _lengths(self, at: Iterate) -> Array:
        return self.xp.maximum(column_lengths(self.space, at.points, at.weights), self.least_lengths)

    def iterate(self, points: Array, weights: Array, multipliers: Array) -> Iterate:
        xp, (risk, penalties, limited) = self.xp, self.objective.call(_terms, points, weights)
        penalty = self.objective.lambda1 * xp.sum(weights * penalties)
        size = xp.nan_to_num(xp.abs(risk) + xp.abs(penalty), nan=1.0, posinf=1.0)  # outside the loss's domain
        return Iterate(points, weights, multipliers, risk + penalty, weights @ limited, weights @ xp.abs(limited), size)

    def _tilted(self, at: Iterate) -> Evaluator:
        """The objective whose first variation is `V`."""
        return self.objective.with_parts(tilt=at.multipliers) if len(self.lower) else self.objective

    def _potential(self, tilted: Evaluator, dual: Any) -> Callable[[Array], Any]:
        return tilted.of_points(tangent.potential_at, dual, batch=self.starts)

    def minorant(self, at: Iterate) -> tuple[Values, Array]:
        dual, below, _ = (tilted := self._tilted(at)).call(tangent.touching, at.points, at.weights)
        return values_of(self._potential(tilted, dual)), below

    def _largest_fall(self, objective: Evaluator, promised: Array) -> Array:
        return objective.call(tangent.largest_fall, promised) if objective.offers.mixture else promised

    def is_exact(self, fall: Array) -> Array:
        return self.xp.isfinite(self._largest_fall(self.objective, fall))

    def least_tolerance(self, at: Iterate) -> Array:
        return self.search_tolerance(at)

    def _minima(self, potential: Potential, at: Iterate, carried: Array, key: Any) -> Minima:
        region = region_of(self.space, self._lengths(at), self.reach)
        is_mixture = self.objective.offers.mixture
        by_rows = functools.partial(fit_rows, self.objective, region, *at[:2]) if is_mixture else None
        return search(potential, region, *at[:2], carried, self.starts, key, by_rows)

    def _with_free_mass(self, at: Iterate, carried: Array, key: Any) -> tuple[Minima, Array]:
        """The ends, with `V` as a share of `λ₁·r` for their values; and the bound."""
        xp, tilted = self.xp, self._tilted(at)
        dual = tilted.call(tangent.touching, at.points, at.weights).dual
        values = self._potential(tilted, dual)(at.points)[0]
        floor = rounding(xp.abs(values).mean(), at.energy) + np.finfo(values.dtype).tiny
        ends = self._minima(tilted.of_points(tangent.per_unit_cost, dual, floor, batch=self.starts), at, carried, key)
        bound = self.objective.call(tangent.free_mass_bound, *at[:2], dual, at.energy, ends.points, ends.values.min())
        return ends, bound

    def _with_unit_mass(self, at: Iterate, carried: Array, key: Any) -> tuple[Minima, Array]:
        """The ends, with `V` less its mean for their values; and the bound."""
        xp, tilted = self.xp, self._tilted(at)
        dual, below, usual = tilted.call(tangent.touching, at.points, at.weights)
        evaluate = self._potential(tilted, dual)

        def above_noise(points: Array, allowed: Any = usual) -> tuple[Array, Array]:
            """Rounding beyond what is allowed is added to `V`, so that it never passes for a well."""
            value, gradient, noise = evaluate(points)
            return value + 2 * xp.maximum(noise - allowed, 0), gradient

        ends, level = self._minima(above_noise, at, carried, key), at.weights @ above_noise(at.points)[0]
        ends = ends._replace(values=ends.values - level)
        if not tilted.offers.convex:
            return ends, xp.full_like(level, -np.inf)
        far = values_of(functools.partial(above_noise, allowed=0))
        promised = xp.maximum(-lowest_excess(xp, self.space, far, ends.points, ends.values, level, at.energy), 0)
        fall = self._largest_fall(tilted, promised)
        return ends, at.energy + self.tilt(at) - below - fall - 2 * rounding(at.energy, level)

    def search(self, at: Iterate, carried: Array, key: Any, tolerance: Array, turn: Any = 0) -> Found:
        xp = self.xp
        ends, bound = (self._with_free_mass if self.objective.free_mass else self._with_unit_mass)(at, carried, key)
        order = xp.argsort(ends.values, stable=True)
        if self.starts > len(at.points):  # no more births than could be kept, so each should be in a well of its own
            is_copy = _are_copies(xp, ends.points[order] / self._lengths(at))
            order = order[xp.argsort(is_copy, stable=True)[: max(len(at.points), len(carried))]]
        gradients = xp.asarray(self.starts * (ends.gradients + 1) + len(at.points), bound.dtype)
        return Found(ends.points[order], ends.values[order], xp.where(bound < np.inf, bound, -np.inf), gradients)

    def _towards(self, start: Iterate, goal: Array, multipliers: Array) -> Iterate:
        """Move the masses as far towards `goal` as does any good."""
        xp, start = self.xp, start._replace(multipliers=multipliers)

        def shortened(trial: tuple[Array, Iterate]) -> tuple[Array, Iterate]:
            share = 3 ** -trial[0]
            return trial[0] + 1, self.iterate(start.points, (1 - share) * start.weights + share * goal, multipliers)

        def is_too_far(trial: tuple[Array, Iterate]) -> Array:
            return (trial[0] < BACKTRACKS) & ~self.is_no_worse(trial[1], start)

        untried = xp.zeros_like(start.energy), start._replace(energy=xp.full_like(start.energy, np.nan))
        end = while_loop(xp, is_too_far, shortened, untried)[1]
        return either(xp, self.is_no_worse(end, start), end, start)

    def _newton_masses(
        self, pool: Iterate, weights: Array, value: Array, gram: Array, limited: Array, is_allowed: Array
    ) -> tuple[Array, Array]:
        """For some of the pool's points: the best masses under a quadratic model of the energy, and the multipliers."""
        xp, free_mass, total = self.xp, self.objective.free_mass, weights.sum()
        size, hessian, tiny = pool.size + weights @ xp.abs(value), gram, np.finfo(value.dtype).tiny
        if not free_mass:
            hessian, value = _centred(gram, weights), value - weights @ value / total
        hessian = hessian + xp.diag(RIDGE * self.eps * (xp.abs(xp.diag(gram)) + xp.abs(xp.diag(hessian))))
        own = xp.diag(hessian)
        most_for_one = xp.where(own > 0, xp.maximum(-value, 0) / own, 0).max() * free_mass
        spread = xp.maximum(xp.maximum(total, most_for_one), tiny**0.25) / is_allowed.sum().astype(own.dtype) / 10
        start = is_allowed * (weights + spread)
        start = start if free_mass else start * total / start.sum()

        columns = xp.where(is_allowed[None], limited.T - pool.means[:, None], 0)
        limits = Limits(columns, pool.means + columns @ (start - weights), self.lower, self.upper, pool.multipliers)
        model, tolerance = quadratic(weights, value, hessian), self.eps * size + tiny**0.5
        x, multipliers, is_heavy = weigh(xp, model, start, start < 0, limits, tolerance, size, free_mass=free_mass)
        x = xp.where(is_heavy, x, 0)
        return x if free_mass else x * total / x.sum(), multipliers

    def _reweighed(self, pool: Iterate, block: Array, is_allowed: Array) -> tuple[Array, Array]:
        """The pool's masses after Newton's step on those of a block, and the multipliers."""
        xp, (value, gram, limited) = self.xp, self.objective.call(_second_order, pool.points, pool.weights, block)
        is_allowed = is_allowed & xp.isfinite(value + xp.diag(gram))
        value, gram = xp.where(is_allowed, value, 0), xp.where(is_allowed[:, None] & is_allowed[None], gram, 0)
        rows = wanted_rows(xp, is_allowed | (pool.weights[block] > 0) | ~is_allowed.any())
        block, gram = block[rows], gram[rows][:, rows]
        goal, multipliers = self._newton_masses(
            pool, pool.weights[block], value[rows], gram, limited[rows], is_allowed[rows]
        )
        weights = self._towards(pool, with_rows(xp, pool.weights, block, goal), multipliers).weights
        if len(multipliers):
            return weights, multipliers
        return with_rows(xp, weights, block, _merged_twins(xp, weights[block], gram)), multipliers

    def _largest(self, values: Array, count: int) -> Array:
        return self.xp.argsort(-values, stable=True)[:count].astype(np.int32)

    def _weighed(self, old: Iterate, births: Array, is_promising: Array, key: Any) -> Iterate:
        """Weigh the particles and the births together, and keep the heaviest, as many as there were."""
        xp, count, points = self.xp, len(old.points), self.xp.concatenate([old.points, births])
        pool = old._replace(points=points, weights=xp.pad(old.weights, (0, len(births))))
        block = np.arange(len(points), dtype=np.int32)
        if count > BLOCK:  # the births, and a random choice of those with mass
            priority = xp.where(old.weights > 0, normal_like(key, old.weights[:, None])[:, 0], -np.inf)
            block = xp.concatenate([self._largest(priority, BLOCK), block[count:]])
        # Newton's method can only double a density that is far too low, so births first get some mass outright.
        offers = old.weights.sum() * is_promising / xp.maximum(is_promising.sum(), 1).astype(points.dtype)
        seeded = xp.where(is_promising.any(), xp.concatenate([old.weights, offers]) / 2, pool.weights)
        pool = self._towards(pool, seeded, old.multipliers)

        def solved_and_pruned(carry: tuple[Iterate, Array, Array]) -> tuple[Iterate, Array, Array]:
            """If more particles want mass than can be kept, those that are kept need a second solve."""
            pool, candidates, _ = carry
            weights, multipliers = self._reweighed(pool, block, (candidates & is_offered)[block])
            heaviest = self._largest(xp.where(candidates, weights, -1), count)
            kept = with_rows(xp, xp.zeros_like(candidates), heaviest, True)
            pruned = kept * weights if self.objective.free_mass else kept * weights / xp.sum(kept * weights)
            return self.iterate(points, pruned, multipliers), kept, candidates.all() & xp.any(~kept & (weights > 0))

        is_offered = xp.pad(old.weights > 0, (0, len(births)), constant_values=True)
        start = pool, xp.ones(len(points), bool), xp.asarray(True)
        pool, kept, _ = while_loop(xp, lambda carry: carry[2], solved_and_pruned, start)
        # A particle that stays keeps its row, and births take the rows of those that go.
        arrivals = count + xp.argsort(~kept[count:], stable=True)[xp.cumsum(~kept[:count]) - 1]
        rows = xp.where(kept[:count], np.arange(count), arrivals)
        new = pool._replace(points=points[rows], weights=pool.weights[rows])
        return either(xp, self.is_no_worse(new, old), new, old._replace(multipliers=new.multipliers))

    def _augmented(self, at: Iterate) -> Evaluator:
        """The objective that a move descends."""
        if not len(self.lower):
            return self.objective
        stiff = self.objective.call(_stiffness, at.points, at.weights)
        return self.objective.with_parts(multipliers=Multipliers(at.multipliers, stiff))

    def exchanged(self, at: Iterate, found: Found, capacity: int, key: Any, tolerance: Array) -> tuple[Iterate, Array]:
        """The capacity is the iterate's own length."""
        at = self._weighed(at, found.points, found.excess < 0, subkey(key, 0))
        points, weights, gradients = self._augmented(at).call(slide, self._lengths(at), *at[:2], self.slide_steps)
        new = self.iterate(points, weights, at.multipliers)
        if self.ends_weighed:
            before = at.points[self._largest(at.weights, MOST_STARTS)]
            new = self._weighed(new, before, self.xp.zeros(len(before), bool), subkey(key, 2))
        return either(self.xp, self.is_no_worse(new, at), new, at), gradients * len(points)


def is_concave(problem: Any, particles: PyTree, theta: Array, weights: Array) -> Array:
    """Whether the energy is seen to be, near these particles. It is for a trace."""
    program = Tiled(jnp, problem, particles)
    at = program.iterate(theta, weights, jnp.zeros_like(program.lower))
    return is_seen_concave(program, at, fixed_key(jnp, Purpose.VERDICT))
