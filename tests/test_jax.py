"""Compiling, dtypes, sweeps and the progress bar."""

import dataclasses
import re
import subprocess
import sys
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import pdajax
from pdajax import PDA, KineticLangevin, Status
from support import KEY, PROBLEM, compilations, short_run, start

X, Y = PROBLEM.data


def traced(problem, particles):
    return short_run(problem, particles=particles)


def of_size(examples, particles):
    arrays = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((examples, 2), (examples,), (particles, 2))]
    return dataclasses.replace(PROBLEM, data=tuple(arrays[:2])), arrays[2]


def test_lowers_for_accelerators_at_full_precision():
    text = jax.export.export(jax.jit(traced), platforms=["tpu", "cuda"])(*of_size(32, 64)).mlir_module()
    products = re.findall(r"stablehlo.dot_general.*", text)
    assert products and all("HIGHEST" in product for product in products)


def lowered(platform, function, *arguments):
    return jax.export.export(jax.jit(function), platforms=[platform])(*arguments).mlir_module()


def test_an_accelerator_passes_over_the_data_in_few_turns():
    def turns(platform):
        text = lowered(platform, traced, *of_size(100_000, 4096))
        return 100_000 / min(map(int, re.findall(r"dynamic_slice.*\(tensor<1x100000x2xf32>.*-> tensor<1x(\d+)x", text)))

    assert turns("cuda") == turns("tpu") < 8 < 300 < turns("cpu")


def test_neither_the_program_nor_its_memory_holds_the_data():
    small, large = (jax.jit(traced).lower(*of_size(n, 4096)) for n in (10_000, 100_000))
    assert len(large.as_text()) < 1.05 * len(small.as_text())
    assert large.compile().memory_analysis().temp_size_in_bytes < 100_000 * 4096 * 4 / 20


def test_fifty_solves_compile_once():
    def run(i):
        problem = dataclasses.replace(
            PROBLEM, data=(X + i / 100, Y), lambda1=0.01 * (1 + i), lambda2=1 if i % 2 else 0.1
        )
        return short_run(problem, PDA(sampler=KineticLangevin(step_size=0.1 / (1 + i))), key=jax.random.key(i))

    with compilations() as first:
        run(0)
    with compilations() as later:
        risks = {float(np.asarray(run(i).trace["risk"])[-1]) for i in range(50)}
    assert first and not later and len(risks) == 50


@pytest.mark.parametrize(("x64", "dtype"), [(True, "float32"), (True, "float64"), (False, "bfloat16")])
def test_dtypes_are_kept(x64, dtype):
    with jax.enable_x64(x64):
        particles = start(count=64).astype(dtype)
        solution = short_run(particles=particles)
        assert solution.particles.dtype == dtype and solution.status != Status.DIVERGED
        for solver in (PDA(batch_size=4, inner_batch_size=4), PDA(sampler=pdajax.MALA()), pdajax.MFLD(), pdajax.EFP()):
            state = jax.eval_shape(lambda solver=solver: solver.init(PROBLEM, particles, key=KEY))
            chex.assert_trees_all_equal_shapes_and_dtypes(
                state, jax.eval_shape(lambda s, v=solver: v.step(PROBLEM, s)[0], state)
            )


def member(values, key, y, **options):
    lambda1, lambda2, step, friction, offset, scale = values
    problem = dataclasses.replace(
        PROBLEM, neuron=pdajax.neurons.Simple(scale=scale), data=(X, y), lambda1=lambda1, lambda2=lambda2
    )
    solver = PDA(offset=offset, sampler=KineticLangevin(step_size=step, friction=friction))
    return short_run(problem, solver, start(problem, 64), key, **options)


def test_a_nested_sweep_equals_its_single_runs_under_one_bar(capsys):
    grid = jnp.array([[0.01, 0.01, 0.1, 2, 5, 1], [0.02, 0.005, 0.2, 3, 20, 2], [0.01, 0.01, 1e4, 1, 0, 1]])
    keys, ys = jax.random.split(KEY), jnp.stack([Y, -Y])
    inner = jax.vmap(lambda *arguments: member(*arguments, progress=True), (None, 0, 0))
    swept = jax.vmap(inner, (0, None, None))(grid, keys, ys)
    bar = capsys.readouterr().err
    assert "5/5" in bar and "risk=" in bar and bar.count("\n") == 1
    assert (swept.status == Status.DIVERGED).tolist() == [[False] * 2, [False] * 2, [True] * 2]
    with pytest.raises(ValueError, match="is a sweep"):
        pdajax.certify(PROBLEM, swept, key=KEY)
    predictions = swept.predict(X)
    for i, j in np.ndindex(2, 2):
        single = member(grid[i], keys[j], ys[j])
        np.testing.assert_allclose(swept.particles[i, j], single.particles, atol=1e-4)
        np.testing.assert_allclose(predictions[i, j], single.predict(X), atol=1e-4)


def test_metrics_and_a_broken_bar(monkeypatch):
    monkeypatch.setattr("pdajax._driver.progress.tqdm", None)
    trace = short_run(metrics=lambda theta: {"squares": (theta**2).mean(axis=0)}, progress=True).trace
    np.testing.assert_allclose(trace["squares"].sum(axis=1), trace["regularizer"], rtol=1e-5)
    with pytest.raises(ValueError, match="'risk'"):
        short_run(metrics=lambda theta: {"risk": theta.sum()})


@pytest.mark.parametrize("solver", [PDA(), pdajax.AugmentedPDA(), pdajax.GradientDescent(step_size=0.5)], ids=range(3))
def test_checkify_finds_only_a_users_own_nan(solver):
    def run(offset):
        problem = dataclasses.replace(PROBLEM, neuron=lambda theta, x: jnp.tanh(theta @ x) * jnp.sqrt(offset))
        return short_run(problem, solver).status

    checked = jax.jit(checkify.checkify(run, errors=checkify.nan_checks))
    assert checked(1.0)[0].get() is None and "sqrt" in checked(-1.0)[0].get()


def test_what_needs_float64_runs_on_the_cpu():
    """Another of the CPU's devices stands for an accelerator that is the default."""
    with jax.default_device(jax.devices("cpu")[-1]):
        design = pdajax.design.optimal(jnp.multiply, parameters=1.0, region=pdajax.domains.Box(lower=0, upper=1))
        prior = pdajax.empirical_bayes.normal([-3.0, 3.0], 1)
    assert design.solution.particles.devices() == prior.solution.particles.devices() == {jax.devices("cpu")[0]}


class Bare(NamedTuple):
    particles: jax.Array


class Scaling:
    factor = 0.5

    def init(self, problem, particles, *, key):
        return Bare(particles)

    def step(self, problem, state):
        return Bare(self.factor * state.particles), {"top": state.particles.max()}


def test_a_users_own_solver():
    solver = Scaling()
    solution = short_run(solver=solver)
    np.testing.assert_allclose(solution.state.particles, start(count=64) / 32)
    assert solution.status == Status.NOT_CONVERGED and set(solution.trace) == {"risk", "regularizer", "energy", "top"}
    solver.factor = 1e8
    with pytest.warns(pdajax.ConvergenceWarning, match="step 3 "):
        assert np.isfinite(short_run(solver=solver).particles).all()


def test_a_users_step_must_keep_the_particles_form():
    solver = Scaling()
    solver.factor = np.ones((3, 1, 1), np.float32)
    with pytest.raises(ValueError, match="keep the particles' shapes"):
        short_run(solver=solver)


def test_import_is_light_and_changes_no_setting():
    script = """
import sys, jax, optax
before = dict(jax.config.values)
import pdajax
assert dict(jax.config.values) == before and not {"sklearn", "pandas", "matplotlib"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # which fails once a device has been used
"""
    subprocess.run([sys.executable, "-c", script], check=True)
