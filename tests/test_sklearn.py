"""The estimators."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_diabetes, load_iris
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from pdajax.sklearn import MeanFieldClassifier, MeanFieldRegressor
from support import compilations


def test_regression_on_raw_data_and_folds_compile_once():
    x, y = (array[:440] for array in load_diabetes(return_X_y=True, scaled=False))
    search = GridSearchCV(MeanFieldRegressor(random_state=0), {"lambda1": [None, 10.0]}, cv=4, refit=False).fit(x, y)
    assert search.best_params_ == {"lambda1": None}
    with compilations() as seen:
        scores = cross_val_score(make_pipeline(StandardScaler(), MeanFieldRegressor(random_state=1)), x, y, cv=4)
    assert not seen
    assert scores.mean() > cross_val_score(LinearRegression(), x, y, cv=4).mean() - 0.02


def test_data_frames_text_labels_and_pickle():
    x, y = load_iris(return_X_y=True, as_frame=True)
    x, labels = (x.assign(bed=pd.Categorical(["east", "west"] * 75), constant=1.1), y.map({0: "a", 1: "b", 2: "c"}))
    model = pickle.loads(pickle.dumps(MeanFieldClassifier(random_state=0).fit(x, labels)))
    assert model.score(x, labels) > 0.95 and model.solution_.particles["a"].shape[1] == 3
    np.testing.assert_allclose(model.predict_proba(x).sum(axis=1), 1)
    np.testing.assert_array_equal(model.predict_proba(x.assign(constant=1e9)), model.predict_proba(x))
    with pytest.raises(ValueError, match="Column 'bed', row 0: 'north'"):
        model.predict(x.assign(bed="north"))


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([1.5, "tbd", 3], "Column 'a', row 1: 'tbd' is not a number"),
        (["1.5", "2", "?"], "Column 'a', row 2: '\\?' is not a number"),
        ([1.5, None, 3], "Column 'a', row 1: the value is missing"),
        (pd.date_range("2020", periods=3), "Column 'a' holds dates"),
    ],
)
def test_a_doubtful_column_is_named(column, message):
    with pytest.raises(ValueError, match=message):
        MeanFieldRegressor().fit(pd.DataFrame({"a": column}), [1, 2, 3])
