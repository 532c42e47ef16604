"""A program that is summed a tile at a time, for networks, interactions and many rows. Only Gram matrices are held."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from pdajax._base.arrays import Array
from pdajax._base.random import Purpose, fixed_key, normal_like, subkey
from pdajax._base.trees import rounding, select
from pdajax._exchange.program import Found, Iterate, Program, Values, values_of
from pdajax._exchange.region import WIDEST, column_lengths, region_of
from pdajax._exchange.rounds import is_seen_concave
from pdajax._exchange.scan import lowest_excess
from pdajax._exchange.search import MOST_STARTS, search
from pdajax._exchange.slide import slide
from pdajax._exchange.stiffness import STIFF, stiffness
from pdajax._exchange.weighing import Limits, quadratic, weigh
from pdajax._objectives.lagrangian import Constraints, Multipliers, lagrangian

BLOCK = 320  # the most particles whose masses are solved for together, at a cost that is cubic in their number
SLIDE_STEPS = 48  # enough for the memory to pay, and few enough that births come often
TWINS = 100  # roundings, within which two particles have the same effect
DISTINCT = 1e-3  # lengths, between the ends of descents that have found different wells
BACKTRACKS = 10  # each to a third of the step before
RIDGE = 64  # roundings added to a Gram matrix's diagonal, which is about what summing it loses


def _merged_twins(weights: Array, hessian: Array) -> Array:
    """Each particle's mass goes to the heaviest that has the same effect, which frees its place for a birth."""
    own = jnp.diag(hessian)
    near = own[:, None] + own[None] - 2 * hessian < TWINS * jnp.finfo(own.dtype).eps * (
        abs(own[:, None]) + abs(own[None])
    )
    heirs = jnp.argmax(jnp.where(near | jnp.eye(len(weights), dtype=bool), weights[None], -1), axis=1)
    # A scatter would add them in any order on a GPU, and a run would not repeat.
    return jnp.where(heirs[None] == jnp.arange(len(weights))[:, None], weights[None], 0).sum(axis=1)


def _centred(hessian: Array, weights: Array) -> Array:
    """The same form on changes that keep the total mass. It is positive for kernels such as `−‖θ − θ′‖` too."""
    shares = weights / weights.sum()
    mean = hessian @ shares
    return hessian - mean[:, None] - mean[None] + shares @ mean


class Tiled(Program):
    """
    Attributes:
        starts: Of a search.
        slide_steps: The most gradients in a move.
        reach: Of a search along free columns, in lengths.
        least_lengths: Of the columns.
        ends_weighed: Whether a round weighs once more after its move, which leaves a gap of second order.
    """

    searches: Any = 2

    def __init__(self, objective: Any, starts: int = MOST_STARTS, *, ends_weighed: bool = False) -> None:
        super().__init__(jnp, objective.problem, objective.space)
        self.objective, self.starts, self.ends_weighed = objective, starts, ends_weighed or len(self.lower) > 0
        self.slide_steps: Any = SLIDE_STEPS
        self.reach: Any = WIDEST
        self.least_lengths: Any = 0

    def _limited(self, points: Array) -> Array:
        return Constraints(self.objective).at(points) if len(self.lower) else points[:, :0]

    def _lagrangian(self, multipliers: Array, stiffness: Array | None = None) -> Any:
        """With no stiffness, its first variation is `V`."""
        if not len(multipliers):
            return self.objective
        if stiffness is None:
            return Constraints(self.objective).tilted(multipliers)
        return lagrangian(self.objective, Multipliers(multipliers, stiffness))

    def _lengths(self, at: Iterate) -> Array:
        return jnp.maximum(column_lengths(self.space, at.points, at.weights), self.least_lengths)

    def iterate(self, points: Array, weights: Array, multipliers: Array) -> Iterate:
        risk, limited = self.objective.measure(points, weights)[0], self._limited(points)
        penalty = self.objective.lambda1 * jnp.sum(weights * self.objective.penalties(points))
        means, spans = weights @ limited, weights @ jnp.abs(limited)
        size = jnp.nan_to_num(jnp.abs(risk) + jnp.abs(penalty), nan=1.0, posinf=1.0)  # outside the loss's domain
        return Iterate(points, weights, multipliers, risk + penalty, means, spans, size)

    def minorant(self, at: Iterate) -> tuple[Values, Array]:
        potential, below = self._lagrangian(at.multipliers).minorant(at.points, at.weights)
        return values_of(potential), below

    def is_exact(self, fall: Array) -> Array:
        return jnp.isfinite(self.objective.largest_fall(fall))

    def least_tolerance(self, at: Iterate) -> Array:
        return self.search_tolerance(at)

    def _free_mass_bound(self, at: Iterate, ends: Array, excess: Array) -> Array:
        """Shrink the dual until `V ≥ 0` everywhere. The bound is then `−mean ℓ*(g)`."""
        objective, z = self.objective, self.objective.outputs(at.points, at.weights)
        outer, slopes = objective.outer.plain, objective.outer.subgradient(z, objective.spread_outputs)[0]
        wanted = slopes / (1 - jnp.minimum(excess, 0))
        _, u, dual = outer.supporting(outer.tangent(wanted, z)[0], objective.spread_outputs)
        terms = outer.mean(outer.losses(u)), -outer.mean(dual * u)
        is_reached = outer.mean((dual - wanted) ** 2) <= self.eps * outer.mean(slopes**2)
        is_reached &= ~jnp.any(objective.lambda1 * objective.penalties(ends) < 0)  # no shrinking makes up for that
        return jnp.where(is_reached, jnp.minimum(terms[0] + terms[1], at.energy) - 2 * rounding(*terms), -jnp.inf)

    def search(self, at: Iterate, carried: Array, key: Array, tolerance: Array, turn: Any = 0) -> Found:
        tilted, lengths = self._lagrangian(at.multipliers), self._lengths(at)
        ends = search(tilted, region_of(self.space, lengths, self.reach), *at[:2], carried, self.starts, key)
        if not self.objective.offers.convex:
            bound = jnp.full_like(at.energy, -jnp.inf)
        elif self.objective.free_mass:
            bound = self._free_mass_bound(at, ends.points, ends.excess.min())
        else:
            potential, below = self.minorant(at)

            def above_noise(points: Array) -> Array:
                return potential(points) + 2 * rounding(tilted.cancelled(points))

            excess = lowest_excess(jnp, self.space, above_noise, ends.points, ends.excess, ends.level, at.energy)
            fall = tilted.largest_fall(jnp.maximum(-excess, 0))
            bound = at.energy + self.tilt(at) - below - fall - 2 * rounding(at.energy, ends.level)
        order = jnp.argsort(ends.excess)
        if self.starts > len(at.points):  # no more births than could be kept, so each should be in a well of its own
            scaled = ends.points[order] / lengths
            is_copy = jnp.tril(jnp.abs(scaled[:, None] - scaled[None]).max(axis=2) < DISTINCT, -1).any(axis=1)
            order = order[jnp.argsort(is_copy)[: max(len(at.points), len(carried))]]
        gradients = (self.starts * (ends.gradients + 1) + len(at.points)).astype(bound.dtype)
        return Found(ends.points[order], ends.excess[order], jnp.where(bound < jnp.inf, bound, -jnp.inf), gradients)

    def _towards(self, start: Iterate, goal: Array, multipliers: Array) -> Iterate:
        """Move the masses as far towards `goal` as does any good."""
        start = start._replace(multipliers=multipliers)

        def shortened(trial: tuple[Array, Iterate]) -> tuple[Array, Iterate]:
            share = 3 ** -trial[0]
            return trial[0] + 1, self.iterate(start.points, (1 - share) * start.weights + share * goal, multipliers)

        untried = jnp.zeros_like(start.energy), start._replace(energy=jnp.full_like(start.energy, jnp.nan))
        end = lax.while_loop(lambda now: (now[0] < BACKTRACKS) & ~self.is_no_worse(now[1], start), shortened, untried)[
            1
        ]
        return select(self.is_no_worse(end, start), end, start)

    def _newton_masses(self, pool: Iterate, block: Array, is_allowed: Array) -> tuple[Array, Array, Array]:
        """The block's best masses under a quadratic model of the energy, the multipliers, and that model's Hessian."""
        objective, points, weights = self.objective, pool.points[block], pool.weights[block]
        field, total = objective.field(pool.points, pool.weights), weights.sum()
        value, gram = field.value[block], objective.second_variation(points, field.outputs)
        is_allowed &= jnp.isfinite(value + jnp.diag(gram))
        value, gram = jnp.where(is_allowed, value, 0), jnp.where(is_allowed[:, None] & is_allowed[None], gram, 0)
        size, hessian = pool.size + weights @ jnp.abs(value), gram
        if not objective.free_mass:
            hessian, value = _centred(gram, weights), value - weights @ value / total
        hessian += jnp.diag(RIDGE * self.eps * (jnp.abs(jnp.diag(gram)) + jnp.abs(jnp.diag(hessian))))
        own, floats = jnp.diag(hessian), jnp.finfo(value.dtype)
        alone = (
            jnp.where(own > 0, jnp.maximum(-value, 0) / own, 0).max() * objective.free_mass
        )  # the most that one takes
        start = is_allowed * (
            weights + jnp.maximum(jnp.maximum(total, alone), floats.tiny**0.25) / is_allowed.sum() / 10
        )
        start = start if objective.free_mass else start * total / start.sum()

        columns = jnp.where(is_allowed[None], self._limited(points).T - pool.means[:, None], 0)
        limits = Limits(columns, pool.means + columns @ (start - weights), self.lower, self.upper, pool.multipliers)
        model, tolerance = quadratic(weights, value, hessian), self.eps * size + floats.tiny**0.5
        x, multipliers, is_heavy = weigh(
            jnp, model, start, start < 0, limits, tolerance, size, free_mass=objective.free_mass
        )
        x = jnp.where(is_heavy, x, 0)
        return x if objective.free_mass else x * total / x.sum(), multipliers, gram

    def _weighed(self, old: Iterate, births: Array, is_promising: Array, key: Array) -> Iterate:
        """Weigh the particles and the births together, and keep the heaviest, as many as there were."""
        count, points = len(old.points), jnp.concatenate([old.points, births])
        pool, block = (
            old._replace(points=points, weights=jnp.pad(old.weights, (0, len(births)))),
            jnp.arange(len(points)),
        )
        if count > BLOCK:  # the births, and a random choice of those with mass
            priority = jnp.where(old.weights > 0, normal_like(key, old.weights[:, None])[:, 0], -jnp.inf)
            block = jnp.concatenate([lax.top_k(priority, BLOCK)[1], block[count:]])
        # Newton's method can only double a density that is far too low, so births first get some mass outright.
        seeded = (
            jnp.concatenate([old.weights, old.weights.sum() * is_promising / jnp.maximum(is_promising.sum(), 1)]) / 2
        )
        pool = self._towards(pool, jnp.where(is_promising.any(), seeded, pool.weights), old.multipliers)

        def solved_and_pruned(carry: tuple[Iterate, Array, Array]) -> tuple[Iterate, Array, Array]:
            """If more particles want mass than can be kept, those that are kept need a second solve."""
            pool, candidates, _ = carry
            goal, multipliers, gram = self._newton_masses(pool, block, candidates[block])
            weights = self._towards(pool, pool.weights.at[block].set(goal), multipliers).weights
            weights = weights if len(multipliers) else weights.at[block].set(_merged_twins(weights[block], gram))
            kept = jnp.zeros_like(candidates).at[lax.top_k(jnp.where(candidates, weights, -1), count)[1]].set(True)
            pruned = kept * weights if self.objective.free_mass else kept * weights / jnp.sum(kept * weights)
            return self.iterate(points, pruned, multipliers), kept, candidates.all() & jnp.any(~kept & (weights > 0))

        start = pool, jnp.ones(len(points), bool), jnp.asarray(True)
        pool, kept, _ = lax.while_loop(lambda carry: carry[2], solved_and_pruned, start)
        # A particle that stays keeps its row, and births take the rows of those that go.
        arrivals = count + jnp.argsort(~kept[count:])[jnp.cumsum(~kept[:count]) - 1]
        rows = jnp.where(kept[:count], jnp.arange(count), arrivals)
        new = pool._replace(points=points[rows], weights=pool.weights[rows])
        return select(self.is_no_worse(new, old), new, old._replace(multipliers=new.multipliers))

    def exchanged(
        self, at: Iterate, found: Found, capacity: int, key: Array, tolerance: Array
    ) -> tuple[Iterate, Array]:
        """The capacity is the iterate's own length."""
        at = self._weighed(at, found.points, found.excess < 0, subkey(key, 0))
        stiff = stiffness(self.objective, *at[:2], STIFF, subkey(key, 1)) if len(self.lower) else None
        region = region_of(self.space, self._lengths(at))
        points, weights, gradients = slide(self._lagrangian(at.multipliers, stiff), region, *at[:2], self.slide_steps)
        new = self.iterate(points, weights, at.multipliers)
        if self.ends_weighed:
            before = self.heaviest(at, MOST_STARTS).points
            new = self._weighed(new, before, jnp.zeros(len(before), bool), subkey(key, 2))
        return select(self.is_no_worse(new, at), new, at), gradients * len(points)


def is_concave(objective: Any, theta: Array, weights: Array) -> Array:
    """Whether the energy is seen to be, near these particles."""
    program = Tiled(objective)
    at = program.iterate(theta, weights, jnp.zeros_like(program.lower))
    return is_seen_concave(program, at, fixed_key(jnp, Purpose.VERDICT))
