"""The most likely prior for some rows."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from pdajax._base.progress import patience
from pdajax._base.trees import PyTree, length, take
from pdajax._diagnostics.atoms import atoms
from pdajax._diagnostics.energy import energy
from pdajax._driver.exactly import Run
from pdajax._objectives.mixture import Mixture
from pdajax._objectives.particles import init_particles
from pdajax._priors import places
from pdajax._priors.binning import FEW_ROWS, binned, calibrated, distinct, padded
from pdajax._priors.families import Family, Rows
from pdajax._solvers.solution import Solution

GAP = 1e-10  # for each row
FEWEST = 32  # particles
SPARE = 1.25  # particles for each place that the rows seem to need
MOST_CALIBRATIONS = 8  # each gains two or three digits
MOST_LATTICE = 2048  # points, for calibration, whose cost is the square of their number
SCATTERED = 1024  # points at which a user's own likelihood is scanned


class Fitted(NamedTuple):
    """A closed run on the problem's rows, or on bins that stand for them to within `error` in `V`."""

    problem: Mixture
    run: Run
    error: float = 0.0
    is_binned: bool = False

    def improved(self, run: Run) -> Run:
        """Another run of the same kind, closed."""
        return _on_bins(self.problem, run.closed(), np.unique(run.scanned)).run if self.is_binned else run.closed()

    def solution(self) -> Solution:
        solution = self.run.solution()
        return replace(solution, state=solution.state.without_rows())

    def support(self, solution: Solution) -> tuple[PyTree, np.ndarray]:
        found = jax.device_get(atoms(self.run.problem, solution))
        return found.particles, found.weights

    def energy(self, solution: Solution) -> float:
        return float(energy(self.problem, solution))


def _run(problem: Mixture, scanned: PyTree, start: PyTree) -> Run:
    """The rows that are added for their number have no weight."""
    data, weights = padded(problem.data), problem.sample_weight
    problem = replace(problem, data=data, sample_weight=np.pad(weights, (0, length(data) - len(weights))))
    return Run(problem, padded(scanned), lambda _: GAP).from_particles(start)


def _with_spares(needed: np.ndarray, others: np.ndarray) -> np.ndarray:
    count = max(FEWEST, 2 ** int(np.ceil(np.log2(SPARE * len(needed) + FEWEST / 4))))
    spread = np.linspace(0, len(others) - 1, count - len(needed)).astype(int)
    return np.concatenate([needed, others[spread]])


def _on_bins(problem: Mixture, run: Run, lattice: np.ndarray) -> Fitted:
    """Until the bins, once calibrated, ask for no change."""
    with patience("pass") as tick:
        for _ in range(MOST_CALIBRATIONS):
            before = jax.device_get((run.state.particles, run.state.weights))
            weights, error = calibrated(problem, run.problem, lattice, *before)
            run = run._replace(problem=replace(run.problem, sample_weight=weights)).closed()
            tick(gap=run.gap + error)
            if np.array_equal(before[1], run.state.weights):
                return Fitted(problem, run, error, is_binned=True)
    return Fitted(problem, run, np.inf, is_binned=True)


def of_family(family: Family, rows: Rows, weights: np.ndarray) -> Fitted:
    rows, weights = distinct(rows, weights)
    peaks, domain = family.peaks(rows), family.domain(rows)
    problem = Mixture(log_likelihood=family.log_likelihood, data=rows, sample_weight=weights, domain=domain)
    scanned = places.scanned(peaks, domain)
    if len(weights) <= FEW_ROWS or peaks.centres.ndim > 1 or len(scanned) > MOST_LATTICE:
        return Fitted(problem, _run(problem, scanned, _with_spares(places.cover(peaks), scanned)).closed())
    means, totals = binned(rows, weights, peaks)
    start = _with_spares(places.cover(family.peaks(means)), scanned)
    return _on_bins(problem, _run(replace(problem, data=means, sample_weight=totals), scanned, start).closed(), scanned)


def of_any(log_likelihood: Any, rows: PyTree, weights: np.ndarray, domain: PyTree, like: PyTree) -> Fitted:
    rows, weights = distinct(rows, weights)
    problem = Mixture(log_likelihood=log_likelihood, data=rows, sample_weight=weights, domain=domain)
    scanned = jax.device_get(
        init_particles(problem, like=like, num_particles=SCATTERED, key=jax.random.key(0), scale=1)
    )
    return Fitted(problem, _run(problem, scanned, take(scanned, slice(FEWEST))).closed())
