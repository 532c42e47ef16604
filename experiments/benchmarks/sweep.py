"""A 16-member sweep under `vmap`, against a loop over the compiled solve."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

import pdajax
import tasks
from benchmarks.measure import header, row, seconds


def compare(name: str, task: tasks.Task, particles: int, steps: int, members: int) -> None:
    problem, like = task
    lambdas = jnp.geomspace(problem.lambda1, 10 * problem.lambda1, members)

    def run(lambda1: Any) -> pdajax.Solution:
        member = dataclasses.replace(problem, lambda1=lambda1), like
        return tasks.run(member, pdajax.PDA(), steps, jax.random.key(0), particles)

    swept, looped = seconds(lambda: jax.vmap(run)(lambdas), lambda: [run(value) for value in lambdas])
    row(name, swept, looped / swept)


def main(quick: bool) -> None:
    header("examples × particles", "vmap, s", "speed-up on the loop")
    compare("32 × 256", tasks.planar(), 256, 300, 2 if quick else 16)
    if not quick:
        compare("569 × 128", tasks.breast_cancer(), 128, 200, 16)
        compare("600 × 512", tasks.friedman(), 512, 100, 16)
