"""The objective gap against the outer step, beside the guarantee's 1/T."""

from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np

import pdajax
from common import band, command, iterate_gaps, slope
from tasks import tanh_neuron


def experiment(settings: Any) -> dict[str, Any]:
    data = pdajax.datasets.teacher(jax.random.key(0), settings.num_examples, weights=jax.numpy.array(settings.teacher))
    problem = pdajax.Problem(
        neuron=tanh_neuron, loss=pdajax.losses.squared, data=data, lambda1=settings.lambda1, lambda2=settings.lambda2
    )
    t, like = np.arange(1, settings.num_steps + 1), np.zeros(2)
    ax = plt.subplots(figsize=(6.5, 4.2), layout="constrained")[1]
    exact = pdajax.quadrature.pda(problem, like=like, num_steps=settings.num_steps).objective[1:]
    curves = {"exact iterates": exact - pdajax.quadrature.solve(problem, like=like).objective}
    ax.plot(t, curves["exact iterates"], "k", label="exact iterates", zorder=3)
    for name, size in (
        ("particles, full batch", None),
        (f"particles, batches of {settings.batch_size}", settings.batch_size),
    ):
        solver = pdajax.PDA(offset=0, batch_size=size, sampler=pdajax.KineticLangevin(num_steps=settings.inner_steps))
        curves[name] = band(ax, t, iterate_gaps(problem, solver, settings, settings.num_steps)[0], name)
    late = t >= settings.fit_from
    ax.plot(t, 0.5 / t, "--", color="grey", label="1/T")
    ax.set(xscale="log", yscale="log", xlabel="outer step t", ylabel="L(q_t) − L*")
    ax.legend()
    return {name: {"slope": slope(t[late], gap[late]), "last_gap": gap[-1]} for name, gap in curves.items()}


if __name__ == "__main__":
    command("outer_rate", experiment)
