"""The decision boundary and the particles as training goes, for PDA, MFLD and gradient descent."""

import functools
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np

import pdajax
import tasks
from common import band, command, seeds


def experiment(settings: Any) -> dict[str, Any]:
    problem, _ = task = tasks.circles()
    solvers = {  # each with its updates per outer step
        "PDA": (pdajax.PDA(), 2),
        "MFLD": (pdajax.MFLD(), 10),
        "gradient descent": (pdajax.GradientDescent(step_size=settings.descent_step), 1),
    }
    figure, numbers = plt.figure(figsize=(13, 6.4), layout="constrained"), {}
    cells = figure.add_gridspec(3, 2 * len(settings.snapshots) + 2)
    curves = figure.add_subplot(cells[:, -2:])
    for row, (name, (solver, updates)) in enumerate(solvers.items()):
        steps = settings.snapshots[-1] // updates
        run = functools.partial(tasks.run, task, solver, steps, num_particles=settings.num_particles, metrics=dict)
        solutions = jax.vmap(run)(seeds(settings.seeds))  # `metrics=dict` keeps the particles of every step
        energy = band(curves, updates * np.arange(1, steps + 1), tasks.energy(problem, solutions), name)
        numbers[name] = {"energy": energy[-1], "statuses": [pdajax.Status(int(s)).name for s in solutions.status]}
        for column, when in enumerate(settings.snapshots):
            particles = {key: solutions.trace[key][0, when // updates - 1] for key in "abc"}
            left, right = (figure.add_subplot(cells[row, 2 * column + side], xticks=[], yticks=[]) for side in (0, 1))
            pdajax.plot.decision_boundary(functools.partial(pdajax.predict, problem, particles), *problem.data, ax=left)
            b, sign = particles["b"], particles["a"] * np.sign(particles["c"])
            right.scatter(b[:, 0], b[:, 1], c=sign, s=4, cmap="coolwarm", vmin=-1, vmax=1)
            right.set(xlim=(-5, 5), ylim=(-5, 5))
            left.set_ylabel("" if column else name)
            if row == 0:
                left.set_title(f"{when} updates", fontsize=10)
                right.set_title("input weights b", fontsize=10)
    curves.set(xscale="log", xlabel="updates", ylabel="risk + λ₁·E‖θ‖²", ylim=(0.24, 0.75))
    curves.legend()
    return numbers


if __name__ == "__main__":
    command("circles", experiment)
