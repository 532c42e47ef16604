"""Empirical Bayes: the most likely prior behind many noisy estimates (the NPMLE), and each one's posterior.

Every function takes lists, arrays or pandas columns, matches rows by position, and works in float64. `weights` say how
many times each row counts.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import jax
import numpy as np

from pdajax._base.checks import as_arrays, as_scalar, check_switch
from pdajax._base.tables import columns_of, table
from pdajax._base.trees import PyTree, length, row_size, take
from pdajax._bounds.proof import MOST_BOXES, proved_run
from pdajax._exchange.choice import on_host
from pdajax._priors import figure, fitting
from pdajax._priors.columns import any_rows, labels_of, row_weights
from pdajax._priors.families import Binomial, Normal, Poisson, Student
from pdajax._priors.likelihood import Likelihood
from pdajax._priors.posterior import Posterior
from pdajax._priors.sample import Sample, migrated, null_in, sample_of
from pdajax._priors.smooth import Priors, most_likely, smooth_priors

__all__ = ["Fit", "Posterior", "binomial", "fit", "normal", "poisson"]


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Fit:
    """The most likely prior. A pickle keeps the rows, for their posteriors, but no function of yours.

    Attributes:
        atoms: Its values, stacked on axis 0, in order.
        weights: Their chances.
        log_likelihood: Of all the rows, with every constant.
        gap: How much higher any other prior's could be.
        proved: Whether that is proved, or rests on a search.
        problem: The `Mixture` that was solved, on the distinct rows. Its energy is minus their mean log-likelihood.
        solution: Its `Solution`, in float64.
    """

    atoms: PyTree
    weights: np.ndarray
    log_likelihood: float
    gap: float
    proved: bool
    problem: Any
    solution: Any
    _fitted: Any
    _sample: Sample

    def __repr__(self) -> str:
        title = (
            f"Prior: log-likelihood {self.log_likelihood:.6f}, within {self.gap:.1e} of the highest"
            + " (proved)" * self.proved
        )
        return table(title, columns_of(self.atoms, "atom"), ("weight", self.weights))

    def __getstate__(self) -> dict[str, Any]:
        kept = {field.name: getattr(self, field.name) for field in fields(self)}
        share = {"null_share": self.null_share} if self._sample.family is None else {}
        return kept | share | {"problem": None, "solution": None, "_fitted": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state if "_sample" in state else migrated(state))

    @functools.cached_property
    def _likelihood(self) -> Likelihood:
        if (family := self._sample.family) is not None:
            return Likelihood(family.log_likelihood, family.support, self.atoms, self.weights, family)
        if self.problem is None:
            raise ValueError("This needs your log_likelihood, which a pickle doesn't keep: fit again.")
        return Likelihood(self.problem.log_likelihood, self.problem.domain, self.atoms, self.weights)

    @functools.cached_property
    def _smooth(self) -> Priors:
        with on_host():
            return smooth_priors(self._likelihood, self._sample)

    @functools.cached_property
    def null_share(self) -> float | None:
        """The share of the true values that are exactly the null, if there is one. It errs high."""
        return None if self._sample.null is None else self._smooth.null_share

    def posterior(self, *columns: Any, smooth: bool = True, **named: Any) -> Posterior:
        """That of the fitted rows; or of new ones, given as they were to the fit, without weights.

        Args:
            *columns: Of new rows.
            smooth: Whether it is under the smooth priors. If not, it is under the most likely one, whose means are as
                good but whose intervals and signs are far too sure.
            **named: Columns by name.
        """
        check_switch("smooth", smooth)
        likelihood, sample = self._likelihood, self._sample.of(*columns, **named) if columns or named else self._sample
        with on_host():
            priors = self._smooth if smooth else most_likely(likelihood, self._sample)
        return Posterior(likelihood, priors, sample.rows, sample.weights, sample.null, sample.labels)

    def prove(self, gap: float | None = None, max_boxes: int = MOST_BOXES) -> "Fit":
        """The fit with a proved `gap`. Any better atom that turns up joins it.

        The default asks for 1e-6 for each row, or 1e-4 if an atom is a vector. See `pdajax.prove` for what it costs.
        """
        if self._fitted is None:
            raise ValueError("This needs the problem, which a pickle doesn't keep: fit again.")
        with on_host():
            usual = 1e-6 if row_size(self.atoms) == 1 else 1e-4
            each = usual if gap is None else float(as_scalar("gap", gap, np.float64)) / self._sample.weights.sum()
            run, bound = proved_run(self.problem, self._fitted.run, each, max_boxes, self._fitted.improved)
            return _result(self._fitted._replace(run=run), self._sample, bound)

    def plot(self, ax: Any = None) -> Any:
        """The priors, and each row's own estimate against its posterior mean, on two axes. It needs matplotlib."""
        sample = self._sample
        if sample.family is None and self.problem is None:
            return figure.draw(self.atoms, self.weights, sample, None, None, ax)
        rows = take(sample.rows, slice(None, None, -(-length(sample.rows) // figure.MOST_DOTS)))
        means = Posterior(self._likelihood, self._smooth, rows, np.ones(length(rows))).mean
        return figure.draw(self.atoms, self.weights, sample._replace(rows=rows), self._smooth, means, ax)


def _result(fitted: fitting.Fitted, sample: Sample, proved: float | None = None) -> Fit:
    """With a `proved` bound on the energy, or else the run's own."""
    solution = fitted.solution()
    energy, total = fitted.energy(), float(sample.weights.sum())
    atoms, weights, _ = fitted.run.support
    order = np.lexsort(list(columns_of(atoms, "").values())[::-1])
    return Fit(
        atoms=take(atoms, order),
        weights=weights[order],
        log_likelihood=-total * energy,
        gap=total * (fitted.run.gap + (fitted.error or 0) if proved is None else energy - proved),
        proved=proved is not None,
        problem=fitted.problem,
        solution=solution,
        _fitted=fitted,
        _sample=sample,
    )


def _of_family(sample: Sample) -> Fit:
    with on_host():
        return _result(fitting.of_family(sample.mixed, sample.rows, sample.weights), sample)


def normal(
    estimates: Any, standard_errors: Any, weights: Any = None, *, df: Any = None, null: Any = 0.0, shape: str = "any"
) -> Fit:
    """Each estimate is its true value plus normal noise.

    Args:
        estimates: A number for each row, or a vector.
        standard_errors: Shaped as the estimates, or one for all. Vectors may have a covariance matrix for each row.
        weights: How many times each row counts.
        df: The degrees of freedom, if the noise follows Student's t. One number, or one for each row.
        null: The value that many of the true ones may have exactly, or `None`.
        shape: `"any"`, or `"unimodal"` for a prior whose one mode is the null, as in adaptive shrinkage. The atoms are
            then the far ends of even laws that begin there.
    """
    if shape not in ("any", "unimodal"):
        raise ValueError(f'shape must be "any" or "unimodal"; got {shape!r}.')
    family, columns = (Normal(), ()) if df is None else (Student(), (df,))
    sample = sample_of(family, (estimates, standard_errors, *columns), weights, null)
    if shape == "unimodal" and (null is None or sample.rows[0].ndim > 1):
        raise ValueError('shape="unimodal" needs a null for its mode, and estimates that are single numbers.')
    return _of_family(sample._replace(is_unimodal=shape == "unimodal"))


def poisson(counts: Any, exposures: Any = None, weights: Any = None, *, null: float | None = None) -> Fit:
    """Each count is Poisson, with the mean `exposure × rate`. The prior is that of the rates, and `null` is a rate."""
    return _of_family(sample_of(Poisson(), (counts, exposures), weights, null))


def binomial(successes: Any, trials: Any, weights: Any = None, *, null: float | None = None) -> Fit:
    """The prior is that of the chance of success, and `null` is a chance."""
    return _of_family(sample_of(Binomial(), (successes, trials), weights, null))


def fit(
    log_likelihood: Callable[[PyTree, PyTree], Any],
    data: PyTree,
    *,
    domain: PyTree = None,
    like: PyTree = 0.0,
    weights: Any = None,
    null: PyTree = None,
) -> Fit:
    """For any other likelihood.

    Args:
        log_likelihood: `log_likelihood(value, row)`, a scalar, written with `jax.numpy`.
        data: An array or a pytree of them, with the rows on axis 0. A data frame is a dict of its columns of numbers.
        domain: Where the values lie.
        like: One value. Only its shape is used.
        weights: How many times each row counts.
        null: The value that many of the true ones may have exactly.
    """
    with on_host():
        rows, like = any_rows(data), jax.tree.map(lambda leaf: np.zeros(leaf.shape), as_arrays("like", like))
        null = null_in(domain, like, null)
        sample = Sample(None, rows, row_weights(weights, length(rows)), null, labels_of(data))
        return _result(fitting.of_any(log_likelihood, rows, sample.weights, domain, like), sample)
