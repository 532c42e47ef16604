"""Derivatives from values, for features that solve a differential equation and are costly to differentiate."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pdajax._base.arrays import Array, with_rows


class Stencil(NamedTuple):
    """An entry for each of a point's numbers. A step of 0 holds that one still."""

    lower: Array
    upper: Array
    steps: Array


def differenced(function: Callable[[Array], tuple[Array, Array]], stencil: Stencil, points: Array) -> tuple[Array, ...]:
    """For a function that gives values and columns: the column, its Jacobian, the value, its gradient and its Hessian.

    Near a wall the differences are taken a step inside.
    """
    (lower, upper, steps), (count, width) = stencil, points.shape
    centres, moves, pairs = points.clip(lower + steps, upper - steps), np.diag(steps), np.triu_indices(width, 1)
    shifts = np.concatenate([0 * steps[None], moves, -moves, moves[pairs[0]] + moves[pairs[1]]])
    is_moved = (centres != points).any(axis=1)
    values, columns = function(np.concatenate([*(centres + shifts[:, None]), points[is_moved]]))
    parts = list(itertools.accumulate([count, count * width, count * width, count * len(pairs[0])]))
    (value, ahead, behind, across, own), units = np.split(values, parts), np.where(steps > 0, steps, 1)
    column, further, nearer, _, own_column = np.split(columns, parts)
    ahead, behind, across = (part.reshape(-1, count).T - value[:, None] for part in (ahead, behind, across))
    hessian = (ahead + behind)[:, :, None] * np.eye(width)
    hessian[:, pairs[0], pairs[1]] = hessian[:, pairs[1], pairs[0]] = across - ahead[:, pairs[0]] - ahead[:, pairs[1]]
    hessian /= np.outer(units, units)
    gradient = (ahead - behind) / (2 * units) + np.einsum("nij,nj->ni", hessian, points - centres)
    jacobian = (further - nearer).reshape(width, count, -1).swapaxes(0, 1) / (2 * units[:, None])
    return with_rows(np, column, is_moved, own_column), jacobian, with_rows(np, value, is_moved, own), gradient, hessian
