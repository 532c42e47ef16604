"""Points whose columns are held as one matrix, and their best masses."""

import functools
from typing import Any, NamedTuple

import numpy as np

from pdajax._base.arrays import Array, either, wanted_rows, while_loop
from pdajax._base.trees import PyTree, take
from pdajax._exchange.descent import Expansion, Function
from pdajax._exchange.kernels import Dual, Kernels
from pdajax._exchange.merging import merged
from pdajax._exchange.program import Iterate, Program
from pdajax._exchange.weighing import ConvexFunction, Limits, weigh
from pdajax._geometry.space import Space

LIGHT = 32  # points without real mass, that stay in the pool to hold the multipliers and the loss's slopes in place
SLACK = 1e3  # a pool's tolerances, that its gap may grow to when those points go
MOST_FRESH = 0.3  # of the mass, that a weighing starts with on new points
LEAST_EXPONENT = -300.0  # of a likelihood ratio that isn't taken as 0. Subnormal floats are slow


class Pool(NamedTuple):
    """An iterate with its columns. A mixture's are relative to the `units`."""

    at: Iterate
    columns: Array
    units: Array | None
    slopes: Array
    is_heavy: Array


class Pooled(Program):
    """For a prepared problem with a dual of its own, and a stack of one particle."""

    def __init__(self, xp: Any, problem: Any, like: PyTree) -> None:
        super().__init__(xp, problem.constraints, Space(problem.domain, like))
        self.problem, self.kernels, self.is_mixture = problem, Kernels(xp, problem, like), problem._offers.mixture
        self.count = self.kernels.count

    def linear(self, columns: Array, units: Array | None) -> Array:
        """With a mixture's log-likelihoods turned into likelihoods."""
        if units is None:
            return columns
        xp, logs = self.xp, columns[:, : self.count] - units[None]
        ratios = xp.exp(xp.maximum(logs, LEAST_EXPONENT)) * (logs > LEAST_EXPONENT)
        return xp.concatenate([ratios, columns[:, self.count :]], 1)

    def expansion(self, dual: Dual) -> Function:
        return lambda points, _: self.kernels.features(points, dual, lambda found: Expansion(*found[2:]))

    def potential(self, dual: Dual, points: Array) -> Array:
        return self.kernels.values(points, dual, lambda value, _: value)

    def _risk(self, mean: Array, columns: Array, units: Array | None) -> tuple[Array, Array]:
        """With its slopes. A feature that is 0 at every point may have none, and needs none."""
        risk, slopes = self.kernels.loss(mean[: self.count], units)
        if self.xp is np and np.isfinite(slopes).all():
            return risk, slopes
        return risk, self.xp.where(columns[:, : self.count].any(axis=0), slopes, 0)

    def reweighted(self, pool: Pool, weights: Array, multipliers: Array, is_heavy: Array) -> Pool:
        xp, count, columns = self.xp, self.count, pool.columns
        mean, spans = weights @ columns, weights @ xp.abs(columns)
        risk, slopes = self._risk(mean, columns, pool.units)
        size = xp.abs(risk) + xp.abs(xp.nan_to_num(slopes, posinf=0.0, neginf=0.0)) @ spans[:count] + spans[-1]
        size = xp.nan_to_num(size, nan=1.0, posinf=1.0)  # outside the loss's domain
        at = Iterate(pool.at.points, weights, multipliers, risk + mean[-1], mean[count:-1], spans[count:-1], size)
        return Pool(at, columns, pool.units, xp.concatenate([slopes, multipliers, np.ones(1, mean.dtype)]), is_heavy)

    def raw_columns(self, points: Array) -> Array:
        """A mixture's begin with its rows' log-likelihoods."""
        zeros = np.zeros(self.count + len(self.lower) + 1, points.dtype)
        unused = Dual(zeros, zeros[: self.count] if self.is_mixture else None)
        return self.kernels.values(points, unused, lambda _, column: column)

    def pool(self, points: Array, weights: Array, multipliers: Array, is_heavy: Array | None = None) -> Pool:
        """A point whose features aren't finite gets no mass."""
        xp, rows = self.xp, wanted_rows(self.xp, weights > 0)
        points, weights, is_heavy = take((points, weights, weights > 0 if is_heavy is None else is_heavy), rows)
        columns, units = self.raw_columns(points), None
        if self.is_mixture:
            logs = columns[:, : self.count]
            units = xp.nan_to_num(xp.where((weights[:, None] > 0) & (logs < np.inf), logs, -np.inf).max(axis=0))
            columns = self.linear(columns, units)
        is_used = xp.isfinite(columns).all(axis=1) & (weights > 0)
        weights, unknown = is_used * weights / (is_used @ weights), np.zeros((), points.dtype)
        at = Iterate(points, weights, multipliers, unknown, multipliers, multipliers, unknown)
        unweighed = Pool(at, xp.where(is_used[:, None], columns, 0), units, unknown, is_heavy)
        return self.reweighted(unweighed, weights, multipliers, is_heavy & is_used)

    def iterate(self, points: Array, weights: Array, multipliers: Array) -> Iterate:
        return self.pool(points, weights, multipliers).at

    def limits(self, at: Iterate, centred: Array) -> Limits:
        return Limits(centred[:, self.count : -1].T, at.means, self.lower, self.upper, at.multipliers)

    def weighed(self, pool: Pool, tolerance: Array) -> Pool:
        xp, at, costs = self.xp, pool.at, pool.columns[:, -1]
        features = pool.columns[:, : self.count] * 1  # a copy is contiguous

        def value_and_gradient(x: Array) -> tuple[Array, Array]:
            risk, slopes = self._risk(x @ features, features, pool.units)
            return risk + x @ costs, features @ slopes + costs

        def hessian(x: Array) -> Array:
            return self.kernels.curvature(x @ features, pool.units, features - (x @ features)[None])

        limits = self.limits(at, pool.columns - (at.weights @ pool.columns)[None])
        model = ConvexFunction(value_and_gradient, hessian)
        return self.reweighted(pool, *weigh(xp, model, at.weights, at.weights < 0, limits, tolerance, at.size))

    def with_births(self, at: Iterate, births: Array, is_born: Array, tolerance: Array) -> Pool:
        """Weighed. They start with so little mass that the loss is finite."""
        xp, points = self.xp, self.xp.concatenate([at.points, births])
        is_same = (births[:, None] == points[None]).all(axis=2) & xp.concatenate([at.weights > 0, is_born])[None]
        new = (is_born & ~xp.tril(is_same, len(at.points) - 1).any(axis=1)).astype(births.dtype)
        fresh = xp.fmin(xp.sqrt(SLACK * tolerance / at.size), MOST_FRESH)
        weights = xp.concatenate([(1 - fresh) * at.weights, fresh * new / xp.maximum(new.sum(), 1)])
        is_new = (np.arange(len(weights)) >= len(at.weights))[wanted_rows(xp, weights > 0)]

        def lighter(pool: Pool) -> Pool:
            weights = xp.where(is_new, pool.at.weights / LIGHT, pool.at.weights)
            return self.reweighted(pool, weights / weights.sum(), at.multipliers, pool.is_heavy)

        def is_outside(pool: Pool) -> Array:
            return ~xp.isfinite(pool.at.energy) & (is_new @ pool.at.weights > self.eps)

        pool = self.pool(points, weights, at.multipliers)
        return self.weighed(while_loop(xp, is_outside, lighter, pool), tolerance)

    def lean(self, pool: Pool) -> Pool:
        """Without the masses that only the barrier keeps up."""
        weights = pool.is_heavy * pool.at.weights
        return self.reweighted(pool, weights / weights.sum(), pool.at.multipliers, pool.is_heavy)

    def result(self, pool: Pool, capacity: int, tolerance: Array) -> Iterate:
        """Lean, unless the optimum lies on the edge of the loss's domain, as a singular design does."""
        xp, lean = self.xp, self.lean(pool)
        values = pool.columns @ lean.slopes
        gap = lean.at.weights @ values - xp.where(pool.at.weights > 0, values, np.inf).min()
        allowed = SLACK * (tolerance + self.eps * xp.abs(lean.slopes) @ (lean.at.weights @ xp.abs(pool.columns)))
        is_harmless = (gap <= allowed) & (xp.abs(lean.at.energy - pool.at.energy) <= allowed)
        return self.heaviest(either(xp, is_harmless, lean.at, pool.at), capacity)

    def merged(self, pool: Pool, capacity: int, tolerance: Array, reach: Any = np.inf) -> Pool:
        """With at most so many points: the heavy ones, and then the light ones that are nearest to having mass."""
        xp, heavy = self.xp, pool.at._replace(weights=pool.is_heavy * pool.at.weights)
        spans = pool.at.weights @ xp.abs(pool.columns)
        scales = (spans > 0) * pool.at.size / (xp.where(spans > 0, spans, 1) * len(spans) ** 0.5)

        def probed(value: Array, column: Array) -> tuple[Array, Array]:
            return value, self.linear(column, pool.units) * scales[None]

        probe = functools.partial(self.kernels.values, dual=Dual(pool.slopes, pool.units), wanted=probed)
        points, weights = merged(xp, self.space, probe, heavy, tolerance, reach)
        heavy = self.heaviest(heavy._replace(points=points, weights=weights), capacity)
        light = self.heaviest(pool.at._replace(weights=~pool.is_heavy * pool.at.weights), LIGHT)
        has_room = np.arange(len(light.weights)) < capacity - (heavy.weights > 0).sum()
        points, weights = (
            xp.concatenate([heavy.points, light.points]),
            xp.concatenate([heavy.weights, has_room * light.weights]),
        )
        return self.pool(points, weights, heavy.multipliers, np.arange(len(weights)) < len(heavy.weights))
