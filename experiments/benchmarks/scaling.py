"""How time and memory grow with the examples and the particles."""

import functools
import multiprocessing
import resource
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp

import pdajax
import tasks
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


def growth(sizes: list[int]) -> None:
    """A whole run on the Friedman task. Its memory is what the compiled program takes beyond its arguments."""
    header("examples", "steps", "seconds", "MB beyond the data")
    run = jax.jit(functools.partial(pdajax.solve, num_steps=200, tolerance=0.01, key=jax.random.key(0)))
    for size in sizes:
        problem, like = tasks.large_friedman(size)
        start = pdajax.init_particles(problem, like=like, num_particles=128, key=jax.random.key(1))
        arguments = jax.device_put((problem, pdajax.AugmentedPDA(), start))
        program = run.lower(*arguments).compile()
        memory: Any = program.memory_analysis()
        megabytes = (memory.temp_size_in_bytes + memory.output_size_in_bytes) / 2**20
        row(size, int(program(*arguments).state.step), *seconds(functools.partial(program, *arguments)), megabytes)


def _peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def peak_megabytes(examples: int, particles: int) -> float:
    warnings.simplefilter("ignore", pdajax.ConvergenceWarning)
    problem, start = random_problem(examples, particles, 16)
    solution = pdajax.solve(problem, pdajax.AugmentedPDA(), start, num_steps=1, key=jax.random.key(2))
    solution.predict(problem.data[0]).block_until_ready()
    return _peak()


def pairs_peak_megabytes(particles: int) -> float:
    warnings.simplefilter("ignore", pdajax.ConvergenceWarning)
    problem = pdajax.Interaction(kernel=lambda a, b: -jnp.log(jnp.linalg.norm(a - b)), lambda1=0.5, lambda2=0.1)
    start = pdajax.init_particles(problem, like=jnp.zeros(2), num_particles=particles, key=jax.random.key(0))
    solver = pdajax.MFLD(sampler=pdajax.KineticLangevin(num_steps=1, step_size=0.1))
    jax.block_until_ready(solver.step(problem, solver.init(problem, start, key=jax.random.key(1))))
    return _peak()


def main(quick: bool) -> None:
    unit = 10 if quick else 1000
    # First, as a child inherits the peak.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as process:
        peak = process.submit(peak_megabytes, 100 * unit, 4096).result()
        pairs = process.submit(pairs_peak_megabytes, 50 * unit).result()
    print(f"Peak memory of a process that steps an Interaction of {50 * unit} particles: {pairs:.0f} MB")
    print(f"Peak memory of a process that solves and predicts at {100 * unit} × 4096: {peak:.0f} MB\n")
    header("solver", "examples", "particles", "ms per outer step")
    batched = pdajax.PDA(batch_size=64, inner_batch_size=64)
    cases: list[tuple[str, Any, int, int, int]]
    cases = [("AugmentedPDA()", pdajax.AugmentedPDA(), n * unit, m, 1) for n, m in ((4, 1024), (40, 1024), (4, 10240))]
    cases += [("PDA, both batch sizes 64", batched, n * unit, 256, 50) for n in (10, 1000)]
    for name, solver, examples, particles, steps in cases[:1] if quick else cases:
        row(name, examples, particles, step_time(solver, examples, particles, steps))
    print()
    growth([200] if quick else [100_000, 1_000_000, 10_000_000])
