"""What was saved with, or written against, the first release still works."""

import json
import pickle

import jax
import numpy as np
import pytest

import pdajax
import released
from released import FOLDER, RUNS, STEPS
from support import ROWS, assert_optimal, assert_stationary

MORE = 200  # steps
INTERFACE = json.loads((FOLDER / "interface.json").read_text())


@pytest.mark.parametrize("name", RUNS)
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


def test_every_signature_takes_the_calls_that_it_took():
    now = released.interface()["signatures"]
    for name, before in INTERFACE["signatures"].items():
        positional = [parameter for parameter in before if parameter[1] != "KEYWORD_ONLY"]
        assert now[name][: len(positional)] == positional, name
        assert all(parameter in now[name] for parameter in before), name
        assert all(parameter[2] is not None for parameter in now[name] if parameter not in before), name


@pytest.mark.parametrize("kind", ["flags", "keys"])
def test_every_flag_and_config_key_is_kept(kind):
    assert set(INTERFACE[kind]) <= set(released.interface()[kind])
