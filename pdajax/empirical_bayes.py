"""Empirical Bayes: the most likely prior behind many noisy estimates, of any shape, and each one's posterior.

Every function takes lists, arrays or pandas columns, matches rows by position, and works in float64. `weights` say how
many times each row counts.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from pdajax._base.checks import as_arrays, as_scalar, check_finite, check_rows
from pdajax._base.tables import columns_of, table
from pdajax._base.trees import PyTree, length, row_size, take
from pdajax._driver.proof import MOST_BOXES, proved_run
from pdajax._exchange.choice import on_host
from pdajax._priors import figure, fitting
from pdajax._priors.columns import row_weights
from pdajax._priors.families import Binomial, Family, Normal, Poisson
from pdajax._priors.posterior import Posterior

__all__ = ["Fit", "Posterior", "binomial", "fit", "normal", "poisson"]


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Fit:
    """A prior of a few atoms. A pickle keeps the rows, for their posteriors, but no function of yours.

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
    _family: Family | None
    _rows: PyTree
    _total: float

    def __repr__(self) -> str:
        title = (
            f"Prior: log-likelihood {self.log_likelihood:.6f}, within {self.gap:.1e} of the highest"
            + " (proved)" * self.proved
        )
        return table(title, columns_of(self.atoms, "atom"), ("weight", self.weights))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"problem": None, "solution": None, "_fitted": None}

    def posterior(self, *columns: Any, **named: Any) -> Posterior:
        """That of the fitted rows; or of new ones, given as they were to the fit, without weights."""
        if self._family is None and self.problem is None:
            raise ValueError("This needs your log_likelihood, which a pickle doesn't keep: fit again.")
        rows = (self._family.rows if self._family else _any_rows)(*columns, **named) if columns or named else self._rows
        if (found := _row_shapes(rows)) != (fitted := _row_shapes(self._rows)):
            raise ValueError(f"A new row must be shaped as a fitted one, {fitted}; got {found}.")
        return Posterior((self._family or self.problem).log_likelihood, rows, self.atoms, self.weights)

    def prove(self, gap: float | None = None, max_boxes: int = MOST_BOXES) -> "Fit":
        """The fit with a proved `gap`. Any better atom that turns up joins it.

        The default asks for 1e-6 for each row, or 1e-4 if an atom is a vector. See `pdajax.prove` for what it costs.
        """
        if self._fitted is None:
            raise ValueError("This needs the problem, which a pickle doesn't keep: fit again.")
        with on_host():
            usual = 1e-6 if row_size(self.atoms) == 1 else 1e-4
            each = usual if gap is None else float(as_scalar("gap", gap, np.float64)) / self._total
            run, bound = proved_run(self.problem, self._fitted.run, each, max_boxes, self._fitted.improved)
            return _result(self._fitted._replace(run=run), self._family, self._rows, self._total, bound)

    def plot(self, ax: Any = None) -> Any:
        """The prior, and each row's own estimate against its posterior mean, on two axes. It needs matplotlib."""
        rows = take(self._rows, slice(None, None, -(-length(self._rows) // figure.MOST_DOTS)))
        if self._family is None:
            return figure.draw(self.atoms, self.weights, None, self.problem and self.posterior(rows).mean, ax)
        means = Posterior(self._family.log_likelihood, rows, self.atoms, self.weights).mean
        return figure.draw(self.atoms, self.weights, self._family.peaks(rows).centres, means, ax)


def _any_rows(data: PyTree) -> PyTree:
    rows = as_arrays("data", data)
    check_rows(data=rows)
    check_finite(data=rows)
    return jax.tree.map(lambda leaf: np.array(leaf, float if leaf.dtype.kind == "f" else None), rows)


def _row_shapes(rows: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.shape[1:], rows[0] if isinstance(rows, tuple) else rows)


def _result(
    fitted: fitting.Fitted, family: Family | None, rows: PyTree, total: float, proved: float | None = None
) -> Fit:
    """With a `proved` bound on the energy, or else the run's own."""
    solution = fitted.solution()
    energy = fitted.energy()
    atoms, weights, _ = fitted.run.held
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
        _family=family,
        _rows=rows,
        _total=total,
    )


def _of_family(family: Family, columns: tuple[Any, ...], weights: Any) -> Fit:
    rows = tuple(map(np.array, family.rows(*columns)))
    weights = row_weights(weights, length(rows))
    with on_host():
        return _result(fitting.of_family(family, rows, weights), family, rows, float(weights.sum()))


def normal(estimates: Any, standard_errors: Any, weights: Any = None) -> Fit:
    """Each estimate is its true value plus normal noise.

    Args:
        estimates: A number for each row, or a vector.
        standard_errors: Shaped as the estimates, or one for all. Vectors may have a covariance matrix for each row.
        weights: How many times each row counts.
    """
    return _of_family(Normal(), (estimates, standard_errors), weights)


def poisson(counts: Any, exposures: Any = None, weights: Any = None) -> Fit:
    """Each count is Poisson, with the mean `exposure × rate`. The prior is that of the rates."""
    return _of_family(Poisson(), (counts, exposures), weights)


def binomial(successes: Any, trials: Any, weights: Any = None) -> Fit:
    """The prior is that of the chance of success."""
    return _of_family(Binomial(), (successes, trials), weights)


def fit(
    log_likelihood: Callable[[PyTree, PyTree], Any],
    data: PyTree,
    *,
    domain: PyTree = None,
    like: PyTree = 0.0,
    weights: Any = None,
) -> Fit:
    """For any other likelihood.

    Args:
        log_likelihood: `log_likelihood(value, row)`, a scalar, written with `jax.numpy`.
        data: An array or a pytree of them, with the rows on axis 0.
        domain: Where the values lie.
        like: One value. Only its shape is used.
        weights: How many times each row counts.
    """
    with on_host():
        rows = _any_rows(data)
        weights = row_weights(weights, length(rows))
        like = jax.tree.map(lambda leaf: np.zeros(leaf.shape), as_arrays("like", like))
        return _result(fitting.of_any(log_likelihood, rows, weights, domain, like), None, rows, float(weights.sum()))
