"""With 100,000 examples: wall time to come within 2% of the best energy, against Adam on minibatches."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import pdajax
import tasks
from benchmarks import peers
from benchmarks.accuracy import MARGIN
from benchmarks.measure import advance, header, row

SECONDS = 40.0  # for each of our runs. Each of Adam's gets a tenth
ADAM = list(itertools.product([256, 2048], [0.03, 0.01]))  # batch sizes and rates

full_energy = jax.jit(peers.energy)


def ours(problem: pdajax.Problem, start: Any, batch_size: int | None) -> Iterator[Any]:
    solver = pdajax.AugmentedPDA(batch_size=batch_size)
    state = solver.init(problem, start, key=jax.random.key(0))
    while True:
        state = advance(problem, solver, state, 10 if batch_size else 1)
        yield state.particles


def adam(problem: pdajax.Problem, start: Any, size: int, rate: float) -> Iterator[Any]:
    carry = peers.begin(start, jax.random.key(0), adam=True)
    while True:
        for _ in range(2048 // size):
            carry, _ = peers.chunk(problem, carry, rate, adam=True, batch_size=size)
        yield carry[0]


def follow(problem: pdajax.Problem, stages: Callable[[], Iterator[Any]], most: float) -> np.ndarray:
    """Rows of seconds and energy, after a warm-up. The energy on all the examples is read off the clock."""
    jax.block_until_ready(list(itertools.islice(stages(), 2)))
    run, curve, clock = stages(), [], 0.0
    while clock < most:
        began = time.perf_counter()
        particles = jax.block_until_ready(next(run))
        clock += time.perf_counter() - began
        curve.append((clock, float(full_energy(problem, particles))))
    return np.array(curve)


def main(quick: bool) -> None:
    problem, like = tasks.large_friedman(3000 if quick else 100_000)
    problem, most = jax.device_put(problem), SECONDS / (200 if quick else 1)
    start = pdajax.init_particles(problem, like=like, num_particles=128, key=jax.random.key(1))
    heat = sum(leaf.size for leaf in jax.tree.leaves(like)) * float(problem.lambda2) / 2
    curves = {
        f"AugmentedPDA(batch_size={size})": follow(problem, functools.partial(ours, problem, start, size), most)
        for size in (None, 2048)
    }
    for size, rate in ADAM:
        curve = follow(problem, functools.partial(adam, problem, start, size, rate), most / 10)
        curves[f"Adam, batches of {size}, rate {rate}"] = curve + np.array([0, heat])
    best = min(curve[:, 1].min() for curve in curves.values())
    header("method", "seconds to 10%", "seconds to 2%", "lowest, above the best")
    for name, (seconds, energies) in ((name, curve.T) for name, curve in curves.items()):
        reached = (seconds[energies <= (1 + margin) * best] for margin in (0.1, MARGIN))
        row(name, *(times[0] if len(times) else "never" for times in reached), f"{energies.min() / best - 1:.1%}")
