"""No bound rests on a slope that JAX took at the brink of a branch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import entr
from scipy import optimize, special

import pdajax
from pdajax._objectives.tangents import Line, supporting
from pdajax.domains import Box
from support import KEY


def guarded(p):
    return p @ jnp.log(jnp.where(p > 0, p, 1))


def chances(x):
    return jnp.stack([x, 1 - x])


UNIT = Box(lower=0, upper=1)
OPTIMUM = -np.log1p(np.exp(-2))  # −0.126928, of the negative entropy plus twice the first chance
PROBLEM = pdajax.Moments(features=chances, loss=lambda p: guarded(p) + 2 * p[0], domain=UNIT)


def test_a_gap_closes_only_at_the_optimum(float64):
    solution = pdajax.solve(PROBLEM, pdajax.ConicDescent(), np.zeros(8), num_steps=20, gap=1e-6, key=KEY)
    assert solution.status == pdajax.Status.OK and abs(solution.trace["energy"][-1] - OPTIMUM) < 1e-6
    assert (solution.trace["energy"] - solution.trace["gap"] <= OPTIMUM).all()
    proof = pdajax.prove(PROBLEM, solution, gap=1e-5)
    assert proof.closed and proof.lower_bound <= OPTIMUM


def test_certify_energy_finds_it_too():
    bound = jax.jit(lambda theta: pdajax.certify_energy(PROBLEM, theta, key=KEY, num_steps=300))(np.zeros(8))
    assert OPTIMUM - 0.01 < bound.lower_bound <= OPTIMUM


def bump(x):
    """No point that is drawn at random sees it."""
    return jnp.maximum(1 - jnp.abs(x - 0.3) / 1e-4, 0)


@pytest.mark.parametrize(
    ("features", "loss", "optimum"),
    [
        (chances, PROBLEM.loss, OPTIMUM),
        (lambda x: -chances(x), lambda p: PROBLEM.loss(-p), OPTIMUM),
        (lambda x: chances(bump(x)), PROBLEM.loss, OPTIMUM),
        (chances, lambda p: jnp.where(p > 1e-12, p * jnp.log(jnp.maximum(p, 1e-12)), 0).sum() + 2 * p[0], OPTIMUM),
        (lambda x: x, lambda m: jax.nn.relu(-m) - jax.nn.relu(m), -1),
    ],
    ids=["guard", "negated", "narrow", "threshold", "two kinks that cancel"],
)
def test_a_proof_does_not_close_at_a_brink(features, loss, optimum):
    proof = pdajax.prove(pdajax.Moments(features=features, loss=loss, domain=UNIT), np.zeros(4), gap=1e-6)
    assert not proof.closed and -np.inf < proof.lower_bound <= optimum and proof.witness is not None


def test_each_row_of_a_network_has_its_own_brink():
    problem = pdajax.Problem(
        neuron=lambda theta, x: theta * x,
        loss=lambda z, y: guarded(z[None]) + y * z,
        data=(np.array([1.0, 0.5]), np.array([0.0, 1.0])),
        lambda1=0,
        lambda2=0,
        domain=UNIT,
    )
    optimum = optimize.minimize_scalar(lambda m: (m / 2 - special.entr([m, m / 2]).sum()) / 2, bounds=(0, 1)).fun
    assert -np.inf < pdajax.prove(problem, np.zeros(4), gap=1e-6).lower_bound <= optimum
    assert optimum - 0.01 < pdajax.certify_energy(problem, np.zeros(4), key=KEY).lower_bound <= optimum


def in_a_loop(p):
    return jax.lax.fori_loop(0, len(p), lambda j, total: total + guarded(p[j][None]), 0.0)


CONVEX = {
    "guard": guarded,
    "entr": lambda p: -entr(p).sum(),
    "root": lambda p: -jnp.where(p > 0, jnp.sqrt(jnp.where(p > 0, p, 1)), 0).sum(),
    "kinks": lambda p: (jax.nn.relu(0.5 - p) - jax.nn.relu(p - 0.5)).sum() + jnp.abs(p[0] - p[1]),
    "sign": lambda p: (jnp.sign(p) * p - 2 * jnp.sign(p) ** 2 * p).sum(),
    "order": lambda p: 2 * jnp.sort(p)[-1] - p[jnp.argmax(p)],
    "nested": lambda p: jax.nn.relu(jax.nn.relu(p - 0.5)).sum(),
    "loop": in_a_loop,
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", CONVEX)
def test_the_line_is_below_the_loss_and_touches_it(name, dtype, float64):
    loss, random = CONVEX[name], np.random.default_rng(0)
    at, inside = (
        random.choice([0, 0.25, 0.5, 1], (64, 3)).astype(dtype),
        random.uniform(0.1, 0.9, (64, 3)).astype(dtype),
    )
    others = np.r_[random.uniform(size=(256, 3)), random.uniform(size=(256, 3)) ** 8, at]

    def line_at(u, inside):
        return supporting(lambda p, _: loss(p), None, Line(u, *jax.value_and_grad(loss)(u)), inside)[0]

    u, height, slope = (np.float64(part) for part in jax.jit(jax.vmap(line_at))(at, inside))
    lines = height[:, None] + np.einsum("lj,loj->lo", slope, others[None] - u[:, None])
    eps = np.finfo(dtype).eps
    assert (lines <= np.asarray(jax.vmap(loss)(others)) + 8 * eps * (1 + np.abs(slope).sum(axis=1))[:, None]).all()
    assert (np.abs(u - at) < eps**0.5).all()
