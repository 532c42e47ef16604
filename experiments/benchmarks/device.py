"""A report on whichever device JAX finds: each solver against a known optimum, then a step, a sweep and a race."""

import dataclasses
from typing import Any

import jax
import numpy as np

import pdajax
import tasks
from benchmarks import adam, steps, sweep
from benchmarks.measure import header, row

PARTICLES, ERRORS = 1024, 4  # and the standard errors that a mean over them may be out by
LARGEST = "Committee"
SAMPLING: dict[str, tuple[Any, int]] = {
    "PDA()": (pdajax.PDA(), 300),
    "EFP()": (pdajax.EFP(), 300),
    "MFLD()": (pdajax.MFLD(), 100),
    "AugmentedPDA()": (pdajax.AugmentedPDA(), 100),
    "AugmentedPDA(batch_size=8)": (pdajax.AugmentedPDA(batch_size=8), 300),
}
COLD: dict[str, tuple[Any, int]] = {
    "ConicDescent()": (pdajax.ConicDescent(), 10),
    "GradientDescent(step_size=1)": (pdajax.GradientDescent(step_size=1.0), 3000),
}


def show(name: str, solution: pdajax.Solution, found: float, exact: float, allowed: float) -> None:
    status = pdajax.Status(int(solution.status))
    is_right = abs(found - exact) <= allowed and status == pdajax.Status.OK
    row(name, status.name, f"{found:.5g}", f"{exact:.5g}", allowed, "right" if is_right else "WRONG")


def check_solvers(quick: bool) -> None:
    """The mean of `‖θ‖²`: by quadrature at a temperature, and without one from the closed form of ridge regression."""
    problem, like = task = tasks.planar()
    exact, key = float(pdajax.quadrature.solve(problem, like=like).regularizer), jax.random.key(0)
    header("solver", "status", "mean ‖θ‖²", "exact", "allowed error", "verdict")
    for name, (solver, count) in list(SAMPLING.items())[: 1 if quick else None]:
        solution = tasks.run(task, solver, count, key, PARTICLES)
        squares = (solution.particles**2).sum(axis=1)
        show(name, solution, float(squares.mean()), exact, ERRORS * float(squares.std()) / PARTICLES**0.5)
    (x, y), linear = problem.data, dataclasses.replace(problem, neuron=jax.numpy.dot)
    mean = np.linalg.solve(x.T @ x / len(y) + 2 * problem.lambda1 * np.eye(2), x.T @ y / len(y))
    for name, (solver, count) in list(COLD.items())[quick:]:
        solution = tasks.run((linear, like), solver, count, key, 32)
        show(name, solution, float(solution.trace["regularizer"][-1]), float(mean @ mean), float(mean @ mean) / 100)


def main(quick: bool) -> None:
    check_solvers(quick)
    if not quick:
        for part in steps, sweep:
            print()
            part.main(quick=False)
        print()
        adam.report([LARGEST])
