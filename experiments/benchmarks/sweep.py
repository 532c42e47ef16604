"""A 16-member sweep under `vmap`, against a loop over the compiled solve and a loop that compiles each time."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

import pdajax
import tasks
from benchmarks.measure import header, once, row, seconds


def compare(name: str, task: tasks.Task, particles: int, steps: int, members: int) -> None:
    problem, like = task
    lambdas = jnp.geomspace(problem.lambda1, 10 * problem.lambda1, members)

    def run(lambda1: Any) -> pdajax.Solution:
        member = dataclasses.replace(problem, lambda1=lambda1), like
        return tasks.run(member, pdajax.PDA(), steps, jax.random.key(0), particles)

    swept, looped = seconds(lambda: jax.vmap(run)(lambdas), lambda: [run(value) for value in lambdas])
    scripted = once(lambda: [jax.jit(lambda value=value: run(value))() for value in lambdas.tolist()])
    row(name, swept, looped / swept, scripted / swept)


def main(quick: bool) -> None:
    header("examples × particles", "vmap, s", "speed-up on the loop", "speed-up on compiling each")
    compare("32 × 256", tasks.planar(), 256, 300, 2 if quick else 16)
    if not quick:
        compare("569 × 128", tasks.breast_cancer(), 128, 200, 16)
        compare("600 × 512", tasks.friedman(), 512, 100, 16)
