"""`grad` and `jvp` through `solve` at a temperature, against differences of `quadrature`."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pdajax
from pdajax import MFLD, PDA, AugmentedPDA, Constraint
from pdajax.domains import Box, Finite, Torus
from support import ERRORS, KEY, LIKE, PROBLEM, assert_mean, may_end, short_run, start

X, Y = (np.float32(rows) for rows in PROBLEM.data)
KEYS, STEP = jax.random.split(KEY, 8), 0.02


def network(changes):
    """The two λ, the targets, the inputs, a float that the neuron closes over, and the first rows' weights."""
    lambda1, lambda2, targets, inputs, gain, weight = 1 + changes
    return pdajax.Problem(
        neuron=lambda theta, x: gain * jnp.tanh(theta @ x),
        loss=pdajax.losses.squared,
        data=(inputs * X, targets * Y),
        sample_weight=jnp.where(np.arange(32) < 4, weight**4, 1),
        lambda1=1e-2 * lambda1,
        lambda2=1e-2 * lambda2,
    )


def two_wells(changes):
    """The mass that each holds is most of the derivative, and no path sees it."""
    tilt, lambda2 = changes
    return pdajax.Moments(
        features=lambda t: jnp.array([(t * (t - 2)) ** 2, t]),
        loss=lambda m: m[0] + 0.05 * (m[1] - 1.2 - tilt) ** 2,
        lambda1=1e-3,
        lambda2=0.25 * (1 + lambda2),
    )


def walled(changes):
    box = Box(lower=-0.5 + changes[0], upper=1 + changes[1])
    return pdajax.Moments(features=lambda t: t, loss=lambda m: (m - 1.2) ** 2, domain=box, lambda2=0.3)


def repelling(changes):
    def kernel(a, b):
        return (1 + changes[0]) * jnp.exp(-((a - b) ** 2))

    return pdajax.Interaction(kernel=kernel, convex=True, lambda1=0.1 * (1 + changes[1]), lambda2=0.05)


def mixture(changes):
    def log_likelihood(mean, x):
        return -(((x - mean) / (1 + changes[0])) ** 2) / 2

    return pdajax.Mixture(log_likelihood=log_likelihood, data=2 * X[:, 0] + changes[1], lambda1=0.01, lambda2=0.05)


def on_a_circle(changes):
    period = 2 * (1 + changes[0])
    potential = lambda t: jnp.cos(2 * np.pi * t / period)  # noqa: E731
    return pdajax.Moments(features=potential, loss=lambda m: m, domain=Torus(period=period), lambda2=0.3)


def chosen(changes):
    values = Finite(values=jnp.array([-1.0, 0.5, 2.0]) + changes[0] * np.array([0, 0, 1]))
    return pdajax.Moments(features=lambda t: t, loss=lambda m: (m - 1) ** 2, domain=values, lambda2=0.5 + changes[1])


def square(theta):
    return jnp.sum(theta**2)


@functools.cache
def exact_slopes(stated, count, like=()):
    def mean_square(changes):
        with jax.enable_x64():
            exact = pdajax.quadrature.solve(stated(changes), like=np.zeros(like))
        return np.sum(exact.mass * (exact.points**2).sum(axis=-1))

    return np.array([(mean_square(STEP * unit) - mean_square(-STEP * unit)) / (2 * STEP) for unit in np.eye(count)])


def mean_square(stated, solver, like, steps, changes, key, **options):
    problem = stated(changes)
    particles = pdajax.init_particles(problem, like=np.zeros(like, np.float32), num_particles=512, key=key, scale=1.0)
    return pdajax.expect(problem, pdajax.solve(problem, solver, particles, num_steps=steps, key=key, **options), square)


def assert_near(slopes, exact):
    """A single run is within a tenth of the largest, and their mean within its standard errors and a sampler's bias."""
    assert (np.std(slopes, axis=0) < 0.1 * np.abs(exact).max()).all()
    assert_mean(slopes, exact, bias=0.02 * np.abs(exact))


@pytest.mark.parametrize(
    ("stated", "count", "like", "solver", "steps"),
    [
        (network, 6, (2,), AugmentedPDA(), 20),
        (network, 6, (2,), PDA(), 200),
        (two_wells, 2, (), MFLD(), 100),
        (walled, 2, (), MFLD(), 30),
        (repelling, 2, (), MFLD(), 20),
        (mixture, 2, (), AugmentedPDA(), 30),
        (on_a_circle, 1, (), MFLD(), 30),
        (chosen, 2, (), MFLD(), 30),
    ],
    ids=["network", "by PDA", "two wells", "box", "interaction", "mixture", "torus", "finite"],
)
@pytest.mark.heavy
def test_it_is_that_of_quadrature(stated, count, like, solver, steps):
    gradient = jax.grad(functools.partial(mean_square, stated, solver, like, steps))
    assert_near([gradient(jnp.zeros(count), key) for key in KEYS], exact_slopes(stated, count, like))


@pytest.mark.heavy
def test_a_constraint_that_binds_is_followed_and_one_that_does_not_is_ignored():
    """Under `E θ ≥ a` the optimum is normal, with the mean `a` and the variance `λ₂/2λ₁`."""

    def stated(changes):
        limits = [
            Constraint(function=lambda t: t, lower=1 + changes[0]),
            Constraint(function=square, upper=9 + changes[1]),
        ]
        return pdajax.Moments(
            features=jnp.sin, loss=lambda m: 0 * m, lambda1=1 + changes[2], lambda2=0.5, constraints=limits
        )

    gradient = jax.grad(functools.partial(mean_square, stated, MFLD(), (), 60))
    slopes = np.array([gradient(jnp.zeros(3), key) for key in KEYS])
    assert_near(slopes[:, ::2], np.array([2, -0.25]))
    assert not slopes[:, 1].any()


@pytest.mark.heavy
def test_the_path_can_still_be_followed():
    def size(changes, key):
        solution = pdajax.solve(network(changes), MFLD(), start(count=256), num_steps=20, key=key, derivative="path")
        return jnp.mean(jnp.sum(solution.particles**2, axis=1))

    gradient = jax.jit(jax.grad(size))
    slopes = np.array([gradient(jnp.zeros(6), key) for key in KEYS])
    error = slopes.std(axis=0, ddof=1) / len(KEYS) ** 0.5
    assert (error < 0.1).all() and (abs(slopes.mean(axis=0) - exact_slopes(network, 6, (2,))) < ERRORS * error).all()


@pytest.mark.heavy
def test_a_run_that_ends_in_its_warm_up_has_the_derivative_of_the_closed_form():
    random = np.random.default_rng(0)
    x = np.float32(random.normal(size=(5000, 2)))
    y = np.float32(x @ [1, -1] + 0.1 * random.normal(size=len(x)))

    def first_weight(lambda1, key):
        problem = pdajax.Problem(neuron=jnp.dot, loss=pdajax.losses.squared, data=(x, y), lambda1=lambda1, lambda2=1e-6)
        solution = pdajax.solve(problem, AugmentedPDA(), start(count=32), num_steps=2, key=key)
        return solution.predict(np.eye(2))[0], solution.state.is_warming_up

    slopes, is_warming_up = zip(*(jax.grad(first_weight, has_aux=True)(0.1, key) for key in KEYS), strict=True)
    hessian = x.T @ x / len(y) + 0.2 * np.eye(2)
    assert all(is_warming_up)
    assert_near(slopes, -2 * np.linalg.solve(hessian, np.linalg.solve(hessian, x.T @ y / len(y)))[0])


def solved(lambda1, lambda2=1e-2, solver=None):
    return short_run(replace(PROBLEM, lambda1=lambda1, lambda2=lambda2), solver or MFLD())


def test_every_transformation_gives_the_same():
    """The solutions leave `jit` and `vmap` before they are used. One member is at no temperature."""

    def total(solution):
        return solution.predict(X[:3]).sum() + pdajax.energy(PROBLEM, solution).sum()

    lambda1, lambda2 = np.float32([1e-2, 2e-2]), np.float32([1e-2, 0])
    alone = [jax.grad(lambda a, b=b: total(solved(a, b)))(a) for a, b in zip(lambda1, lambda2, strict=True)]
    swept = jax.grad(lambda a: total(jax.jit(jax.vmap(solved))(a, lambda2)))(lambda1)
    value, forward = jax.jvp(lambda a: total(solved(a)), (lambda1[0],), (np.float32(1),))
    np.testing.assert_allclose(swept, alone, rtol=0.02)
    np.testing.assert_allclose([value, forward], [total(solved(lambda1[0])), alone[0]], rtol=1e-3)


USES = {
    "particles": lambda solution: solution.particles.mean(),
    "bare": lambda solution: pdajax.predict(PROBLEM, solution.particles, X).sum(),
    "state": lambda solution: pdajax.energy(PROBLEM, solution.state),
    "trace": lambda solution: solution.trace["risk"][-1],
    "dual": lambda solution: solution.state.dual[0],
    "diagnosis": lambda solution: pdajax.diagnose(PROBLEM, solution).scale,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_use_that_cannot_have_it_gets_nan(use):
    assert np.isnan(jax.grad(lambda a: use(solved(a)))(1e-2))
    assert np.isnan(jax.jvp(lambda a: use(solved(a)), (1e-2,), (1.0,))[1])


def test_a_finished_solution_is_differentiated_in_its_particles_as_they_are():
    solution = solved(1e-2)
    found = jax.grad(pdajax.energy, 1, allow_int=True)(PROBLEM, solution).particles
    np.testing.assert_allclose(found, jax.grad(pdajax.energy, 1)(PROBLEM, solution.particles), atol=1e-8)


def test_resume_gives_it_too():
    def through(run):
        return jax.grad(lambda a: run(replace(PROBLEM, lambda1=a)).predict(X[:1])[0])(1e-2)

    first = pdajax.solve(PROBLEM, MFLD(), start(count=64), num_steps=30, key=KEY)
    resumed = through(lambda problem: pdajax.resume(problem, MFLD(), first.state, num_steps=5))
    assert resumed == through(lambda problem: pdajax.solve(problem, MFLD(), start(count=64), num_steps=35, key=KEY)) < 0


def hinge(z, y):
    return jnp.maximum(0.3 - z * jnp.sign(y), 0)


STREAM = pdajax.Stream(sample=lambda key, size: (X[:size], Y[:size]), batch_size=8)
REFUSED = {
    "a large sample": replace(PROBLEM, data=STREAM),
    "a Functional doesn't allow": pdajax.Functional(energy=lambda theta: theta.var(), lambda2=1e-2),
    "finite where two": pdajax.Interaction(kernel=lambda a, b: -jnp.log(square(a - b)), lambda2=1e-2),
    "kink": replace(PROBLEM, loss=hinge),
}


@pytest.mark.parametrize(("cause", "problem"), REFUSED.items(), ids=REFUSED)
@may_end("NOT_")
def test_a_case_that_is_not_covered_names_its_cause(cause, problem):
    def size(lambda1):
        return pdajax.expect(problem, short_run(replace(problem, lambda1=lambda1), MFLD()), square)

    with pytest.raises(ValueError, match=cause):
        jax.grad(size)(1e-2)


def test_so_do_a_second_derivative_and_a_wrong_name():
    with pytest.raises(ValueError, match="only its first derivative"):
        jax.hessian(lambda a: solved(a).predict(X[:1])[0])(1e-2)
    with pytest.raises(ValueError, match='"optimum" or "path"'):
        short_run(derivative="implicit")


@may_end("INVALID")
def test_a_frozen_run_has_none():
    assert np.isnan(jax.grad(lambda a: solved(a).predict(X[:1])[0])(-1.0))


def test_expect_counts_masses_and_takes_any_pytree():
    atoms = pdajax.Solution(particles=X[:2], state=None, status=np.int32(0), trace={}, _neuron=None)
    found = pdajax.expect(PROBLEM, atoms, lambda theta: {"is_high": theta[0] > 0, "outer": jnp.outer(theta, LIKE + 1)})
    assert found["is_high"] == 0.5 and np.allclose(found["outer"][:, 0], X[:2].mean(axis=0))
