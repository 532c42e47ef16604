"""`design.optimal` on known optima, and beside DoseFinding (in R, run by `Rscript`) and pydex.

The race is to an efficiency of 0.9999. A peer gets ever finer grids, and its time is that of the first to arrive.
"""

import contextlib
import io
import itertools
import subprocess
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import pdajax
from benchmarks.measure import header, row
from known_designs import DEVELOPED, HELD_BACK, Known

GOAL, ALLOWED = 0.9999, 8.0  # seconds, after which no finer grid is tried
DOSE_FINDING = """
suppressMessages(library(DoseFinding))
doses <- seq(0, 150, length.out = {count})
spent <- system.time(found <- optDesign(Mods(emax = 25, doses = doses), 1, designCrit = "Dopt"))
cat(spent[["elapsed"]], sprintf("%.12g", found$design))
"""

Tries = Iterator[tuple[np.ndarray, np.ndarray, float]]  # points, weights and seconds


def ours(known: Known) -> tuple[Any, float]:
    began = time.perf_counter()
    found = pdajax.design.optimal(known.model, parameters=known.parameters, region=known.region, **known.words)
    return found, time.perf_counter() - began


def dose_finding(_: Known) -> Tries:
    for count in 11, 21, 51, 101, 201:
        printed = subprocess.run(
            ["Rscript", "-e", DOSE_FINDING.format(count=count)], capture_output=True, check=True, text=True
        )
        spent, *weights = map(float, printed.stdout.split())
        yield np.linspace(0, 150, count), np.array(weights), spent


def pydex(known: Known) -> Tries:
    """It is handed the exact derivatives on its grid, off the clock."""
    from cvxpy import SolverError
    from pydex.core.designer import Designer

    lower, upper = np.broadcast_arrays(np.atleast_1d(known.region.lower), known.region.upper)
    for count in (3, 5, 7, 11, 15, 21, 31) if len(lower) > 1 else (31, 101, 301, 1001, 3001):
        points = np.array([*itertools.product(*np.linspace(lower, upper, count).T)])
        rows = known._rows(points.reshape(-1, *np.shape(known.region.lower)))
        designer = Designer()
        designer.simulate = lambda ti_controls, model_parameters: np.array([ti_controls @ model_parameters])
        designer.model_parameters, designer.ti_controls_candidates = (
            np.ones(rows.shape[1]),
            rows / np.abs(rows).max(axis=0),
        )
        with contextlib.redirect_stdout(io.StringIO()):
            designer.initialize(verbose=0)
            designer.eval_sensitivities()
            for optimizer in "CLARABEL", "SCS":  # a failure of the first costs it nothing
                began = time.perf_counter()
                with contextlib.suppress(SolverError):
                    designer.design_experiment(designer.d_opt_criterion, optimizer=optimizer, write=False)
                    break
        weights = np.maximum(np.ravel(designer.efforts), 0)
        yield points.reshape(-1, *np.shape(known.region.lower)), weights / weights.sum(), time.perf_counter() - began


def race(name: str, known: Known, peer: Any) -> None:
    jax.clear_caches()
    (_, first), (_, again) = ours(known), ours(known)
    for points, weights, spent in peer(known):
        if (reached := known.efficiency(points, weights)) >= GOAL or spent > ALLOWED:
            break
    over = "over " * (reached < GOAL)
    ratios = (f"{over}{spent / own:.2g}" for own in (first, again))
    row(name, peer.__name__, len(points), f"{reached:.5f}", spent, first, again, *ratios)


def check(designs: dict[str, Known]) -> None:
    header("design", "points", "1 − efficiency", "1 − bound", "seconds")
    for name, known in designs.items():
        found, spent = ours(known)
        efficiency = known.efficiency(found.points, found.weights)
        row(name, len(found.weights), 1 - efficiency, 1 - found.efficiency_bound, spent)


def races(everything: dict[str, Known]) -> None:
    header("design", "peer", "grid", "efficiency", "its time", "our first", "our next", "speed-up, first", "next")
    race("Emax", everything["Emax"], dose_finding)
    for name in "Two exponentials", "Quadratic in 3", "Quadratic in 5", "Poisson in 3", "Poisson in 4":
        race(name, everything[name], pydex)


def main(quick: bool) -> None:
    check({"Emax": DEVELOPED["Emax"]} if quick else DEVELOPED | HELD_BACK)
    if not quick:
        print()
        races(DEVELOPED | HELD_BACK)
