"""A prior on a line that is even on each of some cells, under any likelihood. A cell of no length is an atom.

A row's posterior is integrated on pieces: the cells, cut again round the row's own peak, however narrow that is.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.special import exprel, ndtr

from pdajax._base.trees import PyTree, take
from pdajax._priors.likelihood import Likelihood, runs
from pdajax._priors.normals import Normals
from pdajax._priors.prior import Laws, Prior, drawn

_SIDE = np.r_[np.arange(0.5, 5, 0.5), 5 * 1.5 ** np.arange(12)]
CUTS = np.r_[-_SIDE[::-1], 0, _SIDE]  # widths from a row's peak: for six digits, and far enough for Student's tails
NODES = (1 + np.array([-1, 1]) / np.sqrt(3)) / 2  # Gauss's, as shares of a piece
STEEPEST = 30.0  # the fall of the log density along one piece
REACH = 4  # deviations, within which the cells follow a normal law


class Pieces(NamedTuple):
    """For each row, in order. `values` are the likelihood at the nodes, times the piece's share of its cell."""

    cells: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    values: np.ndarray
    log_units: np.ndarray


@dataclass(frozen=True)
class PieceLaws:
    """Within a piece the density is exponential, through its values at the nodes."""

    starts: np.ndarray
    lengths: np.ndarray
    at_nodes: np.ndarray

    @property
    def is_possible(self) -> np.ndarray:
        return np.isfinite(self._chances).all(axis=1)

    @functools.cached_property
    def _chances(self) -> np.ndarray:
        return self.at_nodes.sum(axis=0)

    def _slopes(self, index: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        first, second = self.at_nodes[:, *index]
        return np.nan_to_num(np.log(second / first) / np.diff(NODES)).clip(-STEEPEST, STEEPEST)

    def _inside(self, index: tuple[np.ndarray, np.ndarray], share: np.ndarray) -> np.ndarray:
        """The point that has this share of its piece's chance below it."""
        slopes = self._slopes(index)
        place = np.where(slopes == 0, share, np.log1p(share * np.expm1(slopes)) / slopes)
        return self.starts[index] + self.lengths[index] * place.clip(0, 1)

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        nodes = self.starts + NODES[:, None, None] * self.lengths
        mean = np.einsum("snk,snk->n", self.at_nodes, nodes)[:, None]
        return mean, np.einsum("snk,snk->n", self.at_nodes, (nodes - mean) ** 2)[:, None]

    def tails(self, value: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        is_under, is_over = self.starts + self.lengths <= value, self.starts >= value
        index = np.arange(len(value))[:, None], (is_cut := ~is_under & ~is_over).argmax(axis=1)[:, None]
        place, slopes = (
            np.nan_to_num((value - self.starts[index]) / self.lengths[index]).clip(0, 1),
            self._slopes(index),
        )
        cut, share = self._chances[index] * is_cut[index], place * exprel(slopes * place) / exprel(slopes)
        at_most, at_least = (np.einsum("nk,nk->n", self._chances, side)[:, None] for side in (is_under, is_over))
        return at_most + cut * share, at_least + cut * (1 - share)

    def chance_of(self, point: np.ndarray) -> np.ndarray:
        return np.einsum("nk,nk->n", self._chances, (self.starts == point) & (self.lengths == 0))

    def quantile(self, level: np.ndarray) -> np.ndarray:
        sums = self._chances.cumsum(axis=1)
        level = level * sums[:, -1:]
        index = np.arange(len(level))[:, None], (sums >= level).argmax(axis=1)[:, None]
        return self._inside(index, (1 - (sums[index] - level) / self._chances[index]).clip(0, 1))

    def sample(self, count: int, random: np.random.Generator) -> np.ndarray:
        index = drawn(self._chances, count, random)
        return self._inside(index, random.random(index[1].shape))[..., None]


@dataclass(frozen=True)
class Histograms(Prior):
    """Components on the same cells, each with a row of `shares` that sums to 1."""

    edges: np.ndarray
    shares: np.ndarray
    masses: np.ndarray

    @classmethod
    def of(cls, normals: Normals, ranges: np.ndarray, walls: np.ndarray, widest: float) -> Self:
        """Normal laws cut off at the walls, and then even laws on the `ranges`. Either may be an atom."""
        means, deviations = normals.means, np.sqrt(normals.covariances[:, 0])
        # Lattices whose spacings are powers of 2 share their points. Laws beyond the `widest` need only coarse ones.
        spacings = 2 ** np.floor(np.log2(deviations * np.where(deviations > widest, 2, 1 / 2)))
        lattices = (np.round(means / spacings) + np.arange(-4 * REACH, 4 * REACH + 1)) * spacings
        is_near = np.abs(lattices - means) <= REACH * deviations
        ends = np.r_[np.c_[means, means][deviations[:, 0] == 0], ranges]
        atoms = np.unique(ends[ends[:, 0] == ends[:, 1], 0])
        edges = np.sort(np.r_[np.unique(np.r_[lattices[is_near], ends.ravel()].clip(*walls)), atoms])

        def on_range(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
            return (edges[:-1] >= lower) * (edges[1:] <= upper) * np.where(lower == upper, 1, np.diff(edges))

        deviates = (edges - means) / deviations
        between = np.where(deviates[:, 1:] < 0, np.diff(ndtr(deviates)), -np.diff(ndtr(-deviates)))
        shares = np.r_[
            np.where(deviations > 0, between, on_range(means, means)), on_range(ranges[:, :1], ranges[:, 1:])
        ]
        return cls(edges, shares / shares.sum(axis=1, keepdims=True), np.ones(len(shares)) / len(shares))

    @property
    def cost(self) -> int:
        return len(NODES) * (len(self.edges) + len(CUTS))

    def weighted(self, masses: np.ndarray) -> Self:
        return replace(self, shares=(masses @ self.shares)[None], masses=np.ones(1))

    def density(self, points: np.ndarray) -> np.ndarray:
        densities = np.r_[0, self.masses @ self.shares / np.diff(self.edges), 0]
        return densities[np.searchsorted(self.edges, points[:, 0], side="right")]

    def _pieces(self, likelihood: Likelihood, rows: PyTree) -> Pieces:
        centres, variances = likelihood.laplace(rows)
        cuts, count = (centres + np.sqrt(variances[:, 0]) * CUTS).clip(*self.edges[[0, -1]]), len(self.edges)
        is_edge = np.ones((len(cuts), count + len(CUTS)), bool)
        np.put_along_axis(
            is_edge, np.searchsorted(self.edges, cuts, side="right") + np.arange(len(CUTS)), False, axis=1
        )
        ends = np.empty(is_edge.shape)
        ends[is_edge], ends[~is_edge] = np.tile(self.edges, len(cuts)), cuts.ravel()
        cells, starts, lengths = is_edge[:, :-1].cumsum(axis=1) - 1, ends[:, :-1], np.diff(ends)
        whole = np.r_[np.diff(self.edges), np.inf][cells]  # cuts beyond the last edge lie in a cell that has no mass
        nodes = starts[:, None] + NODES[:, None] * lengths[:, None]
        logs = likelihood.logs(nodes.reshape(len(cuts), -1, 1), rows).reshape(nodes.shape).swapaxes(0, 1)
        logs = logs + np.log(np.where(whole > 0, lengths / whole, 1) / len(NODES))
        units = logs.max(axis=(0, 2))[:, None]
        return Pieces(cells.clip(max=count - 2), starts, lengths, np.exp(logs - units), units)

    def table(self, likelihood: Likelihood, rows: PyTree) -> np.ndarray:
        """Each row's log-likelihood under each component."""

        def of(pieces: Pieces) -> np.ndarray:
            count, cells = len(pieces.cells), len(self.edges) - 1
            places = pieces.cells + cells * np.arange(count)[:, None]
            means = np.bincount(places.ravel(), pieces.values.sum(axis=0).ravel(), count * cells)
            return np.log(means.reshape(count, cells) @ self.shares.T) + pieces.log_units

        return np.concatenate([of(self._pieces(likelihood, take(rows, run))) for run in runs(rows, self.cost)])

    def given(self, likelihood: Likelihood, rows: PyTree) -> Laws:
        pieces = self._pieces(likelihood, rows)
        values = pieces.values * (self.masses @ self.shares)[pieces.cells]
        return PieceLaws(pieces.starts, pieces.lengths, values / values.sum(axis=(0, 2))[:, None])
