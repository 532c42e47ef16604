"""scikit-learn estimators. They need the `sklearn` extra."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, validate_data

from pdajax._base.limits import check_shape
from pdajax._base.status import ConvergenceWarning, Status, explain
from pdajax._driver.advice import advice_for
from pdajax._driver.solve import solve_briefly
from pdajax._objectives.statement import Offers
from pdajax._solvers.augmented import AugmentedPDA
from pdajax._tabular.cells import Advice, Source, judge, parse
from pdajax._tabular.columns import fit_columns
from pdajax._tabular.encoding import Targets, describe_unfamiliar, encode, encoded_blocks, readings_of
from pdajax._tabular.frames import as_pandas, holds_containers, in_numpy_floats
from pdajax._tabular.frequency import MIN_FREQUENCY
from pdajax._tabular.host import outputs_on_host
from pdajax._tabular.model import NUM_STEPS, TOLERANCE, Model
from pdajax._tabular.nested import settings_of, with_setting
from pdajax._tabular.numbers import quantities
from pdajax._tabular.pickles import with_dates_as_counts, without_rows
from pdajax._tabular.search import search_lambdas

__all__ = ["MeanFieldClassifier", "MeanFieldRegressor"]

_ADVICE = Advice(
    to_mend="Correct such cells, or make them NaN.",
    to_declare_text="give it the dtype 'category'",
    to_name_decimal="Make the column numbers first, as pandas.read_csv does with its decimal and thousands.",
    to_name_date_order="Make the column dates first, as pandas.to_datetime does with its dayfirst or format.",
)


def _warn(notes: list[str]) -> None:
    for note in notes:
        warnings.warn(note, UserWarning, stacklevel=4)  # at the caller of `fit` or `predict`


def _refuse_targets(y: Any, bad: np.ndarray, fault: str) -> None:
    """Name the first bad row, as pandas does if `y` has an index."""
    if bad.ndim and bad.any():
        position = np.argwhere(bad)[0, 0]
        row = y.index[position] if isinstance(y, pd.Series | pd.DataFrame) else position
        raise ValueError(f"y, row {row}: the target is {fault} ({bad.sum()} such row(s) in all).")


def _present(y: Any) -> Any:
    y = in_numpy_floats(y)
    _refuse_targets(y, np.asarray(pd.isna(np.asarray(y, dtype=object))), "missing (None or NaN)")
    return y


def _quantities(given: Any, y: np.ndarray) -> np.ndarray:
    """A vector, or a matrix if there are several targets."""
    values, units = quantities(pd.Series(y.ravel()), ".")
    values = np.where(units == "", values, np.nan).reshape(len(y), -1)
    _refuse_targets(given, ~np.isfinite(values), "not a finite number")
    return values.astype(float) if values.shape[1] > 1 else values[:, 0].astype(float)


def _counted_rows(table: pd.DataFrame, y: np.ndarray, sample_weight: Any) -> tuple[pd.DataFrame, np.ndarray, Any]:
    """The rows and their weights, if any. A row of weight 0 is left out, as if it had never been given."""
    check_consistent_length(table, y)
    if sample_weight is None:
        return table, y, None
    weights = check_array(
        in_numpy_floats(sample_weight),
        ensure_2d=False,
        dtype=float,
        ensure_non_negative=True,
        input_name="sample_weight",
    )
    if weights.shape != (len(y),):
        raise ValueError(
            f"sample_weight must have one number for each of {len(y)} rows, but has shape {weights.shape}."
        )
    if not (counts := weights > 0).any():
        raise ValueError("sample_weight is zero for every row, so there is nothing to learn from.")
    return table[counts], y[counts], weights[counts]


class _MeanField(BaseEstimator):
    # For the pickles of earlier releases, which lack these.
    tolerance: float | None = TOLERANCE
    min_frequency: int = MIN_FREQUENCY
    _decimal: str | None = None
    _knows_dates = False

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
        min_frequency: int = MIN_FREQUENCY,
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
                targets, or `K` classes and more than two, it is multiplied by `√K`.
            min_frequency: The rows that a level of a text column needs for an input of its own. Rarer levels share
                one, and their names are not kept.
            random_state: An integer, a NumPy `RandomState`, or `None`.
        """
        self.solver = solver
        self.num_steps = num_steps
        self.tolerance = tolerance
        self.num_particles = num_particles
        self.lambda1 = lambda1
        self.lambda2 = lambda2
        self.scale = scale
        self.min_frequency = min_frequency
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        return state | {"solution_": without_rows(self.solution_)} if "solution_" in state else state

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The settings; and if `deep`, the solver's too, under names such as `solver__rank`."""
        return super().get_params(deep) | (settings_of("solver", self.solver) if deep else {})

    def set_params(self, **params: Any) -> Self:
        """Change settings. One such as `solver__rank` changes a copy of the solver, or of the default one."""
        solver = params.get("solver", self.solver)
        if not hasattr(solver, "set_params"):
            for name in sorted(name for name in params if name.startswith("solver__")):
                solver = params["solver"] = with_setting(
                    solver or AugmentedPDA(), name.partition("__")[2], params.pop(name)
                )
        return super().set_params(**params)

    @contextlib.contextmanager
    def _unchanged_on_failure(self) -> Iterator[None]:
        """Or a failed `fit` would pair its columns with the network of the one before."""
        before = dict(vars(self))
        try:
            yield
        except BaseException:
            self.__dict__ = before
            raise

    def _table(self, X: Any, *, reset: bool) -> pd.DataFrame:
        """The cells as they were given, under the column names that `fit` saw."""
        if reset and len(getattr(X, "shape", ())) == 2:
            check_shape("X", *X.shape)
        if isinstance(X := as_pandas(X), pd.DataFrame):
            X = validate_data(self, X, reset=reset, skip_check_array=True)
        else:
            X = pd.DataFrame(validate_data(self, X, reset=reset, dtype=None, ensure_all_finite=False))
        if X.empty:
            raise ValueError(f"X has no rows or no columns: its shape is {X.shape}.")
        return X.infer_objects().set_axis(getattr(self, "feature_names_in_", range(X.shape[1])), axis=1)

    def _fit(self, table: pd.DataFrame, y: np.ndarray, weights: Any, targets: Targets) -> Self:
        if not isinstance(self.min_frequency, int | np.integer) or self.min_frequency < 1:
            raise ValueError(f"min_frequency must be a whole number of rows, 1 or more; got {self.min_frequency!r}.")
        nested = [name for name, cells in table.items() if holds_containers(cells)]
        _warn([f"Left out column {name!r}: it holds lists or the like, not single values." for name in nested])
        source = Source(advice=_ADVICE, points_are_usual=True)
        readings = {name: judge(cells, source) for name, cells in table.items() if name not in nested}
        source = source.with_decimal(table, readings)
        table = parse(table, readings, source, training=True)
        self._columns, notes = fit_columns(table, readings, y, source, self.min_frequency, weights)
        self._targets, self._decimal, self._knows_dates = targets, source.decimal, True
        _warn(notes)
        self.solution_ = self._solved(encode(self._columns, table), targets.encode(y), weights)
        if int(self.solution_.status) == Status.DIVERGED:
            steps = int(getattr(self.solution_.state, "step", 0))
            raise ValueError(explain(Status.DIVERGED, steps, advice_for(self.solver, Offers())))
        return self

    def _solved(self, x: np.ndarray, y: np.ndarray, weights: Any) -> Any:
        model = Model(scale=self.scale, num_particles=self.num_particles, lambda1=self.lambda1, lambda2=self.lambda2)
        seed = check_random_state(self.random_state).randint(2**31 - 1)
        for_start, for_run, for_search = jax.random.split(jax.random.key(seed), 3)
        solver, steps, tolerance = self.solver or AugmentedPDA(), self.num_steps, self.tolerance
        model, warm, _ = search_lambdas(model, x, y, self._targets, solver, steps, for_search, weights, tolerance)
        self.lambda1_, self.lambda2_ = model.lambda1, model.lambda2
        problem, drawn = model.start(x, y, self._targets, for_start, weights)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "DIVERGED", ConvergenceWarning)  # `fit` raises instead
            start = drawn if warm is None else warm
            solution = solve_briefly(problem, solver, start, num_steps=steps, tolerance=tolerance, key=for_run)
        return jax.block_until_ready(solution)

    def _outputs(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "solution_")
        if int(self.solution_.status) == Status.DIVERGED:  # which release 0.1 let through
            raise ValueError("This fit ended as DIVERGED, so its predictions would mean nothing: fit it again.")
        table, readings = self._table(X, reset=False), readings_of(self._columns)
        if not (self._knows_dates or isinstance(X, pd.DataFrame | np.ndarray)):
            table = with_dates_as_counts(table, self._columns)
        source = Source(advice=_ADVICE, decimal=self._decimal, points_are_usual=True)
        parsed = parse(table, readings, source.with_decimal(table, readings), training=False)
        _warn(describe_unfamiliar(self._columns, parsed))
        outputs = [outputs_on_host(self.solution_, x) for x in encoded_blocks(self._columns, parsed)]
        return self._targets.decode(np.concatenate(outputs))


class MeanFieldRegressor(RegressorMixin, _MeanField):
    """A mean-field network of `neurons.Bounded` with the squared loss. It scales features and targets itself.

    Attributes:
        solution_: The `pdajax.Solution`, on the scaled data.
        lambda1_: The λ₁ that was used.
        lambda2_: The λ₂ that was used.
    """

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to an array or a data frame of numbers, dates and text, which may have gaps.

        `y` may have a column for each of several targets. A row whose `sample_weight` is 2 counts as two rows.

        Raises:
            ValueError: The input is bad, or training diverged. The estimator is then as it was.
        """
        with self._unchanged_on_failure():
            values = _quantities(y, validate_data(self, y=_present(y), multi_output=True))
            table, values, weights = _counted_rows(self._table(X, reset=True), values, sample_weight)
            return self._fit(table, values, weights, Targets.of_regression(values, weights))

    def predict(self, X: Any) -> np.ndarray:
        """Predictions, in the units of `y`: a vector, or a column for each of several targets."""
        return self._outputs(X)


class MeanFieldClassifier(ClassifierMixin, _MeanField):
    """A mean-field network of `neurons.Bounded` with the logistic or softmax loss. It scales features itself.

    Attributes:
        classes_: The labels, sorted.
        solution_: The `pdajax.Solution`, on the scaled data.
        lambda1_: The λ₁ that was used.
        lambda2_: The λ₂ that was used.
    """

    class_weight: Any = None  # for the pickles of release 0.1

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
        min_frequency: int = MIN_FREQUENCY,
        random_state: Any = None,
        class_weight: Any = None,
    ) -> None:
        """The settings are the regressor's, and one more.

        Args:
            class_weight: A dict from labels to weights, which multiply `sample_weight`; or `"balanced"`, under
                which each class has the same total weight.
        """
        super().__init__(
            solver=solver,
            num_steps=num_steps,
            tolerance=tolerance,
            num_particles=num_particles,
            lambda1=lambda1,
            lambda2=lambda2,
            scale=scale,
            min_frequency=min_frequency,
            random_state=random_state,
        )
        self.class_weight = class_weight

    def _with_class_weights(self, y: np.ndarray, indices: np.ndarray, weights: Any) -> Any:
        if self.class_weight is None:
            return weights
        weights = np.ones(len(y)) if weights is None else weights
        if self.class_weight == "balanced":
            totals = np.bincount(indices, weights)
            return weights * (totals.mean() / totals)[indices]
        factors = compute_class_weight(self.class_weight, classes=self.classes_, y=y)
        if not (np.isfinite(factors).all() and factors.min() >= 0 and factors.any()):
            raise ValueError(f"class_weight must be finite, zero or more, and not all zero; got {self.class_weight}.")
        return weights * factors[indices]

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to an array or a data frame of numbers, dates and text, which may have gaps.

        Labels may be of any type. A row whose `sample_weight` is 2 counts as two rows.

        Raises:
            ValueError: The input is bad, or training diverged. The estimator is then as it was.
        """
        with self._unchanged_on_failure():
            y = validate_data(self, y=_present(y))
            check_classification_targets(y)
            table, y, weights = _counted_rows(self._table(X, reset=True), y, sample_weight)
            self.classes_, indices = np.unique(y, return_inverse=True)
            if len(self.classes_) < 2:
                raise ValueError("A classifier needs at least 2 classes, but y has only one class.")
            table, indices, weights = _counted_rows(table, indices, self._with_class_weights(y, indices, weights))
            return self._fit(table, indices, weights, Targets.of_classes(len(self.classes_), len(indices)))

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each class, in the order of `classes_`."""
        return self._outputs(X)

    def predict(self, X: Any) -> np.ndarray:
        """The most probable labels."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]
