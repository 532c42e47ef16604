"""scikit-learn estimators. They need the `cli` extra."""

from typing import Any, Self

import jax
import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from pdajax._particles import predict_with
from pdajax._solve import solve
from pdajax._solvers.mfld import MFLD
from pdajax._tabular.encoding import Targets, encode, fit_columns, refuse_doubtful_text
from pdajax._tabular.model import NUM_STEPS, Model
from pdajax._tabular.search import with_lambdas

__all__ = ["MeanFieldClassifier", "MeanFieldRegressor"]


class _MeanField(BaseEstimator):
    def __init__(
        self,
        *,
        solver: Any = None,
        num_steps: int = NUM_STEPS,
        num_particles: int = Model.num_particles,
        lambda1: float | None = None,
        lambda2: float | None = None,
        scale: float = Model.scale,
        random_state: Any = None,
    ) -> None:
        """
        Args:
            solver: Any solver of `pdajax.solve`. `None` is `MFLD()`.
            num_steps: Outer steps. The default suits `MFLD()`; `PDA()` takes shorter steps, and needs some 2,000.
            num_particles: The width of the network.
            lambda1: The weight of the regulariser. `None` is `0.2/n` for classification, with `n` the number of
                rows and at least 100. A regression starts at `2/n`, and triples it while that helps on held-out rows.
            lambda2: The weight of the negative entropy. `None` is `lambda1/50`.
            scale: The bound on a neuron's output, and so on standardised predictions and on logits.
            random_state: An integer, a NumPy `RandomState`, or `None`.
        """
        self.solver = solver
        self.num_steps = num_steps
        self.num_particles = num_particles
        self.lambda1 = lambda1
        self.lambda2 = lambda2
        self.scale = scale
        self.random_state = random_state

    def _table(self, X: Any, *, reset: bool) -> pd.DataFrame:
        """A data frame keeps its text columns. Anything else must be numbers."""
        if not isinstance(X, pd.DataFrame):
            X = pd.DataFrame(validate_data(self, X, reset=reset, dtype=float))
        else:
            X = validate_data(self, X, reset=reset, skip_check_array=True).infer_objects()
        if X.empty:
            raise ValueError(f"X has no rows or no columns: its shape is {X.shape}.")
        return X.set_axis(getattr(self, "feature_names_in_", range(X.shape[1])), axis=1)

    def _fit(self, table: pd.DataFrame, y: np.ndarray, targets: Targets) -> Self:
        check_consistent_length(table, y)
        refuse_doubtful_text(table)
        self._columns, self._targets = fit_columns(table), targets
        model = Model(scale=self.scale, num_particles=self.num_particles, lambda1=self.lambda1, lambda2=self.lambda2)
        seed = check_random_state(self.random_state).randint(2**31 - 1)
        for_start, for_run, for_search = jax.random.split(jax.random.key(seed), 3)
        x, y, solver = encode(self._columns, table), targets.encode(y), MFLD() if self.solver is None else self.solver
        model = with_lambdas(model, x, y, targets, solver, self.num_steps, for_search)
        self.lambda1_, self.lambda2_ = model.lambda1, model.lambda2
        problem, particles = model.start(x, y, targets, for_start)
        self.solution_ = jax.block_until_ready(solve(problem, solver, particles, num_steps=self.num_steps, key=for_run))
        return self

    def _outputs(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "solution_")
        x = encode(self._columns, self._table(X, reset=False))
        with jax.enable_x64(True):  # so that a row's prediction doesn't depend on the rows beside it
            particles = jax.tree.map(lambda leaf: np.asarray(leaf, float), self.solution_.particles)
            return self._targets.decode(predict_with(self.solution_._neuron, particles, x))


class MeanFieldRegressor(RegressorMixin, _MeanField):
    """A mean-field network of `neurons.Bounded` with the squared loss. It scales features and targets itself.

    Attributes:
        solution_: The `pdajax.Solution`, on the scaled data.
        lambda1_: The λ₁ that was used.
        lambda2_: The λ₂ that was used.
    """

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to an array or a data frame, whose text columns are one-hot encoded."""
        y = validate_data(self, y=y, y_numeric=True).astype(float)
        return self._fit(self._table(X, reset=True), y, Targets.of_regression(y))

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

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to an array or a data frame, whose text columns are one-hot encoded. Labels may be of any type."""
        y = validate_data(self, y=y)
        check_classification_targets(y)
        self.classes_, indices = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("A classifier needs at least 2 classes, but y has only one class.")
        return self._fit(self._table(X, reset=True), indices, Targets(num_classes=len(self.classes_)))

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each class, in the order of `classes_`."""
        return self._outputs(X)

    def predict(self, X: Any) -> np.ndarray:
        """The most probable labels."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]
