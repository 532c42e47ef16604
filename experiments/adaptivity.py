"""Learning a single-neuron teacher: PDA finds its direction, and the NTK regime doesn't."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import pdajax
import tasks
from common import band, command, seeds


def experiment(settings: Any) -> dict[str, Any]:
    weight, count = jnp.asarray(tasks.teacher_weight(settings.dimension)), settings.num_particles
    x_test, y_test = pdajax.datasets.teacher(jax.random.key(1), 1000, weights=weight, noise=0.0)

    def run(key: jax.Array, ntk: bool) -> tuple[jax.Array, jax.Array]:
        for_data, for_start, for_run = jax.random.split(key, 3)
        data = pdajax.datasets.teacher(for_data, settings.num_examples, weights=weight)
        problem = pdajax.Problem(
            neuron=pdajax.neurons.Simple(),
            loss=pdajax.losses.squared,
            data=data,
            lambda1=settings.lambda1,
            lambda2=settings.lambda2,
        )
        solver: Any = pdajax.PDA(offset=0, sampler=pdajax.KineticLangevin(num_steps=settings.inner_steps))
        start = pdajax.init_particles(problem, like=weight, num_particles=count, key=for_start)
        if ntk:  # outputs scaled by 1/√M, not 1/M, from weights of unit norm in pairs that cancel
            problem = dataclasses.replace(problem, neuron=pdajax.neurons.Simple(scale=count**0.5), lambda1=0.0)
            half = pdajax.init_particles(
                problem, like=weight, num_particles=count // 2, key=for_start, scale=len(weight) ** -0.5
            )
            solver = pdajax.GradientDescent(step_size=settings.ntk_learning_rate / count)
            start = jnp.concatenate([half, -half])

        def metrics(particles: jax.Array) -> dict[str, jax.Array]:
            return {"test_error": jnp.mean((pdajax.predict(problem, particles, x_test) - y_test) ** 2)}

        solution = pdajax.solve(problem, solver, start, num_steps=settings.num_steps, key=for_run, metrics=metrics)
        directions = jnp.linalg.svd(solution.particles, full_matrices=False)[2][:5]
        return jnp.abs(directions @ weight), solution.trace["test_error"]

    (left, right), numbers = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")[1], {}
    for name, ntk in ("PDA", False), ("NTK regime", True):
        cosines, errors = jax.vmap(run, (0, None))(seeds(settings.seeds), ntk)
        cosine = band(left, np.arange(1, 6), cosines, name, marker="o")
        error = band(right, np.arange(1, settings.num_steps + 1), errors, name)
        numbers[name] = {"cosines": cosine.round(3), "test_error": error[-1]}
    left.set(xlabel="singular vector of the weights", ylabel="|cosine| with the teacher", xticks=range(1, 6))
    right.set(xscale="log", yscale="log", xlabel="outer step", ylabel="mean squared error on the noiseless teacher")
    left.legend()
    return numbers


if __name__ == "__main__":
    command("adaptivity", experiment)
