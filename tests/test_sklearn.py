"""The estimators."""

import datetime
import pickle
from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.datasets import load_diabetes, load_iris
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.class_weight import compute_sample_weight

import pdajax
from pdajax._tabular.encoding import encode
from pdajax.sklearn import MeanFieldClassifier, MeanFieldRegressor
from support import compilations, may_end


@pytest.mark.as_users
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
    assert model.solution_._neuron.scale == pytest.approx(10 * 3**0.5)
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


def test_a_pickle_names_no_infrequent_level_however_heavy_its_row():
    x = FRAME.assign(grade=["Ann Roe 555-0101", "Bo Lind", *["a", "b"] * 19])
    with pytest.warns(UserWarning, match="'grade': pooled 2 infrequent"):
        saved = pickle.dumps(fit(x, sample_weight=[100] + [1] * 39))
    assert b"Ann Roe" not in saved and b"Bo Lind" not in saved
    with pytest.warns(UserWarning, match="counts as infrequent"):
        ann, bo, new, a = pickle.loads(saved).predict(pd.DataFrame({"size": 9, "grade": [*x.grade[:2], "new", "a"]}))
    assert ann == pytest.approx(bo) == new and abs(ann - a) > 0.01


def test_min_frequency_is_a_count_of_rows():
    x = FRAME.assign(grade=["c", *["a", "b"] * 19, "a"])
    assert fit().set_params(min_frequency=1).fit(x, Y)._columns[1]["levels"] == ["a", "b", "c"]
    for bad in 0, 0.1, None:
        with pytest.raises(ValueError, match="min_frequency must be a whole number of rows"):
            MeanFieldClassifier(min_frequency=bad).fit(x, Y > 4)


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
@may_end("NOT_CONVERGED")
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


@pytest.mark.parametrize(
    "size",
    [
        np.float32(2**20 + FRAME["size"] / 8),
        np.float32(1.7e9 + 128 * FRAME["size"]),
        FRAME["size"] * 2.0**-700,
        FRAME["size"] * 2.0**1000,
        FRAME["size"].map("${}.50".format),
        DAYS.dt.strftime("%d/%m/%Y"),
    ],
    ids=["float32, far from 0", "float32 timestamps", "tiny", "huge", "prices", "day first"],
)
def test_the_origin_and_the_unit_of_a_column_do_not_matter(size):
    x = FRAME.assign(size=size)
    np.testing.assert_array_equal(fit(x).predict(x), fit().predict(FRAME))


@pytest.mark.parametrize("unit", [2.0**540, 2.0**-700])
def test_the_unit_of_the_target_does_not_matter(unit):
    np.testing.assert_array_equal(fit(y=Y * unit).predict(FRAME) / unit, fit().predict(FRAME))


def test_a_value_too_far_to_compute_with_is_named():
    with pytest.raises(ValueError, match=r"Column 'size', row 0: -1e\+39"):
        fit().predict(FRAME.assign(size=-1e39))


def test_bfloat16():
    x, y = np.stack([FRAME["size"] % m for m in (41, 7, 5, 3)], axis=1), FRAME["size"].to_numpy()
    for convert in jnp.asarray, np.asarray:
        half = convert(x, jnp.bfloat16)
        np.testing.assert_array_equal(fit(half, convert(y, jnp.bfloat16)).predict(half), fit(x, y).predict(x))


def in_polars(dtype):
    codes = pl.Series((99 + FRAME.grade.astype(int)).astype(str).tolist())
    return pl.DataFrame({"size": pl.Series(DAYS.to_numpy()).cast(dtype), "grade": codes.cast(pl.Categorical)})


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame,
        lambda frame: frame.cast({"grade": pl.Enum(["100", "101", "102"])}),
        lambda frame: frame.to_arrow(),
        lambda frame: frame.to_pandas(use_pyarrow_extension_array=True),
    ],
    ids=["polars", "Enum", "Arrow", "Arrow in pandas"],
)
def test_other_frames_keep_their_dates_and_categories(convert):
    model = fit(convert(in_polars(pl.Date)))
    for dtype in pl.Date, pl.Datetime("ms"), pl.Datetime("ns"), pl.Datetime("us", "UTC"):
        np.testing.assert_array_equal(model.predict(convert(in_polars(dtype))), fit().predict(FRAME))


def test_the_masses_of_conic_descent_count():
    model = MeanFieldRegressor(
        solver=pdajax.ConicDescent(), num_steps=10, num_particles=16, lambda1=1e-4, random_state=0
    )
    assert model.fit(FRAME, Y).score(FRAME, Y) > 0.99 and np.ptp(model.solution_.weights) > 0.1


def test_a_fit_that_diverges_raises_and_leaves_the_last_one():
    model, expected = fit(), fit().predict(FRAME)
    with pytest.raises(ValueError, match=r"DIVERGED.*smaller step_size"):
        model.set_params(solver=pdajax.GradientDescent(step_size=1e9)).fit(FRAME.add_prefix("new "), 7 * Y)
    np.testing.assert_array_equal(model.predict(FRAME), expected)


def test_several_targets_each_in_its_own_unit():
    y = np.stack([1e6 * Y, 1e-3 * FRAME["size"], np.ones(40)], axis=1)
    found = MeanFieldRegressor(num_particles=16, random_state=0).fit(FRAME, y).predict(FRAME)
    assert r2_score(y[:, :2], found[:, :2], multioutput="raw_values").min() > 0.95 and (found[:, 2] == 1).all()


@pytest.mark.parametrize("class_weight", ["balanced", {True: 3}], ids=str)
@may_end("NOT_CONVERGED")
def test_class_weights_are_scikit_learns_sample_weights(class_weight):
    model = MeanFieldClassifier(
        solver=pdajax.GradientDescent(step_size=0.01), num_steps=20, num_particles=16, random_state=0
    )
    expected = model.fit(FRAME, Y > 5, compute_sample_weight(class_weight, Y > 5)).predict_proba(FRAME)
    np.testing.assert_allclose(
        model.set_params(class_weight=class_weight).fit(FRAME, Y > 5).predict_proba(FRAME), expected, 1e-5
    )


def test_a_solvers_settings_are_nested_parameters():
    assert clone(MeanFieldRegressor().set_params(solver__rank=8)).solver == pdajax.AugmentedPDA(rank=8)
    model = MeanFieldClassifier().set_params(solver__sampler__num_steps=3, solver=(given := pdajax.MFLD()))
    assert model.get_params()["solver__sampler__num_steps"] == 3 and given == pdajax.MFLD()
    with pytest.raises(ValueError, match="Invalid parameter 'rank' for MFLD"):
        model.set_params(solver__rank=8)


@pytest.mark.parametrize("solver", [None, pdajax.PDA(), pdajax.EFP()], ids=["default", "PDA", "EFP"])
def test_a_pickle_holds_nothing_for_a_row_and_still_resumes(solver):
    steps = 100 if solver is None else 1000
    live = MeanFieldRegressor(
        solver=solver, num_steps=steps, tolerance=None, num_particles=64, lambda1=0.03, lambda2=0.01
    )
    saved = pickle.loads(pickle.dumps(live.set_params(random_state=0).fit(FRAME, Y)))
    assert all(40 not in np.shape(leaf) for leaf in jax.tree.leaves(saved.solution_))
    assert live.solution_.state.dual.shape == live.solution_.state.outputs.shape == (40,)
    np.testing.assert_array_equal(saved.predict(FRAME), live.predict(FRAME))

    data = encode(live._columns, FRAME), live._targets.encode(Y.to_numpy())
    problem = pdajax.Problem(
        neuron=pdajax.neurons.Bounded(), loss=pdajax.losses.squared, data=data, lambda1=0.03, lambda2=0.01
    )
    ours, theirs = (
        pdajax.resume(problem, solver or pdajax.AugmentedPDA(), m.solution_.state, num_steps=steps)
        for m in (saved, live)
    )
    assert ours.status == pdajax.Status.OK and ours.state.step == 2 * steps
    later = theirs.trace["risk"][steps // 2 :]  # the two share their noise, so they differ by less than it moves either
    assert abs(ours.trace["risk"][steps // 2 :].mean() - later.mean()) < later.std()
    if solver is None:
        assert np.isfinite(pdajax.certify(problem, saved.solution_, key=jax.random.key(0), num_steps=50).gap)
