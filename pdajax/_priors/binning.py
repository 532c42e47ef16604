"""Many rows, stood for by a few thousand: the means of bins, which give `V` to a few digits."""

import jax
import numpy as np

from pdajax._base.trees import PyTree, length, take
from pdajax._priors.families import Peaks, Rows

FEW_ROWS = 4096
SIDES = 0.04 * 1.25 ** np.arange(9)  # of a bin, in widths: the least that leaves so few is taken
COARSEST = 512  # rows, to a multiple of which a table is padded
FEWEST_POOLED = (
    4  # rows in a bin. Fewer stay as they are: there may be no others near, to make their error a small share
)


def _grouped(keys: list[np.ndarray]) -> np.ndarray:
    """A number for each distinct row of these columns."""
    order = np.lexsort(keys)
    is_new = np.any([np.diff(key[order]) != 0 for key in keys], axis=0)
    groups = np.empty_like(order)
    groups[order] = np.r_[0, np.cumsum(is_new)]
    return groups


def copies(rows: PyTree) -> tuple[PyTree, np.ndarray]:
    """One row for each set of equal ones, and which of those each row is."""
    groups = _grouped([column for leaf in jax.tree.leaves(rows) for column in leaf.reshape(len(leaf), -1).T])
    members = np.empty(groups.max() + 1, int)
    members[groups] = np.arange(len(groups))
    return take(rows, members), groups


def distinct(rows: PyTree, weights: np.ndarray) -> tuple[PyTree, np.ndarray]:
    """Those that have any weight, with that weight."""
    rows, groups = copies(rows)
    totals = np.bincount(groups, weights)
    return take(rows, totals > 0), totals[totals > 0]


def binned(rows: Rows, weights: np.ndarray, peaks: Peaks, most: int) -> tuple[Rows, np.ndarray, np.ndarray]:
    """The means of rows whose likelihoods are nearly alike, their weights, and which stand for several rows.

    The bins are the finest of which there are about `most`.
    """
    sample = slice(None, None, -(-len(weights) // (16 * FEW_ROWS)))

    def bins(side: float, chosen: slice) -> np.ndarray:
        levels = np.round(np.log(peaks.widths[chosen]) / side)
        places = np.round(peaks.centres[chosen] / (2 * side * np.exp(side * levels)))
        return _grouped([places, levels, np.broadcast_to(peaks.kinds, len(weights))[chosen]])

    groups = bins(next((side for side in SIDES if bins(side, sample).max() < most), SIDES[-1]), slice(None))
    is_alone = np.bincount(groups)[groups] < FEWEST_POOLED
    groups = np.unique(np.where(is_alone, -1 - np.arange(len(groups)), groups), return_inverse=True)[1]
    totals = np.bincount(groups, weights)
    return tuple(np.bincount(groups, weights * column) / totals for column in rows), totals, np.bincount(groups) > 1


def padded(rows: PyTree, least: int = 256) -> PyTree:
    """Repeated up to a round number, so that a table of another length seldom compiles anew."""
    count = length(rows)
    size = min(max(least, 2 ** int(np.ceil(np.log2(count)))), -(-count // COARSEST) * COARSEST)
    return take(rows, np.arange(size if count <= FEW_ROWS else count) % count)
