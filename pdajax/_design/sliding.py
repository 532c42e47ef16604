"""Sliding all the runs of a design together, under the constraints and the walls, by SciPy's SLSQP."""

import copy
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize

from pdajax._design.sheets import Blocked, Sheet, without_blocks
from pdajax._design.smoothing import WIDTHS
from pdajax._design.walls import Cut

RIDGE = 1e-9  # on the whitened matrix, so that a singular design has a value
STEP = 1e-5  # of a point's length, for a difference
JUMP = 1e-2  # of a constraint's spread. A number that changes it so much in one such step stays where it is
FEW, MOST = 64, 400  # numbers. With more than few, those that press on a wall stay. A step costs their cube
MOST_STEPS, TOLERANCE = 150, 1e-13
FINER = 1e-4  # the tolerance on a smoothed kink, over the square of its width
APART = 1e-9  # extents


class Slopes(NamedTuple):
    """The value, the constraints' means and the margins of `where`, each with its derivative in the moving numbers."""

    value: float
    gradient: np.ndarray
    means: np.ndarray
    by_means: np.ndarray
    margins: np.ndarray
    by_margins: np.ndarray


class Slide:
    """It moves the numbers that `is_moving` marks. Each point's length is its distance from the nearest other."""

    def __init__(self, blocked: Blocked, sheet: Sheet, unit: float, is_moving: np.ndarray) -> None:
        self.blocked, self.experiment, self.sheet, self.unit = blocked, blocked.experiment, sheet, unit
        self.space, (self.points, self.columns) = self.experiment.whole_space, np.nonzero(is_moving)
        scaled = sheet.theta / self.space.extents()
        distances = np.abs(scaled[:, None] - scaled[None]).max(axis=2)
        nearest = np.where(distances > APART, distances, 1).min(axis=1).clip(max=1)
        self.lengths = nearest[self.points] * self.space.extents()[0, self.columns]
        own, (lower, upper) = sheet.theta[self.points, self.columns], self.space.walls()
        self.lower, self.upper = ((wall[0, self.columns] - own) / self.lengths for wall in (lower, upper))
        self._last: tuple[bytes, Slopes] | None = None

    def moved(self, x: np.ndarray) -> np.ndarray:
        theta = self.sheet.theta.copy()
        theta[self.points, self.columns] += self.lengths * x
        return theta

    def at(self, x: np.ndarray) -> Slopes:
        if self._last is None or self._last[0] != x.tobytes():
            self._last = x.tobytes(), self._at(x)
        return self._last[1]

    def _at(self, x: np.ndarray) -> Slopes:
        theta, sheet, count = self.moved(x), self.sheet, len(x)
        steps = np.stack([np.minimum(STEP, self.upper - x), np.maximum(-STEP, self.lower - x)])
        around = np.tile(theta[self.points], (2, 1, 1))
        around[:, np.arange(count), self.columns] += self.lengths * steps
        every = self.space.inside(np.concatenate([theta, *around]))
        parts, shares = [len(theta), len(theta) + count], sheet.shares[self.points] / (steps[0] - steps[1])

        blocks = np.r_[sheet.blocks, np.tile(sheet.blocks[self.points], 2)]
        rows, ahead, behind = np.split(self.blocked.rows(every, blocks), parts)
        information, kept = without_blocks(self.blocked.with_blocks(rows, sheet.shares), self.blocked.size)
        value, slopes = self.experiment.kernels.loss((information + RIDGE * np.eye(self.blocked.size)).ravel(), None)
        slopes = kept @ slopes.reshape(information.shape) @ kept.mT
        gradient = shares * (rows[self.points] @ (slopes + slopes.mT) * (ahead - behind)).sum(axis=(1, 2, 3))
        limited, ahead, behind = np.split(self.experiment.limited(every), parts)
        scale, value = len(theta) / self.unit, np.nan_to_num(value, nan=np.finfo(float).max ** 0.5)
        by_means = shares * (ahead - behind).T
        return Slopes(
            scale * value, scale * np.nan_to_num(gradient), sheet.shares @ limited, by_means, *self._walls(theta)
        )

    def _walls(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not isinstance(space := self.experiment.space, Cut):
            return np.zeros(0), np.zeros((0, len(self.points)))
        values, gradients, _ = space.margins(self.space.inside(theta))
        sizes = np.linalg.norm(gradients * ~space.discrete * space.extents(), axis=2)
        is_wall, sizes = np.isfinite(values) & (sizes > 0), np.where(sizes > 0, sizes, 1)
        slopes = np.zeros((*values.shape, len(self.points)))
        slopes[self.points, :, np.arange(len(self.points))] = (gradients / sizes[..., None])[
            self.points, :, self.columns
        ]
        return np.where(is_wall, values / sizes, 1).ravel(), (slopes * self.lengths).reshape(-1, len(self.points))


def _conditions(slide: Slide, spreads: np.ndarray) -> list[dict[str, Any]]:
    """A constraint that no move changes is left to the exchanges."""
    (lower, upper), first = slide.experiment.ends, slide.at(0 * slide.lengths)
    is_smooth, is_equality = first.by_means.any(axis=1), lower == upper

    def condition(kind: str, is_kept: np.ndarray, ends: np.ndarray, sign: int) -> dict[str, Any]:
        rows = np.flatnonzero(is_smooth & is_kept & np.isfinite(ends))
        return {
            "type": kind,
            "fun": lambda x: sign * (slide.at(x).means - ends)[rows] / spreads[rows],
            "jac": lambda x: sign * slide.at(x).by_means[rows] / spreads[rows, None],
        }

    walls = {"type": "ineq", "fun": lambda x: slide.at(x).margins, "jac": lambda x: slide.at(x).by_margins}
    found = (
        condition("eq", is_equality, lower, 1),
        condition("ineq", ~is_equality, lower, 1),
        condition("ineq", ~is_equality, upper, -1),
    )
    return [one for one in (*found, walls) if len(one["fun"](0 * slide.lengths))]  # type: ignore[operator]


def _moving(blocked: Blocked, sheet: Sheet, unit: float, spreads: np.ndarray) -> np.ndarray:
    is_moving = np.tile(~blocked.experiment.space.discrete, (len(sheet.theta), 1))
    every = Slide(blocked, sheet, unit, is_moving)
    first = every.at(0 * every.lengths)
    stays = (STEP * np.abs(first.by_means) > JUMP * spreads[:, None] * sheet.shares[every.points]).any(axis=0)
    pull = np.abs(first.gradient)
    if len(stays) > FEW:
        stays |= np.where(first.gradient > 0, every.lower == 0, every.upper == 0) & (not len(spreads))
    stays[np.argsort(np.where(stays, 0, -pull))[MOST:]] = True
    is_moving[every.points, every.columns] = ~stays
    return is_moving


def _minimised(blocked: Blocked, sheet: Sheet, unit: float, spreads: np.ndarray, tolerance: float) -> Sheet:
    space = blocked.experiment.space
    if not space.dimension or not (is_moving := _moving(blocked, sheet, unit, spreads)).any():
        return sheet
    slide = Slide(blocked, sheet, unit, is_moving)
    start, base = 0 * slide.lengths, slide.at(0 * slide.lengths).value
    end = minimize(
        lambda x: (slide.at(x).value - base, slide.at(x).gradient),
        start,
        jac=True,
        method="SLSQP",
        bounds=np.c_[slide.lower, slide.upper],
        constraints=_conditions(slide, spreads),
        options={"maxiter": MOST_STEPS, "ftol": tolerance * len(sheet.theta)},
    ).x
    return sheet._replace(theta=space.project(slide.moved(np.nan_to_num(end))))


def slid(blocked: Blocked, sheet: Sheet, unit: float, spreads: np.ndarray) -> Sheet:
    """It may be no better, or miss the constraints. `spreads` are those of their functions.

    SLSQP stalls on a kink, so a criterion that has one is smoothed less and less.
    """
    if not blocked.experiment.problem.loss.has_kink:
        return _minimised(blocked, sheet, unit, spreads, TOLERANCE)
    criterion, smooth = blocked.experiment.problem.loss, copy.copy(blocked)
    for width in WIDTHS[1:4]:  # it starts near the optimum, and more of them gain under a millionth
        criterion = criterion.smoothed(width, blocked.information(sheet) + RIDGE * np.eye(blocked.size))
        smooth.experiment = blocked.experiment.with_criterion(smoothing=criterion.smoothing)
        sheet = _minimised(smooth, sheet, unit, spreads, FINER * width**2)
    return sheet
