"""The time of a proof, over that of the first solve, with compiling in both; and its cost against the dimension."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import pdajax
import tasks
from benchmarks.measure import header, row
from benchmarks.priors import estimates
from gallery import capacity
from known_designs import DEVELOPED
from pdajax import design, empirical_bayes

KEY = jax.random.key(0)
MOST_BOXES = 400_000  # for the figure


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    began = time.perf_counter()
    return jax.block_until_ready(call()), time.perf_counter() - began


def report(name: str, solve: Callable[[], Any], prove: Callable[[Any], float]) -> None:
    """`prove` gives the gap that it proved."""
    jax.clear_caches()
    solution, first = timed(solve)
    gap, spent = timed(lambda: prove(solution))
    row(name, float(gap), first, spent, spent / first)


def of_design(name: str, gap: float) -> None:
    known = DEVELOPED[name]

    def solve() -> Any:
        return design.optimal(known.model, parameters=known.parameters, region=known.region, **known.words)

    report(name, solve, lambda found: 1 - found.prove(gap).efficiency_bound)


def of_problem(name: str, problem: Any, solve: Callable[[], Any], gap: Callable[[Any], float]) -> None:
    def prove(solution: Any) -> float:
        proof = pdajax.prove(problem, solution, gap=gap(solution))
        return proof.value - proof.lower_bound

    report(name, solve, prove)


def network(size: int, count: int) -> tuple[pdajax.Problem, Callable[[], pdajax.Solution]]:
    """Tanh neurons of `size` parameters, one of which is a bias."""
    random = np.random.default_rng(0)
    x = np.c_[random.normal(size=(count, size - 1)), np.ones(count)]
    y = np.tanh(x @ random.normal(size=(size, 3))).mean(axis=1) + 0.1 * random.normal(size=count)
    problem = pdajax.Problem(neuron=tasks.tanh_neuron, loss=pdajax.losses.squared, data=(x, y), lambda1=1e-3, lambda2=0)
    start = jnp.asarray(random.normal(size=(32, size)))
    return problem, lambda: pdajax.solve(problem, pdajax.ConicDescent(), start, num_steps=30, key=KEY)


def planar(classify: bool, lambda1: float, lambda2: float) -> None:
    problem, like = tasks.planar(classify=classify, lambda1=lambda1, lambda2=lambda2)
    start = pdajax.init_particles(problem, like=like, num_particles=1024, key=KEY)
    name = f"Planar {'logistic' if classify else 'squared'}, λ₁ = {lambda1:g}, λ₂ = {lambda2:g}"
    of_problem(
        name, problem, lambda: pdajax.solve(problem, pdajax.PDA(), start, num_steps=1000, key=KEY), lambda _: 1e-3
    )


def table(quick: bool) -> None:
    header("problem", "proved gap", "first solve", "proof", "ratio")
    drivers = [7840, 1317, 239, 42, 14, 4, 4, 1]
    report(
        "Insurance claims",
        lambda: empirical_bayes.poisson(range(8), weights=drivers),
        lambda fit: fit.prove().gap / sum(drivers),
    )
    if quick:
        return
    with jax.enable_x64():
        of_problem("Capacity, peak 3", capacity.state(3.0), lambda: capacity.fit(capacity.state(3.0)), lambda _: 1e-6)
    for name, gap in ("Quintic, D", 1e-6), ("Two exponentials", 1e-6), ("Quadratic in 3", 1e-4), ("Poisson in 3", 1e-4):
        of_design(name, gap)
    report(
        "A prior in the plane",
        lambda: empirical_bayes.normal(*estimates(1000, 2, 6)),
        lambda fit: fit.prove().gap / 1000,
    )
    of_problem("Tanh network", *network(3, 200), lambda solution: 1e-3 * solution.trace["energy"][-1])
    for settings in (False, 1e-2, 1e-2), (False, 1e-2, 1e-3), (False, 1e-3, 1e-3), (True, 1e-2, 1e-2):
        planar(*settings)


def cost_by_dimension(path: Path) -> None:
    """Of a network on 50 rows, to 1% of its energy."""
    header("parameters", "boxes", "seconds", "closed")
    figure, ax = plt.subplots(figsize=(5.5, 3.2), layout="constrained")
    for size in range(1, 6):
        problem, solve = network(size, 50)
        solution = solve()
        gap = 1e-2 * float(solution.trace["energy"][-1])
        proof, spent = timed(lambda: pdajax.prove(problem, solution, gap=gap, max_boxes=MOST_BOXES))  # noqa: B023
        row(size, proof.boxes, spent, proof.closed)
        ax.semilogy(size, proof.boxes, "o" if proof.closed else "^", color="C0" if proof.closed else "C1")
        ax.annotate(
            f"{spent:.1f} s" if proof.closed else "not closed", (size, proof.boxes), (7, -3), textcoords="offset points"
        )
    ax.set(
        xlabel="parameters of a neuron",
        ylabel="boxes to prove the energy within 1%",
        xticks=range(1, 6),
        xlim=(0.7, 5.9),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def main(quick: bool) -> None:
    table(quick)
    if not quick:
        print()
        cost_by_dimension(Path("runs/proofs.png"))
