"""A program for particles of a few numbers, whose columns are held as one matrix."""

import functools
from typing import Any

import numpy as np

from pdajax._base.arrays import Array, either, when
from pdajax._base.random import subkey
from pdajax._base.trees import PyTree
from pdajax._exchange import scan
from pdajax._exchange.cutting import by_cutting_planes, is_at_kink
from pdajax._exchange.kernels import Dual
from pdajax._exchange.newton import NEWTON_STEPS, refined
from pdajax._exchange.pool import SLACK, Pool, Pooled
from pdajax._exchange.program import Found, Iterate, Values
from pdajax._exchange.weighing import ROUNDINGS
from pdajax._objectives.mixture import LARGEST_EXPONENT


class Dense(Pooled):
    """Every search looks at the `hints`."""

    def __init__(self, xp: Any, problem: Any, like: PyTree, hints: Array | None = None) -> None:
        super().__init__(xp, problem, like)
        self.hints = hints
        # A mixture's wells lie near its rows' peaks. Other wells may be anywhere, and are found by chance.
        confirming = 1 if self.is_mixture else 2 + 2 * self.space.dimension
        # The host makes those that confirm a gap as one, of that breadth. A trace must keep its shapes.
        self.searches, self.breadth = (2, confirming) if xp is np else (1 + confirming, 1)

    @property
    def least_share(self) -> Array:
        """Of a mixture's rows. One that lies apart needs an atom of that mass, which a weighing must resolve."""
        shares = self.problem.sample_weight
        return (1 if shares is None else self.xp.where(shares > 0, shares, 1).min()) / self.count

    def is_exact(self, fall: Array) -> Array:
        return fall < (self.least_share * float(np.exp(LARGEST_EXPONENT)) - 1 if self.is_mixture else np.inf)

    def _tangent(self, at: Iterate) -> tuple[Dual, Array, Array]:
        """The dual of one that lies below the energy; the mean of its `V` over the iterate; and how far below it is."""
        pool = self.pool(*at[:3])
        mean, slopes, below = pool.at.weights @ pool.columns, pool.slopes, 0 * at.energy
        if self.kernels.traits.has_branches:
            own, below = self.kernels.tangent(mean[: self.count])
            averaged = by_cutting_planes(self, pool, 0 * below, is_at_kink(self, pool))
            lower = at.energy - mean[-1] - averaged.level - averaged.slopes @ mean[: self.count]
            own, below = either(self.xp, lower < np.inf, (averaged.slopes, lower), (own, below))
            slopes = self.xp.concatenate([own, slopes[self.count :]])
        return Dual(slopes, pool.units), slopes @ mean, below

    def minorant(self, at: Iterate) -> tuple[Values, Array]:
        dual, _, below = self._tangent(at)
        return functools.partial(self.potential, dual), below

    def search(self, at: Iterate, carried: Array, key: Any, tolerance: Array, turn: Any = 0) -> Found:
        xp, (dual, level, below), hints = self.xp, self._tangent(at), self.hints
        if hints is None and self.is_mixture:
            hints = scan.peaks(xp, self.kernels, self.space, at, subkey(key, 0), scan.SCANNED)
        expansion, potential = self.expansion(dual), functools.partial(self.potential, dual)
        points, values, gradients = scan.minima(
            xp,
            self.space,
            expansion,
            potential,
            at,
            carried,
            hints,
            key,
            tolerance,
            self.breadth if xp is np and turn else 1,
        )
        excess = scan.lowest_excess(xp, self.space, potential, points, values - level, level, at.energy)
        excess = xp.where(self.is_exact(-excess), excess, -np.inf)
        rounding = 4 * self.eps * (at.size + xp.abs(at.multipliers) @ at.spans)
        bound = at.energy + self.tilt(at) - below + xp.minimum(excess, 0) - rounding - tolerance
        return Found(points, values - level, xp.where(bound < np.inf, bound, -np.inf), gradients)

    def _gap_on(self, one: Pool, other: Pool) -> Array:
        """The gap of the first, if mass could go only to the second's points."""
        values = self.potential(Dual(one.slopes, one.units), other.at.points)
        return one.at.weights @ one.columns @ one.slopes - self.xp.where(other.at.weights > 0, values, np.inf).min()

    def _moved(self, pool: Pool, capacity: int, tolerance: Array) -> Iterate:
        """Merge and move. If that is no better than the pool, the moved points only join it."""
        xp, atoms = self.xp, self.merged(pool, capacity, tolerance)
        lean = self.lean(atoms)
        change = (pool.at.weights @ xp.abs(pool.columns)) @ xp.abs(lean.slopes - atoms.slopes)
        needs_light = ~(change <= pool.at.size)
        moved = refined(self, either(xp, needs_light, atoms, lean), tolerance)
        is_enough = self.is_no_worse(moved.at, pool.at, tolerance) & (
            self._gap_on(moved, pool) <= ROUNDINGS * tolerance
        )
        # Newton's step leaves a miss of second order, which near a flat optimum never dies away. A weighing has none.
        is_enough &= self.misses(pool.at).any() | ~self.misses(moved.at).any()

        def by_exchange(own: Iterate) -> Iterate:
            heavy = self.heaviest(moved.at._replace(weights=moved.is_heavy * moved.at.weights), capacity)
            finer = xp.where(needs_light, tolerance, self.search_tolerance(pool.at))
            wider = self.with_births(pool.at, heavy.points, heavy.weights > 0, finer)
            reach = xp.where(wider.is_heavy.sum() > capacity, np.inf, self.eps**0.5)
            new = self.result(self.weighed(self.merged(wider, capacity, tolerance, reach), finer), capacity, finer)
            return either(xp, self.is_no_worse(new, own, ROUNDINGS * tolerance), new, own)

        return when(xp, ~is_enough, by_exchange, self.result(moved, capacity, tolerance))

    def _past_kink(self, pool: Pool, capacity: int, tolerance: Array, is_wanted: Array) -> Iterate:
        """Points whose `V` is nearest to the lowest keep a trace of mass, to hold the averaged slope in place."""
        weights, multipliers, slopes, _ = by_cutting_planes(self, pool, tolerance, is_wanted)
        values = pool.columns @ self.xp.concatenate([slopes, multipliers, pool.slopes[-1:]])
        traces = (pool.at.weights > 0) * self.eps / (1 + self.xp.abs(values - weights @ values) / pool.at.size)
        kept = self.heaviest(pool.at._replace(weights=weights + traces / len(traces)), capacity)
        return self.iterate(kept.points, kept.weights, multipliers)

    def exchanged(self, at: Iterate, found: Found, capacity: int, key: Any, tolerance: Array) -> tuple[Iterate, Array]:
        xp = self.xp
        tolerance = xp.minimum(tolerance, self.least_share) if self.is_mixture else tolerance
        pool = self.with_births(at, found.points, found.excess < np.inf, tolerance)
        new = self._moved(pool, capacity, tolerance)
        if self.kernels.traits.has_branches:
            has_stalled = ~(self._gap_on(pool, pool) <= SLACK * tolerance) | is_at_kink(self, pool)
            cut = self._past_kink(pool, capacity, tolerance, has_stalled)
            new = either(xp, has_stalled & self.is_no_worse(cut, new, tolerance), cut, new)
        return new, NEWTON_STEPS[0] * (at.weights > 0).sum()
