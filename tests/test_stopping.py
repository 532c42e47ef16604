"""A run with a tolerance stops when it has arrived, and not before."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

import pdajax
from pdajax._driver.stopping import ends_stretch, steps_left_in_stretch
from pdajax._solvers.state import bare_state
from support import KEY, PROBLEM, compilations, may_end, start


def test_the_host_and_the_loop_cut_the_same_stretches():
    steps = np.arange(1, 300)
    ends = ends_stretch(replace(bare_state(np.zeros(1, np.float32)), step=jnp.asarray(steps)))
    assert ends.tolist() == [steps_left_in_stretch(int(step) - 1) == 1 for step in steps]


def test_another_tolerance_compiles_nothing():
    particles = start(count=64)
    pdajax.solve(PROBLEM, pdajax.PDA(), particles, num_steps=1000, tolerance=0.1, key=KEY)
    with compilations() as seen:
        solution = pdajax.solve(PROBLEM, pdajax.PDA(), particles, num_steps=2000, tolerance=0.05, key=KEY)
    assert not seen and solution.state.step < 2000


def test_an_energy_of_exactly_zero_is_level():
    problem = pdajax.Functional(energy=lambda particles: jnp.mean(jax.nn.relu(particles) ** 2), lambda2=0)
    solver = pdajax.GradientDescent(step_size=1.0)
    solution = pdajax.solve(problem, solver, np.ones(8), num_steps=100, tolerance=0.01, key=KEY)
    assert solution.trace["risk"][-1] == 0 and solution.state.step < 10 and solution.status == pdajax.Status.OK


def parity(key, size):
    x = jax.random.rademacher(key, (size, 20), jnp.float32)
    return x, x[:, :4].prod(axis=1)


@may_end("NOT_CONVERGED")
def test_a_plateau_stops_no_run():
    neuron, stream = pdajax.neurons.Bounded(), pdajax.Stream(sample=parity, batch_size=64)
    problem = pdajax.Problem(neuron=neuron, loss=pdajax.losses.logistic, data=stream, lambda1=1e-4, lambda2=2e-6)
    solution = pdajax.solve(
        problem, pdajax.MFLD(), start(problem, 32, neuron.like(20)), num_steps=64, tolerance=0.01, key=KEY
    )
    assert solution.state.step == 64 and abs(solution.trace["risk"][-16:].mean() - np.log(2)) < 0.01


def test_batches_stop_a_run_only_once_they_can_show_the_tolerance():
    exact, noisy = (
        pdajax.solve(PROBLEM, pdajax.MFLD(batch_size=size), start(count=256), num_steps=3000, tolerance=0.02, key=KEY)
        for size in (None, 8)
    )
    scale, steps = pdajax.diagnose(PROBLEM, noisy).scale, int(noisy.state.step)
    assert exact.state.step < steps < 3000
    assert noisy.trace["risk"][steps // 2 : steps].std() / (steps / 8) ** 0.5 < 0.02 * scale
