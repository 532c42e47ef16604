"""Wall time to come within 2% of the lowest energy that any method reaches."""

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


def best_of_grid(
    make: Callable[[float], Method], grid: list[float], steps: int, goal: float
) -> tuple[Method, np.ndarray]:
    """The step size that reaches the goal first, or else ends lowest. No later trial runs much past the leader."""
    trials = []
    for step in grid:
        energies = np.nan_to_num(make(step)(steps), nan=np.inf)
        trials.append((steps_to(energies, goal), energies.min(), step, energies))
        steps = int(min(steps, 1.1 * trials[-1][0] + 1))
    *_, step, energies = min(trials, key=lambda trial: trial[:2])
    return make(step), energies


def compare(name: str, task: tasks.Task, budget: int, grid: list[float]) -> float:
    problem, like = task
    particles = pdajax.init_particles(problem, like=like, num_particles=512, key=jax.random.key(0))
    on_device = jax.device_put(problem)

    def ours(solver: Any) -> Method:
        return lambda steps: tasks.energy(
            problem, pdajax.solve(problem, solver, particles, num_steps=steps, key=jax.random.key(1))
        )

    def theirs(adam: bool, step: float) -> Method:
        return lambda steps: by_hand(on_device, particles, step, adam, steps)

    methods = {"MFLD": ours(pdajax.MFLD()), "PDA": ours(pdajax.PDA()), "EFP": ours(pdajax.EFP())}
    curves = {key: method(budget // (11 if key == "MFLD" else 3)) for key, method in methods.items()}
    goal = 1.02 * min(curve.min() for curve in curves.values())
    methods["peer"], curves["peer"] = best_of_grid(functools.partial(theirs, False), grid, 3 * budget, goal)
    methods["Adam"], curves["Adam"] = best_of_grid(
        functools.partial(theirs, True), [0.1, 0.03, 0.3][: len(grid)], budget // 5, goal
    )
    lowest = min(
        curve.min() for key, curve in curves.items() if key != "Adam"
    )  # with no entropy, Adam solves another problem
    needed = {key: steps_to(curve, 1.02 * lowest) for key, curve in curves.items()}
    timed = [key for key in methods if key in ("peer", "MFLD") or np.isfinite(needed[key])]
    calls = [functools.partial(methods[key], int(min(needed[key], len(curves[key])))) for key in timed]
    times = dict(zip(timed, seconds(*calls, rounds=2), strict=True))
    cells = [
        times[key] if np.isfinite(needed[key]) else f"stops {curves[key].min() / lowest - 1:.0%} above"
        for key in methods
    ]
    ratio = times["peer"] / times["MFLD"] if np.isfinite(needed["MFLD"]) else np.nan
    row(name, f"{lowest:.4g}", *cells, f"{'' if np.isfinite(needed['peer']) else 'over '}{ratio:.1f}")
    return ratio


def main(quick: bool) -> None:
    header("task", "lowest energy", "MFLD(), s", "PDA(), s", "EFP(), s", "noisy GD, s", "Adam, s", "MFLD's speed-up")
    if quick:
        compare("planar", tasks.planar(), 100, [1.0])
        return
    ratios = [
        compare("Circles", tasks.circles(), 6000, [2.0, 1.0, 4.0, 0.5, 8.0]),
        compare("Friedman", tasks.friedman(), 10000, [0.125, 0.25, 0.5]),
        compare("breast cancer", tasks.breast_cancer(), 6000, [2.0, 1.0, 4.0, 8.0, 16.0]),
        compare("teacher", tasks.teacher(), 6000, [4.0, 2.0, 8.0, 16.0, 32.0]),
    ]
    row("geometric mean", *[""] * 6, f"{np.exp(np.mean(np.log(ratios))):.1f}")
