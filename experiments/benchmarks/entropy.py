"""The bias of the nearest-neighbour entropy on standard Gaussians."""

import jax
import numpy as np

import pdajax
from benchmarks.measure import header, random_problem, row


def main(quick: bool) -> None:
    counts = (64,) if quick else (256, 4096)
    header("dimension", "true E log q", *(f"bias ± scatter, {count} particles" for count in counts))
    for size in (2,) if quick else (2, 10, 50):
        problem, truth, cells = random_problem(8, 8, size)[0], -size / 2 * np.log(2 * np.pi * np.e), []
        for count in counts:
            draws = jax.random.normal(jax.random.key(0), (20, count, size))
            errors = np.array([pdajax.estimate_objective(problem, draw).negative_entropy for draw in draws]) - truth
            cells.append(f"{errors.mean():+.2f} ± {errors.std():.2f}")
        row(size, truth, *cells)
