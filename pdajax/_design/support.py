"""Of many designs that are equally good, one with few points and round numbers."""

from collections.abc import Iterable

import numpy as np
from scipy.optimize import nnls
from scipy.spatial import KDTree

from pdajax._design.sheets import Blocked, Sheet
from pdajax._design.walls import Cut
from pdajax._driver.exactly import Run
from pdajax._exchange.dense import Dense
from pdajax._exchange.program import Iterate

SAME = 1e-11  # of the design's mean information: a change that is too small to count
UNTOLD = 1e-9  # a loss of efficiency that the criterion can't tell from none
LIGHT = 1e-4, 1e-5, 1e-7  # shares of the runs, below which points are dropped if that loses no more
NEAR = 1e-4, 1e-5, 1e-6, 1e-8, 1e-12  # of a range, within which numbers are rounded if that loses no more


def _on_walls(program: Dense, at: Iterate) -> np.ndarray:
    """A point on a plateau goes to the wall that the plateau reaches."""
    points, columns = at.points.copy(), program.raw_columns(at.points)
    allowed = SAME * at.weights @ np.abs(columns)
    for wall in program.space.walls():
        for column in np.flatnonzero(np.isfinite(wall[0]) & program.space.walled):
            moved = program.space.project(np.where(np.arange(points.shape[1]) == column, wall, points))
            changes = np.abs(program.raw_columns(moved) - columns)
            is_same = (changes[:, : program.count] <= allowed[: program.count].max()).all(axis=1)
            is_same &= (changes[:, program.count :] <= allowed[program.count :]).all(axis=1)
            points[is_same] = moved[is_same]
    return points


def with_few_points(run: Run) -> Run:
    """By Carathéodory's theorem, no more points are needed than their columns have dimensions."""
    program, at = run.program, run.now.at
    points, owners = np.unique(_on_walls(program, at), axis=0, return_inverse=True)
    columns = np.c_[program.raw_columns(points), np.ones(len(points))]
    weights = np.bincount(owners, at.weights)
    columns[:, program.count :] /= np.maximum(weights @ np.abs(columns[:, program.count :]), np.finfo(float).tiny)
    fewer = nnls(columns.T, weights @ columns, maxiter=100 * len(points))[0]
    new = program.iterate(points, fewer * (fewer > SAME / 100), at.multipliers)
    is_as_good = program.gap(new, run.now.bound) <= max(run.gap, run.goal(run.energy))
    return run._replace(now=run.now._replace(at=new)) if is_as_good and len(new.weights) <= len(at.weights) else run


def _rounded(blocked: Blocked, theta: np.ndarray, near: float) -> np.ndarray:
    """Numbers that lie near a multiple of about a hundredth of their range, or near a wall, go there."""
    space, whole = blocked.experiment.space, blocked.experiment.whole_space
    ranges = 4 * space.extents()
    digits = 2 - np.floor(np.log10(ranges[0])).astype(int)
    rounded = theta
    for goal in np.stack(list(map(np.round, theta.T, digits)), axis=1) + 0.0, *space.walls():
        rounded = np.where((np.abs(goal - theta) <= near * ranges) & ~space.discrete, goal, rounded)
    is_inside = (np.abs(whole.project(rounded) - rounded) <= 4 * np.finfo(float).eps * ranges).all(axis=1)
    return np.where((is_inside & (not isinstance(space, Cut) or space.allows(rounded)))[:, None], rounded, theta)


def with_copies_joined(blocked: Blocked, sheet: Sheet, near: float) -> Sheet:
    """A schedule's samples are put in order first, if nothing can depend on that."""
    experiment, theta = blocked.experiment, sheet.theta
    if experiment.factors.is_exchangeable and not (isinstance(experiment.space, Cut) or experiment.problem.constraints):
        theta = np.sort(theta, axis=1)
    tree = KDTree(theta / (4 * experiment.space.extents()))
    return sheet._replace(theta=theta[[min(rows) for rows in tree.query_ball_point(tree.data, near)]]).gathered()


def tidied(blocked: Blocked, sheet: Sheet, unit: float) -> Sheet:
    """Each change is the largest that keeps the value and the constraints. The `counts` may be shares."""
    experiment, highest = blocked.experiment, blocked.value(sheet) + UNTOLD * unit

    def first_sound(trials: Iterable[Sheet]) -> Sheet:
        is_sound = (
            one
            for one in trials
            if blocked.value(one) <= highest and not experiment.missed(one.theta, one.shares, SAME)
        )
        return next(is_sound, sheet)

    if sheet.counts.dtype.kind == "f":
        sheet = first_sound(sheet._replace(counts=sheet.counts * (sheet.shares > least)).gathered() for least in LIGHT)
    sheet = first_sound(with_copies_joined(blocked, sheet, near) for near in (*NEAR, 0))
    return first_sound(sheet._replace(theta=_rounded(blocked, sheet.theta, near)).gathered() for near in NEAR)
