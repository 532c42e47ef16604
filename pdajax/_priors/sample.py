"""The rows of a fit, with what the user said of them."""

from typing import Any, NamedTuple, Self

import jax
import numpy as np
from scipy.special import logsumexp

from pdajax._base.trees import PyTree, length, take
from pdajax._exchange.choice import on_host
from pdajax._geometry.space import Space, prepare_domain
from pdajax._priors.binning import FEW_ROWS, binned, distinct
from pdajax._priors.columns import any_rows, labels_of, row_weights, shaped_as
from pdajax._priors.families import Family, Normal, Student
from pdajax._priors.likelihood import Likelihood
from pdajax._priors.unimodal import Unimodal

ROWS_PER_BIN, BINS = 16, (1024, 16_384)  # so many bins lose less of the rows' variance than the rows could show


class Sample(NamedTuple):
    """
    Attributes:
        family: `None` for a user's own likelihood.
        null: As a flat vector.
        labels: A pandas index.
    """

    family: Family | None
    rows: PyTree
    weights: np.ndarray
    null: Any
    labels: Any = None
    is_unimodal: bool = False

    @property
    def mixed(self) -> Any:
        """The family that the most likely prior is a mixture of."""
        family: Any = self.family
        return Unimodal(family, self.null.item()) if self.is_unimodal else family

    def of(self, *columns: Any, **named: Any) -> Self:
        """With new rows in place of these. If all of these had one `df`, the new ones needn't give it."""
        if isinstance(self.family, Student) and len(columns) < 3 and not np.ptp(self.rows[2]):
            named = {"df": self.rows[2][0]} | named
        rows = (self.family.rows if self.family else any_rows)(*columns, **named)
        if (found := _row_shapes(rows)) != (fitted := _row_shapes(self.rows)):
            raise ValueError(f"A new row must be shaped as a fitted one, {fitted}; got {found}.")
        rows, labels = jax.tree.map(np.array, rows), labels_of((*columns, *named.values()))
        return self._replace(rows=rows, weights=np.ones(length(rows)), labels=labels)

    def summary(self) -> tuple[PyTree, np.ndarray]:
        """Some thousands of rows with their weights, that have the likelihood of all."""
        rows, weights = distinct(self.rows, self.weights)
        if self.family is None or len(weights) <= FEW_ROWS or (peaks := self.family.peaks(rows)).centres.ndim > 1:
            return rows, weights
        return binned(rows, weights, peaks, int(np.clip(len(weights) / ROWS_PER_BIN, *BINS)))[:2]


def _row_shapes(rows: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.shape[1:], rows[0] if isinstance(rows, tuple) else rows)


def null_in(domain: PyTree, like: PyTree, null: PyTree) -> np.ndarray | None:
    """Checked, and flat."""
    if null is None:
        return None
    with on_host():
        flat = shaped_as("null", null, like := take(like, None))
        space = Space(jax.device_get(prepare_domain(domain, like)[0]), like)
        if not np.isfinite(flat).all() or not np.allclose(space.project(flat), flat, rtol=1e-12, atol=0):
            raise ValueError(f"null must be a value that a row could truly have; got {null}.")
    return flat[0]


def sample_of(family: Family, columns: tuple[Any, ...], weights: Any, null: Any) -> Sample:
    rows = tuple(map(np.array, family.rows(*columns)))
    null = null_in(family.support, np.zeros(rows[0].shape[1:]), null)
    return Sample(family, rows, row_weights(weights, length(rows)), null, labels_of(columns))


def _recovered_weights(likelihood: Likelihood, rows: PyTree, total: float, log_likelihood: float) -> np.ndarray:
    """The rows' weights, from the conditions that make the atoms the most likely prior for them.

    Those are linear: at each atom `V` has one level, and no slope unless a wall holds it. Of the weights that meet
    them, these are the nearest to equal, in relative entropy.
    """
    atoms, (lower, upper) = likelihood.atoms.reshape(len(likelihood.masses), -1), likelihood.space.walls()
    logs = logsumexp(likelihood.at_atoms(rows), axis=1, b=likelihood.masses)
    if np.isclose(total * logs.mean(), log_likelihood, rtol=1e-9):
        return np.full(len(logs), total / len(logs))
    steps = np.diag(1e-4 * np.sqrt(np.diag(np.median(likelihood.laplace(rows)[1], axis=0))))
    inner = atoms[((atoms - steps.max() > lower) & (atoms + steps.max() < upper)).all(axis=1)]

    def ratios(points: np.ndarray) -> np.ndarray:
        return np.exp(likelihood.logs(np.r_[atoms, points], rows) - logs[:, None])[:, len(atoms) :]

    slopes = [(ratios(inner + step) - ratios(inner - step)) / 1e-4 for step in steps]
    conditions = np.c_[ratios(atoms) - 1, *slopes, logs - log_likelihood / total]  # each has a weighted mean of 0
    exponents = np.zeros(len(logs))
    for _ in range(200):
        shares = np.exp(exponents - logsumexp(exponents))
        roots = np.sqrt(shares)
        change = conditions @ np.linalg.lstsq(roots[:, None] * conditions, roots, rcond=1e-7)[0]
        exponents -= change / max(np.abs(change).max(), 1)
    return total * shares


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    """The fields of a fit that 0.2 pickled. It kept the rows and their total weight, but not each one's."""
    family, rows, total = (state.pop(name) for name in ("_family", "_rows", "_total"))
    weights, null = np.full(length(rows), total / length(rows)), None
    if family is not None:
        null = np.zeros(state["atoms"][0].size) if isinstance(family, Normal) else None
        likelihood = Likelihood(family.log_likelihood, family.support, state["atoms"], state["weights"], family)
        with on_host():
            weights = _recovered_weights(likelihood, rows, total, state["log_likelihood"])
    return state | {"_sample": Sample(family, rows, weights, null)}
