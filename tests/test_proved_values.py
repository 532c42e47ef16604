"""`prove` follows JAX through NaN, infinities, integers and truth values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special

import pdajax
from pdajax._bounds.intervals.program import IntervalProgram
from pdajax.domains import Box

pytestmark = pytest.mark.usefixtures("float64")


def proof_of(function, at, lower=-1, upper=1, gap=1e-6, **words):
    problem = pdajax.Moments(features=function, loss=jnp.sum, domain=Box(lower=lower, upper=upper), **words)
    return pdajax.prove(problem, np.full(2, float(at)), gap=gap, max_boxes=20_000)


def both(x):
    return jnp.stack([x < 0, x < 0.25])


# On [−1, 1], each has its lowest value, and a point that gives it. At 0.5 each is higher.
LOWEST = {
    "nan_to_num": (lambda x: jnp.nan_to_num(jnp.sqrt(x), nan=-5), -5, -0.5),
    "a comparison": (lambda x: jnp.where(jnp.sqrt(x) <= 5, 0.0, -10), -10, -0.5),
    "isnan": (lambda x: -1.0 * jnp.isnan(jnp.log(x)), -1, -0.5),
    "isfinite": (lambda x: 1.0 * jnp.isfinite(jnp.arcsin(2 * x - 1)), 0, -0.5),
    "nansum": (lambda x: jnp.nansum(jnp.stack([jnp.sqrt(x) + 3, x])), -1, -1),
    "uint8": (lambda x: 1.0 * ((x < 0).astype("uint8") + np.uint8(255)), 0, -0.5),
    "int32": (lambda x: ((x < 0).astype("int32") + np.int32(2**31 - 1)).astype(float) / 2**31, -1, -0.5),
    "a dot product of booleans": (lambda x: (1.0 * (both(x) @ both(x)) - 1) ** 2 + x, -1, -1),
    "at[].add": (lambda x: jnp.zeros(2).at[np.array([0, 0])].add(jnp.cbrt(x))[0], -2, -1),
}


@pytest.mark.parametrize("name", LOWEST)
def test_a_proof_closes_at_the_lowest_value_alone(name):
    function, lowest, place = LOWEST[name]
    wrong, right = proof_of(function, 0.5), proof_of(function, place)
    assert not wrong.closed and wrong.lower_bound <= lowest and function(jnp.asarray(wrong.witness)) < wrong.value
    assert right.closed and right.value == pytest.approx(lowest) and right.lower_bound <= lowest


@pytest.mark.parametrize(
    ("function", "place"),
    [
        (lambda x: jnp.nan_to_num(x / x, nan=-1), 0.0),
        (lambda x: -1.0 * jnp.isnan(jnp.exp(-800 * x) - jnp.exp(-900 * x)), -1.0),
        (lambda x: -1.0 * (1 / (0 * x) < 0), -1.0),
    ],
    ids=["0/0 at one point", "overflow", "minus zero"],
)
def test_a_value_that_only_floats_give_is_not_ruled_out(function, place):
    proof = proof_of(function, 0.5)
    assert function(jnp.asarray(place)) == -1 and not proof.closed and proof.lower_bound <= -1


def test_a_function_applied_at_an_index_is_refused():
    with pytest.raises(NotImplementedError, match=r"\.at\[\]\.apply"):
        proof_of(lambda x: jax.lax.stop_gradient(x)[None].at[0].apply(jnp.sin)[0], 0.5)  # JAX has no slope for it


def test_a_point_whose_feature_is_nan_is_outside_the_problem():
    proof = proof_of(lambda x: jnp.sqrt(x) - x / 4, 0.5)
    assert -0.01 < proof.lower_bound <= 0 <= proof.witness < 1e-3
    # Over [0, 1], the integral of exp(−√x) is 2 − 4/e.
    proof = proof_of(jnp.sqrt, 0.5, gap=1e-3, lambda2=1)
    assert proof.closed and proof.lower_bound <= -np.log(2 - 4 / np.e) <= proof.value


def test_a_nan_that_the_loss_leaves_out_rules_out_no_point():
    def potential(x):
        root = jnp.sqrt(x[0])
        return (jnp.stack([jnp.nan_to_num(root, nan=-5), root]) @ np.array([1.0, 0]),)

    [[found]] = IntervalProgram(potential, 1)(np.array([[-1.0], [-1]]), np.array([[-0.5], [1]]))
    assert (found.lo <= -5).all()


@pytest.mark.parametrize(
    ("function", "place", "lower"),
    [
        (lambda x: jax.nn.softplus(jnp.sqrt(1 - x**2) - 3), 1, -1),
        (lambda x: jax.nn.logsumexp(jnp.stack([jnp.sqrt(1 - x**2), -x]) + 900), 1, -1),
        (lambda x: special.entr(x) + x, 0, 0),
        (lambda x: 1 / jnp.sqrt(1 - x**2) + jnp.exp(-1 / jnp.abs(x)), 0, -1),
    ],
    ids=["softplus", "logsumexp", "entr", "poles"],
)
def test_proofs_close_at_the_edge_of_a_functions_domain(function, place, lower):
    assert proof_of(function, place, lower).closed
