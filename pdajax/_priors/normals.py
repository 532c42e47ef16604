"""A prior that is a mixture of normal laws. Under a normal likelihood, so is every posterior.

Under another, each law's posterior is found by importance sampling, and then stood for by the normal of its moments.
Matrices have their own two axes first here, then the rows', and then the components'.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.special import logsumexp, ndtr, ndtri, softmax

from pdajax._base.trees import PyTree, take
from pdajax._geometry.space import Space
from pdajax._priors.likelihood import BLOCK, Likelihood, runs
from pdajax._priors.prior import Laws, Prior, drawn

OWN_NODES = BLOCK // 4  # of a component, that are drawn from itself. They bound the weights, if Laplace's curve is poor
WIDER = 1.2  # the other nodes' spread, over that of Laplace's posterior
MOST_STEPS = 100  # to a quantile. Five are usual
CLOSE = 1e-9  # in normal deviates
LOG_TAU = np.log(2 * np.pi)


def _inverse(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """And the log determinant, by Gauss and Jordan. On millions of tiny matrices, LAPACK's time goes on its calls."""
    if len(matrices) == 1:
        return 1 / matrices, np.log(matrices[0, 0])
    swept, log_determinant = matrices.copy(), np.zeros(matrices.shape[2:])
    for index in range(len(swept)):
        pivot = swept[index, index].copy()
        ratios = swept[index] / pivot
        swept -= swept[:, index, None] * ratios[None]
        swept[index] = swept[:, index] = ratios
        swept[index, index] = -1 / pivot
        log_determinant += np.log(pivot)
    return -swept, log_determinant


def _roots(covariances: np.ndarray) -> np.ndarray:
    """`R` with `R·Rᵀ` for each, by Cholesky. A number may have no variance."""
    left, roots = covariances.copy(), np.zeros_like(covariances)
    for index in range(len(left)):
        is_spread = left[index, index] > 1e-12 * covariances[index, index]
        roots[index:, index] = np.where(is_spread, left[index:, index] / np.sqrt(left[index, index]), 0)
        left -= roots[:, index, None] * roots[None, :, index]
    return roots


def _times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.einsum("ij...,j...->i...", matrices, vectors)


def _product(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("ij...,jk...->ik...", first, second)


def _log_density(offsets: np.ndarray, covariances: np.ndarray) -> np.ndarray:
    precisions, log_determinants = _inverse(covariances)
    return -((offsets * _times(precisions, offsets)).sum(axis=0) + log_determinants + len(offsets) * LOG_TAU) / 2


@functools.cache
def _nodes(count: int, width: int) -> np.ndarray:
    """Fixed normal draws in opposite pairs, with exactly a unit covariance if there are enough."""
    half = np.random.default_rng(0).normal(size=(width, count // 2))
    left, _, right = np.linalg.svd(np.c_[half, -half], full_matrices=False)
    return left @ right * np.sqrt(count) if 2 * width <= count else np.c_[half, -half]


class Updated(NamedTuple):
    """Each component's log-likelihood for each row, and its posterior."""

    logs: np.ndarray
    means: np.ndarray
    covariances: np.ndarray


@dataclass(frozen=True)
class NormalLaws:
    space: Space
    chances: np.ndarray
    means: np.ndarray
    covariances: np.ndarray

    @property
    def is_possible(self) -> np.ndarray:
        return np.isfinite(self.chances).all(axis=1)

    @functools.cached_property
    def _deviations(self) -> np.ndarray:
        return np.sqrt(np.einsum("ii...->i...", self.covariances).clip(min=0))

    def _mean_of(self, values: np.ndarray) -> np.ndarray:
        return np.einsum("nk,dnk->nd", self.chances, values)

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        mean = self._mean_of(self.means)
        return mean, self._mean_of(self._deviations**2 + (self.means - mean.T[..., None]) ** 2)

    def tails(self, value: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        deviates, (lower, upper) = (value.T[..., None] - self.means) / self._deviations, self.space.walls()
        at_most, at_least = (self._mean_of(np.fmin(ndtr(sign * deviates), 1)) for sign in (1, -1))  # 0/0 is at an atom
        at_most = np.where(value >= upper, 1, at_most * (value >= lower))
        return at_most, np.where(value <= lower, 1, at_least * (value <= upper))

    def chance_of(self, point: np.ndarray) -> np.ndarray:
        is_there = (self._deviations == 0) & (self.means == point[:, None, None])
        return (self.chances * is_there.all(axis=0)).sum(axis=1)

    def quantile(self, level: np.ndarray) -> np.ndarray:
        counts = self.chances.max(axis=0) > CLOSE * np.minimum(level, 1 - level).min()
        columns = zip(self.means[..., counts], self._deviations[..., counts], level.T, strict=True)
        return np.stack([_quantile(self.chances[:, counts], *column) for column in columns], axis=1).clip(
            *self.space.walls()
        )

    def sample(self, count: int, random: np.random.Generator) -> np.ndarray:
        rows, parts = drawn(self.chances, count, random)
        noise = random.normal(size=(len(self.means), *parts.shape))
        points = np.moveaxis(
            self.means[:, rows, parts] + _times(_roots(self.covariances)[:, :, rows, parts], noise), 0, 2
        )
        return self.space.project(points.reshape(-1, points.shape[2])).reshape(points.shape)


def _weighed(points: np.ndarray, logs: np.ndarray) -> Updated:
    """The total and the moments of points on the last axis, whose weights have these logarithms."""
    totals = logsumexp(logs, axis=-1)
    shares, offsets = np.nan_to_num(np.exp(logs - totals[..., None])), points - points[..., -1:]
    offsets -= (shift := (shares * offsets).sum(axis=-1))[..., None]
    return Updated(totals, points[..., -1] + shift, np.einsum("i...s,j...s->ij...", shares * offsets, offsets))


def _quantile(chances: np.ndarray, means: np.ndarray, deviations: np.ndarray, level: np.ndarray) -> np.ndarray:
    """Of one number, whose atoms are all at one value. Newton's method on the normal deviate, within a bracket."""
    atom = np.where(deviations == 0, means, -np.inf).max(axis=1)
    step, chances = (chances * (deviations == 0)).sum(axis=1), chances * (deviations > 0)
    deviations = np.where(deviations > 0, deviations, 1)
    below = (chances * ndtr((atom[:, None] - means) / deviations)).sum(axis=1)
    found, rows = atom.copy(), np.flatnonzero((level <= below) | (level > below + step))
    total = chances.sum(axis=1)
    goals = ndtri((np.where(level <= below, level, level - step) / total).clip(1e-300, 1 - 1e-16))[rows]
    shares, means, deviations = chances[rows] / total[rows, None], means[rows], deviations[rows]
    ends = means + goals[:, None] * deviations
    lower, upper, at = ends.min(axis=1), ends.max(axis=1), (shares * ends).sum(axis=1)
    for _ in range(MOST_STEPS):
        deviates = (at[:, None] - means) / deviations
        reached = ndtri((shares * ndtr(deviates)).sum(axis=1).clip(max=1))
        slope = (shares * np.exp((reached[:, None] ** 2 - deviates**2) / 2) / deviations).sum(axis=1)
        lower, upper = np.where(reached < goals, at, lower), np.where(reached < goals, upper, at)
        found[rows], newton = at, at + (goals - reached) / slope
        at, last = np.where((lower < newton) & (newton < upper), newton, (lower + upper) / 2), at
        if not (is_far := (np.abs(reached - goals) > CLOSE) & (at != last)).any():
            break
        rows, goals, shares, means, deviations, lower, upper, at = take(
            (rows, goals, shares, means, deviations, lower, upper, at), is_far
        )
    return found


@dataclass(frozen=True)
class Normals(Prior):
    """Components on axis 0. One with no covariance is an atom. Mass outside the domain moves to its nearest point."""

    means: np.ndarray
    covariances: np.ndarray
    masses: np.ndarray

    @property
    def cost(self) -> int:
        return self.covariances.size

    def weighted(self, masses: np.ndarray) -> Self:
        is_kept = masses > 0
        return replace(self, means=self.means[is_kept], covariances=self.covariances[is_kept], masses=masses[is_kept])

    def density(self, points: np.ndarray) -> np.ndarray:
        spread, width = self.weighted(self.masses * (self.covariances[:, 0, 0] > 0)), points.shape[1]
        covariances = np.moveaxis(spread.covariances[:, :width, :width], 0, 2)[:, :, None]
        return np.exp(_log_density(points.T[..., None] - spread.means.T[:width, None], covariances)) @ spread.masses

    def _beside(self, likelihood: Likelihood, rows: PyTree) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """From each component to each row's peak; the row's covariance; and the component's."""
        centres, noises = likelihood.laplace(rows)
        offsets = centres.T[..., None] - self.means.T[:, None]
        return offsets, np.moveaxis(noises, 0, 2)[..., None], np.moveaxis(self.covariances, 0, 2)[:, :, None]

    def _updated(self, likelihood: Likelihood, rows: PyTree) -> Updated:
        offsets, noises, spreads = self._beside(likelihood, rows)
        gains = _product(spreads, _inverse(noises + spreads)[0])
        means, covariances = self.means.T[:, None] + _times(gains, offsets), _product(gains, noises)
        if likelihood.is_normal:
            return Updated(_log_density(offsets, noises + spreads), means, covariances)
        parts = [
            self._sampled(likelihood, take(rows, run), means[:, run], covariances[:, :, run])
            for run in runs(rows, BLOCK * self.means.size)
        ]
        return Updated(*(np.concatenate(part, axis=-2) for part in zip(*parts, strict=True)))

    def _sampled(self, likelihood: Likelihood, rows: PyTree, means: np.ndarray, covariances: np.ndarray) -> Updated:
        """From Laplace's posterior and from the component itself, with the weights of the two's mixture."""
        width, centres = len(means), self.means.T[:, None, :, None]
        spreads = np.moveaxis(self.covariances, 0, 2)[:, :, None, :, None]
        laws = (centres, spreads, OWN_NODES), (means[..., None], WIDER**2 * covariances[..., None], BLOCK - OWN_NODES)
        drawn_nodes = [
            mean + _times(_roots(spread), _nodes(count, width)[:, None, None]) for mean, spread, count in laws
        ]
        nodes = np.concatenate([np.broadcast_to(part, (*means.shape, part.shape[-1])) for part in drawn_nodes], axis=-1)
        fixed = np.eye(width)[:, :, None, None, None] * (spreads == 0)  # a number with no variance counts in neither
        own, other = (_log_density(nodes - mean, spread + fixed) for mean, spread, _ in laws)
        points = likelihood.space.project(nodes.reshape(width, -1).T)
        logs = likelihood.logs(points.reshape(nodes.shape[1], -1, width), rows).reshape(own.shape)
        proposed = np.logaddexp(np.log(OWN_NODES) + own, np.log(BLOCK - OWN_NODES) + other)
        found = _weighed(points.T.reshape(nodes.shape), logs + own - proposed)
        # The nodes' error is much the same for every row, so it would add up. Laplace's posterior shows what it is.
        known = _weighed(nodes, _log_density(nodes - means[..., None], covariances[..., None] + fixed) - proposed)
        exact, seen, spread = (np.einsum("ii...->i...", c) for c in (covariances, known.covariances, found.covariances))
        stretch, shrink = (np.sqrt(np.divide(top, seen, np.ones_like(seen), where=seen > 0)) for top in (exact, spread))
        return Updated(
            found.logs - known.logs,
            found.means + shrink * (means - known.means),
            stretch[:, None] * found.covariances * stretch + CLOSE**2 * covariances,  # only an atom has no spread
        )

    def table(self, likelihood: Likelihood, rows: PyTree) -> np.ndarray:
        """Each row's log-likelihood under each component."""

        def of(rows: PyTree) -> np.ndarray:
            if not likelihood.is_normal:
                return self._updated(likelihood, rows).logs
            offsets, noises, spreads = self._beside(likelihood, rows)
            return _log_density(offsets, noises + spreads)

        return np.concatenate([of(take(rows, run)) for run in runs(rows, self.cost)])

    def given(self, likelihood: Likelihood, rows: PyTree) -> Laws:
        logs, means, covariances = self._updated(likelihood, rows)
        return NormalLaws(likelihood.space, softmax(logs + np.log(self.masses), axis=1), means, covariances)
