"""Each family's likelihood, and what it knows of a row's own best value.

A row of a family is a tuple of columns, the last of which is the constant in its log-likelihood.
"""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import betaln, gammaln, xlogy

from pdajax._geometry.box import Box
from pdajax._priors.columns import Column, counts_of, positive

Rows = tuple[np.ndarray, ...]

FEW = 8  # counts up to this are never binned with others
MANY = 1000  # a count, above which the logarithm of a ratio near 1 loses too many digits
MOST_FREEDOM = 1e12  # at which Student's law is the normal, to as many digits
KINDS_OF_TAIL = 40  # that bins keep apart, between Cauchy's and the normal


class Peaks(NamedTuple):
    """Where each row's likelihood is highest, and about how wide it is there."""

    centres: np.ndarray
    widths: np.ndarray
    kinds: Any = 0  # rows of different kinds have likelihoods of different shapes


class Family(abc.ABC):
    rows: Callable[..., Rows]  # from the user's columns, checked
    support: Box | None = None  # of any prior

    @staticmethod
    @abc.abstractmethod
    def log_likelihood(theta: Array, row: Any) -> Array: ...

    @abc.abstractmethod
    def peaks(self, rows: Rows) -> Peaks: ...

    @abc.abstractmethod
    def domain(self, rows: Rows) -> Box:
        """One that holds every atom of the best prior."""

    def laplace(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """The peaks as vectors, and their squared widths as matrices."""
        centres, widths = (part.reshape(len(part), -1) for part in self.peaks(rows)[:2])
        return centres, widths[..., None] ** 2 * np.eye(widths.shape[1])


class Normal(Family):
    """A row holds the estimate, and the inverse of a square root of its covariance."""

    @staticmethod
    def log_likelihood(theta: Array, row: Any) -> Array:
        estimate, whitener, constant = row
        errors = whitener @ (estimate - theta) if whitener.ndim == 2 else whitener * (estimate - theta)
        return constant - jnp.sum(errors**2) / 2

    def rows(self, estimates: Any, standard_errors: Any) -> Rows:
        estimates, errors = Column("estimates", estimates).rows(2), Column("standard_errors", standard_errors)
        count, *shape = estimates.shape
        if (
            shape
            and errors.values.shape in ((count, *shape, *shape), (*shape, *shape))
            and errors.values.shape != estimates.shape
        ):
            whiteners = np.broadcast_to(_whiteners(errors), (count, *shape, *shape))
            diagonals = np.diagonal(whiteners, axis1=1, axis2=2)
        else:
            errors.require(errors.values > 0, "is 0 or less")
            is_own = errors.values.shape in (estimates.shape, tuple(shape))
            deviations = errors.values if is_own else errors.beside(count).reshape(count, *[1] * len(shape))
            whiteners = diagonals = np.broadcast_to(1 / deviations, estimates.shape)
        return estimates, whiteners, np.log(diagonals / np.sqrt(2 * np.pi)).reshape(count, -1).sum(axis=1)

    def peaks(self, rows: Rows) -> Peaks:
        estimates, whiteners, _ = rows
        return Peaks(estimates, 1 / (np.linalg.norm(whiteners, axis=1) if whiteners.ndim == 3 else whiteners))

    def laplace(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        if rows[1].ndim < 3:
            return super().laplace(rows)
        return rows[0], (roots := np.linalg.inv(rows[1])) @ roots.mT

    def domain(self, rows: Rows) -> Box:
        """An atom is a mean of the estimates, weighted by matrices. Correlations can carry that outside their range."""
        estimates, widths, _ = self.peaks(rows)
        margin = widths.min(axis=0)
        if rows[1].ndim == 3:
            units = np.median(widths, axis=0)
            sizes = np.linalg.svd(rows[1] * units, compute_uv=False)
            margin = (
                margin + units * np.linalg.norm(np.ptp(estimates, axis=0) / units) * (sizes[:, 0] / sizes[:, -1]).max()
            )
        margin = np.maximum(margin, np.spacing(np.abs(estimates).max(axis=0)))
        return Box(lower=estimates.min(axis=0) - margin, upper=estimates.max(axis=0) + margin)


def _whiteners(covariances: Column) -> np.ndarray:
    matrices = covariances.values
    variances = np.diagonal(matrices, axis1=-2, axis2=-1)
    covariances.require((variances > 0).all(axis=-1), "has a variance of 0 or less")
    correlations = matrices / np.sqrt(variances[..., None] * variances[..., None, :])
    is_symmetric = np.isclose(correlations, correlations.swapaxes(-1, -2), atol=1e-6).all(axis=(-1, -2))
    is_definite = np.linalg.eigvalsh(correlations)[..., 0] > 1e-14
    covariances.require(is_symmetric & is_definite, "is not a symmetric, positive definite covariance")
    return np.linalg.inv(np.linalg.cholesky(matrices))


class Student(Family):
    """The estimate's error, over its standard error, follows Student's t. A row holds its degrees of freedom too."""

    @staticmethod
    def log_likelihood(theta: Array, row: Any) -> Array:
        estimate, whitener, freedom, constant = row
        return constant - (freedom + 1) / 2 * jnp.log1p((whitener * (estimate - theta)) ** 2 / freedom)

    def rows(self, estimates: Any, standard_errors: Any, df: Any = None) -> Rows:
        if df is None:
            raise ValueError("The fit had a df for each row, so new rows need theirs: pass df.")
        estimates, whiteners, _ = Normal().rows(estimates, standard_errors)
        if estimates.ndim > 1:
            raise ValueError("df is for estimates that are single numbers, not vectors.")
        freedoms = np.minimum(positive("df", df, may_be_infinite=True).beside(len(estimates)), MOST_FREEDOM)
        return estimates, whiteners, freedoms, np.log(whiteners / np.sqrt(freedoms)) - betaln(freedoms / 2, 1 / 2)

    def peaks(self, rows: Rows) -> Peaks:
        estimates, whiteners, freedoms, _ = rows
        return Peaks(estimates, 1 / whiteners, np.round(KINDS_OF_TAIL * np.log1p(1 / freedoms)))

    def domain(self, rows: Rows) -> Box:
        return Normal().domain((*rows[:2], rows[-1]))


def _minus_deviance(count: Array, mean: Array) -> Array:
    """Poisson's log-likelihood, less its highest value. Taken so, large counts lose no digits."""
    ratio, excess = (jnp.where(count > 0, part / jnp.where(count > 0, count, 1), 1) for part in (mean, mean - count))
    near_peak = jnp.log1p(jnp.maximum(excess, -1 / 2))
    return count * jnp.where((count > MANY) & (ratio > 1 / 2), near_peak, jnp.log(ratio)) + (count - mean)


def _highest(counts: np.ndarray) -> np.ndarray:
    """That highest value. For large counts it is Stirling's series, as the exact terms cancel."""
    large = np.maximum(counts, 1)
    series = -np.log(2 * np.pi * large) / 2 - 1 / (12 * large)
    return np.where(counts > 1e4, series, xlogy(counts, counts) - counts - gammaln(counts + 1))


class Poisson(Family):
    support = Box(lower=0.0, upper=1e300)

    @staticmethod
    def log_likelihood(theta: Array, row: Any) -> Array:
        count, exposure, constant = row
        return constant + _minus_deviance(count, exposure * theta)

    def rows(self, counts: Any, exposures: Any = None) -> Rows:
        counts = counts_of("counts", counts).rows()
        return (
            counts,
            positive("exposures", 1 if exposures is None else exposures).beside(len(counts)),
            _highest(counts),
        )

    def peaks(self, rows: Rows) -> Peaks:
        counts, exposures, _ = rows
        return Peaks(counts / exposures, np.sqrt(np.maximum(counts, 1)) / exposures, np.minimum(counts, FEW))

    def domain(self, rows: Rows) -> Box:
        rates, widths, _ = self.peaks(rows)
        return Box(lower=0.0, upper=rates.max() + widths[rates.argmax()])


class Binomial(Family):
    support = Box(lower=0.0, upper=1.0)

    @staticmethod
    def log_likelihood(theta: Array, row: Any) -> Array:
        successes, failures, constant = row
        trials = successes + failures
        return constant + _minus_deviance(successes, trials * theta) + _minus_deviance(failures, trials * (1 - theta))

    def rows(self, successes: Any, trials: Any) -> Rows:
        column = counts_of("successes", successes)
        successes = column.rows()
        trials = counts_of("trials", trials).beside(len(successes))
        column.require(successes <= trials, "is more than the trials")
        return successes, trials - successes, _highest(successes) + _highest(trials - successes) - _highest(trials)

    def peaks(self, rows: Rows) -> Peaks:
        successes, failures, _ = rows
        trials = np.maximum(successes + failures, 1)
        widths = np.sqrt(np.maximum(successes * failures / trials, 1)) / trials
        return Peaks(successes / trials, widths, np.minimum(successes, FEW) * (FEW + 1) + np.minimum(failures, FEW))

    def domain(self, rows: Rows) -> Box:
        return Box(lower=0.0, upper=1.0)
