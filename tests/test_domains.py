"""Every sampler and solver on a box, a sphere and a torus at once, against the exact law on each."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import pdajax
from pdajax.domains import Box, Sphere, Torus
from support import ERRORS, KEY, assert_mean, start

COUNT = 1000
POLE = np.array([2, -1, 2]) / 3
LIKE = {"wall": np.float32(0), "direction": np.zeros(3, np.float32), "angle": np.float32(0)}
DOMAIN = {"wall": Box(lower=-0.5, upper=2), "direction": Sphere(), "angle": Torus(period=np.pi)}
SAMPLERS = pdajax.KineticLangevin, pdajax.Langevin, pdajax.MALA


def neuron(theta, strength):
    return strength * (theta["wall"] ** 2 / 2 - 5 * theta["direction"] @ POLE - 2 * jnp.cos(2 * theta["angle"]))


def linear(z, _):
    return z


def tilted(strength, domain=DOMAIN):
    """With a linear loss the optimum is `exp(−neuron)`: at strength 0, the uniform law."""
    data = np.full(1, strength, np.float32), None
    return pdajax.Problem(neuron=neuron, loss=linear, data=data, lambda1=0, lambda2=1, domain=domain)


def assert_inside(particles):
    assert particles["wall"].min() >= -0.5 and particles["wall"].max() <= 2
    assert particles["angle"].min() >= 0 and particles["angle"].max() < np.pi
    np.testing.assert_allclose(np.linalg.norm(particles["direction"], axis=1), 1, atol=1e-6)


def assert_law(particles, strength, inflation=0.0):
    """A truncated Gaussian, von Mises–Fisher and von Mises; or uniform. A sampler may widen each by `inflation`."""
    assert_inside(particles)
    law = stats.truncnorm(-0.5, 2) if strength else stats.uniform(-0.5, 2.5)
    shares = law.cdf(particles["wall"])
    assert stats.kstest(shares, "uniform").pvalue > 1e-3
    assert np.sum(np.abs(shares - 0.5) > 0.49) < 0.02 * COUNT + ERRORS * (0.02 * COUNT) ** 0.5  # no pile-up at a wall
    along, cosine = (1 / np.tanh(5) - 1 / 5, special.i1(2) / special.i0(2)) if strength else (0, 0)
    assert_mean(particles["direction"], along * POLE, strength * inflation * (1 - along))
    assert_mean(
        (particles["direction"] @ POLE) ** 2, 1 - 2 * along / 5 if strength else 1 / 3, strength * inflation / 2
    )
    assert_mean(np.cos(2 * particles["angle"]), cosine, strength * inflation * (1 - cosine))
    assert_mean(np.sin(2 * particles["angle"]), 0)


def huddled():
    """All in one corner, on a wall."""
    return {"wall": jnp.full(COUNT, 2.0), "direction": jnp.tile(jnp.eye(3)[1], (COUNT, 1)), "angle": jnp.ones(COUNT)}


def test_particles_start_uniform():
    assert_law(start(tilted(1), COUNT, LIKE), 0)


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("strength", [0, 1])
def test_each_sampler_draws_the_law(sampler, strength):
    particles = pdajax.sample_gibbs(tilted(strength), [1.0], huddled(), sampler=sampler(num_steps=500), key=KEY)
    assert_law(particles, strength, inflation=0.05 * (sampler is pdajax.Langevin))


@pytest.mark.parametrize("solver", [pdajax.MFLD, pdajax.AugmentedPDA, pdajax.PDA, pdajax.EFP])
def test_each_solver_reaches_the_law(solver):
    solution = pdajax.solve(tilted(1), solver(), huddled(), num_steps=200, key=KEY)
    assert solution.status == pdajax.Status.OK
    assert_law(solution.particles, 1)


def test_descent_comes_back_inside_and_stops_at_a_wall():
    problem = tilted(1, DOMAIN | {"wall": Box(lower=0.5, upper=2)})
    outside = {
        "wall": jnp.array([-3.0, 9.0]),
        "direction": jnp.array([[0, 0, 0], [0, 7.0, 0]]),
        "angle": jnp.array([-1.0, 40]),
    }
    solution = pdajax.solve(problem, pdajax.GradientDescent(step_size=0.1), outside, num_steps=100, key=KEY)
    assert_inside(solution.particles)
    assert solution.status == pdajax.Status.OK and (solution.particles["wall"] == 0.5).all()
    np.testing.assert_allclose(solution.particles["direction"], [POLE, POLE], atol=1e-5)
    np.testing.assert_allclose(np.sin(solution.particles["angle"]), 0, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"wall": Box(lower=1, upper=1)}, "lower must be below its upper"),
        ({"wall": Box(lower=0, upper=np.inf)}, "upper must be finite"),
        ({"wall": Sphere()}, "at least 2 numbers"),
        ({"angle": Torus(period=0)}, "period must be positive"),
        ({"direction": Torus(period=[1, 2])}, r"doesn't fit a leaf of shape \(3,\)"),
        ({"direction": Sphere}, "domain must be Torus"),
        ({"other": None}, "pytree prefix of a particle"),
        ({"wall": None}, "lambda1 must be finite and positive"),
    ],
)
def test_errors_name_the_cause(change, message):
    problem = dataclasses.replace(tilted(1), domain=DOMAIN | change)
    with pytest.raises((ValueError, TypeError), match=message):
        pdajax.solve(problem, pdajax.PDA(), huddled(), num_steps=1, key=KEY)
