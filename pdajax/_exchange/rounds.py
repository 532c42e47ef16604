"""A round of the exchange method, and the loop over rounds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from pdajax._base.arrays import Array, either, when, while_loop
from pdajax._base.random import normal_like, subkey
from pdajax._exchange.program import Found, Iterate, Program
from pdajax._exchange.region import column_lengths
from pdajax._exchange.weighing import ROUNDINGS

NOT_CONVEX = "The loss was found not to be convex, which voids the bound: the result may be a local optimum."
CARRIED = 4  # of the lowest points, from one search to the next
CLOSER = 1e-3  # of the gap, to which a round weighs its pool
TESTED = 8  # points, towards which the energy is held against its tangent
MOST_ROUNDS = 400
STALLED = 8  # rounds in which neither the gap nor the energy has got lower by much


class Progress(NamedTuple):
    """
    Attributes:
        bound: From the last round's searches.
        is_closed: Whether those found nothing to gain, or the constraints impossible. The round then changed nothing.
        lowest: The lowest gap and the lowest energy so far.
        idle: The rounds since either fell.
        memory: Whatever the program keeps from round to round.
    """

    at: Iterate
    carried: Array
    bound: Array
    is_closed: Array
    is_concave: Array
    gradients: Array
    rounds: Array
    lowest: Array
    idle: Array
    memory: Any = None


def first_progress(program: Program, at: Iterate, carried: Array | None = None) -> Progress:
    xp, zero = program.xp, np.zeros((), at.points.dtype)
    carried = xp.resize(at.points, (CARRIED, at.points.shape[1])) if carried is None else carried
    no, none = xp.asarray(False), xp.asarray(0, np.int32)
    return Progress(at, carried, zero - np.inf, no, no, zero, none, np.full(2, np.inf, zero.dtype), none)


def is_seen_concave(program: Program, at: Iterate, key: Any) -> Array:
    """Whether the energy dips below its tangent, halfway to one of a few points."""
    xp, space, total = program.xp, program.space, at.weights.sum()
    at = at._replace(multipliers=0 * at.multipliers)
    normal = normal_like(key, xp.zeros((TESTED, at.points.shape[1]), at.points.dtype))
    near = at.points[at.weights.argmax()][None] + column_lengths(space, at.points, at.weights) * normal
    points = xp.concatenate([at.points, xp.where(space.free[None], near, space.scatter(normal, 1))])
    weights, (potential, below) = xp.pad(at.weights, (0, TESTED)), program.minorant(at)
    values = potential(points)
    level = xp.where(weights > 0, weights * values, 0).sum()

    def tested(now: tuple[Array, Array]) -> tuple[Array, Array]:
        row = len(at.points) + now[1]
        halfway = program.iterate(
            points, (weights + total * (np.arange(len(points)) == row)) / 2, at.multipliers
        ).energy
        fall = (level - total * values[row]) / 2
        sizes = xp.abs(at.energy) + xp.abs(halfway) + xp.abs(level) + xp.abs(values[row])
        dips = halfway < at.energy - xp.nan_to_num(below) - fall - program.eps**0.5 * sizes
        return dips & program.is_exact(2 * fall), now[1] + 1

    return while_loop(
        xp, lambda now: ~now[0] & (now[1] < TESTED), tested, (xp.asarray(False), xp.asarray(0, np.int32))
    )[0]


def _searched(program: Program, now: Progress, key: Any, goal: Array, is_last: Array, most: Any) -> tuple[Found, Array]:
    """Search afresh, for as long as the gap seems closed, or so many times. Also says whether it still does."""
    xp, at = program.xp, now.at
    tolerance, is_met = xp.maximum(goal / 16, program.search_tolerance(at)), ~program.misses(at).any()

    def again(last: tuple[Found, Array, Array]) -> tuple[Found, Array, Array]:
        found = program.search(at, last[0].points[:CARRIED], subkey(key, last[2]), tolerance, last[2])
        found = found._replace(
            bound=xp.minimum(found.bound, last[0].bound), gradients=found.gradients + last[0].gradients
        )
        return found, is_last | is_met & (program.gap(at, found.bound) <= goal), last[2] + 1

    none = xp.asarray(0, np.int32)
    start = (
        Found(now.carried, now.bound, np.full((), np.inf, at.points.dtype), 0 * now.gradients),
        xp.asarray(True),
        none,
    )
    if isinstance(most, int) and most <= 1:
        return again(start)[0], xp.asarray(False)
    if xp is not np:  # a loop must start with the shapes that it ends with
        points, excess, *_ = jax.eval_shape(again, start)[0]
        start = (
            start[0]._replace(points=xp.resize(now.carried, points.shape), excess=xp.zeros(excess.shape, excess.dtype)),
            *start[1:],
        )
    return while_loop(xp, lambda last: last[1] & (last[2] < most), again, start)[:2]


def _exchanged(
    program: Program, old: Iterate, found: Found, capacity: int, key: Any, goal: Array, is_wanted: Array
) -> tuple[Iterate, Array]:
    """The gap may be far more than there is to gain. If a weighing to a share of it loses, a finer one is tried."""
    xp, least = program.xp, program.xp.maximum(goal / 4, program.least_tolerance(old))

    def tried(last: tuple[Iterate, Array, Array]) -> tuple[Iterate, Array, Array]:
        _, gradients, tolerance = last
        new, more = program.exchanged(old, found, capacity, key, tolerance)
        is_kept = program.is_no_worse(new, old, least)
        is_over = is_kept | (tolerance <= least) | ~program.is_no_worse(new, old, ROUNDINGS * tolerance)
        new = either(xp, is_kept, new, old._replace(multipliers=new.multipliers))
        return new, gradients + more.astype(goal.dtype), ~is_over * xp.maximum(CLOSER * tolerance, least)

    first = xp.fmax(CLOSER * xp.minimum(program.gap(old, found.bound), old.size), least)
    return while_loop(xp, lambda last: last[2] > 0, tried, (old, 0 * goal, xp.where(is_wanted, first, 0)))[:2]


def advanced(
    program: Program, now: Progress, capacity: int, key: Any, goal: Array | None = None, is_last: Any = False
) -> Progress:
    """One round: search for the minima of `V`, weigh them with the iterate's points, and move those.

    With a `goal`, a round whose searches all find the gap below it ends there. So does one that `is_last`.
    """
    xp, old, aims = program.xp, now.at, goal is not None
    goal = 0 * old.energy if goal is None else goal
    found, is_closed = _searched(program, now, subkey(key, 0), goal, is_last, program.searches if aims else 1)
    is_concave = aims and when(xp, is_closed, lambda _: is_seen_concave(program, old, subkey(key, 1)), now.is_concave)
    is_closed |= program.is_refuted(old, found.bound)
    at, gradients = _exchanged(program, old, found, capacity, subkey(key, 2), goal, ~is_closed)
    bound = xp.where(is_concave, -np.inf, found.bound)
    figures = xp.stack([program.gap(at, bound), at.energy + xp.abs(at.multipliers) @ program.misses(at)])
    has_gained = (figures[0] < now.lowest[0] / 2) | (figures[1] < now.lowest[1] - goal)
    return now._replace(
        at=at,
        carried=xp.resize(found.points[:CARRIED], now.carried.shape),
        bound=bound,
        is_closed=is_closed,
        is_concave=xp.asarray(is_concave),
        gradients=now.gradients + found.gradients + gradients,
        rounds=now.rounds + 1,
        lowest=xp.fmin(figures, now.lowest),
        idle=~has_gained * (now.idle + 1),
    )


class Round(NamedTuple):
    """What the next round is to work on."""

    program: Program
    now: Progress
    is_spent: Any = False  # a budget, so that this round is the last
    may_close: Any = True


def solved(
    xp: Any,
    plan: Callable[[Progress], Round],
    start: Progress,
    capacity: int,
    key: Any,
    goal: Callable[[Iterate], Array],
) -> Progress:
    """Rounds until the gap is below the goal, the run has stalled, or a budget is spent."""

    def step(now: Progress) -> Progress:
        program, now, is_spent, may_close = plan(now)
        is_last = is_spent | (now.idle >= STALLED) | (now.rounds >= MOST_ROUNDS)
        return advanced(program, now, capacity, subkey(key, now.rounds), may_close * goal(now.at), is_last)

    return while_loop(xp, lambda now: ~now.is_closed, step, start)
