"""Wall time to come within 2%, and 5%, of the lowest energy that any method reaches."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

import pdajax
import tasks
from benchmarks.measure import header, row, seconds

Method = Callable[[int], Any]  # the number of steps ↦ the energy after each
Trial = tuple[Method, np.ndarray]

MARGINS = 0.02, 0.05


@functools.partial(jax.jit, static_argnums=(3, 4))
def by_hand(problem: pdajax.Problem, particles: Any, step: float, adam: bool, steps: int) -> Array:
    """What people write: the energy's gradient in a scan, with Langevin noise or with Adam."""
    (x, y), count = problem.data, len(jax.tree.leaves(particles)[0])
    optimiser = optax.adam(step) if adam else optax.sgd(step * count)

    def energy(theta: Any) -> Array:
        if isinstance(theta, dict):
            z = 10 * jnp.tanh(x @ theta["b"].T + theta["c"]) @ jnp.tanh(theta["a"]) / count
        else:
            z = jnp.tanh(x @ theta.T).mean(axis=1)
        penalty = sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(theta)) / count
        return jax.vmap(problem.loss)(z, y).mean() + problem.lambda1 * penalty

    def body(carry: tuple[Any, Any], key: Array) -> tuple[tuple[Any, Any], Array]:
        value, gradient = jax.value_and_grad(energy)(carry[0])
        updates, state = optimiser.update(gradient, carry[1])
        if not adam:
            noise = optax.tree.random_like(key, updates)
            updates = optax.tree.add_scale(updates, jnp.sqrt(2 * step * problem.lambda2), noise)
        return (optax.apply_updates(carry[0], updates), state), value

    return lax.scan(body, (particles, optimiser.init(particles)), jax.random.split(jax.random.key(1), steps))[1]


def steps_to(energies: np.ndarray, goal: float) -> float:
    return float(np.argmax(energies <= goal) + 1) if (energies <= goal).any() else np.inf


def try_grid(make: Callable[[float], Method], grid: list[float], steps: int, goal: float) -> list[Trial]:
    """Once a step size has reached the goal, no later one runs much longer than it took."""
    trials = []
    for step in grid:
        energies = np.nan_to_num(make(step)(steps), nan=np.inf)
        trials.append((make(step), energies))
        steps = int(min(steps, 1.1 * steps_to(energies, goal) + 1))
    return trials


def try_all(task: tasks.Task, budget: int, grid: list[float]) -> dict[str, list[Trial]]:
    """Our solvers get about `budget` gradients, and the peer three times that for each step size."""
    problem, like = task
    particles = pdajax.init_particles(problem, like=like, num_particles=512, key=jax.random.key(0))
    on_device = jax.device_put(problem)

    def ours(solver: Any, steps: int) -> list[Trial]:
        def method(steps: int) -> np.ndarray:
            solution = pdajax.solve(problem, solver, particles, num_steps=steps, key=jax.random.key(1))
            return tasks.energy(problem, solution)

        return [(method, method(steps))]

    def theirs(adam: bool, step: float) -> Method:
        return lambda steps: by_hand(on_device, particles, step, adam, steps)

    trials = {
        "MFLD": ours(pdajax.MFLD(), budget // 11),
        "PDA": ours(pdajax.PDA(), budget // 3),
        "EFP": ours(pdajax.EFP(), budget // 3),
    }
    goal = (1 + min(MARGINS)) * min(runs[0][1].min() for runs in trials.values())
    return trials | {
        "peer": try_grid(functools.partial(theirs, False), grid, 3 * budget, goal),
        "Adam": try_grid(functools.partial(theirs, True), [0.1, 0.03, 0.3][: len(grid)], budget // 5, goal),
    }


def compare(name: str, trials: dict[str, list[Trial]], margin: float) -> None:
    """Time each method's best trial, up to the step where it first comes within `margin` of the lowest energy."""
    # With no entropy, Adam solves another problem, whose energy is lower.
    lowest = min(curve.min() for key, runs in trials.items() if key != "Adam" for _, curve in runs)
    goal = (1 + margin) * lowest
    best = {key: min(runs, key=lambda run: (steps_to(run[1], goal), run[1].min())) for key, runs in trials.items()}
    needed = {key: steps_to(curve, goal) for key, (_, curve) in best.items()}
    calls = {key: functools.partial(best[key][0], int(steps)) for key, steps in needed.items() if steps < np.inf}
    times = dict(zip(calls, seconds(*calls.values()), strict=True))
    cells = [times.get(key, f"ends {curve[-1] / lowest - 1:.1%} above") for key, (_, curve) in best.items()]
    ratio = f"{times['peer'] / times['MFLD']:.1f}" if times.keys() >= {"peer", "MFLD"} else "–"
    row(name, f"{lowest:.4g}", f"{margin:.0%}", *cells, ratio)


def main(quick: bool) -> None:
    header("task", "lowest energy", "within", "MFLD()", "PDA()", "EFP()", "noisy GD", "Adam", "MFLD's speed-up")
    cases = {  # each grid has the peer's best step size inside it, not at an end
        "Circles": (tasks.circles(), 6000, [0.35, 0.25, 0.5, 0.18]),
        "Friedman": (tasks.friedman(), 10000, [0.09, 0.125, 0.18, 0.0625]),
        "breast cancer": (tasks.breast_cancer(), 6000, [2.8, 2.0, 4.0]),
        "teacher": (tasks.teacher(), 6000, [5.6, 4.0, 8.0, 2.8]),
    }
    for name, case in ({"planar": (tasks.planar(), 100, [1.0])} if quick else cases).items():
        trials = try_all(*case)
        for margin in MARGINS:
            compare(name, trials, margin)
