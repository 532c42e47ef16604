"""Dose finding under several models, and population pharmacokinetics, against plain NumPy and SciPy."""

import pickle

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

from dose_models import DOSES, EFFECT, MODELS, PARAMETERS, WEIGHTS
from pdajax.design import optimal, target_dose
from pharmacokinetics import STUDIES


def slopes(name, doses):
    with jax.enable_x64():
        each = jax.vmap(jax.grad(MODELS[name], 1), (0, None))
        return np.asarray(each(np.array(doses, float), np.array(PARAMETERS[name], float)))


def by_target(name, step=1e-5):
    """By differences of the root."""

    def root(p):
        with jax.enable_x64():
            return optimize.brentq(lambda dose: MODELS[name](dose, p) - MODELS[name](0.0, p) - EFFECT, 0, 150)

    p = np.array(PARAMETERS[name], float)
    return np.array([(root(p + h) - root(p - h)) / (2 * h.sum()) for h in np.diag(step * np.maximum(abs(p), 1e-2))])


def lowest(function):
    """Over the weights of the six doses."""
    limits = {"bounds": [(1e-9, 1)] * 6, "constraints": optimize.LinearConstraint(np.ones(6), 1, 1), "tol": 1e-14}
    return optimize.minimize(function, np.full(6, 1 / 6), options={"maxiter": 500}, **limits)


@pytest.mark.parametrize("words", [{}, {"criterion": "c", "of": target_dose(EFFECT)}], ids=["D", "target dose"])
def test_weighted_models_on_six_doses_and_on_any(words):
    rows, wanted = {name: slopes(name, DOSES) for name in MODELS}, {name: words and by_target(name) for name in MODELS}

    def loss(name, weights):
        information = rows[name].T * weights @ rows[name]
        if words:
            return np.log(wanted[name] @ np.linalg.solve(information, wanted[name]))
        return -np.linalg.slogdet(information)[1] / len(information)

    best = lowest(lambda weights: sum(WEIGHTS[name] * loss(name, weights) for name in MODELS))
    found, free = (
        optimal(MODELS, parameters=PARAMETERS, model_weights=WEIGHTS, region=one, **words) for one in (DOSES, (0, 150))
    )
    weights = found.weights @ (found.points[:, None] == DOSES)
    np.testing.assert_allclose([found.value, *weights], [best.fun, *best.x], atol=1e-5)
    own = lowest(lambda weights: loss("emax", weights)).fun
    np.testing.assert_allclose(found.efficiencies["emax"], np.exp(own - loss("emax", weights)), rtol=1e-5)
    assert free.value < found.value and min(found.efficiency_bound, free.efficiency_bound) > 1 - 1e-7
    np.testing.assert_allclose(free.efficiency(DOSES, weights), np.exp(free.value - found.value), rtol=1e-7)

    runs = found.round(30)
    errors = (
        np.diag(np.linalg.inv(rows["emax"].T * (runs.counts @ (runs.points[:, None] == DOSES)) @ rows["emax"])) ** 0.5
    )
    np.testing.assert_allclose(runs.standard_errors()["emax"], errors, rtol=1e-6)
    assert 0.98 < runs.efficiency <= 1 and pickle.loads(pickle.dumps(found)).information["linear"].shape == (2, 2)


def test_the_worst_of_a_line_and_a_parabola():
    """With a share `w` at the ends and the rest at the centre, the efficiencies are `√w` and `(27·w²·(1 − w)/4)^⅓`."""
    ends = optimize.brentq(lambda w: w**0.5 - (27 * w**2 * (1 - w) / 4) ** (1 / 3), 2 / 3, 1)
    found = optimal({"line": "linear", "parabola": "quadratic"}, model_weights="worst", region=(-1, 1))
    exact = [[-1, 0, 1], [ends / 2, 1 - ends, ends / 2]]
    np.testing.assert_allclose([found.points, found.weights], exact, atol=(1 - found.efficiency_bound) ** 0.5)
    np.testing.assert_allclose([*found.efficiencies.values(), np.exp(-found.value)], ends**0.5, rtol=1e-6)
    assert found.efficiency_bound > 1 - 1e-6 and "parabola 0.9" in repr(found)


def test_whole_runs_for_the_worst_model_have_no_doses_that_are_nearly_alike():
    """An Emax curve's own optimum has equal shares at 0, at `ed50·150/(2·ed50 + 150)` and at 150."""
    halves = {"early": 4.0, "late": 90.0}

    def log_det(half, doses, counts):
        rows = np.c_[np.ones(len(doses)), doses / (half + doses), doses / (half + doses) ** 2]
        return np.linalg.slogdet(rows.T * counts @ rows / counts.sum())[1]

    def worst(doses, counts):
        owns = {
            half: log_det(half, np.array([0, half * 150 / (2 * half + 150), 150]), np.ones(3))
            for half in halves.values()
        }
        return min(np.exp((log_det(half, doses, counts) - own) / 3) for half, own in owns.items())

    models = dict.fromkeys(halves, lambda dose, p: p[0] + p[1] * dose / (p[2] + dose))
    parameters = {name: [0, 1, half] for name, half in halves.items()}
    found = optimal(models, parameters=parameters, model_weights="worst", region=(0, 150))
    runs = found.round(60)
    assert len(runs.points) == len(found.points) == 4
    slid = optimize.minimize(
        lambda inner: -worst(np.r_[0, inner, 150], runs.counts), found.points[1:3], method="Nelder-Mead"
    )
    assert worst(runs.points, runs.counts) >= -slid.fun - 1e-4
    assert runs.efficiency == pytest.approx(worst(runs.points, runs.counts) / worst(found.points, found.weights))


def test_a_population_design_has_the_information_of_plain_numpy():
    study = STUDIES["One compartment"]
    found, single = optimal(**study.words), np.array([0.277, 6.64, 8, 117.5])
    information = np.tensordot(found.weights, list(map(study.information, found.points)), 1)
    np.testing.assert_allclose(found.information, information, rtol=1e-7, atol=1e-9 * information.max())
    theirs = np.exp((np.linalg.slogdet(study.information(single))[1] + found.value) / len(information))
    assert found.efficiency(single) == pytest.approx(theirs, rel=1e-7) and theirs <= 1 < found.efficiency_bound + 1e-7
    np.testing.assert_allclose(found.round(1).points, [single], rtol=3e-3)
    runs = found.round(32)
    errors = np.diag(np.linalg.inv(np.tensordot(runs.counts, list(map(study.information, runs.points)), 1))) ** 0.5
    np.testing.assert_allclose(jax.tree.leaves(runs.standard_errors()), errors[:3], rtol=1e-6)
    assert found.efficiency(runs.to_frame()) == pytest.approx(runs.efficiency) and runs.efficiency > 0.999


@pytest.mark.heavy
def test_a_differential_equation_gives_the_population_design_of_its_closed_form():
    def solved(hours, p):
        term, control = diffrax.ODETerm(lambda _, y, __: -p["k"] * y), diffrax.PIDController(rtol=1e-9, atol=1e-11)
        options = {"stepsize_controller": control, "adjoint": diffrax.ForwardMode()}
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, hours, 0.01, 10 / p["V"], **options).ys[0]

    words = {"parameters": {"k": 0.2, "V": 2.0}, "region": (0.5, 24), "samples": 2, "random": {"k": 0.1}}
    found, exact = (
        optimal(model, error={"additive": 0.04}, **words)
        for model in (solved, lambda t, p: 10 / p["V"] * jnp.exp(-p["k"] * t))
    )
    assert exact.efficiency(found.points, found.weights) > 1 - 1e-6 and (np.diff(exact.points) >= 0).all()


def test_an_error_alone_gives_the_information_of_the_normal_likelihood():
    """The variance `0.1 + m²/4` tells of the slope too, which a quasi-likelihood leaves out."""
    words = {"parameters": {"slope": 2.0, "base": 0.0}, "region": [3]}

    def line(x, p):
        return p["base"] + p["slope"] * x

    full = optimal(
        line, error={"additive": 0.1, "proportional": 0.25}, known=["base", "additive", "proportional"], **words
    )
    quasi = optimal(line, family=lambda m: 0.1 + m**2 / 4, known="base", **words)
    np.testing.assert_allclose([quasi.information, full.information], [[[9 / 9.1]], [[9 / 9.1 + (9 / 9.1) ** 2 / 2]]])
    assert full.round(1).standard_errors()["base"] == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ({"random": {"Cl": 0.1}}, "random has 'Cl', but can have only 'CL', 'KA', 'V'"),
        ({"error": None}, "need a residual error"),
        ({"error": {"additive": -1}}, r"error\['additive'\] must be finite and zero or more"),
        ({"known": ["var(V2)"]}, r"known has 'var\(V2\)'"),
        ({"samples": 3}, "4 ranges, but there are 3 samples"),
        ({"family": "poisson"}, "can't go with another family"),
    ],
)
def test_a_mistake_in_a_population_is_named(words, message):
    with pytest.raises((TypeError, ValueError), match=message):
        optimal(**STUDIES["One compartment"].words | words)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            {"criterion": "c", "of": target_dose(0.5)},
            "No dose in the region adds 0.5 to the response of the model 'linear'",
        ),
        ({"region": DOSES[:3]}, "of the model 'logistic'"),
        ({"model_weights": {"emax": 1}}, "model_weights must be a dict with an entry for each"),
        ({"parameters": [0, 1]}, "parameters must be a dict with an entry for each"),
    ],
)
def test_a_mistake_in_dose_finding_is_named(words, message):
    with pytest.raises(ValueError, match=message):
        optimal(MODELS, **{"parameters": PARAMETERS, "region": DOSES} | words)
