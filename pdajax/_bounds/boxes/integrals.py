"""Bounds on `∫exp(−f)`, and on means under that density, over boxes that are halved where they are least sure."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from pdajax._bounds.boxes.cover import Boxes, joined, rows_of
from pdajax._bounds.intervals.forms import Form
from pdajax._bounds.intervals.interval import HUGE, Interval, outward
from pdajax._bounds.intervals.program import IntervalProgram

SLACK = 1e-9  # of each logarithm, or of 1: far more than the rounding of the formulas here, or of a billion terms' sum
SHARE = 0.25  # of the boxes, at most, that are halved in a round
ERROR_SHARE = 0.8  # of all the error, that they need hold


def _log_mean_exp(slopes: np.ndarray) -> np.ndarray:
    """Of `slopes·δ` over a box: the sum over its sides of `log(sinh a / a)`."""
    a = np.maximum(np.abs(slopes), 1e-100)
    return (a + np.log(-np.expm1(-2 * a) / (2 * a))).sum(axis=0)


def _log_masses(f: Form, boxes: Boxes) -> Interval:
    """A particle is a vector of floats, so an endless side is no longer than the largest. NaN has no mass."""
    with np.errstate(all="ignore"):
        sides = np.minimum(boxes.upper - boxes.lower, HUGE)
        volume, linear = np.log(np.where(sides > 0, sides, 1)).sum(axis=1), _log_mean_exp(f.slopes) - f.centre[0]
        error = f.radius[0] + SLACK * (f.reach[0] + np.abs(f.centre[0]))
        lo, hi = np.fmax(linear - error, -f.hi[0]), np.fmin(linear + error, -f.lo[0])
        lo, hi = outward(lo, hi, SLACK, SLACK * (1 + np.abs(volume)))
        return Interval(
            np.where(boxes.is_finite & ~f.nan[0], lo + volume, -np.inf), np.where(f.is_empty[0], -np.inf, hi + volume)
        )


class Cover(NamedTuple):
    """The program gives `f`, and then a vector of the functions whose means are wanted."""

    boxes: Boxes
    log_masses: Interval
    spreads: np.ndarray  # of those functions in each box, in one figure

    @classmethod
    def of(cls, program: IntervalProgram, boxes: Boxes, tick: Callable[[int], None]) -> "Cover":
        parts, first = [], 0
        for f, values in program(*boxes):
            batch = rows_of(boxes, np.arange(first, first := first + f.lo.shape[-1]))
            with np.errstate(all="ignore"):
                parts.append([*_log_masses(f, batch), np.sqrt(np.mean((values.hi - values.lo) ** 2, axis=(0, 1)))])
            tick(len(batch.lower))
        lo, hi, spreads = np.concatenate(parts, axis=1)
        return cls(boxes, Interval(lo, hi), spreads)

    def log_total(self) -> Interval:
        with np.errstate(all="ignore"):
            return outward(logsumexp(self.log_masses.lo), logsumexp(self.log_masses.hi), SLACK, SLACK)

    def _errors(self) -> np.ndarray:
        """Each box's share of the error in the masses, and of that in the functions."""
        with np.errstate(all="ignore"):
            lo, hi = (np.nan_to_num(np.exp(end - self.log_masses.hi.max()), nan=1.0) for end in self.log_masses)
            parts = hi - lo, np.where(self.boxes.is_finite & (hi > 0), np.minimum(hi * self.spreads, 1e100), 0)
            return np.sum([np.nan_to_num(part / part.sum()) for part in parts], axis=0)

    def refined(self, program: IntervalProgram, lengths: np.ndarray, most: int, tick: Callable[[int], None]) -> "Cover":
        """With at most so many new boxes."""
        errors = self._errors()
        order = np.argsort(-errors)
        needed = np.searchsorted(np.cumsum(errors[order]), ERROR_SHARE * errors.sum()) + 1
        # Far from the answer one box holds all the error, and those that would be next go with it.
        taken = order[: min(max(min(needed, int(SHARE * len(order))), 64 + len(order) // 32), most // 2)]
        halves, is_cut = rows_of(self.boxes, taken).halved(lengths)
        if not is_cut.any():
            return self
        new, kept = Cover.of(program, halves, tick), np.delete(np.arange(len(order)), taken[is_cut])
        masses = Interval(
            *(np.r_[old[kept], added] for old, added in zip(self.log_masses, new.log_masses, strict=True))
        )
        return Cover(joined(rows_of(self.boxes, kept), halves), masses, np.r_[self.spreads[kept], new.spreads])

    def means(self, program: IntervalProgram, near: np.ndarray, tick: Callable[[int], None]) -> Interval:
        """Under the density cut off at the finite boxes. They are tightest if they are `near` these values."""
        has_mass, first, sums = self.boxes.is_finite & (self.log_masses.hi > -np.inf), 0, np.zeros((2, len(near)))
        with np.errstate(all="ignore"):
            least, most = (
                np.exp(end[has_mass] - self.log_masses.hi[has_mass].max(initial=-np.inf)) for end in self.log_masses
            )
            most = most + np.finfo(float).tiny
            for _, values in program(*rows_of(self.boxes, has_mass)):
                batch = slice(first, first := first + values.lo.shape[-1])
                beyond = np.stack([near[:, None] - values.lo[:, 0], values.hi[:, 0] - near[:, None]])
                sums += np.where(
                    beyond > 0, (1 + SLACK) * most[batch] * beyond, (1 - SLACK) * least[batch] * beyond
                ).sum(axis=2)
                tick(0)
            below, above = sums / np.where(sums > 0, least.sum(), most.sum())
            return outward(near - below, near + above, SLACK, SLACK * np.abs(near))
