"""Sharded particles, in one process and in two."""

import os
import re
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import pdajax
from support import PROBLEM, ROOT, blocks, short_run, start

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


def test_two_processes(tmp_path, monkeypatch):
    """The manual's script solves, saves, loads, resumes and saves again."""
    monkeypatch.chdir(tmp_path)
    (launch,), (script,) = (blocks(ROOT / "docs/devices.md", name) for name in ('python title="launch"', "python"))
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
    together, alone = pdajax.load("run.npz"), {}
    exec(script, alone)
    assert together["state"]["step"] == 10
    np.testing.assert_allclose(together["particles"], alone["solution"].particles, atol=1e-3)
