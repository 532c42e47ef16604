"""The move of a `Dense` program: Newton's method on positions and masses together."""

from typing import NamedTuple

import numpy as np

from pdajax._base.arrays import Array, either, lowest_rows, wanted_rows, while_loop, with_rows
from pdajax._exchange.descent import Expansion, absolute_curvatures, blocked, finite_expansion, is_loose
from pdajax._exchange.kernels import Dual, Local
from pdajax._exchange.pool import SLACK, Pool, Pooled
from pdajax._exchange.region import Region, column_lengths, region_of
from pdajax._exchange.weighing import ROUNDINGS, quadratic, weigh

NEWTON_STEPS = 3, 24  # the most in a round, for the largest pools and for small ones
DAMPING = 16.0  # the factor by which it changes
CORRECTIONS = 2  # that a step may get before it is taken back
MOST_SHIFTS = 1024  # numbers that a step moves, at a cost that is their cube. A trace takes a quarter as many


class _Slopes(NamedTuple):
    value: Array
    jacobian: Array
    gradient: Array
    hessian: Array


class _Newton(NamedTuple):
    latest: Pool
    best: Pool
    length: Array  # of the last step, as the energy that it stands for
    damping: Array
    failures: Array  # the steps since the best
    steps: Array


def _shifts(program: Pooled, pool: Pool, region: Region, rows: Array, tolerance: Array) -> tuple[Array, Array, Array]:
    """For these points: the axes of `V`'s Hessian, the column's derivative along each, and the curvature."""
    xp, points, dual = program.xp, pool.at.points[rows], Dual(pool.slopes, pool.units)

    def wanted(found: Local) -> _Slopes:
        jacobian = found.jacobian
        if program.is_mixture:
            chances = program.linear(found.column, pool.units)
            jacobian = jacobian * xp.where(np.arange(chances.shape[1])[None] < program.count, chances, 1)[:, None]
        return _Slopes(found.value, jacobian, found.gradient, found.hessian)

    local = finite_expansion(xp, region, lambda at, _: program.kernels.features(at, dual, wanted), points, rows)
    near = Expansion(local.value, local.gradient, local.hessian)
    is_blocked = blocked(xp, region, program.expansion(dual), points, near, tolerance)
    units = region.lengths * (is_loose(region, points, local.gradient) & ~is_blocked & pool.is_heavy[rows, None])
    curvatures, axes = absolute_curvatures(xp, local.hessian, units)
    directions = (units[:, :, None] * axes).swapaxes(1, 2)
    return directions, directions @ local.jacobian, curvatures


def _newton_step(program: Pooled, pool: Pool, region: Region, tolerance: Array, damping: Array) -> tuple[Pool, Array]:
    """One on the heavy points' positions and masses together, and its length as an energy.

    To first order, moving a mass `w` by `Δ` adds `w·Δ` times the column's derivative to the means. To second it
    costs `w·ΔᵀHΔ/2`, with `H` the Hessian of `V`. So the step is a weighing, with a further column for each axis.
    """
    xp, at, count = program.xp, pool.at, len(pool.at.points)
    most = (MOST_SHIFTS if xp is np else MOST_SHIFTS // 4) // at.points.shape[1]
    rows = lowest_rows(xp, xp.where(pool.is_heavy, -at.weights, np.inf), most)
    directions, shifts, curvatures = _shifts(program, pool, region, rows, tolerance)
    curvatures = directions.any(axis=2) * (curvatures + damping)
    masses, mean = xp.maximum(at.weights[rows], np.finfo(damping.dtype).tiny ** 0.5), at.weights @ pool.columns
    used = wanted_rows(xp, curvatures.ravel() > 0)
    costs = xp.pad((curvatures / masses[:, None]).ravel()[used], (count, 0))
    columns = xp.concatenate([pool.columns - mean[None], shifts.reshape(curvatures.size, -1)[used]])
    hessian = program.kernels.curvature(mean[: program.count], pool.units, columns[:, : program.count]) + xp.diag(costs)
    gradient = columns[:, : program.count] @ pool.slopes[: program.count] + columns[:, -1]
    start, limits = xp.pad(pool.is_heavy * at.weights, (0, len(used))), program.limits(at, columns)
    x, multipliers, is_heavy = weigh(
        xp, quadratic(start, gradient, hessian), start, costs > 0, limits, program.search_tolerance(at), at.size
    )
    weights = xp.where(pool.is_heavy, x[:count], at.weights)
    amounts = with_rows(xp, 0 * curvatures.ravel(), used, x[count:]).reshape(curvatures.shape)
    moves = (amounts[:, :, None] * directions).sum(axis=1) / xp.maximum(weights[rows], masses / 2)[:, None]
    points = with_rows(xp, at.points, rows, region.confine(at.points[rows] + moves))
    return program.pool(points, weights, multipliers, is_heavy[:count]), (x - start) @ hessian @ (x - start) / 2


def refined(program: Pooled, pool: Pool, tolerance: Array) -> Pool:
    """By Newton's steps, with Levenberg's damping.

    In a curved valley a good step raises the energy at first, so each may be corrected by more damped ones before
    it is taken back.
    """
    xp, region = program.xp, region_of(program.space, column_lengths(program.space, *pool.at[:2]))
    unknowns = (pool.is_heavy.sum() * (1 + program.space.dimension)).astype(program.space.dtype)
    most = xp.clip((MOST_SHIFTS / 2 / unknowns) ** 2, *NEWTON_STEPS)

    def step(now: _Newton) -> _Newton:
        new, length = _newton_step(program, now.latest, region, tolerance, now.damping * DAMPING**now.failures)
        is_better = program.is_no_worse(new.at, now.best.at, ROUNDINGS * program.search_tolerance(new.at))
        is_lost = ~is_better & ((now.failures >= CORRECTIONS) | ~xp.isfinite(new.at.energy))
        best = either(xp, is_better, new, now.best)
        change = xp.where(is_lost, 2, xp.where(is_better & (now.failures == 0), -1, 0 * length))
        is_slow = (length < tolerance / SLACK) & (length > now.length / DAMPING)
        is_done = (is_slow | ~(length > program.search_tolerance(best.at))) & (is_better | (now.failures == 0))
        return _Newton(
            latest=either(xp, is_lost, best, new),
            best=best,
            length=length,
            damping=now.damping * DAMPING**change,
            failures=(~is_better & ~is_lost) * (now.failures + 1),
            steps=xp.where(is_done, np.inf, now.steps + 1),
        )

    start = _Newton(pool, pool, tolerance + np.inf, SLACK * tolerance, 0 * tolerance, 0 * tolerance)
    return while_loop(xp, lambda now: now.steps < most, step, start).best
