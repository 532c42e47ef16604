"""How time and memory grow with the examples and the particles."""

import multiprocessing
import resource
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax

import pdajax
from benchmarks.measure import header, random_problem, row, seconds


def step_time(solver: Any, examples: int, particles: int, steps: int) -> float:
    """Milliseconds for one outer step: the difference of two runs leaves out what a run costs once."""
    problem, start = random_problem(examples, particles, 16)
    state = solver.init(problem, start, key=jax.random.key(2))
    short, long = seconds(
        lambda: pdajax.resume(problem, solver, state, num_steps=steps),
        lambda: pdajax.resume(problem, solver, state, num_steps=3 * steps),
        rounds=2,
    )
    return 1e3 * (long - short) / (2 * steps)


def peak_megabytes(examples: int, particles: int) -> float:
    warnings.simplefilter("ignore", pdajax.ConvergenceWarning)
    problem, start = random_problem(examples, particles, 16)
    solution = pdajax.solve(problem, pdajax.PDA(), start, num_steps=1, key=jax.random.key(2))
    solution.predict(problem.data[0]).block_until_ready()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main(quick: bool) -> None:
    unit = 10 if quick else 1000
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:  # first, as a child inherits the peak
        peak = process.submit(peak_megabytes, 100 * unit, 4096).result()
    print(f"Peak memory of a process that solves and predicts at {100 * unit} × 4096: {peak:.0f} MB\n")
    header("solver", "examples", "particles", "ms per outer step")
    batched = pdajax.PDA(batch_size=64, inner_batch_size=64)
    cases = [("PDA()", pdajax.PDA(), n * unit, m, 4) for n, m in ((4, 1024), (40, 1024), (4, 10240))]
    cases += [("both batch sizes 64", batched, n * unit, 256, 50) for n in (10, 1000)]
    for name, solver, examples, particles, steps in cases[:1] if quick else cases:
        row(name, examples, particles, step_time(solver, examples, particles, steps))
