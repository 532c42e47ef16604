"""The estimators on raw data against scikit-learn's MLP on standardised data, over five splits."""

import warnings

import numpy as np
from sklearn import datasets
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import ShuffleSplit, cross_validate
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.measure import header, row
from pdajax.sklearn import MeanFieldClassifier, MeanFieldRegressor


def main(quick: bool) -> None:
    warnings.simplefilter("ignore", ConvergenceWarning)
    classifiers = MeanFieldClassifier(random_state=0), MLPClassifier(max_iter=1000, random_state=0)
    scaled = TransformedTargetRegressor(MLPRegressor(max_iter=1000, random_state=0), transformer=StandardScaler())
    regressors = MeanFieldRegressor(random_state=0), scaled
    cases = {
        "circles": (datasets.make_circles(400, noise=0.1, factor=0.5, random_state=0), classifiers),
        "breast cancer": (datasets.load_breast_cancer(return_X_y=True), classifiers),
        "digits": (datasets.load_digits(return_X_y=True), classifiers),
        "diabetes": (datasets.load_diabetes(return_X_y=True, scaled=False), regressors),
        "Friedman": (datasets.make_friedman1(600, noise=0.5, random_state=0), regressors),
    }
    header("data", "score", "MLP's score", "first fit, s", "later fits, s", "MLP's fit, s")
    splits = ShuffleSplit(2 if quick else 5, test_size=0.25, random_state=0)
    for name, (data, (ours, mlp)) in list(cases.items())[: 1 if quick else None]:
        a, b = (cross_validate(model, *data, cv=splits) for model in (ours, make_pipeline(StandardScaler(), mlp)))
        row(
            name,
            a["test_score"].mean(),
            b["test_score"].mean(),
            a["fit_time"][0],
            np.median(a["fit_time"][1:]),
            np.median(b["fit_time"]),
        )
