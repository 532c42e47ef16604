"""Each sampler's bias against its step size, and its cost to reach a given gap."""

from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import pdajax
from common import band, command, cost_to_reach, iterate_gaps, seeds
from tasks import planar


def experiment(settings: Any) -> dict[str, Any]:
    problem, like = planar()
    exact, etas = pdajax.quadrature.solve(problem, like=like), np.array(settings.step_sizes)

    def bias(kind: Any) -> jax.Array:
        """The error of E‖θ‖² at the optimal dual, in per cent, for each seed and step size."""

        def run(key: jax.Array, step: jax.Array) -> jax.Array:
            for_start, for_run = jax.random.split(key)
            start = pdajax.init_particles(problem, like=like, num_particles=settings.bias_particles, key=for_start)
            sampler = kind(num_steps=settings.bias_steps, step_size=step)
            draws = pdajax.sample_gibbs(problem, exact.dual, start, sampler=sampler, key=for_run)
            return 100 * (jnp.sum(draws**2, axis=1).mean() / exact.regularizer - 1)

        steps = np.sqrt(2 * etas) if kind is pdajax.KineticLangevin else etas  # the same length of move
        return jax.vmap(jax.vmap(run, (None, 0)), (0, None))(seeds(settings.seeds), jnp.asarray(steps))

    (left, right), numbers = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")[1], {}
    for kind in pdajax.Langevin, pdajax.KineticLangevin, pdajax.MALA:
        per_cent = band(left, etas, bias(kind), kind.__name__, marker="o")
        solver = pdajax.PDA(offset=0, sampler=kind(num_steps=settings.inner_steps))
        gaps, cost = iterate_gaps(problem, solver, settings, settings.num_steps)
        gap = band(right, cost, gaps, kind.__name__)
        numbers[kind.__name__] = {
            "bias_per_cent": dict(zip(settings.step_sizes, per_cent.round(2), strict=True)),
            "gradients_to_goal": cost_to_reach(settings.goal, cost, gap),
        }
    left.axhline(0, color="grey", linewidth=0.8)
    left.set(xscale="log", xlabel="step η (kinetic step √(2η))", ylabel="bias of E‖θ‖², %")
    left.set_xticks(etas, etas)
    left.minorticks_off()
    right.axhline(settings.goal, color="grey", linestyle="--")
    right.set(xscale="log", yscale="log", xlabel="gradient evaluations, automatic step", ylabel="L(q_t) − L*")
    left.legend()
    return numbers


if __name__ == "__main__":
    command("samplers", experiment)
