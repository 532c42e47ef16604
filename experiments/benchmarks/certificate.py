"""How often the true duality gap lies within two standard errors of the certificate's."""

import dataclasses

import jax
import numpy as np
from scipy.special import softmax, xlogy

import pdajax
import tasks
from benchmarks.measure import header, row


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


def main(quick: bool) -> None:
    header("loss", "dimension", "steps", "true gap", "standard error", "covered", "mixed")
    cases = [(classify, size, steps) for classify in (False, True) for size in (2, 50) for steps in (10, 200)]
    for classify, size, steps in cases[:1] if quick else cases:
        problem = tasks.planar(classify=classify)[0]
        truth, gap, stderr, mixed = np.array(
            [trial(problem, size, steps, seed) for seed in range(2 if quick else 60)]
        ).T
        covered = np.mean(np.abs(gap - truth) <= 2 * stderr)
        row(
            "logistic" if classify else "squared",
            size,
            steps,
            f"{np.median(truth):.0e}",
            f"{np.median(stderr):.0e}",
            f"{covered:.0%}",
            f"{mixed.mean():.0%}",
        )
