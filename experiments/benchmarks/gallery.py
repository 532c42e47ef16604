"""The gallery's examples, each beside the field's own tool: the time that both take to reach one error.

That error is the one that the peer ends at, unless a goal is set. A peer with settings runs at its best. No time
includes compiling, or building a grid's matrix.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.spatial.distance import cdist

import pdajax
from benchmarks import gallery_peers as peers
from benchmarks.gallery_peers import Run
from benchmarks.measure import header, row, seconds
from gallery import compression, deconvolution, mixing, parity, posterior, relu_network, torus

Fit = Callable[..., pdajax.Solution]


def ours(fit: Fit, most: int, errors: Callable[[pdajax.Solution], Any]) -> Run:
    """Its time is that of the example's whole `fit`, with the checks of the input and the status."""
    solution = fit(num_steps=most)

    def time(steps: int) -> float:
        return seconds(lambda: fit(num_steps=steps), rounds=2)[0]

    return Run(np.asarray(errors(solution)), np.asarray(solution.trace["grad_evals"]), time)


def stepwise(fit: Fit, most: int, error: Callable[[Any], Any]) -> Run:
    """For an error that the trace doesn't hold."""
    return ours(fit, most, lambda _: [error(fit(num_steps=steps).particles) for steps in range(1, most + 1)])


def energies(problem: Any, solution: pdajax.Solution) -> Array:
    return solution.trace["risk"] + problem.lambda1 * solution.trace["regularizer"]


def race(name: str, mine: Run, peer: str, runs: list[Run], goal: float | None = None) -> None:
    goal = min(run.errors.min() for run in runs) if goal is None else goal

    def stages(run: Run) -> float:
        """A run that only passes the goal on its way, and ends far from it, has not reached it."""
        arrived = run.errors.min() <= goal and run.errors[-1] <= goal + abs(goal)
        return int(np.argmax(run.errors <= goal)) + 1 if arrived else np.inf

    best = min(runs, key=lambda run: (stages(run), run.errors[-1]))
    times = [run.time(int(stages(run))) if stages(run) < np.inf else None for run in (mine, best)]

    def cost(run: Run, time: float | None) -> str:
        if time is None:
            return "never"
        work = run.work[int(stages(run)) - 1]
        return f"{time:.2g} s" + ("" if np.isnan(work) else f" ({work:.0f})")

    ratio = f"{times[1] / times[0]:.2g}" if times[0] and times[1] else "–"
    ends = (f"{value:.6g}" for value in (mine.errors[-1], best.errors[-1], goal))
    row(name, peer, *ends, cost(mine, times[0]), cost(best, times[1]), ratio)


def race_compression(size: int, count: int) -> None:
    sample = compression.spiral(size)

    def mean_kernel(a: Array, b: Array) -> float:
        return np.exp(-cdist(a, b, "sqeuclidean") / (2 * compression.BANDWIDTH**2)).mean()

    own = mean_kernel(sample, sample)

    def error(points: Array) -> float:
        return (mean_kernel(points, points) - 2 * mean_kernel(points, sample) + own) ** 0.5

    mine = ours(functools.partial(compression.fit, sample, count), 30, lambda s: (2 * s.trace["risk"] + own) ** 0.5)
    race(
        "Compression: discrepancy",
        mine,
        "Coreax's herding",
        [peers.herding(sample, count, compression.BANDWIDTH, error)],
    )


def race_mixing(size: int, dimension: int, fine: int, coarse: int, most: int) -> None:
    """Past two dimensions no grid is possible, and the usual candidates are the rows themselves."""
    rows = mixing.noisy_rows(size, dimension)

    def log_likelihoods(side: int) -> np.ndarray:
        axes = np.linspace(rows.min(axis=0), rows.max(axis=0), side).T
        grid = rows if dimension > 2 else np.array(list(itertools.product(*axes)))
        return -cdist(rows, grid, "sqeuclidean") / 2 - dimension * np.log(2 * np.pi) / 2

    def on(side: int) -> str:
        return "on the rows" if dimension > 2 else f"{side**dimension:,} points"

    name = f"Mixing, {dimension}-D: −log likelihood"
    count = size if dimension > 2 else 64  # in high dimension the optimum has a point for nearly every row
    mine = ours(functools.partial(mixing.fit, rows, count), 10, lambda s: s.trace["risk"])
    em = peers.em(log_likelihoods(fine), most)
    race(name, mine, f"EM, {on(fine)}", [em], max(em.errors.min(), mine.errors.min() + 1e-3))
    race(name, mine, f"CVXPY, {on(coarse)}", [peers.convex_mixture(log_likelihoods(coarse))])


def race_deconvolution(points: int) -> None:
    problem = deconvolution.problem
    (frequencies, y), root = jax.tree.map(np.float64, problem.data), 2**0.5  # each example is two rows of the lasso
    phases = 2 * np.pi * np.outer(frequencies, np.arange(points) / points)
    lassos = peers.lassos(
        root * np.vstack([np.cos(phases), np.sin(phases)]), root * y.T.ravel(), float(problem.lambda1)
    )
    mine = ours(deconvolution.fit, 10, functools.partial(energies, problem))
    for method, run in lassos.items():
        race("Deconvolution: energy", mine, f"Lasso by {method}, {points:,} points", [run])


def race_torus(count: int, most: int) -> None:
    """The goal is a quarter above the error of the exact optimum at the last temperature."""
    pairs = jax.vmap(jax.vmap(torus.kernel, (None, 0)), (0, None))
    own = pairs(torus.TARGETS, torus.TARGETS).mean() / 2

    def error(points: Array) -> Array:
        return pairs(points, points).mean() / 2 - pairs(points, torus.TARGETS).mean() + own

    start = pdajax.init_particles(torus.problem, like=jnp.zeros(2), num_particles=count, key=jax.random.key(1))
    settings = list(itertools.product([0.04, 0.08, 0.12], [50.0, 100.0, 400.0]))
    runs = peers.loops(peers.noisy_descent(error, float(torus.problem.lambda2)), error, start, settings, most)
    goal = 1.25 * float(pdajax.quadrature.solve(torus.problem, like=np.zeros(2)).risk + own)
    mine = ours(functools.partial(torus.fit, count), 60, lambda s: s.trace["risk"] + own)
    race("Torus: half the squared discrepancy", mine, "Plain loop", runs, goal)


def race_posterior(count: int, most: int) -> None:
    problem, exact = posterior.problem, pdajax.quadrature.solve(posterior.problem, like=0.0)

    def energy(means: Array) -> Array:
        logs = posterior.log_likelihood(means[:, None], posterior.rows[None])
        return -jax.nn.logsumexp(logs, axis=0).mean() + problem.lambda1 * jnp.mean(means**2)

    def error(means: Array) -> Array:
        return abs(jnp.mean(means > 0.5) - exact.mass[exact.grid > 0.5].sum())

    start = pdajax.init_particles(problem, like=0.0, num_particles=count, key=jax.random.key(1))
    settings = [(step, 0.0) for step in (0.1, 0.3, 1.0)]
    runs = peers.loops(peers.noisy_descent(energy, float(problem.lambda2)), error, start, settings, most)
    mine = stepwise(functools.partial(posterior.fit, count), 30, error)
    race("Posterior: error in a mode's share", mine, "Plain loop", runs, 0.02)


def race_relu_network(size: int, most: int) -> None:
    """With weight decay on both layers, an ordinary network has the same lowest energy. The goal is 0.1% above it."""
    problem = relu_network.state(size)
    x, y = problem.data

    def energy(layers: tuple[Array, Array]) -> Array:
        decay = sum(jnp.sum(layer**2) for layer in layers) / 2
        return jnp.mean((jax.nn.relu(x @ layers[0]) @ layers[1] - y) ** 2) / 2 + problem.lambda1 * decay

    start = 0.1 * jax.random.normal(jax.random.key(0), (x.shape[1] + 1, 32))
    runs = peers.adam(energy, (start[1:], start[0]), [0.01, 0.03, 0.1], most)
    mine = ours(functools.partial(relu_network.fit, problem), 10, functools.partial(energies, problem))
    race("ReLU network: energy", mine, "Adam", runs, 1.001 * min(run.errors.min() for run in [mine, *runs]))


def race_parity(size: int, most: int) -> None:
    problem, test = parity.state(size), parity.examples(jax.random.key(9), 2000)

    def outputs(units: dict[str, Array], x: Array) -> Array:
        return 10 * jnp.tanh(x @ units["b"].T + units["c"]) @ jnp.tanh(units["a"]) / len(units["a"])

    def energy(units: dict[str, Array]) -> Array:
        (x, y), decay = problem.data, sum(jnp.sum(leaf**2) for leaf in units.values()) / len(units["a"])
        return jax.nn.softplus(-y * outputs(units, x)).mean() + problem.lambda1 * decay

    def error(units: dict[str, Array]) -> Array:
        return jnp.mean(jnp.sign(outputs(units, test[0])) != test[1])

    settings = [(step, 0.0) for step in (2.0, 4.0, 8.0, 16.0)]
    runs = peers.loops(
        peers.noisy_descent(energy, float(problem.lambda2)), error, parity.start(problem), settings, most
    )
    race("Parity: test error", stepwise(functools.partial(parity.fit, problem), 8, error), "Plain loop", runs, 0.01)


def main(quick: bool) -> None:
    header("problem: error", "peer", "ours ends at", "peer ends at", "goal", "our time", "peer's time", "speed-up")
    share = 10 if quick else 1
    race_compression(4096 // share, 256 // share)
    for dimension, fine, coarse in (1, 300, 300), (2, 100, 30), (50, 1, 1):
        race_mixing(500 // share, dimension, fine, coarse, 2000 // share)
    race_deconvolution(4000 // share)
    race_torus(100 // share, 1500 // share)
    race_posterior(256 // share, 2000 // share)
    race_relu_network(256 // share, 2000 // share)
    race_parity(1000 // share, 500 // share)
