"""How well the certificate's error bars cover the exact gap; and, on the zoo, how often it answers and is right."""

import collections
import dataclasses
import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from scipy.special import softmax, xlogy

import pdajax
import tasks
from benchmarks.measure import header, row
from pdajax import quadrature
from pdajax._bounds.quadrature.gibbs import gibbs
from pdajax._objectives.prepare import composite_of, prepare
from zoo import first, second, truth
from zoo.parts import Case, cases

RUNS = (pdajax.PDA(), (20, 500)), (pdajax.MFLD(), (100,))  # solvers, and the steps after which each is certified


def true_gap(problem: pdajax.Problem, dual: jax.Array) -> float:
    """For the planar tasks, by quadrature in NumPy, with each loss's conjugate in closed form."""
    (x, y), g = problem.data, np.asarray(dual, float)
    grid = np.stack(np.meshgrid(*[np.linspace(-9, 9, 201)] * 2), axis=-1).reshape(-1, 2)
    h = np.tanh(grid @ x.T)
    z = softmax(-(h @ g / len(g) + problem.lambda1 * (grid**2).sum(axis=1)) / problem.lambda2) @ h
    if set(y) != {-1, 1}:
        return float(np.mean((z - y - g) ** 2) / 2)
    return float(np.mean(np.logaddexp(0, -y * z) + xlogy(-y * g, -y * g) + xlogy(1 + y * g, 1 + y * g) - g * z))


def embedded(problem: pdajax.Problem, size: int) -> tasks.Task:
    """The same problem, with its inputs in a random plane of a larger space."""
    plane = np.linalg.qr(np.random.default_rng(0).normal(size=(size, 2)))[0]
    return dataclasses.replace(problem, data=(problem.data[0] @ plane.T, problem.data[1])), np.zeros(size, np.float32)


def trial(problem: pdajax.Problem, size: int, steps: int, seed: int) -> tuple[float, ...]:
    task, (for_run, for_check) = embedded(problem, size), jax.random.split(jax.random.key(seed))
    solution = tasks.run(task, pdajax.PDA(offset=0), steps, for_run, 256)
    certificate = pdajax.certify(task[0], solution, key=for_check)
    return (
        true_gap(problem, solution.state.dual),
        float(certificate.gap),
        float(certificate.stderr),
        bool(certificate.mixed),
    )


def gibbs_objective(case: Case, dual: np.ndarray) -> float:
    """The objective of a dual's Gibbs distribution: in closed form for a linear neuron, and otherwise on a grid."""
    with jax.enable_x64(True):
        problem, like = prepare(case.problem, np.float64(case.start))
        objective, dual = composite_of(problem, like), np.asarray(dual, float)
        if truth.is_linear(case):
            variance, origin = problem.lambda2 / (2 * problem.lambda1), 0 * like[:1]
            mean = -objective.potential(jax.numpy.asarray(dual))(origin)[1] / (2 * problem.lambda1)
            return float(objective.energy(mean) - objective.heat * np.log(2 * np.pi * variance))

        def figures(risk: Any, grid: Any) -> Any:
            return quadrature._with_faults(gibbs(risk, grid.volumes, dual, 1.0), grid)

        return float(quadrature._on_a_good_grid(figures, case.problem, case.start[0], case.radius, None).objective)


def on_the_zoo(case: Case) -> Iterator[tuple[str, bool, bool]]:
    """For each run, its name, whether the chains mixed, and whether the truth is more than 3 standard errors above."""
    lowest = functools.cache(lambda: truth.optimum(case).objective)
    for solver, stops in RUNS:
        state = solver.init(case.problem, case.start, key=jax.random.key(0))
        for stop in stops:
            for _ in range(stop - int(state.step)):
                state = solver.step(case.problem, state)[0]
            solution = SimpleNamespace(particles=state.particles, state=state)
            found = pdajax.certify(case.problem, solution, key=jax.random.key(stop))
            wrong = found.mixed and found.gap + 3 * found.stderr < gibbs_objective(case, state.dual) - lowest()
            yield f"{type(solver).__name__}, {stop} steps", bool(found.mixed), bool(wrong)


def zoo(quick: bool) -> None:
    problems = [
        case for case in cases(first) + cases(second) if isinstance(case.problem, pdajax.Problem | pdajax.Mixture)
    ]
    results = collections.defaultdict(list)
    for case in problems[:1] if quick else problems:
        for name, *outcome in on_the_zoo(case):
            results[name].append(outcome)
    header("run", "problems", "mixed", "of those, wrong")
    for name, outcomes in results.items():
        row(name, len(outcomes), *np.sum(outcomes, axis=0))


def coverage(quick: bool) -> None:
    header("loss", "dimension", "steps", "true gap", "standard error", "covered", "mixed")
    settings = [(classify, size, steps) for classify in (False, True) for size in (2, 50) for steps in (10, 200)]
    for classify, size, steps in settings[:1] if quick else settings:
        problem = tasks.planar(classify=classify)[0]
        exact, gap, stderr, mixed = np.array(
            [trial(problem, size, steps, seed) for seed in range(2 if quick else 20)]
        ).T
        covered = np.mean(np.abs(gap - exact) <= 2 * stderr)
        row(
            "logistic" if classify else "squared",
            size,
            steps,
            f"{np.median(exact):.0e}",
            f"{np.median(stderr):.0e}",
            f"{covered:.0%}",
            f"{mixed.mean():.0%}",
        )


def main(quick: bool) -> None:
    coverage(quick)
    print()
    zoo(quick)
