"""The most likely prior for some rows."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from pdajax._base.progress import patience
from pdajax._base.trees import PyTree, length, take, unflatten
from pdajax._driver.exactly import Run
from pdajax._exchange import scan
from pdajax._objectives.mixture import Mixture
from pdajax._objectives.prepare import prepare
from pdajax._priors import places
from pdajax._priors.binning import FEW_ROWS, binned, distinct, padded
from pdajax._priors.defect import Defect, edges_for, log_densities
from pdajax._priors.families import Family, Rows
from pdajax._priors.unimodal import Unimodal
from pdajax._solvers.solution import Solution

GAP = 1e-10  # for each row
ROUGH = 0.02  # a gap of the bins' own, below which it pays to look at the rows
MOST_PASSES = 30  # over all the rows. Each gains two or three digits
BINS = 512, 2048  # the fewest and the most. More make a round dearer, and save passes over the rows
ROWS_PER_BIN = 40
MOST_PEAKS = 8192  # rows, whose own best values a user's likelihood is searched from


class Fitted(NamedTuple):
    """A closed run on the problem's rows, or on bins that stand for them to within `error` in `V`."""

    problem: Mixture
    run: Run
    error: float | None = None

    def improved(self, run: Run) -> Run:
        """Another run of the same kind, closed."""
        return run.closed() if self.error is None else _on_bins(self.problem, run).run

    def solution(self) -> Solution:
        return replace(self.run.solution(), _neuron=self.problem._predictor())

    def energy(self) -> float:
        if self.error is None:
            return self.run.energy
        logs = log_densities(prepare(self.problem, np.zeros(1))[0], *self.run.support[:2])
        return -float(np.average(logs, weights=self.problem.sample_weight))


def _run(problem: Mixture, start: PyTree, hints: PyTree) -> Run:
    """The rows that are added for their number have no weight."""
    data, weights = padded(problem.data), problem.sample_weight
    problem = replace(problem, data=data, sample_weight=np.pad(weights, (0, length(data) - len(weights))))
    return Run.start(problem, start, lambda _: GAP, hints)


def _on_bins(problem: Mixture, run: Run) -> Fitted:
    """Until the bins, once their defect is made up, ask for no change."""
    while run.gap > ROUGH and run.now.rounds < MOST_PASSES:
        run = run.advanced()
    whole = jax.device_put(prepare(problem, np.zeros(1))[0])
    with patience("pass") as tick:
        for _ in range(MOST_PASSES):
            defect = run.problem.regularizer.measured(whole, run.program, run.now.at)
            run = run.on(replace(run.problem, regularizer=defect)).advanced()
            tick(gap=run.gap)
            if run.now.is_closed:
                return Fitted(problem, run.joined(), 2 * defect.error)
    return Fitted(problem, run.joined(), np.inf)


def of_family(family: Family, rows: Rows, weights: np.ndarray) -> Fitted:
    rows, weights = distinct(rows, weights)
    peaks, domain = family.peaks(rows), family.domain(rows)
    starts = family.ladder if isinstance(family, Unimodal) else functools.partial(places.cover, support=family.support)
    problem = Mixture(log_likelihood=family.log_likelihood, data=rows, sample_weight=weights, domain=domain)
    if len(weights) > FEW_ROWS and peaks.centres.ndim == 1:
        means, totals, is_pooled = binned(rows, weights, peaks, int(np.clip(len(weights) / ROWS_PER_BIN, *BINS)))
        if is_pooled.any():
            defect, peaks = Defect.none(edges_for(family.peaks(take(means, is_pooled)), domain)), family.peaks(means)
            bins = replace(problem, data=means, sample_weight=totals, regularizer=defect, lambda1=1.0)
            return _on_bins(problem, _run(bins, starts(peaks), places.scanned(peaks, domain)))
    return Fitted(problem, _run(problem, starts(peaks), places.scanned(peaks, domain)).closed())


def of_any(log_likelihood: Any, rows: PyTree, weights: np.ndarray, domain: PyTree, like: PyTree) -> Fitted:
    """It starts from enough of the rows' own best values to give every row a fair likelihood."""
    rows, weights = distinct(rows, weights)
    problem = Mixture(log_likelihood=log_likelihood, data=rows, sample_weight=weights, domain=domain)
    run = _run(problem, take(like, None), None)
    peaks = scan.peaks(np, run.program.kernels, run.program.space, run.now.at, run.random, MOST_PEAKS)
    start = peaks[places.likely(run.program.raw_columns, peaks)]
    return Fitted(problem, _run(problem, unflatten(start, run.like), unflatten(peaks, run.like)).closed())
