"""Optimal designs, against closed forms and brute force."""

import itertools
import pickle

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import pdajax
from known_designs import DEVELOPED, LINE, compartments, emax, polynomial
from pdajax.design import optimal
from pdajax.domains import Box, Finite
from two_compartments import best_times

DOSES = Box(lower=0, upper=150)


def solved(known):
    return optimal(known.model, parameters=known.parameters, region=known.region, **known.words)


@pytest.mark.parametrize("name", ["Cubic, Ds for the top term", "Logistic", "Quadratic blend of 3"])
def test_a_known_design_is_found(name):
    known = DEVELOPED[name]
    found = solved(known)
    assert 1 - 1e-8 < found.efficiency_bound <= known.efficiency(found.points, found.weights) + 1e-13
    assert len(found.weights) == len(known.points) and not jax.config.jax_enable_x64
    proved = found.prove()
    assert proved.proved and not found.proved and 1 - 2e-6 < proved.efficiency_bound <= 1


@pytest.mark.parametrize(("dose", "effect"), [(1, 1), (1e-6, 1e9), (1e9, 1e-9)])
def test_units_change_nothing(dose, effect):
    found = optimal(emax, parameters=[effect, effect, 25 * dose], region=Box(lower=0.0, upper=150.0 * dose))
    np.testing.assert_allclose([found.points / dose, found.weights], [[0, 18.75, 150], [1 / 3] * 3], atol=1e-5)
    np.testing.assert_allclose(found.value, -np.linalg.slogdet(found.information)[1], rtol=1e-9)


def test_a_design_is_compared_rounded_drawn_and_saved():
    known = DEVELOPED["Emax"]
    found, usual = solved(known), [0, 10, 25, 50, 100, 150]
    np.testing.assert_allclose(found.efficiency(usual), known.efficiency(usual, np.full(6, 1 / 6)), rtol=1e-9)
    assert found.efficiency([0, 150], [3, 4]) == 0
    with pytest.raises(ValueError, match="points is missing in row 1"):
        found.efficiency(np.ma.masked_equal([0, -999, 25, 150], -999))

    runs = found.round(10)
    assert sorted(runs.counts) == [3, 3, 4] and "10 runs" in repr(runs)
    np.testing.assert_allclose(runs.efficiency, (27 * 0.3 * 0.3 * 0.4) ** (1 / 3), rtol=1e-7)
    with pytest.raises(ValueError, match="2 runs are too few"):
        found.round(2)

    again = pickle.loads(pickle.dumps(found))
    assert repr(again) == repr(found) and "18.75" in repr(found) and again.problem is None
    heights = np.concatenate([line.get_ydata() for line in again.plot().lines])
    assert abs(heights.max()) < 1e-7 and heights.min() < -1
    plt.close()
    with pytest.raises(ValueError, match="a pickle doesn't keep"):
        again.round(10)
    np.testing.assert_allclose(pdajax.energy(found.problem, found.solution), found.value, rtol=1e-4)


def test_a_singular_design_for_the_time_of_the_peak():
    """By Elfving's theorem the root of the variance is the least `Σ|aᵢ|` for which `Σ aᵢ·f(tᵢ) = c`."""
    slow, fast, _ = guess = [0.05884, 4.298, 21.8]

    def peak(p):
        return jnp.log(p[1] / p[0]) / (p[1] - p[0])

    found = optimal(compartments, parameters=guess, region=Box(lower=0, upper=30), criterion="c", of=peak)
    np.testing.assert_allclose([found.points, found.weights], [[0.1793, 3.5671], [0.6062, 0.3938]], rtol=1e-3)
    rows = DEVELOPED["Two exponentials"]._rows(np.geomspace(0.01, 30, 4000)).T
    time = np.log(fast / slow) / (fast - slow)
    wanted = np.array([time - 1 / slow, 1 / fast - time, 0]) / (fast - slow)
    least = optimize.linprog(np.ones(8000), A_eq=np.c_[rows, -rows], b_eq=wanted).fun ** 2
    assert 0 <= least / found.value - 1 < 1e-5 and found.efficiency_bound > 1 - 1e-7


def test_a_prior_a_budget_and_runs_already_made():
    """Against a general optimiser, on the weights of all the allowed points."""
    draws, chances, doses = {"ed50": [10.0, 60.0], "top": [1.0, 2.0]}, [1, 3], np.array([0, 5, 20, 50, 100.0])
    region = {"dose": Finite(values=doses), "sign": Finite(values=[1, -1])}
    found = optimal(
        lambda x, p: jnp.stack([p["top"] * x["dose"] / (p["ed50"] + x["dose"]), p["top"] * (1 + x["sign"]) / 8]),
        parameters=draws,
        prior=chances,
        region=region,
        criterion=lambda information: jnp.trace(jnp.linalg.inv(information)),
        constraints=[pdajax.Constraint(function=lambda x: x["dose"], upper=15)],
        existing=(pd.DataFrame({"dose": [100], "sign": [-1]}), 0.2),
    )

    def information(dose, sign, ed50, top):
        rows = np.array([[-top * dose / (ed50 + dose) ** 2, dose / (ed50 + dose)], [0, (1 + sign) / 8]])
        return rows.T @ rows

    def value(weights):
        each = [
            0.2 * information(100, -1, *draw)
            + 0.8 * sum(w * information(d, 1, *draw) for d, w in zip(doses, weights, strict=True))
            for draw in zip(*draws.values(), strict=True)
        ]
        return np.log(np.trace(np.linalg.inv(each), axis1=1, axis2=2) @ chances / 4)

    limits = optimize.LinearConstraint([np.ones(5), doses], [1, 0], [1, 15])
    best = optimize.minimize(value, np.full(5, 0.2), bounds=[(0, 1)] * 5, constraints=limits, tol=1e-13)
    np.testing.assert_allclose(np.log(found.value), best.fun, atol=1e-7)
    assert found.information.shape == (2, 2, 2) and found.weights @ found.points["dose"] < 15 + 1e-6
    runs = found.round(7)
    assert runs.counts.sum() == 7 and runs.counts @ runs.points["dose"] <= 7 * 15


def test_the_mean_variance_over_the_region():
    found = optimal(polynomial, parameters=np.zeros(3), region=LINE, criterion="I")
    np.testing.assert_allclose([*found.weights, found.value], [0.25, 0.5, 0.25, 32 / 15], rtol=1e-7)
    on_a_grid = itertools.combinations_with_replacement(np.linspace(-1, 1, 11), 5)
    assert found.round(5).efficiency >= max(map(found.efficiency, itertools.islice(on_a_grid, 0, None, 40)))


def test_a_hill_curve_has_a_limit_at_no_dose():
    def hill(dose, p):
        return p[0] + p[1] * dose ** p[3] / (p[2] ** p[3] + dose ** p[3])

    found = optimal(lambda x, p: hill(x, p) + 0 * jnp.exp(p[3] * jnp.log(x)), parameters=[0, 1, 25, 2], region=DOSES)
    np.testing.assert_allclose([*found.points[[0, -1]], *found.weights], [0, 150, *[0.25] * 4], atol=1e-6)


def test_an_ode_gives_the_design_of_its_closed_form():
    def closed(time, p):
        half = p.sum() / 2
        fast, slow = (half + sign * jnp.sqrt(half**2 - p[0] * p[2]) for sign in (1, -1))
        return ((fast - p[2]) * jnp.exp(-fast * time) + (p[2] - slow) * jnp.exp(-slow * time)) / (fast - slow)

    found, exact = best_times(), optimal(closed, parameters=[0.3, 1.1, 0.6], region=Box(lower=0, upper=24))
    np.testing.assert_allclose([found.points, found.weights], [exact.points, exact.weights], rtol=1e-5)
    with pytest.raises(NotImplementedError, match="while"):
        found.prove()


@pytest.mark.parametrize(
    ("model", "words", "message"),
    [
        (lambda x, p: p["a"] * p["b"] * x + p["c"], {}, "No design can identify a, b:"),
        (lambda x, p: p["a"] + p["b"] * x, {}, "No design can identify c:"),
        (
            lambda x, p: p["a"] + p["b"] * jnp.log(x) + p["c"] * x,
            {},
            "At x = 0, the information on .*b.* is NaN or inf",
        ),
        (lambda x, p: p["a"] + p["b"] * x + p["c"] * x**2, {"family": "binomial"}, "family's variance positive"),
        (emax, {"criterion": "G"}, "criterion must be one of"),
        (emax, {"criterion": "c"}, "needs of="),
        (emax, {"family": "gamma"}, "family must be one of"),
        (emax, {"region": (0, 50, 150)}, "must be a range such as"),
        (emax, {"prior": True}, "parameters"),
        (emax, {"parameters": [1, np.nan, 1]}, "parameters"),
        (emax, {"parameters": [1, 1, 1], "existing": ([0, 150], 1)}, "their share of the final experiment"),
    ],
)
def test_errors_name_the_cause(model, words, message):
    with pytest.raises((TypeError, ValueError), match=message):
        optimal(model, **{"parameters": {"a": 1, "b": 2, "c": 3}, "region": DOSES} | words)
