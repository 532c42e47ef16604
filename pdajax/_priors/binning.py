"""Many rows, stood for by a few thousand.

`V` is a sum over the rows of smooth functions of θ. Bins' means give it to a few digits. Their weights can then be
*calibrated*, so that for the present prior they give it exactly all along the line. Their optimum is then the rows'.
"""

from typing import Any

import jax
import numpy as np
from jax import Array

from pdajax._base.compile import compiled
from pdajax._base.trees import PyTree, length, take
from pdajax._objectives.prepare import composite_of, prepare
from pdajax._priors.families import Peaks, Rows

FEW_ROWS = 4096
SIDES = 0.04 * 1.25 ** np.arange(9)  # of a bin, in widths: the least that leaves so few is taken
FAINT = 1e-9  # of the largest singular value. What the bins can hardly express, they hardly miss
LEAST_FACTOR = 0.1  # by which one calibration may multiply a weight


def _grouped(keys: list[np.ndarray]) -> np.ndarray:
    """A number for each distinct row of these columns."""
    order = np.lexsort(keys)
    is_new = np.any([np.diff(key[order]) != 0 for key in keys], axis=0)
    groups = np.empty_like(order)
    groups[order] = np.r_[0, np.cumsum(is_new)]
    return groups


def distinct(rows: PyTree, weights: np.ndarray) -> tuple[PyTree, np.ndarray]:
    """One row for each set of equal ones that has any weight, with that weight."""
    groups = _grouped([column for leaf in jax.tree.leaves(rows) for column in leaf.reshape(len(leaf), -1).T])
    totals, firsts = np.bincount(groups, weights), np.unique(groups, return_index=True)[1]
    return take(rows, firsts[totals > 0]), totals[totals > 0]


def binned(rows: Rows, weights: np.ndarray, peaks: Peaks) -> tuple[Rows, np.ndarray]:
    """The means of rows whose likelihoods are nearly alike."""
    sample = slice(None, None, -(-len(weights) // (16 * FEW_ROWS)))

    def bins(side: float, chosen: slice) -> np.ndarray:
        levels = np.round(np.log(peaks.widths[chosen]) / side)
        places = np.round(peaks.centres[chosen] / (2 * side * np.exp(side * levels)))
        return _grouped([places, levels, np.broadcast_to(peaks.kinds, len(weights))[chosen]])

    groups = bins(next((side for side in SIDES if bins(side, sample).max() < FEW_ROWS / 2), SIDES[-1]), slice(None))
    totals = np.bincount(groups, weights)
    return tuple(np.bincount(groups, weights * column) / totals for column in rows), totals


@compiled
def _mean_ratios(problem: Any, atoms: Array, masses: Array, points: Array) -> Array:
    objective = composite_of(problem, atoms)
    return -objective.first_variation(atoms[:, None], masses)(points[:, None])[0]


@compiled
def _ratios(problem: Any, atoms: Array, masses: Array, points: Array) -> Array:
    objective = composite_of(problem, atoms)
    return objective.change_columns(points[:, None], objective.outputs(atoms[:, None], masses))


def calibrated(whole: Any, few: Any, lattice: np.ndarray, atoms: Array, masses: Array) -> tuple[np.ndarray, float]:
    """The least change in the weights of `few` that gives it the `V` of the `whole`; and the most that is left over."""
    points = np.concatenate([lattice, atoms])
    wanted, ratios = (
        np.asarray(function(prepare(problem, atoms)[0], atoms, masses, points))
        for function, problem in ((_mean_ratios, whole), (_ratios, few))
    )
    shares = few.sample_weight / few.sample_weight.sum()
    roots = np.sqrt(shares)
    change = np.linalg.lstsq(ratios.T * roots, wanted - shares @ ratios, rcond=FAINT)[0]
    shares = np.maximum(shares + roots * change, LEAST_FACTOR * shares)
    return shares, float(np.abs(shares @ ratios / shares.sum() - wanted).max())


def padded(rows: PyTree, least: int = 256) -> PyTree:
    """Repeated up to a power of 2, so that a table of another length seldom compiles anew."""
    count = length(rows)
    return take(rows, np.arange(max(least, 2 ** int(np.ceil(np.log2(count)))) if count <= FEW_ROWS else count) % count)
