"""The status sees a wrong shape that costs only entropy, and raises no alarm at exact draws from the optimum."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import xlogy

import pdajax
from pdajax import Status
from pdajax.domains import Box, Torus
from support import judged

HEAT = 0.05  # λ₂


def no_kernel(a, b):
    return 0 * jnp.sum(a * b)


def in_potential(surprise, domain=None, opaque=False):
    """Its optimum is `exp(−surprise)`."""

    def potential(theta):
        return HEAT * surprise(theta)

    if opaque:
        return pdajax.Functional(energy=lambda theta: jax.vmap(potential)(theta).mean(), lambda2=HEAT, domain=domain)
    return pdajax.Interaction(kernel=no_kernel, potential=potential, lambda2=HEAT, domain=domain)


def two_wells(theta, width=3.0):
    """They are equally deep, so they should hold mass in proportion to their widths."""
    return jnp.sum(jnp.where(theta > 0, (theta - 20) / width, theta + 20) ** 2) / 2


def in_two_wells(random, count, share, width=3.0):
    normal = random.normal(size=(count, 1))
    return np.where(np.arange(count)[:, None] < share * count, 20 + width * normal, normal - 20)


def flat_wells(theta):
    return 1e4 * jnp.sum(jax.nn.relu(abs(abs(theta) - 20) - 1) ** 2)


@pytest.mark.parametrize(("opaque", "count"), [(False, 256), (False, 2000), (True, 600)])
def test_wrong_shares_between_level_wells_fail_by_no_more_than_they_cost(opaque, count):
    problem = in_potential(two_wells, opaque=opaque)
    assert judged(problem, in_two_wells(np.random.default_rng(0), count, 0.75))[0] == Status.OK
    status, figures = judged(problem, in_two_wells(np.random.default_rng(0), count, 0.15))
    cost = HEAT * (xlogy(0.15, 0.15 / 0.75) + xlogy(0.85, 0.85 / 0.25))
    assert status == Status.NOT_CONVERGED and cost / 2 < figures.unsettled < cost


def test_a_traced_status_sees_it_too():
    problem, particles = in_potential(two_wells), np.float32(in_two_wells(np.random.default_rng(0), 256, 0.15))
    traced, plain = jax.jit(pdajax.diagnose)(problem, particles), pdajax.diagnose(problem, particles)
    assert traced.status == plain.status == Status.NOT_CONVERGED
    np.testing.assert_allclose(traced.unsettled, plain.unsettled, atol=0.01 * plain.scale)


LAWS = {  # minus the log of each one's density, its domain, and exact draws
    "a rare well": (lambda t: two_wells(t, 0.01), None, lambda r, m: in_two_wells(r, m, 1 / 101, 0.01)),
    "flat wells": (flat_wells, None, lambda r, m: r.uniform(19, 21, (m, 1)) * r.choice([-1, 1], (m, 1))),
    "heavy tails": (lambda t: 2.5 * jnp.log1p(t[0] ** 2 / 4), None, lambda r, m: r.standard_t(4, (m, 1))),
    "at a wall": (jnp.sum, Box(lower=0, upper=50), lambda r, m: r.exponential(size=(m, 1))),
    "round": (lambda t: -2 * jnp.cos(t[0]), Torus(period=2 * np.pi), lambda r, m: r.vonmises(0, 2, (m, 1))),
}


@pytest.mark.parametrize("name", LAWS)
def test_exact_draws_raise_no_alarm(name):
    surprise, domain, draw = LAWS[name]
    problem = in_potential(surprise, domain)
    assert all(judged(problem, draw(np.random.default_rng(seed), 256))[0] == Status.OK for seed in range(20))
