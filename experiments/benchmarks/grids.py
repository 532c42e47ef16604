"""Convex programs, against a grid: the time to an error of 1e-7, in float64, with nothing left to compile.

The truth is a run of ours to a gap of 1e-10. A peer gets ever finer grids, and its time is that of the fastest to reach
the goal, without building its matrix. If none does within the time allowed, the table gives its least error.
"""

import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import optimize

import pdajax
from benchmarks.measure import header, row, seconds
from gallery import capacity, worst_case

GOAL = 1e-7
STRIDE = 100  # iterations between looks at the error
EXPONENTS = 1.0, 1.9  # of Blahut and Arimoto's update. The larger over-relaxes it

Tries = Iterator[tuple[float, float, int]]  # error, seconds, grid points


def box_grid(lower: float, upper: float, count: int, size: int) -> np.ndarray:
    return np.array([*itertools.product(np.linspace(lower, upper, count), repeat=size)])


def linear_programs(problem: pdajax.Moments, assets: int, truth: float, allowed: float) -> Tries:
    """Dual simplex, without the presolve that only slows it here."""
    count, spent, limit = 8, 0.0, problem.constraints[0]
    while spent < allowed / 4:
        points = box_grid(0, 3, count := int(count * 2 ** (1 / assets)) + 1, assets)
        payoffs, moments = (
            np.asarray(jax.vmap(f)(jnp.asarray(points))) for f in (worst_case.payoff, worst_case.moments)
        )
        rows, ends = np.c_[moments, np.ones(len(points))].T, np.r_[limit.lower, 1]
        options = {"presolve": False, "dual_feasibility_tolerance": 1e-9, "primal_feasibility_tolerance": 1e-9}
        began = time.perf_counter()
        found = optimize.linprog(-payoffs, A_eq=rows, b_eq=ends, method="highs-ds", options=options)
        spent = time.perf_counter() - began
        yield abs(found.fun - truth) if found.success else np.inf, spent, len(points)


@jax.jit
def arimoto_steps(densities: Array, costs: Array, masses: Array, exponent: float, cell: float) -> tuple[Array, Array]:
    """The masses after a stride, and minus the entropy of the output, with their cost."""

    def update(_: Array, masses: Array) -> Array:
        gains = -cell * densities @ jnp.log(masses @ densities) - costs
        masses *= jnp.exp(exponent * (gains - gains.max()))
        return masses / masses.sum()

    masses = lax.fori_loop(0, STRIDE, update, masses)
    output = masses @ densities
    return masses, cell * output @ jnp.log(output) + masses @ costs


def arimoto(problem: pdajax.Moments, size: int, price: float, cell: float, truth: float, allowed: float) -> Tries:
    """It is given the limit on power as its exact price, which it would otherwise have to search for."""
    peak, power = problem.domain.upper, problem.constraints[0].upper if problem.constraints else 0
    counts = (51, 201, 801) if size == 1 else (11, 21, 41)
    for count, exponent in itertools.product(counts, EXPONENTS):
        points = box_grid(-peak, peak, count, size)
        densities, costs = jax.vmap(problem.features)(points), price * (np.sum(points**2, axis=1) - power)
        masses, error = jnp.full(len(points), 1 / len(points)), np.inf
        jax.block_until_ready(arimoto_steps(densities, costs, masses, exponent, cell))
        began = time.perf_counter()
        while error > GOAL and time.perf_counter() - began < allowed:
            masses, value = arimoto_steps(densities, costs, masses, exponent, cell)
            error = float(value) + size * np.log(2 * np.pi * np.e) / 2 - truth
        yield error, time.perf_counter() - began, len(points)


def race(name: str, peer: str, fit: Callable[..., pdajax.Solution], tries: Callable[[Any], Tries]) -> None:
    exact = fit(gap=1e-10)
    solution, [ours] = fit(gap=GOAL), seconds(lambda: fit(gap=GOAL))
    found = []
    for found_now in tries(exact):
        found.append(found_now)
        if peer == "HiGHS" and found_now[0] <= GOAL:  # a finer grid is only slower
            break
    error, spent, points = min(found, key=lambda one: (max(one[0], GOAL), one[1]))
    miss, over = abs(solution.trace["energy"][-1] - exact.trace["energy"][-1]), "over " * bool(error > GOAL)
    statuses, ratio = f"{exact.status}, {solution.status}", f"{over}{spent / ours:.2g}"
    row(name, peer, statuses, float(miss), ours, points, float(error), spent, ratio)


def plane_channel(peak: float) -> tuple[pdajax.Moments, float]:
    """Two inputs, each of which leaks into the other's output; and the area of a cell of outputs."""
    outputs, cell = box_grid(-9, 9, 37, 2), 0.25
    return pdajax.Moments(
        features=lambda x: jax.scipy.stats.norm.pdf(outputs, x + 0.3 * x[::-1]).prod(axis=1),
        loss=lambda output: cell * output @ jnp.log(output) + np.log(2 * np.pi * np.e),
        domain=pdajax.domains.Box(lower=-peak, upper=peak),
    ), cell


def race_channel(name: str, problem: pdajax.Moments, size: int, cell: float, allowed: float) -> None:
    def in_plane(gap: float) -> pdajax.Solution:
        inputs = box_grid(-problem.domain.upper, problem.domain.upper, 5, 2)
        return pdajax.solve(problem, pdajax.ConicDescent(), inputs, num_steps=30, gap=gap, key=jax.random.key(0))

    def tries(exact: pdajax.Solution) -> Tries:
        price = exact.state.multipliers.values[0] if problem.constraints else 0
        return arimoto(problem, size, float(price), cell, float(exact.trace["energy"][-1]), allowed)

    race(name, "Blahut–Arimoto", functools.partial(capacity.fit, problem) if size == 1 else in_plane, tries)


def race_option(assets: int, allowed: float) -> None:
    problem = worst_case.state(assets)

    def tries(exact: pdajax.Solution) -> Tries:
        return linear_programs(problem, assets, float(exact.trace["energy"][-1]), allowed)

    race(f"Option on {assets}", "HiGHS", functools.partial(worst_case.fit, problem, assets), tries)


def main(quick: bool) -> None:
    header("problem", "peer", "status", "our error", "our time", "grid", "its error", "its time", "speed-up")
    allowed = 0.1 if quick else 3.0
    with jax.enable_x64():
        race_channel("Capacity, peak 3", capacity.state(3.0), 1, float(capacity.SPACING), allowed)
        race_channel("The same, with power 2", capacity.state(3.0, 2.0), 1, float(capacity.SPACING), allowed)
        plane, cell = plane_channel(2.0)
        race_channel("Capacity in the plane", plane, 2, cell, allowed)
        for assets in 1, 2, 3:
            race_option(assets, 5 * allowed)
