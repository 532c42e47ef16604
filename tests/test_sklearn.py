"""The estimators."""

import datetime
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_diabetes, load_iris
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pdajax
from pdajax.sklearn import MeanFieldClassifier, MeanFieldRegressor
from support import compilations


@pytest.mark.heavy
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


# The rest share one shape, so one compilation: 40 rows, and 4 inputs once they are encoded.
RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame({"size": RANDOM.permutation(40), "grade": pd.Categorical(RANDOM.integers(1, 4, 40))})
Y = FRAME["size"] / 10 + FRAME.grade.astype(int)
DAYS = pd.Series(pd.to_datetime(FRAME["size"], unit="D"))


def fit(x=FRAME, y=Y, **options):
    return MeanFieldRegressor(num_steps=20, num_particles=16, lambda1=0.01, random_state=0).fit(x, y, **options)


@pytest.mark.parametrize(
    "size",
    [
        FRAME["size"].map(Decimal),
        FRAME["size"].astype(str),
        DAYS,
        DAYS.dt.date,
        DAYS.dt.to_period("D"),
        DAYS - DAYS.min(),
    ],
    ids=["Decimal", "strings", "datetime", "date", "Period", "duration"],
)
def test_numbers_in_any_dress_are_numbers(size):
    x = FRAME.assign(size=size)
    np.testing.assert_array_equal(fit(x).predict(x), fit().predict(FRAME))


def test_a_fit_stops_at_its_tolerance():
    model = fit().set_params(num_steps=300)
    assert model.fit(FRAME, Y).solution_.state.step < 300
    assert model.set_params(tolerance=1e-9).fit(FRAME, Y).solution_.state.step == 300


def test_predict_takes_the_same_values_in_other_types():
    model, expected = fit(), fit().predict(FRAME)
    np.testing.assert_array_equal(model.predict(FRAME.astype(float)), expected)
    with pytest.warns(UserWarning, match="feature names"):
        np.testing.assert_array_equal(model.predict(FRAME.to_numpy()), expected)


@pytest.mark.parametrize(
    "size", [DAYS, [datetime.date(2020, 1, 1)] * 40, ["big"] * 40], ids=["datetime", "date", "word"]
)
def test_predict_names_a_column_that_is_no_longer_numbers(size):
    with pytest.raises(ValueError, match=r"Column 'size', row 0: .* is not a finite number"):
        fit().predict(FRAME.assign(size=size))


def test_what_training_never_met_has_no_effect_and_warns():
    model = fit(FRAME.assign(grade=FRAME.grade.cat.add_categories(4)))
    with pytest.warns(UserWarning) as caught:
        found = model.predict(pd.DataFrame({"size": [np.nan], "grade": [4]}))
    assert [
        "'size', row 0: a missing" in str(w.message) or "'grade', row 0: '4'" in str(w.message) for w in caught
    ] == [True] * 2
    np.testing.assert_allclose(found, Y.mean() + Y.std(ddof=0) * model.solution_.predict(np.zeros((1, 4))), rtol=1e-5)


def test_a_gap_is_learnt_from_and_ids_are_left_out():
    is_gap = FRAME.grade == 1
    x = pd.DataFrame({"a": FRAME["size"].mask(is_gap), "b": ["x", None] * 20, "name": [f"n{i}" for i in range(40)]})
    with pytest.warns(UserWarning, match="Left out column 'name'"):
        assert fit(x, is_gap * 1.0).score(x, is_gap) > 0.9


def test_one_try_names_every_doubtful_column():
    with pytest.raises(ValueError, match=r"Column 'a', row 1: 'tbd'.*Column 'b', row 2: 'inf'"):
        fit(pd.DataFrame({"a": [1.5, "tbd", 3], "b": [1, 2, np.inf]}), [1, 2, 3])


@pytest.mark.parametrize("kind", [MeanFieldRegressor, MeanFieldClassifier])
@pytest.mark.parametrize("y", [[1, 2, 1, 2, None], np.array([1, 2, 1, 2, np.nan]), pd.Series([*"1212", None])])
def test_a_missing_target_is_named(kind, y):
    with pytest.raises(ValueError, match="row 4"):
        kind().fit(FRAME[:5], y)


@pytest.mark.parametrize(("kind", "y"), [(MeanFieldRegressor, Y), (MeanFieldClassifier, Y > 4)])
def test_whole_weights_equal_repeated_rows(kind, y):
    """Gradient descent has no noise, and starts from the same particles, so only rounding tells the fits apart."""
    weights, solver = np.arange(40) % 5 * 2, pdajax.GradientDescent(step_size=0.01)
    model = kind(solver=solver, num_steps=20, num_particles=16, random_state=0)
    model.set_params(lambda1=0.01 if kind is MeanFieldRegressor else None)  # its search would hold out other rows
    outputs = "predict" if kind is MeanFieldRegressor else "predict_proba"
    rows = FRAME.index.repeat(weights)
    repeated, lambda1 = getattr(model.fit(FRAME.loc[rows], y[rows]), outputs)(FRAME), model.lambda1_
    np.testing.assert_allclose(getattr(model.fit(FRAME, y, weights), outputs)(FRAME), repeated, rtol=1e-4)
    assert model.lambda1_ == lambda1 and (kind is MeanFieldRegressor or lambda1 == 0.2 / 160)


@pytest.mark.parametrize(
    ("weights", "message"), [(-Y, "Negative"), (0 * Y, "zero"), (Y[1:], "40 rows"), (Y * np.nan, "NaN")], ids=range(4)
)
def test_bad_weights_are_named(weights, message):
    with pytest.raises(ValueError, match=f"{message}.*sample_weight|sample_weight.*{message}"):
        fit(sample_weight=weights)
