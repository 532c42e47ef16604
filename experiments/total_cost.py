"""The objective gap against gradient evaluations: the theory's restarts and growing inner loop, and the default."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np

import pdajax
from common import band, command, cost_to_reach, iterate_gaps, slope
from tasks import planar


def experiment(settings: Any) -> dict[str, Any]:
    sampler = pdajax.Langevin(num_steps=settings.inner_steps)
    theory = pdajax.PDA(offset=0, restart=True, sampler=sampler, repeats=lambda t: settings.growth * t**2)
    runs = {
        "restarts, inner loop ∝ t²": (theory, settings.theory_steps),
        "warm start, default sampler": (pdajax.PDA(offset=0), settings.warm_steps),
    }
    ax, numbers = plt.subplots(figsize=(6.5, 4.2), layout="constrained")[1], {}
    for name, (solver, steps) in runs.items():
        gaps, cost = iterate_gaps(planar()[0], solver, settings, steps)
        gap = band(ax, cost, gaps, name)
        numbers[name] = {
            "slope": slope(cost[steps // 4 :], gap[steps // 4 :]),
            "gradients_to_goal": cost_to_reach(settings.goal, cost, gap),
        }
    span = np.array(ax.get_xlim()).clip(5)
    ax.plot(span, span ** (-1 / 3), "--", color="grey", label="cost ∝ ε⁻³")
    ax.set(xscale="log", yscale="log", xlabel="gradient evaluations per particle", ylabel="L(q_t) − L*")
    ax.legend()
    return numbers


if __name__ == "__main__":
    command("total_cost", experiment)
