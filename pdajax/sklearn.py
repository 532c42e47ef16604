"""scikit-learn estimators. They need the `sklearn` extra."""

import warnings
from collections.abc import Hashable
from typing import Any, Self

import jax
import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, validate_data

from pdajax._driver.solve import solve
from pdajax._solvers.augmented import AugmentedPDA
from pdajax._tabular.cells import Source, kind_of, numbers, parse
from pdajax._tabular.columns import fit_columns
from pdajax._tabular.encoding import Targets, describe_unfamiliar, encode, kinds_of
from pdajax._tabular.host import outputs_on_host
from pdajax._tabular.model import NUM_STEPS, TOLERANCE, Model
from pdajax._tabular.search import search_lambdas

__all__ = ["MeanFieldClassifier", "MeanFieldRegressor"]

_FRAME = Source(to_mend_numbers="Correct such cells, or make them NaN.", to_declare_text="give it the dtype 'category'")


def _warn(notes: list[str]) -> None:
    for note in notes:
        warnings.warn(note, UserWarning, stacklevel=4)  # at the caller of `fit` or `predict`


def _refuse_containers(name: Hashable, cells: pd.Series) -> None:
    for row, cell in cells.items() if cells.dtype == object else ():
        if not isinstance(cell, Hashable):
            raise TypeError(
                f"Column {name!r}, row {row} holds a {type(cell).__name__}, but each cell of the X argument must be "
                "a string, a number or a date."
            )


def _refuse_targets(y: Any, bad: np.ndarray, fault: str) -> None:
    """Name the first bad row, as pandas does if `y` has an index."""
    if bad.ndim and bad.any():
        position = np.argwhere(bad)[0, 0]
        row = y.index[position] if isinstance(y, pd.Series | pd.DataFrame) else position
        raise ValueError(f"y, row {row}: the target is {fault} ({bad.sum()} such row(s) in all).")


def _counted_rows(table: pd.DataFrame, y: np.ndarray, sample_weight: Any) -> tuple[pd.DataFrame, np.ndarray, Any]:
    """The rows and their weights, if any. A row of weight 0 is left out, as if it had never been given."""
    check_consistent_length(table, y)
    if sample_weight is None:
        return table, y, None
    weights = check_array(
        sample_weight, ensure_2d=False, dtype=float, ensure_non_negative=True, input_name="sample_weight"
    )
    if weights.shape != y.shape:
        raise ValueError(
            f"sample_weight must have one number for each of {len(y)} rows, but has shape {weights.shape}."
        )
    if not (counts := weights > 0).any():
        raise ValueError("sample_weight is zero for every row, so there is nothing to learn from.")
    return table[counts], y[counts], weights[counts]


class _MeanField(BaseEstimator):
    tolerance: float | None = TOLERANCE  # for a pickle of the first release, which had none

    def __init__(
        self,
        *,
        solver: Any = None,
        num_steps: int = NUM_STEPS,
        tolerance: float | None = TOLERANCE,
        num_particles: int = Model.num_particles,
        lambda1: float | None = None,
        lambda2: float | None = None,
        scale: float = Model.scale,
        random_state: Any = None,
    ) -> None:
        """
        Args:
            solver: Any solver of `pdajax.solve`. `None` is `AugmentedPDA()`.
            num_steps: The most outer steps. `PDA()` takes shorter steps than the others, and needs some 2,000.
            tolerance: Stop once going on would lower the objective by less than this share. `None` takes every step.
            num_particles: The width of the network.
            lambda1: The weight of the regulariser. `None` is `0.2/n` for classification, with `n` the number of
                rows, or the sum of their weights, and at least 100. A regression starts at `2/n`, and multiplies
                or divides it by 3 while that helps on held-out rows.
            lambda2: The weight of the negative entropy. `None` is `lambda1/50`.
            scale: The bound on a neuron's output, and so on standardised predictions and on logits. With `K`
                classes, more than two, the default solver multiplies it by `√K`.
            random_state: An integer, a NumPy `RandomState`, or `None`.
        """
        self.solver = solver
        self.num_steps = num_steps
        self.tolerance = tolerance
        self.num_particles = num_particles
        self.lambda1 = lambda1
        self.lambda2 = lambda2
        self.scale = scale
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _table(self, X: Any, *, reset: bool) -> pd.DataFrame:
        """The cells as they were given, under the column names that `fit` saw."""
        if isinstance(X, pd.DataFrame):
            X = validate_data(self, X, reset=reset, skip_check_array=True)
        else:
            X = pd.DataFrame(validate_data(self, X, reset=reset, dtype=None, ensure_all_finite=False))
        if X.empty:
            raise ValueError(f"X has no rows or no columns: its shape is {X.shape}.")
        return X.infer_objects().set_axis(getattr(self, "feature_names_in_", range(X.shape[1])), axis=1)

    def _target(self, y: Any) -> np.ndarray:
        _refuse_targets(y, np.asarray(pd.isna(np.asarray(y, dtype=object))), "missing (None or NaN)")
        return validate_data(self, y=y)

    def _fit(self, table: pd.DataFrame, y: np.ndarray, weights: Any, targets: Targets) -> Self:
        for name, cells in table.items():
            _refuse_containers(name, cells)
        kinds = {name: kind_of(cells) for name, cells in table.items()}
        table = parse(table, kinds, _FRAME, may_declare=True)
        (self._columns, notes), self._targets = fit_columns(table, kinds, _FRAME, weights=weights), targets
        _warn(notes)
        # The classes share the neurons, so each logit needs more room. Other solvers slow down as that grows.
        scale = self.scale * (targets.num_outputs or 1) ** 0.5 if self.solver is None else self.scale
        model = Model(scale=scale, num_particles=self.num_particles, lambda1=self.lambda1, lambda2=self.lambda2)
        seed = check_random_state(self.random_state).randint(2**31 - 1)
        for_start, for_run, for_search = jax.random.split(jax.random.key(seed), 3)
        x, y = encode(self._columns, table), targets.encode(y)
        solver = AugmentedPDA() if self.solver is None else self.solver
        model, warm, _ = search_lambdas(
            model, x, y, targets, solver, self.num_steps, for_search, weights, self.tolerance
        )
        self.lambda1_, self.lambda2_ = model.lambda1, model.lambda2
        problem, drawn = model.start(x, y, targets, for_start, weights)
        particles = drawn if warm is None else warm
        solution = solve(problem, solver, particles, num_steps=self.num_steps, tolerance=self.tolerance, key=for_run)
        self.solution_ = jax.block_until_ready(solution)
        return self

    def _outputs(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "solution_")
        table = parse(self._table(X, reset=False), kinds_of(self._columns), _FRAME, may_declare=False)
        _warn(describe_unfamiliar(self._columns, table))
        return self._targets.decode(outputs_on_host(self.solution_, encode(self._columns, table)))


class MeanFieldRegressor(RegressorMixin, _MeanField):
    """A mean-field network of `neurons.Bounded` with the squared loss. It scales features and targets itself.

    Attributes:
        solution_: The `pdajax.Solution`, on the scaled data.
        lambda1_: The λ₁ that was used.
        lambda2_: The λ₂ that was used.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to an array or a data frame of numbers, dates and text, which may have gaps.

        A row whose `sample_weight` is 2 counts as two rows.
        """
        values = numbers(pd.Series(self._target(y))).astype(float)
        _refuse_targets(y, ~np.isfinite(values), "not a finite number")
        table, values, weights = _counted_rows(self._table(X, reset=True), values, sample_weight)
        return self._fit(table, values, weights, Targets.of_regression(values, weights))

    def predict(self, X: Any) -> np.ndarray:
        """Predictions, in the units of `y`."""
        return self._outputs(X)


class MeanFieldClassifier(ClassifierMixin, _MeanField):
    """A mean-field network of `neurons.Bounded` with the logistic or softmax loss. It scales features itself.

    Attributes:
        classes_: The labels, sorted.
        solution_: The `pdajax.Solution`, on the scaled data.
        lambda1_: The λ₁ that was used.
        lambda2_: The λ₂ that was used.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to an array or a data frame of numbers, dates and text, which may have gaps.

        Labels may be of any type. A row whose `sample_weight` is 2 counts as two rows.
        """
        y = self._target(y)
        check_classification_targets(y)
        table, y, weights = _counted_rows(self._table(X, reset=True), y, sample_weight)
        self.classes_, indices = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("A classifier needs at least 2 classes, but y has only one class.")
        return self._fit(table, indices, weights, Targets(num_classes=len(self.classes_)))

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each class, in the order of `classes_`."""
        return self._outputs(X)

    def predict(self, X: Any) -> np.ndarray:
        """The most probable labels."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]
