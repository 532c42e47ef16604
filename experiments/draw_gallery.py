"""Run the gallery's examples, and draw each one.

python experiments/draw_gallery.py [NAME ...] [--out FOLDER]
"""

import argparse
from pathlib import Path
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from scipy import stats

import pdajax
from gallery import (
    capacity,
    compression,
    corrupted_labels,
    deconvolution,
    log_gas,
    max_entropy,
    mixing,
    parity,
    posterior,
    relu_network,
    sensitivity,
    torus,
    worst_case,
)


def dots(ax: Axes, points: Any, size: Any, colour: str, label: str) -> None:
    ax.scatter(points[:, 0], points[:, 1], s=size, color=colour, linewidths=0, label=label)


def draw_compression(ax: Axes) -> None:
    sample = compression.spiral(4096)
    dots(ax, sample, 3, "0.75", "the sample")
    dots(ax, compression.fit(sample).particles, 8, "C1", "256 points")
    ax.set(aspect="equal", adjustable="datalim")


def draw_mixing(ax: Axes) -> None:
    rows = mixing.noisy_rows(500, 2)
    solution = mixing.fit(rows)
    dots(ax, rows, 4, "0.7", "rows")
    dots(ax, solution.particles, 800 * solution.weights, "C1", "means, by mass")
    ax.set(aspect="equal", adjustable="datalim")


def draw_deconvolution(ax: Axes) -> None:
    solution, places = deconvolution.fit(), np.linspace(0, 1, 500)
    frequencies, coefficients = deconvolution.problem.data
    blurred = (np.exp(-2j * np.pi * np.outer(places, frequencies)) @ (coefficients @ np.array([1, 1j]))).real
    ax.plot(places, blurred / len(frequencies), color="0.7", label="what is seen")
    ax.plot(deconvolution.PLACES, deconvolution.HEIGHTS, "o", fillstyle="none", label="true spikes")
    heights = solution.weights * solution.particles["sign"]
    ax.vlines(solution.particles["place"], 0, heights, color="C1", label="found", zorder=3)
    ax.set(xlabel="place", ylim=(-0.9, 1.5))


def draw_torus(ax: Axes) -> None:
    pdajax.plot.particles(torus.fit(), pdajax.quadrature.solve(torus.problem, like=np.zeros(2)), ax=ax)
    ax.collections[0].set_label("particles")
    ax.plot(*torus.TARGETS.T, "k+", markersize=4, label="targets")
    ax.set(xlim=(0, 6.2), ylim=(0, 6.2))


def draw_posterior(ax: Axes) -> None:
    exact = pdajax.quadrature.solve(posterior.problem, like=0.0)
    ax.hist(posterior.rows, 40, density=True, color="0.8", label="rows")
    pdajax.plot.particles(posterior.fit(), exact, ax=ax)
    ax.containers[-1][0].set_label("particles")
    ax.lines[0].set_label("exact posterior")
    ax.set_xlabel("mean")


def draw_log_gas(ax: Axes) -> None:
    places = np.linspace(-2.2, 2.2, 500)
    ax.hist(log_gas.fit().particles, 16, density=True, color="C1", alpha=0.6, label="charges")
    ax.plot(places, stats.semicircular(scale=2).pdf(places), label="semicircle")
    ax.set(xlabel="θ", ylim=(0, 0.4))


def draw_relu_network(ax: Axes) -> None:
    problem = relu_network.state()
    solution = relu_network.fit(problem)
    bound = pdajax.certify_energy(problem, solution, key=jax.random.key(0)).lower_bound
    energy = solution.trace["risk"] + problem.lambda1 * solution.trace["regularizer"]
    ax.plot(solution.trace["grad_evals"], energy, "o-", color="C1", label="energy after each step")
    ax.axhline(float(bound), label="lower bound")
    ax.set_xlabel("gradients")


def draw_parity(ax: Axes) -> None:
    sizes = np.sqrt(np.mean(parity.fit(parity.state()).particles["b"] ** 2, axis=0))
    ax.bar(np.arange(1, 21), sizes, color="C1", label="root mean square of the input weights")
    ax.set(xlabel="bit", xticks=[1, 2, 3, 10, 20])


def draw_capacity(ax: Axes) -> None:
    peaks = np.linspace(0.25, 5, 39)
    with jax.enable_x64():
        for power, colour, label in (None, "C0", "any power"), (3.0, "C1", "power at most 3"):
            curve = jax.vmap(lambda peak, power=power: capacity.fit(capacity.state(peak, power)))(peaks)
            assert (curve.status == pdajax.Status.OK).all(), curve.status
            ax.scatter(
                peaks.repeat(16) + 0.04 * bool(power),
                curve.particles,
                60 * curve.weights,
                colour,
                linewidths=0,
                label=label,
            )
    ax.set(xlabel="limit on the input's size", ylabel="best inputs (a dot's area is its chance)")


def draw_max_entropy(ax: Axes) -> None:
    ax.hist(
        max_entropy.fit(max_entropy.line, 1).particles, 40, density=True, color="C1", alpha=0.6, label="on the line"
    )
    ten = max_entropy.fit(max_entropy.ten, 10).particles
    ax.hist(ten.ravel(), 60, density=True, histtype="step", label="one number of the chain of ten")
    ax.set_xlabel("θ")


def draw_worst_case(ax: Axes) -> None:
    with jax.enable_x64():
        problem = worst_case.state(2)
        worst = jax.device_get(pdajax.atoms(problem, worst_case.fit(problem, 2)))
    edge, strike = 0.6, worst_case.STRIKE
    ax.fill([edge, strike, strike, edge], [edge, edge, strike, strike], color="0.9", label="the option pays nothing")
    dots(ax, worst.particles, 600 * worst.weights, "C1", "worst case, by mass")
    ax.set(xlabel="first price", ylabel="second price", xlim=(edge, 1.5), ylim=(edge, 1.5), aspect="equal")


def draw_corrupted_labels(ax: Axes) -> None:
    weights, bins = corrupted_labels.learn_weights(), np.linspace(0, 1, 21).tolist()
    for rows, label in (~corrupted_labels.is_flipped, "true labels"), (corrupted_labels.is_flipped, "flipped labels"):
        ax.hist(weights[rows], bins, alpha=0.6, label=label)
    ax.set(xlabel="learnt weight", ylabel="training rows")


def draw_sensitivity(ax: Axes) -> None:
    with jax.enable_x64():
        slopes = np.asarray(jax.grad(sensitivity.worst_price)(sensitivity.KNOWN))
    bars = ax.barh(sensitivity.NAMES, slopes, color="C1", label="derivative of the worst price")
    ax.bar_label(bars, fmt="%.3f", padding=3)
    ax.set(xlim=(-0.15, 0.65))
    ax.invert_yaxis()


FIGURES = {name.removeprefix("draw_"): draw for name, draw in globals().items() if name.startswith("draw_")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(FIGURES)}; all by default")
    parser.add_argument("--out", type=Path, default=Path("runs/gallery"))
    options = parser.parse_args()
    if unknown := set(options.names) - set(FIGURES):
        parser.error(f"no such example: {', '.join(unknown)}")
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.names or FIGURES:
        figure, ax = plt.subplots(figsize=(5.5, 3.4), layout="constrained")
        FIGURES[name](ax)
        figure.legend(loc="outside upper center", ncols=3, frameon=False)
        figure.savefig(options.out / f"{name}.png", dpi=90)
        plt.close(figure)
        print(f"wrote {options.out / name}.png", flush=True)


if __name__ == "__main__":
    main()
