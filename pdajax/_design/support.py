"""Of many designs that are equally good, one with few points."""

import numpy as np
from scipy.optimize import nnls

from pdajax._driver.exactly import Run
from pdajax._exchange.dense import Dense
from pdajax._exchange.program import Iterate

SAME = 1e-11  # of the design's mean information: a change that is too small to count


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
