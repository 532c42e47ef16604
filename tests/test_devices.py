"""Sharded particles and rows, in one process and in two."""

import os
import re
import socket
import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import pdajax
from pdajax._objectives import tiles
from support import KEY, PROBLEM, ROOT, blocks, short_run, start

COUNT = 1148  # a size that nothing else in the program has
COLLECTIVE = r"all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
SOLVER = pdajax.PDA(sampler=pdajax.KineticLangevin(num_steps=7))


def reachable(program, name):
    """The text of a compiled computation, and of all that it calls."""
    body = re.search(rf"^%{re.escape(name)} .*?^}}", program, re.M | re.S).group()
    called = {other for other in re.findall(r"%([\w.-]+)", body) if other != name and f"\n%{other} (" in program}
    return body + "".join(reachable(program, other) for other in called)


@pytest.mark.parametrize("explicit", [False, True])
def test_follows_the_particles(explicit):
    devices = jax.devices("cpu")
    mesh = jax.make_mesh((4,), ("i",), devices=devices) if explicit else Mesh(devices, "i")
    sharding = NamedSharding(mesh, PartitionSpec("i"))
    particles = jax.device_put(start(count=COUNT), sharding)
    compiled = jax.jit(lambda theta: short_run(PROBLEM, SOLVER, theta)).lower(particles).compile()
    solution, single = compiled(particles), short_run(PROBLEM, SOLVER, start(count=COUNT))
    assert solution.particles.sharding.is_equivalent_to(sharding, 2)
    np.testing.assert_allclose(solution.particles, single.particles, atol=1e-3)
    np.testing.assert_allclose(solution.predict(PROBLEM.data[0]), single.predict(PROBLEM.data[0]), atol=1e-4)

    program = compiled.as_text()
    assert not re.search(rf"\[(\d+,)*({COUNT}|{COUNT + 1})[,\]]", program)
    inner = re.findall(r'body=%([\w.-]+).*op_name="[^"]*while/body[^"]*".*"known_trip_count":{"n":"7"}', program)
    assert inner and re.search(COLLECTIVE, program)
    assert not any(re.search(COLLECTIVE, reachable(program, name)) for name in inner)


def network(x):
    return replace(PROBLEM, data=(x, jax.numpy.tanh(x[:, 0])), lambda2=1e-4)


def mixture(x):
    return pdajax.Mixture(log_likelihood=lambda mean, x: -((mean - x) ** 2).sum() / 2, data=x, lambda2=1e-2)


@pytest.mark.parametrize(("stated", "shape", "explicit"), [(network, (2, 2), True), (mixture, (4, 1), False)])
def test_rows_stay_on_their_devices(stated, shape, explicit, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_ENTRIES", 2**14)  # so that these rows are many tiles
    count, names = 20_012, ("rows", "particles")
    devices = jax.devices("cpu")
    mesh = jax.make_mesh(shape, names, devices=devices) if explicit else Mesh(np.reshape(devices, shape), names)
    plain = np.float32(np.random.default_rng(0).normal(size=(count, 2))), np.asarray(start(count=32))
    sharded = [jax.device_put(a, NamedSharding(mesh, PartitionSpec(n))) for a, n in zip(plain, names, strict=True)]
    run = jax.jit(lambda x, theta: pdajax.solve(stated(x), pdajax.AugmentedPDA(), theta, num_steps=2, key=KEY))
    compiled = run.lower(*sharded).compile()
    assert not re.search(rf"\[(\d+,)*{count}[,\]]", compiled.as_text())
    np.testing.assert_allclose(compiled(*sharded).particles, run(*plain).particles, atol=1e-3)


def test_two_processes(tmp_path, monkeypatch):
    """The manual's script solves, saves, loads, resumes and saves again. Then each process loads only its own rows."""
    monkeypatch.chdir(tmp_path)
    launch, script = ("".join(blocks(ROOT / "docs/devices.md", name)) for name in ('python title="launch"', "python"))
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        command = [sys.executable, "-c", launch + script, f"127.0.0.1:{free.getsockname()[1]}", "2"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    processes = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [process.wait(timeout=200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    together, by_rows, alone = pdajax.load("run.npz"), pdajax.load("rows.npz"), {}
    exec(script, alone)
    assert together["state"]["step"] == 10
    np.testing.assert_allclose(together["particles"], alone["solution"].particles, atol=1e-3)
    whole = replace(alone["problem"], data=(alone["x"], alone["y"]))
    single = pdajax.solve(whole, pdajax.MFLD(), alone["particles"], num_steps=3, key=jax.random.key(2))
    np.testing.assert_allclose(by_rows["particles"], single.particles, atol=1e-3)
