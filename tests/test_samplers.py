"""Each sampler on potentials whose moments are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

import pdajax
from pdajax import MALA, KineticLangevin, Langevin, Status
from pdajax._base.random import normal_like, threefry
from support import KEY, assert_mean, may_end

pytestmark = pytest.mark.usefixtures("strict")
COUNT = 20_000


def kink(theta, x):
    return 10 * jax.nn.relu(theta)


def potential(neuron=kink):
    """With a dual of g, f = g·h(θ) + θ²/2. The loss is flat, so a solver's dual stays 0."""
    return pdajax.Problem(neuron=neuron, loss=lambda z, y: 0 * z, data=([0.0], None), lambda1=0.5, lambda2=1.0)


GAUSSIAN, NORMAL = potential(), jax.random.normal(KEY, (COUNT,))


@pytest.mark.parametrize(
    ("sampler", "variance"),
    [
        (MALA(step_size=0.5, num_steps=60), 1),
        (Langevin(step_size=0.5, num_steps=60), 1 / (1 - 0.5 / 2)),
        (Langevin(step_size=0.2, num_steps=60), 1 / (1 - 0.2 / 2)),
        (KineticLangevin(step_size=1.0, num_steps=60), 1),
    ],
)
def test_variance_on_a_gaussian(sampler, variance):
    draws = pdajax.sample_gibbs(GAUSSIAN, [0.0], 0.1 * NORMAL, sampler=sampler, key=KEY)
    assert_mean(draws**2, variance)


@pytest.mark.parametrize("inner", [1, 2])
def test_kinetic_keeps_its_variance_on_short_scans(inner):
    solver = pdajax.PDA(offset=1e6, sampler=KineticLangevin(num_steps=inner))
    assert_mean(pdajax.solve(GAUSSIAN, solver, 0.1 * NORMAL, num_steps=60, key=KEY).particles ** 2, 1)


@pytest.mark.parametrize("sampler", [Langevin(num_steps=50_000), KineticLangevin(num_steps=1000), MALA(num_steps=2000)])
def test_the_automatic_step_sees_a_kink(sampler):
    def moment(power):
        return integrate.quad(lambda t: t**power * np.exp(-(t**2) / 2 - 10 * max(t, 0)), -9, 9, points=[0])[0]

    draws = pdajax.sample_gibbs(GAUSSIAN, [1.0], NORMAL[:2000], sampler=sampler, key=KEY)
    assert_mean(draws**2, moment(2) / moment(0))


@may_end("DIVERGED")
def test_mala_hides_no_nan():
    problem = potential(lambda theta, x: jnp.sqrt(theta + 1))
    solution = pdajax.solve(
        problem, pdajax.PDA(offset=0, sampler=MALA(step_size=0.5)), jnp.zeros(64), num_steps=3, key=KEY
    )
    assert solution.status == Status.DIVERGED and np.isfinite(solution.particles).all()


def test_noise_is_threefry_and_normal():
    counter = jnp.arange(100, dtype=jnp.uint32)
    np.testing.assert_array_equal(threefry(KEY, 0 * counter, counter), jax.random.bits(KEY, (100,)))
    noise = np.asarray(normal_like(KEY, jnp.zeros((COUNT, 3))))
    assert stats.kstest(noise.ravel(), "norm").pvalue > 1e-4
    assert_mean(noise[:, :, None] * noise[:, None, :], np.eye(3))
    np.testing.assert_array_equal(normal_like(KEY, jnp.zeros((7, 2))), noise[:7, :2])
