"""Programs drawn at random from the interval rules, checked against JAX's own values at points of random boxes.

For a longer search than the tests make, `python tests/random_programs.py FIRST LAST` runs that range of seeds.
"""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special

from pdajax._bounds.intervals import interval
from pdajax._bounds.intervals.program import IntervalProgram

SIZE, BOXES, POINTS, LENGTH = 3, 48, 8, 14  # numbers in each value; boxes; points in each; operations in a program
MATRIX = np.array([[0.3, -1.7, 1], [0, 2.1, 0], [1e-3, 1e3, -1]])
REPEATED, OUTSIDE = np.array([2, 0, 2]), np.array([1, 7, -9])
EDGES = [0, 0, 0, 1, -1, 0.5, 2, -2, 127, 255, 256, 710, -750, 65504, 2**31, -(2**31), 2**53, 2**63, 1e160, -1e308]
CONSTANTS = [[0, 1, -1], [np.nan, 2, 0.5], [np.inf, -np.inf, -0.0], [3, 100, -2.5], [1e300, 1e-300, 2**31]]


def narrowly(dtype):
    def operation(x, y):
        x, y = x.astype(dtype), y.astype(dtype)
        return jnp.stack([x[0], jnp.maximum(x * y, x + y)[1], (x / y)[2]]).astype(float)

    return operation


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


def reduced(names):
    return {name: lambda x, f=f: jnp.full(SIZE, f(x)).astype(x.dtype) for name, f in named(jnp, names).items()}


def updates(names):
    return {f"at.{name}": lambda x, y, name=name: getattr(x.at[REPEATED], name)(y) for name in names.split()}


SHARED = {
    1: {
        **named(jnp, "negative abs sign square flip"),
        **named(lax, "cumsum cumprod cummax cummin"),
        **reduced("sum prod max min"),
        **{f"power {n}": lambda x, n=n: lax.integer_pow(x, n) for n in (0, 3, 4)},
        "backward sum": lambda x: lax.cumsum(x, reverse=True),
        "fill": lambda x: jnp.take(x, OUTSIDE),
        "fill with 5": lambda x: jnp.take(x, OUTSIDE, fill_value=5),
        "pad": lambda x: jnp.pad(x, 1, constant_values=3)[:SIZE],
    },
    2: {
        **named(jnp, "add subtract multiply maximum minimum"),
        **updates("set add subtract multiply min max"),
        "drop": lambda x, y: x.at[OUTSIDE].add(y),
        "clip index": lambda x, y: x.at[OUTSIDE].add(y, mode="clip"),
        "windows": lambda x, y: jnp.outer(x, x).at[REPEATED, 1:].add(jnp.outer(y, x)[:, :2])[2],
        "by rows": lambda x, y: jax.vmap(lambda row, at: row.at[at].set(y[0]))(jnp.outer(x, y), OUTSIDE % 5)[:, 1],
        "matrices": lambda x, y: jnp.outer(x, y) @ y,
    },
}
# By the kinds of the operands: a float, an integer (all of one type) or a truth value.
OPERATIONS = {
    "f": {
        **SHARED[1],
        **named(jnp, "exp exp2 expm1 log log2 log1p sqrt cbrt sin cos tan asin acos atan sinh cosh tanh"),
        **named(jnp, "asinh acosh atanh floor ceil rint isnan isfinite isinf reciprocal"),
        **named(lax, "rsqrt round"),
        **named(jax.nn, "sigmoid softplus relu softmax"),
        **named(special, "erf erfc gammaln digamma entr"),
        **reduced("nansum"),
        **{f"power {n}": lambda x, n=n: x**n for n in (-2, -3, 0.5, -0.5, 1.5, -1.0)},
        **{f"to {t}": lambda x, t=t: x.astype(t) for t in ("bool", "int8", "uint8", "int32", "int64", "uint64")},
        "nan_to_num": lambda x: jnp.nan_to_num(x, nan=-5),
        "logsumexp": lambda x: x - jax.nn.logsumexp(x),
        "powers": lambda x: x ** jnp.array([0, -1, 2.5]),
        "matrix": lambda x: MATRIX @ x,
        "slope": lambda x: jax.grad(lambda y: jnp.sum(jnp.tanh(y) * y**3))(x),
        "norm": lambda x: jnp.full(SIZE, jnp.sqrt(x @ x)),
    },
    "ff": {
        **SHARED[2],
        **named(jnp, "divide power logaddexp fmax less less_equal greater greater_equal equal not_equal"),
        **named(special, "xlogy"),
        **{t: narrowly(t) for t in ("float32", "float16", "bfloat16")},
    },
    "fff": {"clamp": lax.clamp},
    "i": {
        **SHARED[1],
        **{f"to {t}": lambda x, t=t: x.astype(t) for t in ("float64", "bool", "uint8", "int32", "uint64")},
        "wide dot": lambda x: jnp.matmul(jnp.outer(x, x), x, preferred_element_type=float),
        "through float32": lambda x: x.astype("float32").astype(float),
    },
    "ii": SHARED[2] | named(jnp, "less_equal equal"),
    "fi": {
        "index": lambda x, i: x[i.astype("int32")],
        "take": lambda x, i: jnp.take(x, i.astype("int32")),
        "add at": lambda x, i: x.at[i.astype("int32")].add(x),
        "put": lambda x, i: lax.dynamic_update_slice(x, x[1:], [i[0].astype("int32")]),
        "whole power": lambda x, i: lax.pow(x, i),
    },
    "b": {
        **named(jnp, "logical_not cumsum"),
        **reduced("any all"),
        **{f"to {t}": lambda x, t=t: x.astype(t) for t in ("float64", "uint8")},
    },
    "bb": {
        **named(jnp, "logical_and logical_or logical_xor less"),
        **updates("set min max"),
        "dot": lambda x, y: jnp.full(SIZE, x @ y),
    },
    "bff": {"where": jnp.where},
    "bii": {"where": jnp.where},
}
CHOICES = [(kinds, name) for kinds, table in OPERATIONS.items() for name in table] + [("bff", "where")] * 10


@functools.cache
def compiled(kinds, name):
    """For all the points at once. Programs share these, so that few are compiled."""
    return jax.jit(jax.vmap(OPERATIONS[kinds][name]))


def boxes(random):
    """Their corners, and points in them: corners, zeros, whole numbers and any others."""
    shape = BOXES, SIZE
    middle = np.where(
        random.random(shape) < 0.3,
        random.choice(EDGES, shape),
        random.normal(size=shape) * random.choice([1, 9], shape),
    )
    widths = random.choice([0, 1e-9, 1e-3, 0.1, 1, 300, np.inf], (BOXES, 1), p=[0.1, 0.1, 0.25, 0.2, 0.2, 0.1, 0.05])
    lower, upper = middle + [[[-1]], [[1]]] * np.where(random.random((2, *shape)) < 0.7, widths, 0)
    least, most, share = np.nan_to_num(lower), np.nan_to_num(upper), random.random((POINTS, *shape))
    inner = share * least + (1 - share) * most
    options = np.broadcast_arrays(least, most, middle, 0, inner, inner, np.round(inner) + 0.0)
    return lower, upper, np.clip(np.choose(random.integers(len(options), size=share.shape), options), least, most)


def drawn(random, points, choices):
    """Constants, steps of `(kinds, name, operands)`, and JAX's values. Later values are the likelier operands."""
    constants = np.array(CONSTANTS)[random.choice(len(CONSTANTS), 2)]
    values, steps = [*np.broadcast_to(constants[:, None], (2, *points.shape)), points], []
    while len(steps) < LENGTH:
        kinds, name = choices[random.integers(len(choices))]
        whole = [value.dtype for value in values if value.dtype.kind in "iu"] or [np.dtype("int32")]
        types = {"f": float, "b": bool, "i": whole[random.integers(len(whole))]}
        fits = [[place for place, value in enumerate(values) if value.dtype == types[kind]] for kind in kinds]
        if not all(fits):
            continue
        operands = [places[int(len(places) * random.random() ** 0.6)] for places in fits]
        if max(operands) >= len(constants):
            steps.append((kinds, name, operands))
            values.append(np.asarray(compiled(kinds, name)(*(values[place] for place in operands))))
    return constants, steps, values


def misses(form, values, places):
    """Where each of the form's claims is false. The arrays are points × boxes × entries."""
    centre, radius, lo, hi, nan, minus_zero = (a[:, 0].T for a in (form.centre, *form[2:]))
    exact = values.astype(np.longdouble)
    line = centre + np.einsum("esb,pbs->pbe", form.slopes, places)
    radius = radius + 4 * np.finfo(np.longdouble).eps * (
        np.abs(centre) + form.reach[:, 0].T
    )  # for that line's rounding
    return {
        "interval": ~np.isnan(exact) & ~((lo <= exact) & (exact <= hi)),
        "form": np.isfinite(line) & np.isfinite(radius) & (np.abs(exact - line) > radius),
        "NaN": np.isnan(exact) & ~nan,
        "sign of zero": (exact == 0) & np.signbit(exact) & ~minus_zero,
    }


def check(seed, choices=CHOICES):
    """Every value of one program. In half of them, the points at which the last float is NaN don't count."""
    random = np.random.default_rng(seed)
    lower, upper, points = boxes(random)
    constants, steps, values = drawn(random, points.reshape(-1, SIZE), choices)
    values = [value.reshape(points.shape) for value in values]
    first = max(place for place, value in enumerate(values) if value.dtype == float) if seed % 2 else len(constants)

    def function(x):
        found = [*map(jnp.asarray, constants), x]
        for kinds, name, operands in steps:
            found.append(OPERATIONS[kinds][name](*(found[place] for place in operands)))
        return found[first], *found

    [[head, *forms]] = IntervalProgram(function, SIZE)(lower, upper)
    with np.errstate(all="ignore"):
        middle = lower / 2 + upper / 2
        halves = np.maximum(upper - middle, middle - lower) * (1 + interval.EPS)
        places = np.nan_to_num((points.astype(np.longdouble) - middle) / halves)
        assert not misses(head, values[first], places)["NaN"].any(), f"seed {seed}: {steps}"
        counts = ~np.isnan(values[first]).any(axis=2, keepdims=True)
        for place, (form, value) in enumerate(zip(forms, values, strict=True)):
            for claim, is_false in misses(form, value, places).items():
                for point, box, entry in np.argwhere(is_false & counts):
                    kinds, name, operands = steps[place - len(constants) - 1]
                    raise AssertionError(
                        f"seed {seed}: the {claim} of {name} ({kinds}), [{form.lo[entry, 0, box]}, "
                        f"{form.hi[entry, 0, box]}], misses entry {entry} of {value[point, box].tolist()} at "
                        f"{[values[operand][point, box].tolist() for operand in operands]}"
                    )


if __name__ == "__main__":
    with jax.enable_x64():
        for seed in range(*map(int, sys.argv[1:])):
            check(seed)
