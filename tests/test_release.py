"""What was saved with, or written against, a release still works."""

import json
import pickle

import jax
import matplotlib.pyplot as plt
import numpy as np
import polars as pl
import pytest
from scipy import stats

import pdajax
import released
import released_2
import released_3
from released import FOLDER, RUNS, STEPS
from support import KEY, ROWS, assert_mean, assert_optimal, assert_stationary, may_end

MORE = 200  # steps
FOLDERS = FOLDER, released_2.FOLDER, released_3.FOLDER
INTERFACES = [json.loads((folder / "interface.json").read_text()) for folder in FOLDERS]
PREDICTED = dict(np.load(released_2.FOLDER / "predictions.npz"))
PREDICTED_3 = dict(np.load(released_3.FOLDER / "predictions.npz"))


@pytest.mark.parametrize("name", RUNS)
@may_end("NOT_CONVERGED")
def test_a_checkpoint_opens_whole_and_resumes_to_the_optimum(name):
    problem, solver = RUNS[name]
    path = FOLDER / f"{name}.npz"
    saved = pdajax.load(path, like=released.begin(problem, solver))
    with np.load(path) as arrays:
        np.testing.assert_array_equal(saved.particles, arrays["particles"])
        np.testing.assert_array_equal(saved.trace["risk"], arrays["trace/risk"])
    solution = pdajax.resume(problem, solver, saved.state, num_steps=MORE)
    assert solution.state.step == STEPS + MORE and solution.status == pdajax.Status.OK
    assert_stationary(solution.particles) if name == "descent" else assert_optimal(solution.particles)


def assert_solved(name, solution):
    """Each optimum is known from quadrature or in closed form."""
    theta = solution.particles
    if name == "descent":
        assert_stationary(theta)
    elif name == "conic-free-mass":  # one spike of height 2 at ±1, shrunk by λ₁ over the mean square of its wave
        wave = np.cos(released_2.MODES)
        np.testing.assert_allclose(solution.predict(released_2.MODES), (2 - 1e-2 / np.mean(wave**2)) * wave, atol=0.01)
    elif name == "mixture":
        assert_mean(theta**2, pdajax.quadrature.solve(released_2.MIXTURE, like=0.0).regularizer)
    elif name == "interaction":  # uniform on the sphere
        assert_mean(np.hstack([theta, theta**2]), [0] * 3 + [1 / 3] * 3)
    elif name == "functional":  # a Gaussian of mean 1 and variance λ₂
        assert_mean(np.stack([theta, (theta - 1) ** 2], axis=1), [1, 0.1])
    else:
        assert_optimal(theta)


@pytest.mark.parametrize("name", released_2.RUNS)
@may_end("NOT_CONVERGED")
def test_a_checkpoint_of_the_second_release_opens_whole_predicts_and_resumes(name):
    (problem, solver, *_), path = released_2.RUNS[name], released_2.FOLDER / f"{name}.npz"
    like = pdajax.solve(problem, solver, released_2.start(name), num_steps=1, key=KEY)
    saved = pdajax.load(path, like=like)
    with np.load(path) as arrays:
        held = {np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(saved)}
        assert all(arrays[entry].tobytes() in held for entry in arrays if entry != "__pdajax__")
    if name in PREDICTED:
        np.testing.assert_allclose(saved.predict(released_2.inputs(problem)), PREDICTED[name], rtol=1e-5, atol=1e-6)
    solution = pdajax.resume(problem, solver, saved.state, num_steps=MORE)
    assert solution.state.step == STEPS + MORE and solution.status == pdajax.Status.OK
    assert_solved(name, solution)


@pytest.mark.parametrize("name", released_2.estimators())
def test_a_pickle_of_the_second_release_predicts_as_it_did(name):
    _, (x, y), method = released_2.estimators()[name]
    model = pickle.loads((released_2.FOLDER / f"{name}.pickle").read_bytes())
    np.testing.assert_allclose(getattr(model, method)(x), PREDICTED[name], rtol=1e-9)
    assert len(model.solution_.state.dual) == len(y) and type(model).__name__ in repr(model)


def test_a_pickle_that_was_fitted_on_polars_dates_takes_them_in_any_unit():
    model, (x, _) = pickle.loads((released_2.FOLDER / "regressor-polars.pickle").read_bytes()), released_2.dated()
    found = model.predict(x.cast({"ordered": pl.Datetime("ns")}))
    np.testing.assert_allclose(found, PREDICTED["regressor-polars"], rtol=1e-9)


EXACT = {  # the atoms and their masses, heaviest first, in closed form
    "conic": ([1, -1], [0.65, 0.35]),
    "conic-gap": ([1, -1], [0.65, 0.35]),
    "conic-constrained": ([3 / 14, 1], [49 / 55, 6 / 55]),
    "conic-singular": ([0.3], [1]),
}


@pytest.mark.parametrize("name", released_3.RUNS)
@may_end("NOT_CONVERGED")
def test_a_checkpoint_of_the_third_release_opens_whole_and_resumes_to_the_optimum(name):
    run, path = released_3.RUNS[name], released_3.FOLDER / f"{name}.npz"
    with jax.enable_x64(run.gap is not None):
        saved = pdajax.load(path, like=released_3.begin(name))
        with np.load(path) as arrays:
            held = {np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(saved)}
            gone = "__pdajax__", "ballast"  # a setting of that release's method. The masses that it set are all there
            assert all(arrays[entry].tobytes() in held for entry in arrays if not entry.endswith(gone))
        more = 20 if name in EXACT else MORE
        solution = pdajax.resume(run.problem, run.solver, saved.state, num_steps=more, gap=run.gap)
        assert solution.status == pdajax.Status.OK
        if name in EXACT:
            found, (points, masses) = pdajax.atoms(run.problem, solution), EXACT[name]
            heaviest = [found.particles[: len(points)], found.weights[: len(points)]]
            np.testing.assert_allclose(heaviest, [points, masses], atol=1e-7 if run.gap else 1e-3)
        elif name == "augmented":
            np.testing.assert_allclose(saved.predict(run.problem.data[0]), PREDICTED_3[name], rtol=1e-5, atol=1e-6)
            assert_optimal(solution.particles)
        else:  # a standard normal
            assert_mean(solution.particles[:, None] ** np.arange(1, 5), [0, 1, 0, 3])


def unpickled(name):
    return pickle.loads((released_3.FOLDER / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", released_3.estimators())
def test_a_pickle_of_the_third_release_predicts_as_it_did_with_its_rare_levels(name):
    _, (x, _), method = released_3.estimators()[name]
    np.testing.assert_allclose(getattr(unpickled(name), method)(x), PREDICTED_3[name], rtol=1e-9)
    assert type(unpickled(name)).__name__ in repr(unpickled(name))


@pytest.mark.parametrize("name", ["design", "runs", *released_3.PRIORS])
def test_a_pickled_design_or_prior_answers_as_it_did(name):
    result = unpickled(name)
    for key, value in released_3.figures(name, result, smooth=False).items():
        np.testing.assert_allclose(value, PREDICTED_3[key], rtol=1e-9, err_msg=key)
    assert repr(pickle.loads(pickle.dumps(result))) == repr(result)
    if name != "runs":
        assert result.plot() is not None
        plt.close("all")


@pytest.mark.parametrize("name", ["normal", "poisson"])
def test_a_pickled_prior_has_the_intervals_of_a_new_fit(name):
    """It didn't keep the rows' weights, of which the insurance claims have some."""
    old, new = unpickled(name).posterior(), released_3.PRIORS[name]().posterior()
    np.testing.assert_allclose([*old.interval(), old.s_value], [*new.interval(), new.s_value], rtol=1e-3, atol=1e-4)


def test_a_pickled_posterior_keeps_its_figures():
    posterior = unpickled("posterior")
    np.testing.assert_allclose([posterior.mean, posterior.std], [PREDICTED_3[f"normal/{x}"] for x in ("mean", "std")])
    np.testing.assert_allclose(posterior.interval(0.9), PREDICTED_3["normal/interval"])


def test_a_pickled_design_is_the_known_one_and_a_pickled_prior_takes_new_rows():
    """Half the runs of a decay go at 0, and half at one over its rate. The posterior mean is Bayes' rule's."""
    np.testing.assert_allclose(
        [unpickled("design").points, unpickled("design").weights], [[0, 2], [0.5] * 2], atol=1e-6
    )
    assert sorted(unpickled("runs").counts) == [2, 3]
    prior = unpickled("normal")
    chances = prior.weights * stats.norm.pdf(1.0, prior.atoms, 2.0)
    np.testing.assert_allclose(
        prior.posterior([1.0], [2.0], smooth=False).mean, [chances @ prior.atoms / chances.sum()]
    )


@pytest.mark.parametrize("module", ["pda", "pda.solver"])
def test_a_pickled_estimators_solver_is_found_where_each_release_had_it(module):
    assert pickle.loads(f"cpdajax._solvers.{module}\nPDA\n.".encode()) is pdajax.PDA


def test_a_bare_state_resumes():
    problem, solver = RUNS["pda"]
    state = pdajax.load(FOLDER / "state.npz", like=released.begin(problem, solver).state)
    assert_optimal(pdajax.resume(problem, solver, state, num_steps=MORE).particles)


def test_a_sweep_resumes_each_member_to_its_own_optimum():
    saved = pdajax.load(FOLDER / "sweep.npz", like=released.begin_sweep())
    for member, row in enumerate(ROWS[:2]):
        state = jax.tree.map(lambda leaf, member=member: leaf[member], saved.state)
        assert_optimal(pdajax.resume(row.task[0], pdajax.MFLD(), state, num_steps=MORE).particles, row)


@pytest.mark.parametrize(
    ("name", "target", "method"), [("regressor", "rent", "predict"), ("classifier", "kind", "predict_proba")]
)
@pytest.mark.heavy
def test_a_pickled_estimator_predicts_as_it_did_and_fits_again(name, target, method):
    model, (x, y) = pickle.loads((FOLDER / f"{name}.pickle").read_bytes()), released.shops(target)
    with np.load(FOLDER / "predictions.npz") as expected:
        np.testing.assert_allclose(getattr(model, method)(x), expected[name], rtol=1e-9)
    assert type(model).__name__ in repr(model)
    assert model.fit(x, y).score(x, y) > 0.9


@pytest.mark.parametrize("interface", INTERFACES, ids=["1", "2", "3"])
def test_every_signature_takes_the_calls_that_it_took(interface):
    now = released.interface()["signatures"]
    for name, before in interface["signatures"].items():
        before, now[name] = ([p for p in each if not p[0].startswith("_")] for each in (before, now[name]))
        positional = [parameter for parameter in before if "POSITIONAL" in parameter[1]]
        assert [p[:2] for p in now[name][: len(positional)]] == [p[:2] for p in positional], name
        assert {(p[0], p[1]) for p in before} <= {(p[0], p[1]) for p in now[name]}, name
        assert {p[0] for p in now[name] if p[2] is None} <= {p[0] for p in before if p[2] is None}, name


@pytest.mark.parametrize("kind", ["flags", "keys"])
def test_every_flag_and_config_key_is_kept(kind):
    assert all(set(interface[kind]) <= set(released.interface()[kind]) for interface in INTERFACES)
