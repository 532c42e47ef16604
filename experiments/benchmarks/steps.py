"""The time of one Langevin step, against BlackJAX's SGLD and the bare matrix products; and of a run's status."""

import functools
from typing import Any

import blackjax
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import pdajax
from benchmarks.measure import advance, geometric_mean, header, random_problem, row, seconds

SHAPES = ((256, 1024, 2, 40), (1024, 1024, 16, 10), (4096, 2048, 64, 2), (2048, 512, 784, 2))  # n, M, d, outer steps
INNER, STEP = 50, 0.01


@functools.partial(jax.jit, static_argnums=3)
def peer(problem: pdajax.Problem, particles: Array, key: Array, steps: int) -> Array:
    x, dual = problem.data

    def log_density(theta: Array, _: None) -> Array:
        h = jax.vmap(problem.neuron, (None, 0))(theta, x)
        return -(jnp.mean(dual * h) + problem.lambda1 * jnp.sum(theta**2)) / problem.lambda2

    move = jax.vmap(blackjax.sgld(jax.grad(log_density)).step, (0, 0, None, None))

    def body(theta: Array, key: Array) -> tuple[Any, None]:
        return move(jax.random.split(key, len(theta)), theta, None, STEP), None

    return lax.scan(body, particles, jax.random.split(key, steps))[0]


@functools.partial(jax.jit, static_argnums=2)
def products(x: Array, particles: Array, steps: int) -> Array:
    return lax.fori_loop(0, steps, lambda _, theta: theta - 1e-6 * (theta @ x.T) @ x, particles)


def compare(examples: int, count: int, size: int, outer: int) -> float:
    problem, particles = random_problem(examples, count, size)
    sharded = jax.device_put(particles, NamedSharding(Mesh(jax.devices(), "particles"), PartitionSpec("particles")))
    solver = pdajax.PDA(offset=0, sampler=pdajax.Langevin(step_size=STEP, num_steps=INNER))
    key, steps = jax.random.key(2), outer * INNER
    solution = pdajax.solve(problem, solver, sharded, num_steps=1, key=key)
    ours, theirs, limit, status = seconds(
        lambda: advance(problem, solver, solution.state, outer),
        lambda: peer(problem, particles, key, steps),
        lambda: products(problem.data[0], sharded, steps),
        lambda: pdajax.diagnose(problem, solution),
    )
    row(f"{examples} × {count} × {size}", 1e3 * ours / steps, theirs / ours, theirs / limit, status)
    return theirs / ours


def main(quick: bool) -> None:
    header("examples × particles × dimension", "pdajax, ms", "speed-up", "bare products' speed-up", "status, s")
    ratios = [compare(*shape) for shape in ([(16, 16, 2, 1)] if quick else SHAPES)]
    row("geometric mean", "", geometric_mean(ratios), "", "")
