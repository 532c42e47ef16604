"""The error of the predictions against the number of particles, beside the bound M ∝ ε⁻²."""

from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np

import pdajax
import tasks
from common import band, command, seeds, slope


def experiment(settings: Any) -> dict[str, Any]:
    problem, like = task = tasks.planar()
    exact, counts = pdajax.quadrature.solve(problem, like=like), np.array(settings.num_particles)
    solver = pdajax.PDA(offset=0, restart=True, sampler=pdajax.KineticLangevin(num_steps=settings.inner_steps))

    def solutions(count: int) -> pdajax.Solution:
        return jax.vmap(lambda key: tasks.run(task, solver, settings.num_steps, key, count))(seeds(settings.seeds))

    runs = [solutions(count) for count in settings.num_particles]
    errors = [
        np.sqrt(np.mean((np.asarray(run.predict(problem.data[0])) - exact.predictions) ** 2, axis=1)) for run in runs
    ]
    left, right = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")[1]
    error = band(left, counts, np.transpose(errors), "PDA with restarts", marker="o")
    left.plot(counts, counts**-0.5, "--", color="grey", label="M ∝ ε⁻²")
    left.set(xscale="log", yscale="log", xlabel="particles M", ylabel="RMS error of the predictions")
    left.legend()
    pdajax.plot.particles(runs[-1].particles[0, :1000], exact, ax=right).set_title("particles over the exact optimum")
    return {"slope": slope(counts, error), "error": dict(zip(settings.num_particles, error, strict=True))}


if __name__ == "__main__":
    command("particles", experiment)
