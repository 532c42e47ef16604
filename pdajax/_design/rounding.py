"""From shares to whole runs: exchange them on a pool of points, slide the best designs, and do both again."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree

from pdajax._base.limits import LISTED_RUNS
from pdajax._base.trees import flatten
from pdajax._design.exchanges import GAIN, RankOne, Rules, RunPool, searched
from pdajax._design.sheets import Blocked, Sheet
from pdajax._design.sliding import slid
from pdajax._design.support import tidied, with_copies_joined
from pdajax._design.walls import Cut

GRID, MOST_LEVELS = 700, 41  # points that a grid is made to have, with at least three levels of each range
PROBES = 192  # that join it
MOST_ENTRIES = 2**16  # in the rows of a pool's points, as exchanges cost that
FEWEST_POINTS, MOST_POINTS = 256, 4096
MOST_EXCHANGED = 128  # runs. Of more than twice as many, the rest are apportioned
DESIGNS, DIRECT_DESIGNS = 48, 6  # that are improved side by side; and for a criterion with no rank-one update
WORK, GENERATIONS = 2e9, (1, 24)  # in products, over the generations of one search
PRICES = 1e12, 10, 1, 0.1, 0  # of missing a constraint by its spread, in efficiency. A slide may yet mend a miss
SLID = 4  # of a search's best designs
SEARCHES = 3
APART = 0.2  # extents, or a twentieth of a range: how far runs on ranges are apart if none may be repeated
NEAR_COPIES = 0.04, 0.01, 0.001  # of a range, within which points are tried as one
FEWER_POINTS = 1e-4  # the efficiency that is given up for that. No one would make up two doses to gain so little
REGULAR = 1e-4  # of the optimum's mean eigenvalue


def apportioned(weights: np.ndarray, runs: int) -> np.ndarray:
    """Pukelsheim and Rieder's efficient rounding (1992). With fewer runs than points, the heaviest get one each."""
    if runs < len(weights):
        return np.isin(np.arange(len(weights)), np.argsort(-weights)[:runs]).astype(int)
    counts = np.ceil((runs - len(weights) / 2) * weights).astype(int)
    while excess := counts.sum() - runs:
        counts[np.argmax((counts - 1) / weights) if excess > 0 else np.argmin(counts / weights)] -= np.sign(excess)
    return counts


class Judged(NamedTuple):
    """In order of merit."""

    is_useless: bool
    is_missing: bool
    value: float
    sheet: Sheet


class Rounding:
    """Of the optimum with these points and weights, to blocks of these sizes."""

    def __init__(
        self, blocked: Blocked, theta: np.ndarray, weights: np.ndarray, sizes: np.ndarray, repeats: bool, seed: int
    ) -> None:
        self.blocked, self.experiment, self.space = blocked, blocked.experiment, blocked.experiment.space
        self.theta, self.weights, self.runs, self.repeats = theta, weights, int(sizes.sum()), repeats
        self.random, self.information = np.random.default_rng(seed), self.experiment.information(theta, weights)
        self.least = self.experiment.value(self.information)
        self.unit, limited = self.experiment.unit(self.least), self.experiment.limited(theta)
        self.spreads = np.sqrt(weights @ (limited - weights @ limited) ** 2)
        self.spreads = np.where(self.spreads > 0, self.spreads, np.fmax(weights @ np.abs(limited), GAIN))
        self.is_free = repeats and len(sizes) == 1  # so that some runs may be apportioned
        if not self.is_free:
            LISTED_RUNS.check("A design with blocks or with no repeats", self.runs)
        share = self.is_free * (self.runs > 2 * MOST_EXCHANGED) * (self.runs - MOST_EXCHANGED)
        self.fixed = Sheet(theta, np.floor(share * weights).astype(int), np.zeros(len(theta), int))
        self.blocks = np.repeat(np.arange(len(sizes)), sizes - self.fixed.counts.sum())
        entries = blocked.rows(theta[:1], np.zeros(1, int)).size
        self.room = max(
            int(np.clip(MOST_ENTRIES // entries, FEWEST_POINTS, MOST_POINTS)), 4 * self.runs * (not repeats)
        )

    def judged(self, sheet: Sheet) -> Judged:
        value = self.blocked.value(sheet := sheet.gathered())
        return Judged(value == np.inf, bool(self.experiment.missed(sheet.theta, sheet.shares)), value, sheet)

    def _axes(self, count: int) -> list[np.ndarray]:
        """The values that each finite leaf can have, and so many of each other number, as rows of a whole point."""
        spread, axes, first = flatten(self.experiment.probes), [], 0
        for domain, size in zip(self.space.domains, self.space.sizes, strict=True):
            blocks = (
                [(first, domain._values())]
                if domain._discrete
                else [
                    (k, np.linspace(spread[:, k].min(), spread[:, k].max(), count)[:, None])
                    for k in range(first, first + size)
                ]
            )
            width = spread.shape[1]
            axes += [
                np.pad(rows, ((0, 0), (k, width - k - rows.shape[1])), constant_values=np.nan) for k, rows in blocks
            ]
            first += size
        return axes

    def _allowed(self, theta: np.ndarray) -> np.ndarray:
        """A point outside a wall goes onto it."""
        theta = self.experiment.whole_space.inside(theta)
        if not isinstance(self.space, Cut):
            return theta
        theta, is_allowed = self.space.nearest(theta)
        return theta[is_allowed]

    def _grid(self) -> np.ndarray:
        """Shuffled; or if it is too large, some of its points."""
        ranges = max(int((~self.space.discrete).sum()), 1)
        count = int(np.clip((GRID / self.space.choices.combinations) ** (1 / ranges), 3, MOST_LEVELS) - 1) // 2 * 2 + 1
        axes = self._axes(count)
        if math.prod(sizes := list(map(len, axes))) <= 32 * MOST_POINTS:
            picks = self.random.permutation(np.indices(sizes).reshape(len(sizes), -1), axis=1)
        else:
            picks = np.stack([self.random.integers(size, size=8 * MOST_POINTS) for size in sizes])
        grid = np.nansum([axis[pick] for axis, pick in zip(axes, picks, strict=True)], axis=0)
        return self._allowed(grid[: 4 * self.room] if self.space.dimension else grid)

    def _neighbours(self, theta: np.ndarray) -> np.ndarray:
        """The points that differ from these in one factor, shuffled."""
        changes = np.concatenate(self._axes(5))
        changes = changes[self.random.permutation(len(changes))[:FEWEST_POINTS]]
        near = np.where(np.isnan(changes[None]), theta[:, None], changes[None]).reshape(-1, theta.shape[1])
        return self._allowed(self.random.permutation(near)[: 4 * self.room])

    def _most_telling(self, theta: np.ndarray) -> np.ndarray:
        """A long list of candidates, in the order of the optimum's sensitivity."""
        if len(theta) <= self.room:
            return theta
        regular = self.information + REGULAR * np.eye(self.blocked.size)
        slopes = self.experiment.kernels.loss(regular.ravel(), None)[1].reshape(regular.shape)
        rows = self.blocked.rows(theta, np.zeros(1, int))[..., : self.blocked.size]
        order = np.argsort((rows @ slopes * rows).sum(axis=(1, 2, 3)), kind="stable")
        return theta[np.r_[order[: 3 * self.room // 4], np.sort(order[3 * self.room // 4 :])]]

    def _distinct(self, theta: np.ndarray) -> np.ndarray:
        """The first of each set of copies; or with no repeats, of each set that lie near one another."""
        scaled = theta / self.space.extents()
        if self.repeats:
            return theta[np.sort(np.unique(scaled.round(9), axis=0, return_index=True)[1])]
        is_kept, reach = np.ones(len(theta), bool), np.where(self.space.discrete, GAIN, APART * (1 - GAIN))
        for row in range(len(theta)):
            is_kept[row + 1 :] &= ~(is_kept[row] & (np.abs(scaled[row + 1 :] - scaled[row]) < reach).all(axis=1))
        return theta[is_kept]

    def _points(self, best: list[Sheet], grid: np.ndarray) -> np.ndarray:
        """Those of the best designs so far come first, and then the optimum's."""
        if not self.repeats and not self.space.dimension:
            return grid[: self.room]  # a candidate that is listed twice may be run twice
        own = np.concatenate([self.theta[:0], *(sheet.theta for sheet in best)])
        near = self._neighbours(own[: len(best[0].theta)])[: self.room // 2] if best else own
        probes = flatten(self.experiment.probes)[
            self.random.integers(len(flatten(self.experiment.probes)), size=PROBES)
        ]
        support = self.theta[np.argsort(-self.weights)][: max(self.room // 2, len(self.blocks))]
        every = np.concatenate([own, support, near, grid[: max(self.room - len(near) - PROBES, PROBES)], probes])
        return self._distinct(every)[: self.room + len(own)]

    def _pool(self, theta: np.ndarray) -> RunPool:
        blocked, fixed, (lower, upper) = self.blocked, self.fixed, self.experiment.ends
        rows = blocked.rows(theta, np.arange(len(blocked.contrasts))[:, None]) / np.sqrt(self.runs)
        made, means = (
            blocked.rows(fixed.theta, fixed.blocks),
            fixed.counts @ self.experiment.limited(fixed.theta) / self.runs,
        )
        sizes = np.trace(self.information, axis1=1, axis2=2)[:, None, None] / blocked.size
        return RunPool(
            criterion=self.experiment.problem.loss,
            rows=np.nan_to_num(rows, posinf=0.0, neginf=0.0),
            fixed=blocked.with_blocks(made, fixed.counts / self.runs),
            optimum=blocked.padded(self.information + REGULAR * sizes * np.eye(blocked.size), 1),
            limited=self.experiment.limited(theta) / self.runs / self.spreads,
            lower=(lower - means) / self.spreads,
            upper=(upper - means) / self.spreads,
            unit=self.unit,
        )

    def _places(self, points: np.ndarray, theta: np.ndarray) -> np.ndarray:
        return KDTree(points / self.space.extents()).query(theta / self.space.extents())[1]

    def _listed(self, sheet: Sheet, points: np.ndarray) -> np.ndarray:
        """The places of as many of its runs as are exchanged, block after block."""
        counts = np.bincount(sheet.blocks * len(points) + self._places(points, sheet.theta), sheet.counts, len(points))
        counts[: len(points)] -= np.bincount(self._places(points, self.fixed.theta), self.fixed.counts, len(points))
        places = np.repeat(np.arange(len(counts)), counts.clip(0, len(self.blocks)).astype(int)) % len(points)
        return np.resize(places, len(self.blocks))

    def _searched(self, best: list[Sheet], known: list[Sheet], grid: np.ndarray) -> list[Sheet]:
        """The best few of one search, which sets out from the `known` designs and from draws of the optimum."""
        points = self._points(best, grid)
        if len(points) < self.runs and not self.repeats:
            raise ValueError(f"With no repeats there are only {len(points)} points to choose {self.runs} runs from.")
        pool = self._pool(points)
        work = len(self.blocks) * pool.rows[0].size
        size = int(np.clip(WORK / 16 / work, DIRECT_DESIGNS, DESIGNS)) if RankOne.suits(pool) else DIRECT_DESIGNS
        starts = self._places(points, self.theta)[
            self.random.choice(len(self.theta), (size, len(self.blocks)), p=self.weights)
        ]
        for row, sheet in enumerate(known[: size // 2]):
            starts[row] = self._listed(sheet, points)
        prices = np.resize(PRICES if len(pool.lower) else [0.0], size)
        generations = int(np.clip(WORK / 4 / (size * work * (1 if RankOne.suits(pool) else 16)), *GENERATIONS))
        designs, scores = searched(pool, starts, Rules(self.blocks, prices, self.repeats), generations, self.random)
        groups = [np.flatnonzero(prices == price) for price in np.unique(prices)]
        ranked = [group[np.unique(scores[group].round(8), return_index=True)[1]] for group in groups]
        chosen = itertools.chain(*(group[: -(-2 * SLID // (len(groups) + 1))] for group in ranked))
        ones = np.ones(len(self.blocks), int)
        return [
            Sheet(*map(np.concatenate, zip(Sheet(points[designs[row]], ones, self.blocks), self.fixed, strict=True)))
            for row in chosen
        ]

    def _with_fewer_points(self, best: Judged) -> Judged:
        tried = {len(best.sheet.counts)}
        for near in NEAR_COPIES if self.repeats and self.space.dimension else ():
            joined = self.judged(with_copies_joined(self.blocked, best.sheet, near))
            if len(joined.sheet.counts) not in tried and not joined.is_useless:
                tried.add(len(joined.sheet.counts))
                joined = self.judged(slid(self.blocked, joined.sheet, self.unit, self.spreads))
                if not joined.is_missing and joined.value <= best.value + FEWER_POINTS * self.unit:
                    return joined
        return best

    def best(self) -> Judged:
        """It misses the constraints, or estimates nothing, only if no design was found that does neither."""
        merit: Any = lambda one: one[:3]  # noqa: E731
        found = [self.judged(self.fixed._replace(counts=apportioned(self.weights, self.runs)))] if self.is_free else []
        grid = self._grid() if self.space.dimension else self._most_telling(self._grid())
        for search in range(SEARCHES if self.repeats else 1):
            if found and merit(found[0]) < (False, False, self.least + GAIN * self.unit):
                break
            known = [one.sheet for one in found[:SLID]]
            new = [self.judged(sheet) for sheet in self._searched(known if search else [], known, grid)]
            new = [
                one
                for one in new
                if not any(
                    np.isclose(one.value, old.value, rtol=1e-12) and one.is_missing == old.is_missing
                    for old in found[: SLID * bool(search)]
                )
            ]
            if self.repeats:
                new += [
                    self.judged(slid(self.blocked, one.sheet, self.unit, self.spreads))
                    for one in new + found * (not search)
                    if not one.is_useless
                ]
            before, found = found[:1], sorted(found + new, key=merit)
            if search and not merit(found[0]) < (*before[0][:2], before[0].value - GAIN * self.unit):
                break
        if found[0].is_useless or found[0].is_missing:
            return found[0]
        return self.judged(tidied(self.blocked, self._with_fewer_points(found[0]).sheet, self.unit))
