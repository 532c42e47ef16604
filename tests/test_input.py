"""Ordinary variations give the same fit, and bad input a clear error before anything compiles."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pdajax
from pdajax import EFP, MALA, MFLD, PDA, GradientDescent, KineticLangevin, Langevin, Stream, losses
from support import KEY, PROBLEM, compilations, short_run, start

X, Y = PROBLEM.data
PARTICLES = np.asarray(start(count=64))
STREAM = Stream(sample=lambda key, size: (np.ones((size, 2)), np.ones(size)), batch_size=4)


def changed(**fields):
    return dataclasses.replace(PROBLEM, **fields)


def spoiled(array, row, value=np.nan):
    array = np.array(array)
    array[row] = value
    return array


def two_logits(theta, x):
    return theta * x


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (X, Y[:, None]),
        (X.tolist(), Y.tolist()),
        (np.float32(X), jnp.asarray(Y)),
        (X.round().astype(int), Y),
        (X > 0, Y > 0),
    ],
    ids=["column", "lists", "mixed", "integers", "booleans"],
)
def test_forms_of_data(x, y):
    clean = jnp.asarray(x, jnp.float32), jnp.asarray(y, jnp.float32).ravel()
    solution, expected = short_run(changed(data=(x, y))), short_run(changed(data=clean))
    np.testing.assert_array_equal(solution.particles, expected.particles)
    np.testing.assert_array_equal(solution.predict(x), expected.predict(clean[0]))


def test_legacy_keys():
    np.testing.assert_array_equal(short_run(key=jax.random.PRNGKey(0)).particles, short_run().particles)


def test_pytrees_of_parameters_and_inputs():
    problem = changed(
        neuron=lambda theta, x: jnp.tanh(theta["u"] * x[0] + theta["v"][0] * x[1]["z"]),
        data=((X[:, 0], {"z": X[:, 1]}), Y),
    )
    solution = short_run(problem, particles={"u": PARTICLES[:, 0], "v": PARTICLES[:, 1:]})
    np.testing.assert_allclose(solution.particles["u"], short_run().particles[:, 0], atol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"problem": changed(loss=losses.logistic, data=(X, Y > 0))}, r"-1 and \+1"),
        ({"problem": changed(neuron=lambda theta, x: theta @ x["b"], data=({"a": X}, Y))}, "reads 'b', which isn"),
        (
            {"problem": changed(neuron=two_logits, loss=losses.softmax_cross_entropy, data=(X, spoiled(0 * Y, 4, 2)))},
            "0 to 1.*row 4",
        ),
        ({"problem": changed(data=(spoiled(X, 7), Y))}, "x is not finite in row 7"),
        ({"problem": changed(data=(X, spoiled(Y, 3, np.inf)))}, "y is not finite in row 3"),
        ({"problem": changed(data=(X[:0], Y[:0]))}, "x has no rows"),
        ({"problem": changed(data=(X, Y[1:]))}, "x has 32 rows but y has 31"),
        ({"problem": changed(data=(X, np.ones((32, 3))))}, "each row of y"),
        ({"problem": changed(data=X)}, "data must be a pair"),
        ({"problem": changed(lambda1=np.nan)}, "lambda1"),
        ({"problem": changed(lambda1=0)}, "lambda1"),
        ({"problem": changed(lambda2=0), "solver": EFP()}, "lambda2"),
        ({"problem": changed(lambda2=-1), "solver": MFLD()}, "lambda2"),
        ({"problem": changed(loss=lambda z, y: jnp.stack([z, y]))}, "loss must return a scalar"),
        ({"problem": changed(regularizer=jnp.abs)}, "regularizer must return a scalar"),
        ({"problem": changed(regularizer=jnp.sum), "solver": PDA(restart=True)}, "Gaussian prior"),
        ({"problem": changed(data=STREAM)}, "pass history"),
        ({"problem": changed(data=STREAM), "solver": EFP()}, "Stream"),
        ({"particles": spoiled(PARTICLES, 5)}, "particles is not finite in row 5"),
        ({"particles": np.ones((8, 3))}, r"particles, of shape \(3,\)"),
        ({"solver": PDA(sampler=Langevin(step_size=0))}, "step_size"),
        ({"solver": PDA(sampler=Langevin(num_steps=0))}, "num_steps"),
        ({"solver": PDA(sampler=KineticLangevin(friction=-1))}, "friction"),
        ({"solver": PDA(offset=-1)}, "offset"),
        ({"solver": PDA(batch_size=0)}, "batch_size"),
        ({"solver": PDA(history=5)}, "history is for a Stream"),
        ({"solver": PDA(sampler=MALA(), inner_batch_size=4)}, "MALA"),
        ({"solver": MFLD(sampler=MALA())}, "MALA"),
        ({"solver": PDA(lead=True, batch_size=4)}, "lead needs every example.*batch_size"),
        ({"solver": PDA(rescue=1)}, "rescue must be True or False"),
        ({"solver": pdajax.AugmentedPDA(sampler=MALA())}, "MALA"),
        ({"solver": pdajax.AugmentedPDA(rank=0)}, "rank"),
        ({"problem": changed(data=STREAM), "solver": pdajax.EFP()}, "Stream use AugmentedPDA, PDA or MFLD"),
        ({"tolerance": -1}, "tolerance"),
        ({"solver": EFP(step_size=2)}, "at most 1"),
        ({"solver": GradientDescent(step_size=-1)}, "step_size"),
        ({"solver": PDA}, "solver must be an object"),
        ({"problem": changed(neuron=lambda theta, x: jnp.exp(1j * theta @ x))}, "neuron returns complex.*jnp.stack"),
        ({"problem": changed(data=(X, jnp.asarray(1j * Y)))}, "y must be.*complex, so stack"),
        ({"problem": changed(data=(np.int32(X) + 2**24 + 1, Y))}, r"x holds the integer 1677721\d in row 0"),
        ({"problem": changed(neuron=lambda theta, i: theta[i % 2], data=(np.full(32, 2**40), Y))}, "int32 can't hold"),
        ({"num_steps": 0}, "num_steps"),
        ({"key": 0}, "key must be"),
    ],
)
def test_bad_input(arguments, message):
    usual = {"problem": PROBLEM, "solver": PDA(), "particles": PARTICLES, "num_steps": 5, "key": KEY}
    with compilations() as seen, pytest.raises((ValueError, TypeError), match=message):
        pdajax.solve(**usual | arguments)
    assert not seen


@pytest.mark.parametrize("problem", [changed(lambda1=0), changed(regularizer=jnp.sum)])
def test_no_prior_needs_a_scale(problem):
    with pytest.raises(ValueError, match="pass scale"):
        start(problem)
