"""Designs with tight budgets, bad scales, kinks and narrow wells, against closed forms."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import pdajax
from known_designs import LINE
from pdajax._design.smoothing import soft_largest
from pdajax.design import optimal
from pdajax.domains import Box, Simplex


def decay(x, p):
    return p[0] * jnp.exp(-p[1] * x)


def logistic(x, p):
    return jax.nn.sigmoid(p[0] + p[1] * x)


def hill(x, p):
    return p[0] + p[1] * x ** p[3] / (p[2] ** p[3] + x ** p[3])


def powers(x, p):
    return p @ x ** jnp.arange(len(p))


def assert_design(found, points, weights=None, rtol=1e-4):
    np.testing.assert_allclose(found.points, points, rtol=rtol, atol=1e-7 * np.abs(points).max())
    np.testing.assert_allclose(found.weights, 1 / len(points) if weights is None else weights, rtol=rtol)
    assert 1 - 1e-6 < found.efficiency_bound <= 1


@pytest.mark.parametrize("budget", [0.05, 0.01, 0.001])
def test_a_tight_budget(budget):
    """With a share `w = budget/x` at `x` and the rest at 0, the determinant is `w·(1 − w)·x²·exp(−2x)`."""
    cost = pdajax.Constraint(function=lambda x: x, upper=budget)
    found = optimal(decay, parameters=[1.0, 1.0], region=Box(lower=0, upper=10), constraints=[cost])
    assert_design(found, [0, 0.5 + budget], np.array([0.5, budget]) / (0.5 + budget))


def test_an_average_over_a_region_that_is_nearly_all_flat():
    found = optimal(decay, parameters=[1.0, 1.0], region=Box(lower=0, upper=1e6), criterion="I")
    assert_design(found, [0, 1], np.array([1, np.e]) / (1 + np.e))


def test_a_chance_near_0_is_exact_and_one_near_1_is_refused():
    words = {"region": Box(lower=0, upper=5), "family": "binomial"}
    assert_design(optimal(logistic, parameters=[-600.0, 1.0], **words), [3, 5])
    with pytest.raises(ValueError, match="rounding"):
        optimal(logistic, parameters=[35.0, 1.0], **words)


def test_a_response_that_changes_in_a_millionth_of_the_region():
    found = optimal(logistic, parameters=[0.0, 1.0], region=Box(lower=-1e6, upper=1e6), family="binomial")
    half = optimize.brentq(lambda x: x * np.tanh(x / 2) - 1, 1, 2)
    assert_design(found, [-half, half])


def test_a_cubic_in_calendar_years():
    found = optimal(powers, parameters=np.ones(4), region=Box(lower=2019, upper=2020))
    np.testing.assert_allclose(found.points - 2019.5, np.array([-1, -(5**-0.5), 5**-0.5, 1]) / 2, atol=5e-3)
    assert 0.99 < found.efficiency_bound < 1


def test_a_steep_hill_curve_in_any_units():
    """The inner points are where the logit `20·log(x/ED50)` is ±1.0436, as for the four-parameter logistic."""
    inner = np.exp(np.array([-1, 1]) * optimize.brentq(lambda z: 2 * z * np.tanh(z / 2) - 1, 1, 2) / 20)
    found = optimal(hill, parameters=[0.0, 1, 25, 20], region=Box(lower=0, upper=1e6))
    small = optimal(hill, parameters=[0.0, 1, 1e-8, 20], region=Box(lower=1e-9, upper=1e-6))
    np.testing.assert_allclose([found.points, 1e8 * small.points], [[0, *25 * inner, 1e6], [0.1, *inner, 100]], 1e-6)
    assert min(found.efficiency_bound, small.efficiency_bound) > 1 - 1e-6


def test_runs_already_made_far_outside_the_region():
    found = optimal(powers, parameters=np.ones(3), region=LINE, existing=([5, 1000], 0.5))
    rows = np.vander([5, 1000, -1], 3)
    assert_design(found, [-1])
    np.testing.assert_allclose(found.value, -np.log(np.linalg.det(rows) ** 2 / 32), rtol=1e-7)
    assert found.round(4).counts.tolist() == [4]


def test_the_least_eigenvalue():
    assert_design(optimal(powers, parameters=np.ones(3), region=LINE, criterion="E"), [-1, 0, 1], [0.2, 0.6, 0.2])
    assert_design(optimal(powers, parameters=np.ones(2), region=LINE, criterion="E"), [-1, 1])
    own = optimal(powers, parameters=np.ones(2), region=LINE, criterion=lambda m: -jnp.linalg.eigvalsh(m)[0])
    assert_design(own, [-1, 1])


@pytest.mark.parametrize(
    ("where", "variance"), [(None, 5), (lambda x: x["a"] ** 2 + x["b"] ** 2 <= 1, 10)], ids=["square", "disc"]
)
def test_a_least_eigenvalue_that_is_repeated(where, variance):
    """Dette and Grigoriev (2014): 1/5 on a cube, and `1/(k² + 2k + 2)` on a ball of `k` factors."""
    found = optimal("quadratic", region={"a": (-1, 1), "b": (-1, 1)}, where=where, criterion="E")
    a, b = found.points["a"], found.points["b"]
    rows = np.c_[a**0, a, b, a * b, a**2, b**2]
    own = 1 / np.linalg.eigvalsh(rows.T * found.weights @ rows)[0]
    assert found.value == pytest.approx(own, rel=1e-12)
    assert 1 - 1e-7 < found.efficiency_bound <= variance / own <= 1 + 1e-12


def test_a_proof_where_the_least_eigenvalue_is_repeated():
    """On [−r, r] with r² > 2, the parabola's least eigenvalue is at most `(r² − 1)/r²`, and then double."""
    found = optimal(powers, parameters=np.ones(3), region=(-3, 3), criterion="E").prove()
    assert_design(found, [-3, 0, 3], [4 / 81, 73 / 81, 4 / 81])
    assert found.proved and found.value == pytest.approx(9 / 8, rel=1e-7)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.usefixtures("float64")
def test_the_smoothed_eigenvalue_and_its_derivatives(seed):
    """The matrix has a repeated top eigenvalue and one of 0, and the multiplier all but lacks a direction."""
    random, width = np.random.default_rng(seed), 1 / 32
    axes, way, root = np.linalg.qr(random.normal(size=(4, 4)))[0], *random.normal(size=(2, 4, 4))
    matrix, way, root = axes * [3, 3, 1, 0] @ axes.T, way + way.T, root * [1, 1, 1, 1e-4]
    root /= np.linalg.norm(root)

    def by_definition(step):
        moved = matrix + step * way
        top = np.linalg.eigvalsh(moved)[-1]

        def at(s):
            pushed = np.linalg.solve(s * np.eye(4) - moved, moved @ root)
            return s * ((1 - width) ** 2 + width**2 * np.vdot(root, pushed))

        return optimize.minimize_scalar(at, bounds=(top, 2 * top), options={"xatol": 1e-12}).fun

    def along(step):
        return soft_largest(matrix + step * way, root, width)

    step = 1e-4  # the differences are then out by about (step·‖way‖/width)²
    behind, here, ahead = map(by_definition, (-step, 0, step))
    value, slope, curvature = jax.jit(lambda: (along(0.0), jax.grad(along)(0.0), jax.hessian(along)(0.0)))()
    assert 3 * (1 - width) ** 2 <= value <= 3 and value == pytest.approx(here, rel=1e-12)
    np.testing.assert_allclose(
        [slope, curvature], [(ahead - behind) / (2 * step), (ahead - 2 * here + behind) / step**2], rtol=1e-3
    )


def solved(flow, end, start, adjoint):
    term, control = diffrax.ODETerm(flow), diffrax.PIDController(rtol=1e-8, atol=1e-10)
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, end, 0.01, start, stepsize_controller=control, adjoint=adjoint)


@pytest.mark.heavy
def test_a_narrow_pulse_on_a_differential_equation():
    def pulse(x):
        return 1 + 30 * jnp.exp(-(((x - 13) / 0.1) ** 2))

    def model(x, k):
        return pulse(x) * solved(lambda t, y, _: -k * y, x, 1.0, diffrax.ForwardMode()).ys[0]

    found, grid = optimal(model, parameters=0.2, region=Box(lower=0, upper=24)), np.linspace(12, 14, 200_001)
    assert_design(found, [grid[np.argmax(np.asarray(pulse(grid), float) * grid * np.exp(-0.2 * grid))]])


@pytest.mark.heavy
@pytest.mark.parametrize("adjoint", [diffrax.DirectAdjoint(), diffrax.RecursiveCheckpointAdjoint()])
def test_a_differential_equation_on_a_simplex(adjoint):
    def model(x, k):
        return solved(lambda t, y, _: -(k @ x) * y, 1.0, 1.0, adjoint).ys[0]

    found = optimal(model, parameters=[1.0, 4.0], region=Simplex(), like=[0.5, 0.5])
    np.testing.assert_allclose(found.points, [[2 / 3, 1 / 3], [1, 0]], atol=1e-3)


@pytest.mark.heavy
def test_a_differential_equation_with_a_second_dose():
    """The second dose, at 12, makes the response jump. The same model in closed form is the judge."""

    def by_solver(t, p):
        def decayed(amount, time):
            return solved(lambda _, y, __: -p[1] * y, time, amount, diffrax.ForwardMode()).ys[0]

        return decayed(decayed(p[0], jnp.minimum(t, 12.0)) + p[0] * (t >= 12), jnp.maximum(t - 12, 0))

    def exactly(t, p):
        return decay(t, p) + (t >= 12) * decay(t - 12, p)

    found, known = (optimal(f, parameters=[1.0, 0.15], region=Box(lower=0, upper=24)) for f in (by_solver, exactly))
    assert known.efficiency(found.points, found.weights) > 1 - 1e-5 and found.efficiency_bound > 1 - 1e-5
