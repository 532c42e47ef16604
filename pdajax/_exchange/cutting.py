"""The best masses where the loss has a kink, by Kelley's cutting planes.

At a kink Newton's method stalls, and no one slope shows the optimum. But the loss lies above all of its tangents, and
the highest of some of them is minimised by a linear program. Its multipliers average those tangents into one that does.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from pdajax._base.arrays import Array, either, fori_loop, while_loop, with_rows
from pdajax._exchange.pool import Pool, Pooled
from pdajax._exchange.weighing import ROUNDINGS

MOST_PROGRAMS = 64
SHARES = 1.0, 0.5, 0.1, 1e-3  # of the way from the best masses to a program's, at which the next tangents are taken
FEASIBLE = 1e-10  # HiGHS's finest tolerance
NUDGE = 1e-3  # of the mass, times the gap's share of the energy. Only a kink changes the slope much in so short a way


class Averaged(NamedTuple):
    """The best masses that were found, and a tangent: the risk is at least `level + slopes·mean`."""

    weights: Array
    multipliers: Array
    slopes: Array
    level: Array


class _Planes(NamedTuple):
    best: Averaged
    energy: Array
    bound: Array
    aim: Array  # the masses of the last program
    slopes: Array
    levels: Array  # NaN for a tangent that is yet to be taken
    programs: Array


def is_at_kink(program: Pooled, pool: Pool) -> Array:
    """Whether the energy at once stops falling as its slope promised, on the way to the pool's lowest point."""
    xp, at, count = program.xp, pool.at, program.count
    values, mean = pool.columns @ pool.slopes, at.weights @ pool.columns
    way = pool.columns[xp.where(at.weights > 0, values, np.inf).argmin()] - mean
    gap = -way @ pool.slopes
    slopes = program.kernels.loss((mean + NUDGE * xp.minimum(gap / at.size, 1) * way)[:count], None)[1]
    return (gap > program.eps**0.5 * at.size) & ((slopes - pool.slopes[:count]) @ way[:count] > gap / 2)


def _minimax(heights: Array, limited: Array, ends: Array, weights: Array) -> Array:
    """The masses with the lowest `max(heights·x)` under `limited·x ≤ ends`, then the multipliers of both. Or NaN."""
    from scipy.optimize import linprog  # slow to import, and seldom needed

    rows = np.r_[np.c_[heights, -np.ones(len(heights))], np.c_[limited, np.zeros(len(limited))]]
    ends, multipliers = np.r_[np.zeros(len(heights)), ends], np.zeros(len(rows))
    is_row = np.isfinite(rows).all(axis=1) & np.isfinite(ends)
    top, bounds = np.r_[0 * weights, 1], [*((0, None if weight else 0) for weight in weights), (None, None)]
    options = {"primal_feasibility_tolerance": FEASIBLE, "dual_feasibility_tolerance": FEASIBLE, "presolve": False}
    found = linprog(top, rows[is_row], ends[is_row], [1 - top], [1], bounds, options=options)
    multipliers[is_row] = np.maximum(-found.ineqlin.marginals, 0) if found.success else np.nan
    return np.r_[np.maximum(found.x[:-1], 0) if found.success else np.nan * weights, multipliers]


def _solved(xp: Any, heights: Array, limited: Array, ends: Array, weights: Array) -> list[Array]:
    """A trace calls back to the host. Floats travel as bits, since `enable_x64` doesn't reach a callback's thread."""
    dtype, sizes = heights.dtype, [len(weights), len(heights), len(ends)]

    def on_bits(*given: Array) -> Array:
        return _minimax(*(np.ascontiguousarray(part).view(dtype) for part in given)).astype(dtype).view(np.uint32)

    bits = (part.copy().view(np.uint32) for part in (heights, limited, ends, weights))
    form = jax.ShapeDtypeStruct((sum(sizes) * dtype.itemsize // 4,), np.uint32)
    found = on_bits(*bits) if xp is np else jax.pure_callback(on_bits, form, *bits, vmap_method="sequential")
    return xp.split(found.view(dtype), np.cumsum(sizes[:-1]))


def by_cutting_planes(program: Pooled, pool: Pool, tolerance: Array, is_wanted: Array) -> Averaged:
    xp, at, count, kernels = program.xp, pool.at, program.count, program.kernels
    features, costs, units = pool.columns[:, :count], pool.columns[:, -1], xp.where(at.spans > 0, at.spans, 1)
    limited = (pool.columns[:, count:-1] - at.means[None]).T / units[:, None]
    limited, precision = xp.concatenate([limited, -limited]), max(FEASIBLE, ROUNDINGS * program.eps)
    ends = xp.concatenate([(program.upper - at.means) / units, (at.means - program.lower) / units])

    def with_tangent(index: Array, now: _Planes) -> _Planes:
        share = xp.asarray(SHARES, costs.dtype)[index]
        weights = (1 - share) * now.best.weights + share * now.aim
        mean, row = weights @ features, now.programs * len(SHARES) + index
        risk, (slopes, below) = kernels.loss(mean, None)[0], kernels.tangent(mean)
        energy = risk + weights @ costs
        is_better = (energy < now.energy) & (limited @ weights <= ends + precision).all()
        return now._replace(
            best=either(xp, is_better, now.best._replace(weights=weights), now.best),
            energy=xp.where(is_better, energy, now.energy),
            slopes=with_rows(xp, now.slopes, row, slopes),
            levels=with_rows(xp, now.levels, row, risk - below - slopes @ mean),
        )

    def step(now: _Planes) -> _Planes:
        now = fori_loop(xp, len(SHARES), with_tangent, now)
        heights = now.levels[:, None] + now.slopes @ features.T + costs[None]
        aim, shares, prices = _solved(xp, (heights - at.energy) / at.size, limited, ends, at.weights)
        shares, (above, below) = shares / shares.sum(), xp.split(prices, 2)
        slopes, level = shares @ xp.nan_to_num(now.slopes), shares @ xp.nan_to_num(now.levels)
        tangent = Averaged(now.best.weights, (above - below) * at.size / units, slopes, level)
        best, bound = either(xp, xp.isfinite(level), tangent, now.best), level + aim @ (features @ slopes + costs)
        return now._replace(best=best, bound=bound, aim=aim, programs=now.programs + 1)

    def goes_on(now: _Planes) -> Array:
        return is_wanted & (now.energy - now.bound > tolerance + precision * at.size) & (now.programs < MOST_PROGRAMS)

    far, levels = at.size + np.inf, xp.full(MOST_PROGRAMS * len(SHARES), np.nan, costs.dtype)
    none = Averaged(at.weights, at.multipliers, pool.slopes[:count], -far)
    slopes = xp.zeros((len(levels), count), costs.dtype)
    return while_loop(
        xp, goes_on, step, _Planes(none, far, -far, at.weights, slopes, levels, xp.asarray(0, np.int32))
    ).best
