"""Timing, and printing tables."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import pdajax
from tasks import tanh_neuron


def once(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def seconds(*calls: Callable[[], Any], rounds: int = 3) -> np.ndarray:
    """Each call's best time after a warm-up. They take turns, so that a busy moment hits all alike."""
    return np.array([[once(call) for call in calls] for _ in range(rounds + 1)])[1:].min(axis=0)


@functools.partial(jax.jit, static_argnames="steps")
def advance(problem: pdajax.Problem, solver: Any, state: Any, steps: int) -> Any:
    """Outer steps alone, with no status at the end."""
    return jax.lax.fori_loop(0, steps, lambda _, state: solver.step(problem, state)[0], state)


def row(*cells: Any) -> None:
    texts = (f"{cell:.3g}" if isinstance(cell, float | np.floating) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def header(*names: str) -> None:
    row(*names)
    print("|---" * len(names) + "|")


def random_problem(examples: int, particles: int, size: int) -> tuple[pdajax.Problem, jax.Array]:
    """A regression of a given shape, with a user's own neuron."""
    x, y = pdajax.datasets.teacher(jax.random.key(0), examples, weights=jax.numpy.ones(size) / size**0.5)
    problem = pdajax.Problem(
        neuron=tanh_neuron, loss=pdajax.losses.squared, data=(x / size**0.5, y), lambda1=0.01, lambda2=0.01
    )
    return problem, pdajax.init_particles(problem, like=x[0], num_particles=particles, key=jax.random.key(1))


def geometric_mean(ratios: Any) -> float:
    return float(np.exp(np.mean(np.log(ratios))))
