"""Compiled programs follow the user's functions as they now are, and not the objects that hold them."""

import contextlib
import math
import types
from dataclasses import replace

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import pdajax
from pdajax._base.traced import traced
from pdajax.domains import Box
from support import PROBLEM, compilations, short_run, start

X, Y = PROBLEM.data
THETA = np.asarray(start(count=64))
K = 1.0


def identity_of(function, *arguments):
    return jax.tree.structure(traced("function", function, *arguments))


def test_a_design_follows_a_global(monkeypatch):
    """For `exp(−p·K·t)` the best time is `1/(p·K)`. A design goes on answering for the model that it was made for."""

    def model(t, p):
        return jnp.exp(-p * K * t)

    first = pdajax.design.optimal(model, parameters=1.0, region=Box(lower=0, upper=5))
    monkeypatch.setitem(globals(), "K", 2.0)
    with compilations() as later:
        second = pdajax.design.optimal(model, parameters=1.0, region=Box(lower=0, upper=5))
    np.testing.assert_allclose([*first.points, *second.points], [1, 0.5], rtol=1e-6)
    np.testing.assert_allclose([first.efficiency([0.5]), second.efficiency([0.5])], [np.e / 4, 1], rtol=1e-6)
    assert not later


def test_a_prior_follows_an_attribute():
    model = types.SimpleNamespace(shift=0.0)

    def log_likelihood(mean, x):
        return -((x - mean - model.shift) ** 2) / 2

    for model.shift in 0.0, 2.0:
        fit = pdajax.empirical_bayes.fit(log_likelihood, [2.9, 3.1])
        np.testing.assert_allclose([*fit.atoms, *fit.posterior(smooth=False).mean], 3 - model.shift, atol=1e-6)
        np.testing.assert_allclose(fit.posterior().mean.mean(), 3 - model.shift, atol=1e-3)  # by symmetry


def stated(kind, k):
    """Problems in which one function reads `k.value`. Each call defines it again."""
    moments = pdajax.Moments(features=jnp.tanh, loss=lambda m: m @ m, lambda1=0.01, lambda2=0.01)
    return {
        "neuron": lambda: replace(PROBLEM, neuron=lambda theta, x: jnp.tanh(k.value * theta @ x)),
        "activation": lambda: replace(PROBLEM, neuron=pdajax.neurons.Simple(activation=lambda a: jnp.sin(k.value * a))),
        "loss": lambda: replace(PROBLEM, loss=lambda z, y: jax.nn.softplus(k.value * (z - y))),
        "regularizer": lambda: replace(PROBLEM, regularizer=lambda theta: k.value * theta @ theta),
        "features": lambda: replace(moments, features=lambda theta: jnp.tanh(theta + k.value)),
        "log_likelihood": lambda: pdajax.Mixture(log_likelihood=lambda m, x: -k.value * (m - x) @ (m - x), data=X),
        "kernel": lambda: pdajax.Interaction(kernel=lambda a, b: jnp.exp(k.value * a @ b), lambda2=0.01),
        "energy": lambda: pdajax.Functional(energy=lambda particles: (particles.var() - k.value) ** 2, lambda2=0.01),
    }[kind]()


def plain_energy(problem):
    if isinstance(problem, pdajax.Functional):
        return problem.energy(THETA)
    penalty = problem.lambda1 * jax.vmap(problem.regularizer)(THETA).mean()

    def on_pairs(function, rows):
        return jax.vmap(jax.vmap(function, (None, 0)), (0, None))(THETA, rows)

    if isinstance(problem, pdajax.Moments):
        return problem.loss(jax.vmap(problem.features)(THETA).mean(axis=0)) + penalty
    if isinstance(problem, pdajax.Mixture):
        return -jnp.log(jnp.exp(on_pairs(problem.log_likelihood, X)).mean(axis=0)).mean()
    if isinstance(problem, pdajax.Interaction):
        return on_pairs(problem.kernel, THETA).mean() / 2
    return problem.loss(on_pairs(problem.neuron, X).mean(axis=0)[:, None], Y[:, None]).sum() / len(Y) + penalty


@pytest.mark.parametrize(
    "kind", ["neuron", "activation", "loss", "regularizer", "features", "log_likelihood", "kernel", "energy"]
)
def test_each_function_is_taken_as_it_now_is(kind):
    k = types.SimpleNamespace(value=0.5)
    problem = stated(kind, k)
    before = pdajax.energy(problem, THETA)
    k.value = 0.75
    with compilations() as later:
        after, again = pdajax.energy(problem, THETA), pdajax.energy(stated(kind, k), THETA)
    assert not later and after == again != before
    np.testing.assert_allclose(after, plain_energy(problem), rtol=1e-5)


def test_a_whole_solve_that_is_defined_again_compiles_nothing():
    def run(k):
        stream = pdajax.Stream(sample=lambda key, size: (k * jax.random.normal(key, (size, 2)), None), batch_size=8)
        neuron = pdajax.neurons.Bounded(activation=lambda a: jax.nn.relu(a) - k)
        problem = replace(PROBLEM, neuron=neuron, loss=lambda z, _: (z - k) ** 2, data=stream)
        problem = replace(problem, constraints=[pdajax.Constraint(function=lambda theta: k * theta["c"], upper=9)])
        solver = pdajax.MFLD(sampler=pdajax.Langevin(step_size=lambda t: k / (100 * t)), batch_size=4)
        particles = {"a": THETA[:, 0], "b": THETA, "c": THETA[:, 1]}
        return short_run(problem, solver, particles, metrics=lambda particles: {"k": k + 0 * particles["a"].sum()})

    run(0.25)
    with compilations() as later:
        trace = run(0.5).trace
    assert not later
    np.testing.assert_allclose([trace["k"], trace["step_size"]], [[0.5] * 5, 0.005 / np.arange(1, 6)], rtol=1e-6)


def test_a_users_solver_compiles_once_and_sees_the_users_functions():
    class Shrinker:
        def __init__(self, factor):
            self.factor = factor

        def init(self, problem, particles, *, key):
            return pdajax.optax.Params(particles, None)

        def step(self, problem, state):
            outputs = problem.neuron(state.particles, problem.data[0].T)  # all at once, which its own function can
            return state._replace(particles=self.factor * state.particles), {"top": outputs.max()}

    short_run(solver=Shrinker(0.5), particles=THETA)
    with compilations() as later:
        solution = short_run(solver=Shrinker(0.25), particles=THETA)
    assert not later
    np.testing.assert_allclose(solution.particles, THETA / 4**5)
    np.testing.assert_allclose(solution.trace["top"][0], np.tanh(THETA @ X.T).max(), rtol=1e-5)


def test_closed_over_data_is_an_argument_and_may_change_in_place():
    sample = np.zeros((10_000, 2))
    problem = pdajax.Interaction(
        kernel=lambda a, b: 0.0, potential=lambda theta: jnp.mean((theta[None] - sample) ** 2), lambda2=0
    )
    for value in 1, 2, 3:
        sample[:] = value
        with compilations() as seen:
            found = pdajax.energy(problem, np.zeros((4, 2)))
        assert found == value**2 and (value == 1 or not seen)


def with_a_rule(kind, k):
    function = kind(lambda x: x)
    if kind is jax.custom_jvp:
        function.defjvps(lambda move, *_: k * move)
    else:
        function.defvjp(lambda x: (x, None), lambda _, slope: (k * slope,))
    return lambda x: function(x)


def by_diffrax(k):
    term, solver = diffrax.ODETerm(lambda t, y, _: -k * y), diffrax.Euler()
    return lambda t: diffrax.diffeqsolve(term, solver, 0, t, 0.1, 1.0, adjoint=diffrax.ForwardMode()).ys[0]


HIDDEN = {
    "an integer": lambda k: lambda x: x**k,
    "an exponent": lambda k: lambda x: x ** (k + 0.5),
    "a loop": lambda k: lambda x: jax.lax.fori_loop(0, 3, lambda _, y: (k + 0.5) * y, x),
    "a table under jit": lambda k: jax.jit(lambda x: jnp.sum(x * np.arange(k, k + 3.0))),
    "a forward rule": lambda k: with_a_rule(jax.custom_jvp, k),
    "a backward rule": lambda k: with_a_rule(jax.custom_vjp, k),
    "an ODE": by_diffrax,
}


@pytest.mark.parametrize("name", HIDDEN)
def test_what_is_no_argument_tells_programs_apart(name):
    two, again, three = (identity_of(HIDDEN[name](k), 1.0) for k in (2, 2, 3))
    assert two == again and hash(two) == hash(again) and two != three


def test_a_callback_counts_with_what_it_captures():
    k = types.SimpleNamespace(value=2)

    def scaled(x):
        factor = k.value
        return jax.pure_callback(lambda value: factor * value, jax.ShapeDtypeStruct((), "float32"), x)

    two, again = identity_of(scaled, 1.0), identity_of(scaled, 1.0)
    k.value = 3
    assert two == again != identity_of(scaled, 1.0)


def test_a_gradient_passes_through_what_a_function_closes_over():
    def closing(k):
        return pdajax.energy(replace(PROBLEM, neuron=lambda theta, x: k * jnp.tanh(theta @ x)), THETA)

    z = np.tanh(THETA @ X.T).mean(axis=0)
    terms = (2 * z - Y) * z
    np.testing.assert_allclose(jax.grad(closing)(2.0), terms.mean(), atol=1e-5 * np.abs(terms).mean())


@pytest.mark.parametrize("is_set", [False, True])
def test_on_an_explicit_mesh(is_set):
    problem = stated("activation", k := types.SimpleNamespace(value=0.5))
    problem = replace(problem, loss=lambda z, y: jax.nn.softplus(jnp.where(y > 0, -z, z)))
    mesh = jax.make_mesh((4,), ("i",), devices=jax.devices("cpu"))
    sharded = jax.device_put(THETA, jax.NamedSharding(mesh, jax.P("i")))
    for k.value in 0.5, 0.75:
        with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
            value, gradient = jax.jit(jax.value_and_grad(lambda theta: pdajax.energy(problem, theta)))(sharded)
        np.testing.assert_allclose(value, plain_energy(problem), rtol=1e-5)
        np.testing.assert_allclose(gradient, jax.grad(pdajax.energy, 1)(problem, THETA), atol=1e-7)


def test_under_shard_map():
    problem, mesh = stated("neuron", types.SimpleNamespace(value=0.5)), jax.sharding.Mesh(jax.devices("cpu"), "i")
    each = jax.shard_map(
        lambda theta: pdajax.energy(problem, theta)[None], mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i")
    )
    expected = [pdajax.energy(problem, part) for part in np.split(THETA, 4)]
    np.testing.assert_allclose(jax.jit(each)(THETA), expected, rtol=1e-5)


def design_of(model, **words):
    return pdajax.design.optimal(model, parameters=1.0, region=Box(lower=0, upper=1), **words)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: short_run(metrics=lambda p: {"m": float(np.mean(p))}), "function `metrics`.*float"),
        (lambda: design_of(lambda t, p: np.exp(-p * t)), "model.*jnp.exp for np.exp"),
        (lambda: design_of(lambda t, p: math.exp(-p * t)), "model.*jnp.exp for math.exp"),
        (lambda: design_of(lambda t, p: p if t > 0 else 0), "model.*jnp.where"),
        (lambda: design_of(jnp.multiply, family=np.exp), "family.*NumPy"),
        (lambda: design_of(jnp.multiply, criterion="c", of=math.log), "function `of`.*math"),
        (lambda: short_run(replace(PROBLEM, neuron=lambda theta, x: max(theta @ x, 0))), "neuron.*jnp.maximum"),
        (lambda: short_run(replace(PROBLEM, loss=Partial(lambda z, y: np.abs(z - y)))), "loss.*NumPy"),
        (lambda: short_run(solver=pdajax.MFLD(anneal=lambda t: 2 if t < 3 else 1)), "schedule `anneal`.*jnp.where"),
        (lambda: pdajax.empirical_bayes.fit(lambda m, x: math.log(m), [1.0]), "log_likelihood.*math"),
    ],
    ids=range(10),
)
def test_a_function_that_cannot_be_traced_is_named(call, message):
    with pytest.raises(ValueError, match=message.replace(".*", " can't take the arrays that JAX traces it with.*", 1)):
        call()
