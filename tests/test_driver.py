"""The driver as people use it: interrupted, differentiated, subclassed, and under JAX's other settings."""

import dataclasses
import os
import signal
import subprocess
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pdajax
from pdajax import PDA, AugmentedPDA, KineticLangevin, Status
from pdajax._base import compile as _compile
from support import KEY, PROBLEM, compilations, may_end, short_run, start

X, Y = PROBLEM.data


def test_another_length_compiles_nothing_and_a_bar_needs_no_callback(capsys):
    short_run()
    particles = start(count=64)
    with compilations() as seen:
        solution = pdajax.solve(PROBLEM, PDA(), particles, num_steps=1500, key=KEY, progress=True)
    assert not seen and "1500/1500" in capsys.readouterr().err
    assert solution.state.step == 1500 and (np.diff(solution.trace["grad_evals"]) >= 2).all()


def test_blocks_give_what_one_loop_gives():
    whole = jax.jit(lambda: short_run())()
    np.testing.assert_allclose(whole.particles, short_run().particles, atol=1e-5)
    state = short_run().state
    resumed = jax.jit(lambda: pdajax.resume(PROBLEM, PDA(), state, num_steps=5).particles)()  # with nothing traced
    np.testing.assert_allclose(resumed, pdajax.resume(PROBLEM, PDA(), state, num_steps=5).particles, atol=1e-5)


def test_ctrl_c_stops_a_run_that_would_take_days():
    script = """
import signal
import pdajax
from support import *
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
try:
    pdajax.solve(PROBLEM, pdajax.PDA(), start(count=64), num_steps=10**9, key=KEY, progress=True)
except KeyboardInterrupt as error:
    assert isinstance(error, pdajax.Interrupted) and len(error.solution.trace["risk"]) == error.solution.state.step > 0
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, stderr=subprocess.PIPE) as process:
        try:
            while b"risk=" not in (shown := process.stderr.read1()):
                assert shown
            process.send_signal(signal.SIGINT)
            process.communicate(timeout=120)
            assert process.returncode == 0
        finally:
            process.kill()


def test_only_a_few_programs_are_kept(monkeypatch):
    monkeypatch.setattr(_compile, "KEPT_PROGRAMS", 2)
    double = _compile.compiled(lambda x: 2 * x)
    with compilations() as seen:
        for size in 1, 2, 2, 1, 3, 4, 1:
            double(np.ones(size))
    assert len(seen) == 5


def wide(theta, x):
    return jnp.tanh(jnp.linspace(0, 1, 512) * (theta @ x)).mean()


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint])
def test_a_wrapped_neuron_is_tiled_as_a_bare_one(wrap):
    problem = dataclasses.replace(PROBLEM, neuron=wrap(wide))
    x, theta = jax.ShapeDtypeStruct((4000, 2), jnp.float32), start(count=64)
    program = jax.jit(pdajax.predict).lower(problem, theta, x).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4000 * 64 * 512 * 4 / 20


def test_a_users_products_lower_at_full_precision():
    matrix = np.float32([[2, 1], [1, 2]])
    problem = dataclasses.replace(PROBLEM, regularizer=lambda theta: theta @ matrix @ theta)
    run = jax.jit(lambda theta: short_run(problem, AugmentedPDA(), theta))
    text = jax.export.export(run, platforms=["tpu"])(start(count=64)).mlir_module()
    assert text.count("stablehlo.dot_general") == text.count("precision = [HIGHEST, HIGHEST]") > 0


def test_other_keys_and_strict_promotion():
    with jax.default_prng_impl("rbg"), jax.legacy_prng_key("error"), jax.numpy_dtype_promotion("strict"):
        solution = short_run(particles=np.asarray(start(count=64)), key=jax.random.key(0))
        assert pdajax.resume(PROBLEM, PDA(), solution.state, num_steps=300).status == Status.OK


def test_one_particle():
    solution = pdajax.solve(PROBLEM, PDA(), start(count=1), num_steps=300, key=KEY)
    assert solution.state.step == 300 and np.mean(solution.trace["risk"][100:]) < np.mean(Y**2) / 2


def test_a_fixed_step_keeps_the_lead():
    sampler = KineticLangevin(num_steps=2, step_size=0.1, friction=14.0)
    led, unled = (short_run(solver=PDA(sampler=sampler, lead=lead)).particles for lead in (None, False))
    assert abs(led - unled).max() > 1e-3


def test_a_stream_is_never_asked_for_more_than_its_batch():
    def sample(key, size):
        assert size <= 4
        return pdajax.datasets.teacher(key, size, weights=jnp.array([0.6, -0.8]))

    problem = dataclasses.replace(PROBLEM, data=pdajax.Stream(sample=sample, batch_size=4))
    assert jax.eval_shape(lambda: short_run(problem, PDA(history=5))).particles.shape == (64, 2)


class Clipped(PDA):
    def step(self, problem, state):
        state, info = super().step(problem, state)
        return dataclasses.replace(state, particles=state.particles.clip(0)), info | {"own": state.step}


def test_a_subclass_that_overrides_step_is_used():
    solution = short_run(solver=Clipped())
    assert solution.particles.min() == 0 and solution.trace["own"].tolist() == [1, 2, 3, 4, 5]
    np.testing.assert_allclose(solution.trace["risk"][-1], np.mean((solution.predict(X) - Y) ** 2) / 2, rtol=1e-5)


class Held(NamedTuple):
    particles: jax.Array
    dual: jax.Array


class Still(NamedTuple):
    dual: jax.Array

    def init(self, problem, particles, *, key):
        return Held(particles, self.dual)

    def step(self, problem, state):
        return state, {}


@pytest.mark.parametrize(("steps", "status"), [(1, Status.NOT_CONVERGED), (400, Status.OK)])
@may_end("NOT_CONVERGED")
def test_a_users_solver_with_a_dual_gets_our_status(steps, status):
    ours = pdajax.solve(PROBLEM, PDA(), start(count=64), num_steps=steps, key=KEY)
    assert short_run(solver=Still(ours.state.dual), particles=ours.particles).status == ours.status == status
