"""With 100,000 examples: wall time to come within 2% of the best energy, against Adam on minibatches."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import pdajax
import tasks
from benchmarks import peers
from benchmarks.accuracy import MARGIN
from benchmarks.measure import header, once, row

SECONDS = 20.0  # for each run
ADAM = list(itertools.product([256, 2048], [0.1, 0.03, 0.01]))  # batch sizes and rates
Curve = np.ndarray  # rows of seconds and energy

full_energy = jax.jit(peers.energy)


def follow(problem: pdajax.Problem, stages: Callable[[], Iterator[Any]], most: float) -> Curve:
    """Time each stage of a run, after a warm-up. The energy on all the rows is read off the clock."""
    jax.block_until_ready(list(itertools.islice(stages(), 2)))
    run, seen, curve, clock = stages(), [None], [], 0.0
    while clock < most:
        clock += once(lambda: seen.__setitem__(0, jax.block_until_ready(next(run))))
        curve.append((clock, float(full_energy(problem, seen[0]))))
    return np.array(curve)


def main(quick: bool) -> None:
    problem, like = tasks.large_friedman(3000 if quick else 100_000)
    problem, key, most = jax.device_put(problem), jax.random.key(0), SECONDS / (200 if quick else 1)
    start = pdajax.init_particles(problem, like=like, num_particles=128, key=jax.random.key(1))
    heat = sum(leaf.size for leaf in jax.tree.leaves(like)) * float(problem.lambda2) / 2

    def ours(solver: Any, steps: int) -> Iterator[Any]:
        advance = jax.jit(lambda problem, s: jax.lax.fori_loop(0, steps, lambda _, s: solver.step(problem, s)[0], s))
        compiled = {}

        def stages() -> Iterator[Any]:
            state = solver.init(problem, start, key=key)
            while True:
                state = advance(problem, state)
                yield state.particles

        return stages

    def adam(size: int, rate: float) -> Iterator[Any]:
        carry = peers.begin(start, key, adam=True)
        while True:
            for _ in range(2048 // size):
                carry, _ = peers.chunk(problem, carry, rate, adam=True, batch_size=size)
            yield carry[0]

    curves = {
        "AugmentedPDA()": follow(problem, ours(pdajax.AugmentedPDA(), 1), 1.5*most),
        "AugmentedPDA(batch_size=2048)": follow(problem, ours(pdajax.AugmentedPDA(batch_size=2048), 10), most/2),
    }
    for size, rate in ADAM:
        curves[f"Adam, batch {size}, rate {rate}"] = follow(problem, lambda: adam(size, rate), most / 4) + [0, heat]
    best = min(curve[:, 1].min() for curve in curves.values())
    for name, c in curves.items():
        print(name, len(c), [(round(t,1), round(e/best-1,3)) for t,e in c[np.unique(np.geomspace(1,len(c),12).astype(int))-1].tolist()])
    print(best)
