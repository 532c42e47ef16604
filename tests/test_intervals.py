"""Every interval rule holds the true value, by mpmath at high precision, on boxes of every awkward kind."""

import itertools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special

import random_programs
from pdajax._bounds.intervals import functions, interval
from pdajax._bounds.intervals.equations import rule_for
from pdajax._bounds.intervals.program import IntervalProgram, Unsupported

pytestmark = pytest.mark.usefixtures("float64")

MATRIX = np.array([[0.3, -1.7], [0.0, 2.1], [1e-3, 1e3]])
EDGES = [
    0.0,
    5e-324,
    -5e-324,
    1e-310,
    1e-160,
    1.0,
    -1.0,
    1.4616321,
    np.pi / 2,
    np.pi,
    26.0,
    709.8,
    -745.2,
    1e22,
    1e160,
    1.7e308,
]


@pytest.fixture(autouse=True)
def precise():
    with mp.workprec(2200):  # a sum of any two floats is then exact
        yield


def sides(random, count):
    """Points, thin and wide intervals round ordinary and awkward numbers, and endless ones."""
    middle = np.where(
        random.random(count) < 0.3,
        random.choice(EDGES, count),
        random.normal(size=count) * 10 ** random.uniform(-2, 1, count),
    )
    with np.errstate(over="ignore", invalid="ignore"):
        widths = random.choice([0, 1e-16, 1e-9, 1e-3, 0.1, 1, 30, 1e300, np.inf], (2, count))
        widths = np.nan_to_num(widths * np.where(random.random(count) < 0.5, np.abs(middle), 1), posinf=np.inf)
        widths = np.where(random.random(count) < 0.6, widths[0], widths)
        return middle - widths[0], middle + widths[1], middle


def check(function, truth, size, count=150, seed=0):
    """At corners and inner points of each box, the truth is in both the plain interval and the form."""
    random, checked = np.random.default_rng(seed), 0
    lower, upper, middle = (
        np.stack(part, axis=1) for part in zip(*(sides(random, count) for _ in range(size)), strict=True)
    )
    [[found]] = IntervalProgram(lambda x: (jnp.ravel(function(*x)),), size)(lower, upper)
    assert not np.isnan([found.lo, found.hi]).any()
    for box in range(count):
        lo, hi = lower[box], upper[box]
        a, b = np.nan_to_num(lo), np.nan_to_num(hi)
        centre, share = lo / 2 + np.where(np.isfinite(lo), hi, 0) / 2, random.random(size)
        for x in [*itertools.product(*zip(a, b, strict=True)), middle[box], np.clip(share * a + (1 - share) * b, a, b)]:
            try:
                values = np.ravel(np.array(truth(*map(mp.mpf, x)), object))
            except (ZeroDivisionError, ValueError, OverflowError):
                continue
            for entry, value in enumerate(values):
                if isinstance(value, mp.mpc) or not mp.isfinite(value):
                    continue
                checked += 1
                assert float(found.lo[entry, 0, box]) <= value <= float(found.hi[entry, 0, box]), (lo, hi, x)
                parts = [found.centre[entry, 0, box], found.radius[entry, 0, box], *found.slopes[entry, :, box]]
                if np.isfinite(parts).all() and np.isfinite(centre).all():
                    # The division here is rounded, though by far less than any float.
                    halves = np.maximum(hi - centre, centre - lo) * (1 + interval.EPS)
                    places = [(mp.mpf(at) - c) / h if h else 0 for at, c, h in zip(x, centre, halves, strict=True)]
                    assert abs(value - parts[0] - mp.fdot(parts[2:], places)) <= parts[1] + mp.mpf(2) ** -1100, (
                        lo,
                        hi,
                        x,
                    )
    assert checked > count
    return found


def tame(function, limit=1e4):
    """mpmath would take for ever beyond the limit, where the function is far outside the floats or level."""
    return lambda x: function(max(min(x, limit), -limit))


def briefly(function):
    def truth(*arguments):
        with mp.workprec(120):
            return function(*arguments)

    return truth


exp = tame(mp.exp)


def total_exp(*x):
    return max(x) + mp.log(sum(exp(one - max(x)) for one in x))


@jax.custom_jvp
def misleading(x):
    return jnp.sin(x)


@jax.custom_vjp
def backward(x):
    return x**3


misleading.defjvps(lambda tangent, *_: 0 * tangent)
backward.defvjp(lambda x: (x**3, None), lambda _, cotangent: (cotangent,))

OF_ONE = {
    "exp": (jnp.exp, exp),
    "exp2": (jnp.exp2, tame(lambda x: 2**x)),
    "expm1": (jnp.expm1, tame(mp.expm1)),
    "log": (jnp.log, mp.log),
    "log2": (jnp.log2, lambda x: mp.log(x, 2)),
    "log1p": (jnp.log1p, mp.log1p),
    "sqrt": (jnp.sqrt, mp.sqrt),
    "cbrt": (jnp.cbrt, lambda x: mp.sign(x) * mp.cbrt(abs(x))),
    "rsqrt": (lax.rsqrt, lambda x: 1 / mp.sqrt(x)),
    "square": (jnp.square, lambda x: x * x),
    "own product": (lambda x: x * x, lambda x: x * x),
    **{f"power {n}": (lambda x, n=n: x**n, lambda x, n=n: x**n) for n in (0, 1, 3, 4, -1, -2, -3, 0.3, -1.5, 2.0)},
    "powers": (lambda x: x ** jnp.arange(4.0), lambda x: [x**n for n in range(4)]),
    "whole powers": (lambda x: x ** jnp.arange(4), lambda x: [x**n for n in range(4)]),
    **{
        name: (getattr(jnp, name), getattr(mp, name))
        for name in ("sin", "cos", "tan", "atan", "asin", "acos", "asinh", "acosh", "atanh", "sign", "floor", "ceil")
    },
    **{name: (getattr(jnp, name), tame(getattr(mp, name))) for name in ("sinh", "cosh", "tanh")},
    "sigmoid": (jax.nn.sigmoid, lambda x: 1 / (1 + exp(-x))),
    "softplus": (jax.nn.softplus, lambda x: max(x, 0) + mp.log1p(exp(-abs(x)))),
    "erf": (special.erf, briefly(tame(mp.erf))),
    "erfc": (special.erfc, briefly(tame(mp.erfc))),
    "lgamma": (special.gammaln, briefly(mp.loggamma)),
    "digamma": (special.digamma, briefly(lambda x: mp.digamma(x) if x > 0 else mp.nan)),
    "round": (jnp.round, mp.nint),
    "slope of tanh": (jax.grad(jnp.tanh), lambda x: 1 - tame(mp.tanh)(x) ** 2),
    "abs": (jnp.abs, abs),
    "relu": (jax.nn.relu, lambda x: max(x, 0)),
    "clip": (lambda x: lax.clamp(-1.0, x, 0.5), lambda x: min(max(x, -1), 0.5)),
    "wrong derivatives": (
        jax.jit(lambda x: misleading(x) + backward(lax.stop_gradient(x))),
        lambda x: mp.sin(x) + x**3,
    ),
    "look-up": (
        lambda x: jnp.array([3.0, -1, 7])[jnp.clip(x, 0, 2).astype(int)],
        lambda x: mp.mpf([3, -1, 7][int(min(max(x, 0), 2))]),
    ),
}
OF_TWO = {
    "add": (jnp.add, lambda x, y: x + y),
    "subtract": (jnp.subtract, lambda x, y: x - y),
    "multiply": (jnp.multiply, lambda x, y: x * y),
    "divide": (jnp.divide, lambda x, y: x / y),
    "power": (jnp.power, briefly(lambda x, y: x**y if abs(y) < 1e4 else mp.nan)),
    "max": (jnp.maximum, max),
    "min": (jnp.minimum, min),
    "where": (
        lambda x, y: jnp.where((x > y) | ~(x != 1) & (y >= 0), x, y * y),
        lambda x, y: x if x > y or (x == 1 and y >= 0) else y * y,
    ),
    "logsumexp": (lambda x, y: jax.nn.logsumexp(jnp.stack([x, y, -x])), lambda x, y: total_exp(x, y, -x)),
    "cancelling": (
        lambda x, y: jnp.tanh(x + y) - jnp.tanh(x - y / 3) * 0.9,
        lambda x, y: tame(mp.tanh)(x + y) - tame(mp.tanh)(x - y / 3) * 0.9,
    ),
    "bell": (lambda x, y: jnp.exp(-((x - y) ** 2) / 2) * x, lambda x, y: exp(-((x - y) ** 2) / 2) * x),
}
# These work on arrays of mpmath's numbers too.
OF_ARRAYS = {
    "matrix": lambda xp, v: MATRIX @ v,
    "matrix after": lambda xp, v: v @ MATRIX.T,
    "own dot": lambda xp, v: v @ v,
    "matrices": lambda xp, v: xp.outer(v, v + 1) @ xp.outer(v - 2, v).T,
    "sums": lambda xp, v: xp.stack(
        [(MATRIX * v[None]).sum(), (MATRIX * v[None]).prod(), (MATRIX * v[None]).max(), v.min()]
    ),
    "running sum": lambda xp, v: xp.cumsum(MATRIX * v[None], axis=0),
    "indexing": lambda xp, v: xp.concatenate(
        [(MATRIX * v[None])[np.array([2, 0]), ::-1].ravel(), xp.tile(v, 2)[1:], xp.diag(v)[0]]
    ),
}


@pytest.mark.parametrize("name", OF_ONE)
def test_a_function_of_one_number(name):
    check(*OF_ONE[name], 1, count=400)


@pytest.mark.parametrize("name", OF_TWO)
def test_a_function_of_two(name):
    check(*OF_TWO[name], 2, count=400)


@pytest.mark.parametrize("name", OF_ARRAYS)
def test_a_function_of_arrays(name):
    function = OF_ARRAYS[name]
    check(lambda *x: function(jnp, jnp.stack(x)), lambda *x: function(np, np.array(x, object)) + mp.mpf(0), 2)


@pytest.mark.parametrize(
    "name",
    [
        "exp",
        "log",
        "cbrt",
        "asinh",
        "atanh",
        "digamma",
        "tanh",
        "sigmoid",
        "erf",
        "lgamma",
        "sin",
        "tan",
        "power 0.3",
        "power -2",
        "softplus",
    ],
)
def test_the_error_of_a_form_falls_as_the_square_of_the_box(name):
    halves = np.array([[1e-2], [1e-3]])
    [[found]] = IntervalProgram(lambda x: (OF_ONE[name][0](x[0]),), 1)(0.7 - halves, 0.7 + halves)
    assert found.radius[0, 1] < found.radius[0, 0] / 80 and found.radius[0, 1] < 1e-4


@pytest.mark.parametrize(
    ("module", "name", "broken", "case"),
    [
        (interval, "outward", lambda lo, hi, *_, **__: interval.Interval(lo, hi), OF_TWO["add"]),
        (interval, "TINY", 0.0, OF_TWO["multiply"]),
        (functions, "ERROR", 0.0, (lambda x, _: jnp.exp(x), lambda x, _: exp(x))),
        (functions, "WHERE_LEAST", (9, 9), (lambda x, _: special.gammaln(x), briefly(lambda x, _: mp.loggamma(x)))),
        (functions, "_times", lambda _, x: x, (lambda x, _: x**3, lambda x, _: x**3)),
    ],
    ids=["no rounding outwards", "no underflow", "an exact platform", "no minimum", "a wrong derivative"],
)
def test_a_broken_rule_is_caught(module, name, broken, case, monkeypatch):
    monkeypatch.setattr(module, name, broken)
    with pytest.raises(AssertionError):
        check(*case, 2, count=400)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (jnp.sort, "sort"),
        (lambda x: jnp.linalg.cholesky(jnp.diag(x)), "cholesky"),
        (lambda x: lax.fori_loop(0, 3, lambda _, y: y * x, x), "scan"),
        (lambda x: jnp.exp(1j * x).real, "complex"),
        (lambda x: x.at[0].apply(jnp.sin), r"`scatter` with a function"),
        (lambda x: x.astype(int) & 6, "`and` on integers"),
        (lambda x: lax.div(x.astype(int), 2), "`div` on integers"),
        (lambda x: x.astype(jnp.int4), "int4"),
        (lambda x: x.astype(jnp.float8_e4m3fn), "float8"),
        (lambda x: jnp.exp(x.astype(jnp.float32)), "`exp` in float32"),
        (lambda x: lax.dot(x, x, precision="F32_F32_F32"), "`dot_general` with an algorithm"),
    ],
)
def test_any_other_primitive_is_named(function, name):
    with pytest.raises(Unsupported, match=name):
        IntervalProgram(lambda x: (function(x),), 2)


def test_a_parameter_that_a_rule_does_not_know_is_refused():
    [equation] = jax.make_jaxpr(lax.neg)(1.0).eqns
    with pytest.raises(Unsupported, match="saturate"):
        rule_for(equation.replace(params={"saturate": True}))


LISTED = {
    **random_programs.named(jnp, "exp2 expm1 log2 log10 log1p cbrt tan asin acos atan tanh asinh atanh sinc cumprod"),
    **random_programs.named(jax.nn, "softplus log_sigmoid silu gelu elu softmax logsumexp"),
    **random_programs.named(special, "erf erfc ndtr log_ndtr gammaln entr logit"),
    "kl_div": lambda x: special.kl_div(x, 0.5),
    "norm": jnp.linalg.norm,
    "checkpoint": jax.checkpoint(jnp.sin),
    "constants by any means": lambda x: jnp.sort(jnp.linalg.inv(MATRIX[:2])) @ x,
    "nothing": lambda x: x + x[:0].prod(),
}


@pytest.mark.parametrize("name", LISTED)
def test_what_the_manual_lists_has_rules_in_this_version_of_jax(name):
    """So has its derivative, which a design takes."""

    def both(x):
        return jax.jvp(LISTED[name], (x,), (np.array([1.0, -2]),))

    at = np.array([[0.3, 0.8]])
    [found] = IntervalProgram(both, 2)(at, at)
    for form, value in zip(found, jax.jit(both)(at[0]), strict=True):
        np.testing.assert_allclose([form.lo.squeeze(), form.hi.squeeze()], [value, value], rtol=1e-10, atol=1e-10)


def test_random_programs_hold_the_values_of_jax():
    for seed in range(30):
        random_programs.check(seed)
