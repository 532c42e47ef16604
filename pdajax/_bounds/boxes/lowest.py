"""The lowest value of a function, by branch and bound. The lowest bound of any box is always a valid answer."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pdajax._bounds.boxes.cover import Boxes, joined, rows_of
from pdajax._bounds.intervals.program import IntervalProgram

FEWEST, SHARE = 256, 0.25  # of the open boxes, that are halved in a round: the lowest
ROUGHLY = 0.01  # of its depth, to which a well below the goal is measured


class Lowest(NamedTuple):
    bound: float  # no value is lower
    value: float  # one is this low,
    place: np.ndarray  # here
    boxes: int  # that it took


def _bounds(
    program: IntervalProgram, boxes: Boxes, tick: Callable[[int], None]
) -> tuple[np.ndarray, float, np.ndarray]:
    """Each box's bound; and the lowest value that is sure to be met, with its place: a box's downhill corner.

    NaN is no value. So a box of nothing else has a bound of ∞, and one that may hold some is sure of nothing.
    """
    lows, highs, sides = [], [], []
    for [found, *_] in program(*boxes):
        with np.errstate(all="ignore"):
            highs.append(np.where(found.nan, np.inf, np.fmin(found.hi, found.centre - found.reach + found.radius))[0])
        lows.append(found.lo[0])
        sides.append(np.nan_to_num(np.sign(found.slopes.T)))
        tick(len(lows[-1]))
    values = np.where(boxes.is_finite, np.concatenate(highs), np.inf)
    best, side = (best := values.argmin()), np.concatenate(sides)[best]
    lower, upper = np.nan_to_num(rows_of(boxes, best))
    return (
        np.concatenate(lows),
        values[best],
        np.where(side > 0, lower, np.where(side < 0, upper, lower / 2 + upper / 2)),
    )


def lowest(
    program: IntervalProgram,
    boxes: Boxes,
    lengths: np.ndarray,
    goal: float,
    slack: float,
    most: int,
    tick: Callable[[int], None],
) -> Lowest:
    """Show that the program's first result is nowhere below the `goal`; or else find its lowest, to within `slack`."""
    bounds, value, place = _bounds(program, boxes, tick)
    settled, used = np.inf, len(bounds)
    while True:
        enough = goal if value >= goal else value - max(slack, ROUGHLY * (goal - value))
        is_open = bounds < enough
        settled = min(settled, bounds[~is_open].min(initial=np.inf))
        boxes, bounds = rows_of(boxes, is_open), bounds[is_open]
        count = min(max(FEWEST, int(SHARE * len(bounds))), len(bounds), (most - used) // 2)
        if count <= 0:
            return Lowest(float(min(settled, bounds.min(initial=np.inf))), float(value), place, used)
        taken, left = np.split(np.argsort(bounds, kind="stable"), [count])
        halves, is_cut = rows_of(boxes, taken).halved(lengths)
        settled = min(settled, bounds[taken[~is_cut]].min(initial=np.inf))
        new, found, where = _bounds(program, halves, tick) if is_cut.any() else (bounds[:0], np.inf, place)
        value, place = (found, where) if found < value else (value, place)
        new = np.maximum(new, np.tile(bounds[taken[is_cut]], 2))
        boxes, bounds, used = joined(rows_of(boxes, left), halves), np.r_[bounds[left], new], used + len(new)
