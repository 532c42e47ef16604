"""From a formula to a run sheet: factors by name, walls, blocks and whole runs, against plain NumPy."""

import itertools
import pickle

import formulaic
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import pdajax
from pdajax._numerics.least_distance import least_distance
from pdajax.design import optimal
from pdajax.domains import Finite, Simplex

CUBE = dict.fromkeys("abc", (-1, 1))
PLANT = {"oven time": (0, 9), "C": (20, 80), "kind": ["steel", "brass", "exit('now') $x^$"]}


def matrix(formula, frame):
    return np.asarray(formulaic.model_matrix(formula, frame), float)


def assert_no_point_is_better(found, formula, grid):
    """The equivalence theorem: no allowed point has a variance above the number of parameters."""
    rows = matrix(formula, pd.concat([found.to_frame().drop(columns="weight"), grid]))
    own = rows[: len(found.weights)]
    variances = (rows @ np.linalg.inv(own.T * found.weights @ own) * rows).sum(axis=1)
    assert variances.max() < rows.shape[1] * (1 + 1e-4) and found.efficiency_bound > 1 - 1e-7
    np.testing.assert_allclose(found.value, -np.linalg.slogdet(own.T * found.weights @ own)[1], atol=1e-7)


def grid_of(**axes):
    return pd.DataFrame(itertools.product(*axes.values()), columns=list(axes))


def test_from_a_formula_to_a_run_sheet():
    formula = "`oven time` * C + I(`oven time`**2) + kind"
    found = optimal("y ~ " + formula.replace("**", "^"), region=PLANT, where=lambda x: x["oven time"] + x["C"] <= 70)
    grid = grid_of(**{"oven time": np.linspace(0, 9, 19), "C": np.linspace(20, 70, 101), "kind": PLANT["kind"]})
    assert_no_point_is_better(found, formula, grid[grid["oven time"] + grid.C <= 70])

    runs = found.round(18, blocks=[8, 10], seed=3)
    sheet = runs.to_frame()
    assert list(sheet) == ["block", *PLANT] and sheet.block.tolist() == [1] * 8 + [2] * 10
    assert set(sheet.kind) == set(PLANT["kind"]) and (sheet["oven time"] + sheet.C <= 70).all()
    assert sheet.equals(pickle.loads(pickle.dumps(runs)).to_frame()) and not sheet.equals(runs.to_frame(shuffle=False))
    rows = matrix(formula + " + I(block - 14 / 9)", sheet.assign(kind=pd.Categorical(sheet.kind, PLANT["kind"])))
    errors = 2 * np.sqrt(np.diag(np.linalg.inv(rows.T @ rows)))
    np.testing.assert_allclose(list(runs.standard_errors(2).values()), np.delete(errors, -2), rtol=1e-6)
    assert list(runs.standard_errors())[:2] == ["Intercept", "oven time"]
    assert 0.9 < runs.efficiency <= found.efficiency(sheet) <= 1 and "brass" in repr(found)
    with pytest.raises(ValueError, match=r"Point 0, where C = 80.* outside what where allows"):
        found.efficiency({"oven time": 1, "C": 80, "kind": "steel"})
    assert [one.get_xlabel() for one in found.plot()] == sorted(PLANT)
    plt.gcf().canvas.draw()
    plt.close()


def test_a_bounded_mixture():
    lower, upper = np.array([0.1, 0.15, 0.05, 0]), np.array([0.6, 0.55, 0.4, 0.05])
    found = optimal("quadratic", region=Simplex(), where=lambda x: (lower <= x) & (x <= upper))
    assert found.value < 79.8245 and found.efficiency_bound > 1 - 1e-7
    for points in found.points, found.round(14).points:
        assert ((lower <= points) & (points <= upper)).all() and np.allclose(points.sum(axis=1), 1, atol=1e-14)


def test_a_mixture_beside_a_process_factor():
    """Each part meets the temperature, which so has no term of its own."""
    found = optimal("interactions", region={"mix": Simplex(), "heat": (100, 200)}, like={"mix": [1, 0], "heat": 100})
    runs = found.round(6)
    assert list(runs.standard_errors()) == ["mix[0]", "mix[1]", "mix[0]:mix[1]", "mix[0]:heat", "mix[1]:heat"]
    assert found.efficiency(runs.to_frame()) == pytest.approx(runs.efficiency)


def test_a_curved_wall():
    """On a disc the optimum has a sixth of its runs at the centre, and the rest evenly on the rim."""
    found = optimal("quadratic", region={"a": (-1, 1), "b": (-1, 1)}, where=lambda x: x["a"] ** 2 + x["b"] ** 2 < 0.25)
    radii = np.hypot(found.points["a"], found.points["b"])
    np.testing.assert_allclose(
        [found.weights[radii < 1e-4].sum(), *radii[radii > 1e-4]], [1 / 6] + [0.5] * (len(radii) - 1), 1e-4
    )
    assert radii.max() <= 0.5 and found.efficiency_bound > 1 - 1e-7


def test_a_ring_whose_walls_are_parallel():
    """A quadratic's optimum is rotatable. With a share `w` on the rim, its determinant follows from two moments."""

    def value(w):
        second, fourth = (w + (1 - w) / 4) / 2, (w + (1 - w) / 16) / 8
        return -np.log(second**2 * fourth * 2 * fourth * (4 * fourth - 2 * second**2))

    def ring(x):
        return (x["a"] ** 2 + x["b"] ** 2 <= 1) & (x["a"] ** 2 + x["b"] ** 2 >= 0.25)

    found = optimal("quadratic", region={"a": (-1, 1), "b": (-1, 1)}, where=ring)
    assert ring(found.points).all() and found.efficiency_bound > 1 - 1e-6
    assert found.value == pytest.approx(optimize.minimize_scalar(value, bounds=(0, 1)).fun, abs=1e-7)


def test_a_wall_that_depends_on_a_level_and_one_of_two_parts():
    def where(x):
        return ((x["kind"] == "A") | (x["a"] + x["b"] <= 0.5)) & ~((x["a"] > 0.2) & (x["b"] < -0.3))

    found = optimal("a * b + kind", region={"a": (-1, 1), "b": (-1, 1), "kind": Finite(values=["A", "B"])}, where=where)
    grid = grid_of(a=np.linspace(-1, 1, 41), b=np.linspace(-1, 1, 41), kind=["A", "B"])
    assert_no_point_is_better(found, "a * b + kind", grid[where(grid)])
    assert where(found.to_frame()).all()


def test_the_mean_variance_and_a_proof_keep_to_what_is_allowed():
    """On a triangle a plane is best seen from the corners. Its variance is then 3·Σ shares², whose mean is 3/2."""
    found = optimal("linear", region={"a": (0, 1), "b": (0, 1)}, where=lambda x: x["a"] + x["b"] <= 1, criterion="I")
    np.testing.assert_allclose([found.value, *found.weights], [1.5, 1 / 3, 1 / 3, 1 / 3], rtol=1e-3)
    assert found.to_frame()[["a", "b"]].values.tolist() == [[0, 0], [0, 1], [1, 0]]
    proved = found.prove()
    assert proved.proved and 0.999 < proved.efficiency_bound <= found.efficiency_bound


def test_candidates_with_no_repeats_against_every_choice():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"age": random.uniform(20, 70, 14).round(), "site": random.choice(["north", "south"], 14)})
    found = optimal("age + I(age**2) + site", region=frame)
    sheet, rows = found.round(7, repeats=False).to_frame(), matrix("age + I(age**2) + site", frame)
    chosen = rows[list(itertools.combinations(range(14), 7))]
    own = matrix("age + I(age**2) + site", sheet)
    np.testing.assert_allclose(np.linalg.det(own.T @ own), np.linalg.det(chosen.mT @ chosen).max(), rtol=1e-7)
    with pytest.raises(ValueError, match="only 14 points"):
        found.round(15, repeats=False)


def test_categories_keep_their_order():
    doses = pd.Categorical(["high", "none", "low"], categories=["none", "low", "unused", "high"])
    errors = optimal("dose", region=pd.DataFrame({"dose": doses})).round(3).standard_errors()
    assert list(errors) == ["Intercept", "dose[low]", "dose[high]"]
    np.testing.assert_allclose(list(errors.values()), np.sqrt([1, 2, 2]))


def test_a_factorial_is_blocked_by_its_highest_interaction():
    found = optimal("interactions", region=CUBE)
    runs = found.round(8, blocks=2)
    sheet = runs.to_frame()
    assert (
        runs.efficiency == pytest.approx(1) and (sheet.a * sheet.b * sheet.c).groupby(sheet.block).nunique().max() == 1
    )
    assert found.round(10**9).counts.sum() == 10**9 and not found.round(12, repeats=False).to_frame().duplicated().any()
    with pytest.raises(ValueError, match=r"too few .* 3 blocks"):
        found.round(8, blocks=3)


def test_whole_runs_leave_the_grid():
    """Box and Draper's (1971) six runs for a quadratic in two factors, which no grid of a few levels holds."""
    found = optimal("quadratic", region={"a": (-1, 1), "b": (-1, 1)})
    known = {"a": [-1, 1, -1, -0.1315, 1, 0.3945], "b": [-1, -1, 1, -0.1315, 0.3945, 1]}
    assert found.round(6).efficiency >= found.efficiency(known) - 1e-9
    assert set(found.points["a"]) == {-1, 0, 1} and found.weights.min() > 0.05


def test_a_formula_under_another_family_needs_a_guess():
    with pytest.raises(ValueError, match="pass a guess at each of 'Intercept', 'x'"):
        optimal("x", region=(-9, 9), family="binomial")
    found = optimal("x", region=(-9, 9), family="binomial", parameters={"x": 1, "Intercept": 0})
    np.testing.assert_allclose(found.points, [-1.5434, 1.5434], atol=1e-4)
    assert found.round(4, blocks=2).efficiency == pytest.approx(1)


def decay(x, p):
    return p[0] * jnp.exp(-p[1] * x)


@pytest.mark.parametrize(
    ("lower", "upper", "runs", "efficiency", "points"),
    [(3, 3, 10, 0.938, None), (None, 0.2, 2, 0.854, [0, 0.4]), (0.3, 0.3, 2, 0, [0, 0.6])],
)
def test_whole_runs_meet_a_budget(lower, upper, runs, efficiency, points):
    budget = pdajax.Constraint(function=lambda x: x, lower=lower, upper=upper)
    found = optimal(decay, parameters=[1.0, 1.0], region=(0, 10), constraints=[budget])
    whole = found.round(runs)
    assert whole.efficiency > efficiency - 5e-4 and whole.counts @ whole.points / runs == pytest.approx(upper, abs=1e-9)
    assert points is None or np.allclose(whole.points, points)
    assert "where=" in repr(found)
    with pytest.raises(ValueError, match=r"misses constraints\[0\], with a mean of 5"):
        found.efficiency([0, 10])
    with pytest.raises(ValueError, match="Point 2, where x = 1000, lies outside the region"):
        found.efficiency([0, 1, 1000])


def test_a_constraint_that_whole_runs_cannot_meet_is_named():
    placebo = pdajax.Constraint(function=lambda x: 1.0 * (x == 0), lower=0.35)
    found = optimal("poly(x, 3)", region=(0, 1), constraints=[placebo])
    with pytest.raises(ValueError, match=r"constraints\[0\], with a mean of 0.25 for 0.35"):
        found.round(4)
    whole = found.round(5)
    assert whole.counts.tolist() == [2, 1, 1, 1] and whole.points[1] == pytest.approx((1 - 5**-0.5) / 2, abs=1e-4)


@pytest.mark.parametrize(
    ("model", "words", "message"),
    [
        ("a + d", {}, "'d', which is no factor: they are 'a', 'kind'"),
        ("quadratc", {}, "'quadratic'"),
        ("a + ", {}, "can't be read"),
        ("a + spline(a)", {}, "calls spline"),
        ("I(kind**2)", {}, "'kind' has levels, and is no number"),
        ("C(a)", {}, "no list of levels"),
        ("a + I(2 * a)", {}, r"identify a, I\(2 \* a\)"),
        (
            "a",
            {"where": lambda x: x["kind"] == "Steel"},
            "'kind' has no level 'Steel': its levels are 'steel', 'brass'",
        ),
        ("a", {"where": lambda x: x["b"] < 1}, "reads 'b', which isn't there: the factors are 'a', 'kind'"),
        ("a", {"where": lambda x: 0 < x["a"] < 1}, "`&`"),
        ("a", {"where": lambda x: x["a"] - 1}, "must return a comparison"),
        ("a", {"where": lambda x: x["a"] > 10}, "true of no point"),
        ("a", {"criterion": "c", "of": lambda p: p[1]}, r"dict of parameters \['Intercept', 'a'\].* reads 1, which"),
        ("a", {"region": {"a": (9, 0)}}, "range of 'a' .* lower end first"),
        ("a", {"region": {"a": []}}, "levels of 'a' is empty"),
        ("a", {"region": {"a": ("low", "high")}}, "region of 'a' must be a range"),
        ("a", {"region": pd.DataFrame({"a": [1, None]})}, "'a' is missing in row 1"),
        ("linear", {"region": Simplex()}, "pass like="),
    ],
)
def test_a_mistake_is_named_in_the_users_words(model, words, message):
    with pytest.raises((TypeError, ValueError), match=message):
        optimal(model, **{"region": {"a": (0, 9), "kind": ["steel", "brass"]}} | words)


def test_the_nearest_point_of_random_polyhedra():
    random = np.random.default_rng(0)
    normals = random.normal(size=(60, 7, 3))
    normals /= np.linalg.norm(normals, axis=2, keepdims=True)
    levels = random.normal(-0.5, size=(60, 7))
    with np.errstate(all="ignore"):
        found = least_distance(normals, levels)
    for faces, level, point, multipliers, exists in zip(normals, levels, *found, strict=True):
        assert exists == optimize.linprog(np.zeros(3), -faces, -level, bounds=(None, None)).success
        slack = faces @ point - level
        assert not exists or (slack.min() > -1e-9 and multipliers.min() >= 0 and abs(slack @ multipliers) < 1e-7)
    assert 5 < found.exists.sum() < 55
