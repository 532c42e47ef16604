"""What the experiments share: their command line, their error bands, and exact gaps in the plane."""

import argparse
import json
import tomllib
import warnings
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from scipy.special import log_softmax

import pdajax

CONFIGS = Path(__file__).parent.parent / "configs" / "experiments"


def command(name: str, experiment: Callable[[Any], dict[str, Any]], arguments: list[str] | None = None) -> None:
    """Run an experiment, and write the figure it drew and the numbers it returned."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that it runs")
    parser.add_argument("--config", type=Path, default=CONFIGS / f"{name}.toml")
    parser.add_argument("--out", type=Path, default=Path("runs/experiments"))
    options = parser.parse_args(arguments)
    settings = tomllib.loads(options.config.read_text(encoding="utf-8"))
    quick = settings.pop("quick")
    with warnings.catch_warnings(action="ignore", category=pdajax.ConvergenceWarning):
        numbers = experiment(SimpleNamespace(**settings | (quick if options.quick else {})))
    text = json.dumps(numbers, indent=1, default=lambda value: np.asarray(value).tolist())
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / f"{name}.json").write_text(text + "\n", encoding="utf-8")
    plt.savefig(options.out / f"{name}.png", dpi=110)
    plt.close()
    print(f"{text}\nwrote {options.out / name}.png and .json")


def seeds(count: int) -> jax.Array:
    return jax.random.split(jax.random.key(0), count)


def band(ax: Axes, x: Any, runs: Any, label: str, **style: Any) -> np.ndarray:
    """Draw the mean over the seeds on axis 0, with two standard errors either side, and return it."""
    runs = np.asarray(runs, float)
    mean, error = runs.mean(axis=0), 2 * runs.std(axis=0, ddof=1) / len(runs) ** 0.5
    (line,) = ax.plot(x, mean, label=label, **style)
    low = np.maximum(mean - error, runs.min(axis=0))  # which keeps it on a log axis
    ax.fill_between(x, low, mean + error, color=line.get_color(), alpha=0.2, linewidth=0)
    return mean


def slope(x: Any, y: Any) -> float:
    """On log-log axes."""
    return round(float(np.polyfit(np.log(x), np.log(y), 1)[0]), 2)


def cost_to_reach(goal: float, cost: np.ndarray, gap: np.ndarray) -> float | None:
    """The cost from which the gap stays within `goal`, or `None` if it doesn't end there."""
    reached = cost[np.maximum.accumulate(gap[::-1])[::-1] <= goal]
    return reached[0] if len(reached) else None


def iterate_gaps(problem: pdajax.Problem, solver: Any, settings: Any, num_steps: int) -> tuple[np.ndarray, np.ndarray]:
    """For a planar tanh regression and `offset=0`: each seed's `L(q_t) − L*` at each step, and the gradients spent.

    `q_t` is the Gibbs distribution of the run's dual at step `t`. Quadrature gives its objective exactly, where
    an entropy estimate from the particles would drown any gap below 1e-4.
    """
    like = np.zeros(2, np.float32)

    def run(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        def step(state: Any, _: None) -> tuple[Any, tuple[jax.Array, jax.Array]]:
            state, info = solver.step(problem, state)
            return state, (state.dual, info["grad_evals"])

        for_start, for_run = jax.random.split(key)
        particles = pdajax.init_particles(problem, like=like, num_particles=settings.num_particles, key=for_start)
        return jax.lax.scan(step, solver.init(problem, particles, key=for_run), length=num_steps)[1]

    duals, cost = jax.vmap(run)(seeds(settings.seeds))
    (x, y), best = jax.tree.map(np.float64, problem.data), pdajax.quadrature.solve(problem, like=like)
    axis = np.linspace(-9, 9, 151)
    grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    h, penalty, t = (np.tanh(grid @ x.T), problem.lambda1 * (grid**2).sum(axis=1), np.arange(1, num_steps + 1)[:, None])

    def gaps(dual: np.ndarray) -> np.ndarray:
        log_mass = log_softmax(-t / (t + 2) / problem.lambda2 * (dual @ h.T / len(y) + penalty), axis=1)
        mass, log_density = np.exp(log_mass), log_mass - 2 * np.log(axis[1] - axis[0])
        return (
            ((mass @ h - y) ** 2).mean(axis=1) / 2
            + (mass * (penalty + problem.lambda2 * log_density)).sum(axis=1)
            - best.objective
        )

    return np.stack([gaps(dual) for dual in np.asarray(duals, float)]), np.asarray(cost[0])
