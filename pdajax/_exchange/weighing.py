"""The best masses for points that stand still, by a primal–dual interior-point method.

    minimise f(x) + price·miss,     over masses x ≥ 0 of a fixed total,     with lower − miss ≤ C·x ≤ upper + miss

The constraints are elastic, so any pool of points is feasible, and their multipliers come out of the solve. The masses
stay positive, so an optimum on the edge of the loss's domain is approached from inside. Some entries of `x` may be
free to take either sign: those are the moves of Newton's step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pdajax._base.arrays import Array, either, wanted_rows, when, while_loop, with_rows

MOST_STEPS, MOST_HALVINGS = 80, 16
TO_BOUNDARY = 0.995  # of the way, that a step may take a positive number to 0
CENTRING = 0.05, 0.002  # of the barrier, that is left after a whole step; and after one that the Hessian forecast well
PRICE = 1e3  # of a miss, over the last multiplier or the size of the energy. So it grows from solve to solve if it must
MOST_SPREAD = 0.05  # of the mass, evenly, at the start
STALE = 0.05  # the error in the Hessian's forecast of the gradient, at which it is worked out again
ROUNDINGS = 8  # of the energy, by which a step may seem to raise it


class ConvexFunction(NamedTuple):
    """`f`."""

    at: Callable[[Array], tuple[Array, Array]]  # its value and its gradient
    hessian: Callable[[Array], Array]


def quadratic(start: Array, gradient: Array, hessian: Array) -> ConvexFunction:
    def at(x: Array) -> tuple[Array, Array]:
        curved = hessian @ (x - start)
        return (x - start) @ (gradient + curved / 2), gradient + curved

    return ConvexFunction(at, lambda _: hessian)


class Limits(NamedTuple):
    """An entry for each number of each constraint."""

    columns: Array  # C, with the means taken off the masses' columns
    means: Array  # at the start
    lower: Array
    upper: Array
    multipliers: Array  # the last that are known


class Weighing(NamedTuple):
    x: Array
    multipliers: Array
    is_heavy: Array  # false for a mass that only the barrier keeps from 0


class _Point(NamedTuple):
    """`x` goes on with two slacks for each end of a constraint: what is to spare, and what is missed."""

    x: Array
    z: Array  # the multipliers of x ≥ 0
    y: Array  # and those of the total and of the ends
    value: Array
    gradient: Array
    hessian: Array
    barrier: Array
    idle: Array  # steps in a row that gained nothing
    steps: Array


class _Ends(NamedTuple):
    """The constraints as rows `≤ 0`, in units of their spread. An equality is one row, whose spare is priced too."""

    rows: Array
    misses: Array
    units: Array  # a matrix, that takes the rows' multipliers to the constraints'
    multipliers: Array
    is_two_sided: Array


def _ends(xp: Any, limits: Limits, shares: Array) -> _Ends:
    columns, means, lower, upper, multipliers = limits
    count, is_equality = len(means), lower == upper
    is_end = xp.concatenate([xp.isfinite(upper), xp.isfinite(lower) & ~is_equality])
    kept = wanted_rows(xp, is_end)
    owners, signs = np.tile(np.arange(count), 2)[kept], np.repeat(np.array([1, -1], means.dtype), count)[kept]
    spreads = xp.sqrt(columns**2 @ shares + (means - xp.clip(means, lower, upper)) ** 2)
    spreads = xp.where(spreads > 0, spreads, 1)[owners]
    factors, is_end = is_end[kept] * signs / spreads, is_end[kept]
    misses = factors * xp.where(is_end, means[owners] - xp.concatenate([upper, lower])[kept], 0)
    is_two_sided, own = is_equality[owners] | ~is_end, is_end * signs * spreads * multipliers[owners]
    units = (np.arange(count)[:, None] == owners[None]) * factors[None]
    return _Ends(
        factors[:, None] * columns[owners], misses, units, xp.where(is_two_sided | (own > 0), own, 0), is_two_sided
    )


def _newton_step(
    xp: Any, matrix: Array, sums: Array, pull: Array, residual: Array, is_used: Array
) -> tuple[Array, Array]:
    """Solve `matrix·dx + sumsᵀ·dy = pull` and `sums·dx = −residual`.

    The matrix is scaled to a unit diagonal, and the rows of `sums` are then made orthonormal. So neither the barrier's
    range nor constraints that are nearly alike, such as those on θ and θ², cost any digits.
    """
    floats, count = np.finfo(matrix.dtype), len(pull)
    scales = is_used / xp.sqrt(xp.abs(xp.diagonal(matrix)) + floats.tiny**0.5)
    scaled = scales[:, None] * matrix * scales[None] + xp.diag(
        xp.where(is_used, ROUNDINGS * floats.eps, 1).astype(pull.dtype)
    )
    normals = scales[:, None] * sums.T
    ridge = floats.eps**0.85 * xp.sqrt((normals**2).sum(axis=0)) + floats.tiny**0.25  # a constraint may be given twice
    basis, triangle = xp.linalg.qr(xp.concatenate([normals, xp.diag(ridge)]))
    unmixed, along, spare = xp.linalg.inv(triangle), basis[:count], basis[count:]
    system = xp.concatenate([xp.concatenate([scaled, along], 1), xp.concatenate([along.T, -spare.T @ spare], 1)])
    solved = xp.linalg.solve(system, xp.concatenate([scales * pull, -residual @ unmixed]))
    return scales * solved[:count], unmixed @ solved[count:]


def _longest(xp: Any, value: Array, change: Array, is_positive: Array) -> Array:
    """The share of a change, up to all of it, that keeps these values positive."""
    return TO_BOUNDARY / xp.maximum(
        xp.where(is_positive, -change / xp.where(is_positive, value, 1), 0).max(), TO_BOUNDARY
    )


class _Barrier:
    """The problem with its slacks, as `min f(x) + costs·x` under `sums·x = wanted`."""

    def __init__(
        self, xp: Any, model: ConvexFunction, start: Array, is_free: Array, limits: Limits, size: Array, free_mass: bool
    ) -> None:
        self.xp, self.model, self.count, self.size, self.free_mass = xp, model, len(start), size, free_mass
        self.start, self.total, self.eps = start, start.sum(), np.finfo(start.dtype).eps
        self.ends = ends = _ends(xp, limits, start + is_free / is_free.sum().clip(1).astype(start.dtype))
        slacks, identity = 2 * len(ends.misses), np.eye(len(ends.misses), dtype=start.dtype)
        self.is_mass = xp.concatenate([start > 0, np.zeros(slacks, bool)])
        self.is_positive = xp.concatenate([start > 0, np.ones(slacks, bool)])
        self.positives = self.is_positive.sum().astype(start.dtype)
        self.is_used = self.is_positive | xp.concatenate([is_free, np.zeros(slacks, bool)])
        price = xp.minimum(PRICE * xp.max(xp.abs(ends.multipliers), initial=size), size / self.eps)
        self.prices = price * xp.ones_like(ends.misses)
        self.costs = xp.concatenate([ends.is_two_sided * self.prices, self.prices])
        total = (self.is_mass & (not free_mass)).astype(start.dtype)
        self.sums = xp.concatenate([total[None], xp.concatenate([ends.rows, identity, -identity], 1)])

    def at(self, x: Array) -> tuple[Array, Array]:
        value, gradient = self.model.at(x[: self.count])
        return value + self.costs @ x[self.count :], self.xp.concatenate([gradient, self.costs]) * self.is_used

    def residual(self, x: Array) -> Array:
        moved = self.xp.concatenate([x[: self.count] - self.start, x[self.count :]])
        return self.sums @ moved + self.xp.concatenate([np.zeros(1, x.dtype), self.ends.misses])

    def _gap_of_masses(self, x: Array, reduced: Array) -> Array:
        lowest = self.xp.where(self.is_mass, reduced, np.inf).min()
        level = self.xp.minimum(lowest, 0) if self.free_mass else lowest
        return self.xp.where(self.is_mass, x * (reduced - level), 0).sum()

    def gap(self, x: Array, reduced: Array, hessian: Array) -> Array:
        """How much lower the value could be, by these reduced costs."""
        xp, count = self.xp, self.count
        by_slacks = x[count:] @ xp.abs(reduced[count:]) + xp.maximum(-reduced[count:], 0).sum()
        is_free = (self.is_used & ~self.is_positive)[:count]
        curvatures = xp.where(is_free, xp.abs(xp.diagonal(hessian)), 1) + np.finfo(x.dtype).tiny
        by_moves = xp.where(is_free, reduced[:count] ** 2 / curvatures, 0).sum()
        return self._gap_of_masses(x, reduced) + by_slacks + by_moves

    def _with_slacks(self, masses: Array) -> Array:
        misses = self.ends.misses + self.ends.rows @ (masses - self.start)
        return self.xp.concatenate([masses, self.xp.maximum(-misses, 0), self.xp.maximum(misses, 0)])

    def _centred(self, y: Array) -> tuple[Array, Array, Array]:
        """The start, with as much of its mass spread evenly as it is far from the optimum; and `f` there."""
        xp, x = self.xp, self._with_slacks(self.start)
        value, gradient = self.at(x)
        even = self.total * (self.start > 0) / (self.start > 0).sum().astype(x.dtype)
        share = xp.fmin(self._gap_of_masses(x, gradient + y @ self.sums) / self.size, MOST_SPREAD)
        spread = self._with_slacks(self.start + share * (even - self.start))
        there = self.at(spread)
        return either(xp, xp.isfinite(there[0] + there[1].sum()), (spread, *there), (x, value, gradient))

    def first(self, tolerance: Array) -> _Point:
        xp, y = self.xp, self.xp.concatenate([np.zeros(1, self.start.dtype), self.ends.multipliers])
        x, value, gradient = self._centred(y)
        hessian, level = self.model.hessian(x[: self.count]), (x * self.is_mass) @ (gradient + y @ self.sums)
        y = with_rows(xp, y, 0, -level / self.total * (not self.free_mass))
        barrier = xp.maximum(self.gap(x, gradient + y @ self.sums, hessian), tolerance) / self.positives
        room = barrier / xp.concatenate([self.prices, self.prices])
        x = x + xp.concatenate([0 * self.start, room])
        z = xp.where(self.is_positive, barrier / xp.where(self.is_positive, x, 1), 0)
        none = xp.asarray(0, np.int32)
        return _Point(x, z, y, value + self.costs @ room, gradient, hessian, barrier, none, none)

    def _line_search(self, at: _Point, change: Array, share: Array) -> tuple[Array, Array, Array]:
        """The share of the change at which the barrier's objective is no higher, or else 0; and `f` there."""
        xp = self.xp
        relative = xp.where(self.is_positive, change / xp.where(self.is_positive, at.x, 1), 0)
        highest = at.value + ROUNDINGS * self.eps * (xp.abs(at.value) + self.size)
        highest += 2 * xp.abs(at.y) @ xp.abs(self.residual(at.x))

        def is_too_long(trial: Any) -> Array:
            _, share, value, gradient = trial
            barrier = -at.barrier * xp.log1p(xp.maximum(share * relative, -TO_BOUNDARY)).sum()
            return ~((value + barrier <= highest) & xp.isfinite(gradient).all())

        def halved(trial: Any) -> Any:
            return trial[0] + 1, trial[1] / 2, *self.at(at.x + trial[1] / 2 * change)

        untried = xp.asarray(0, np.int32), 2 * share, at.value + np.inf, at.gradient
        end = while_loop(xp, lambda trial: is_too_long(trial) & (trial[0] < MOST_HALVINGS), halved, untried)
        return either(xp, is_too_long(end), (0 * share, at.value, at.gradient), end[1:])

    def step(self, at: _Point, least_barrier: Array) -> _Point:
        xp, count, is_positive = self.xp, self.count, self.is_positive
        x = xp.where(is_positive, at.x, 1)
        matrix = xp.pad(at.hessian, (0, len(x) - count)) + xp.diag(at.z / x)
        pull = is_positive * at.barrier / x - at.gradient - at.y @ self.sums
        dx, dy = map(xp.nan_to_num, _newton_step(xp, matrix, self.sums, pull, self.residual(at.x), self.is_used))
        dz = is_positive * (at.barrier - at.z * dx) / x - at.z
        share, value, gradient = self._line_search(at, dx, _longest(xp, x, dx, is_positive))
        dual_share = _longest(xp, at.z, dz, is_positive)
        x, z = at.x + share * dx, at.z + dual_share * dz

        scales = self.is_used[:count] / xp.sqrt(xp.abs(xp.diagonal(matrix))[:count] + np.finfo(x.dtype).tiny ** 0.5)
        error = scales * ((gradient - at.gradient)[:count] - share * at.hessian @ dx[:count])
        error -= (
            scales * self.is_mass[:count] * (scales * self.is_mass[:count] @ error) / (scales**2 @ self.is_mass[:count])
        )
        is_stale = error @ error > (STALE * share) ** 2 * xp.abs(dx @ pull)
        hessian = when(xp, is_stale, lambda _: self.model.hessian(x[:count]), at.hessian)

        kept = xp.maximum(xp.where(is_stale, *CENTRING).astype(x.dtype), (1 - xp.minimum(share, dual_share)) ** 2)
        barrier = xp.maximum(kept * (x @ z) / self.positives, least_barrier)
        is_idle = (share == 0) | (at.barrier <= least_barrier) & (xp.abs(dx @ pull) <= least_barrier)
        return _Point(x, z, at.y + dy, value, gradient, hessian, barrier, is_idle * (at.idle + 1), at.steps + 1)


def weigh(
    xp: Any,
    model: ConvexFunction,
    start: Array,
    is_free: Array,
    limits: Limits,
    tolerance: Array,
    size: Array,
    *,
    free_mass: bool = False,
) -> Weighing:
    """To within `tolerance` of the lowest value, from masses at which `f` is finite. `size` is that of its terms.

    An entry that starts at 0 stays there, unless it `is_free`.
    """
    size = xp.where(size > 0, size, 1)
    problem, count = _Barrier(xp, model, start, is_free, limits, size, free_mass), len(start)
    least_barrier = tolerance / (4 * problem.positives)
    finest = xp.maximum(tolerance, ROUNDINGS * problem.eps * size)

    def goes_on(at: _Point) -> Array:
        gap = problem.gap(at.x, at.gradient + at.y @ problem.sums, at.hessian)
        is_far = (gap > finest) | (at.x @ at.z > tolerance) | (at.steps == 0)
        return is_far & (at.idle < 2) & (at.steps < MOST_STEPS)

    end = while_loop(xp, goes_on, lambda at: problem.step(at, least_barrier), problem.first(tolerance))
    # Of a number and its multiplier, the barrier alone keeps one from 0.
    masses, curvatures = end.x[:count] * (start > 0), xp.abs(xp.diagonal(end.hessian))
    is_heavy = masses * curvatures > end.z[:count]
    if not free_mass:
        terms = xp.maximum(size / problem.total, xp.abs(end.y[1:]) @ xp.abs(problem.sums[1:, :count]))
        is_heavy |= (masses * terms**2 > end.z[:count] * size) | (masses == masses.max())
    spare = slice(count, count + len(problem.prices))
    binds = problem.ends.is_two_sided | (end.x[spare] * size < end.z[spare])
    return Weighing(end.x[:count], problem.ends.units @ (binds * end.y[1:]), is_heavy & (start > 0))
