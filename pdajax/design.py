"""Optimal design of experiments: where to make the runs, and what share of them at each place."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from pdajax._base.checks import as_scalar, check_count, prepare_weights
from pdajax._base.compile import last_digits
from pdajax._base.limits import RUNS
from pdajax._base.status import ConvergenceWarning
from pdajax._base.tables import columns_of, table
from pdajax._base.trees import PyTree, length, row_size, take
from pdajax._design import sensitivity
from pdajax._design.experiment import Experiment, as_points, stated
from pdajax._design.rounding import whole_runs
from pdajax._diagnostics.atoms import atoms
from pdajax._driver.exactly import Run
from pdajax._driver.proof import MOST_BOXES, proved_run
from pdajax._objectives.constraint import Constraint
from pdajax._objectives.prepare import prepare
from pdajax._weighted.improve import BLOCK

__all__ = ["Design", "Runs", "optimal"]

GAP = 1e-9  # as a loss of efficiency. The points are then right to about as many digits as they print with
NEGLIGIBLE = 1e-7  # a share of the runs. Lighter points are only the ballast of a singular optimum
UNREACHED = 1e12  # times the runs
SEARCHES = 4  # for each factor after the first, that must find no better point


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Runs:
    """A design of whole runs.

    Attributes:
        points: Where they are, stacked on axis 0.
        counts: How many are at each.
        efficiency: Relative to the optimal design, which no number of whole runs need reach.
    """

    points: PyTree
    counts: np.ndarray
    efficiency: float

    def __repr__(self) -> str:
        title = f"{self.counts.sum()} runs, with an efficiency of {self.efficiency:.6f}"
        return table(title, columns_of(self.points, "x"), ("runs", self.counts))


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Design:
    """What `optimal` returns. A pickle keeps its figures and its plot, but not the model.

    Attributes:
        points: Where to make the runs, stacked on axis 0, in order.
        weights: The share of the runs at each.
        information: The mean information matrix of a run, with the parameters in the order of `jax.tree.leaves`. With a
            prior there is one for each draw. Runs already made count.
        value: What is minimised: `−log det M` for "D", the log determinant of the wanted covariance for "Ds", and else
            a variance or a sum of them, for one run.
        efficiency_bound: No design would do as well with less than this share of the runs.
        proved: Whether that bound is proved, or rests on a search.
        problem: The `Moments` that was solved. Its energy is the value.
        solution: Its `Solution`, in float64.
    """

    points: PyTree
    weights: np.ndarray
    information: np.ndarray
    value: float
    efficiency_bound: float
    proved: bool
    problem: Any
    solution: Any
    _run: Any = field(default=None)

    def __repr__(self) -> str:
        bound = np.floor(1e7 * self.efficiency_bound) / 1e7
        title = f"Optimal design: value {self.value:.7g}, efficiency at least {bound:.7f}" + " (proved)" * self.proved
        return table(title, columns_of(self.points, "x"), ("weight", self.weights))

    def __getstate__(self) -> dict[str, Any]:
        return {"_panels": self._panels} | vars(self) | {"problem": None, "solution": None, "_run": None}

    @property
    def _experiment(self) -> Experiment:
        if self._run is None:
            raise ValueError("This needs the model, which a pickle doesn't keep: call design.optimal again.")
        return Experiment(self._run.problem, self._run.scanned)

    @functools.cached_property
    def _panels(self) -> list[sensitivity.Panel]:
        with last_digits():
            return sensitivity.panels(self._run.problem, self._run.state, self.points, self.weights, self._run.scanned)

    def efficiency(self, points: PyTree, weights: Any = None) -> float:
        """The share of another design's runs with which this one would do as well. It is 0 if that one is singular.

        Args:
            points: Stacked on axis 0, as `.points` are; or a data frame.
            weights: Their shares or counts. `None` is one run at each.
        """
        experiment = self._experiment
        with last_digits():
            points = as_points("points", points, self.points)
            given = np.ones(length(points)) if weights is None else weights
            shares = np.asarray(prepare_weights("weights", given, length(points), "point"), float)
            theirs = np.tensordot(shares / shares.sum(), experiment.informations(points), 1)
            ours = np.tensordot(self.weights, experiment.informations(self.points), 1)
            return experiment.efficiency(ours, experiment.value(theirs))

    def round(self, runs: int) -> Runs:
        """A good design of so many whole runs, by apportionment, exchanges and slides. It need not be the best."""
        check_count("runs", runs)
        RUNS.check("The design", runs)
        with last_digits():
            points, counts, is_met = whole_runs(self._experiment, self.points, self.weights, int(runs))
        if not (efficiency := self.efficiency(points, counts)):
            raise ValueError(f"{runs} runs are too few to estimate what is wanted.")
        if not is_met:
            warnings.warn(
                f"No {runs} whole runs were found that meet the constraints.", ConvergenceWarning, stacklevel=2
            )
        points, counts = _in_order(points, counts)
        return Runs(points=points, counts=counts, efficiency=efficiency)

    def prove(self, gap: float = 1e-6, max_boxes: int = MOST_BOXES) -> "Design":
        """The design with a proved bound on its efficiency, about `gap` below 1. Any better point joins it.

        See `pdajax.prove` for what it costs, and for the models that it takes.
        """
        problem = self._experiment.problem
        if problem.features.model.has_loop:
            raise NotImplementedError("There is no interval rule for the primitive `while`, as an ODE's solver has.")
        with last_digits():
            allowed = float(as_scalar("gap", gap, np.float64)) / GAP * self._run.goal(self.value)
            return _design(self.problem, *proved_run(problem, self._run, allowed, max_boxes, Run.closed))

    def plot(self, ax: Any = None) -> Any:
        """The sensitivity: how fast the value would fall as runs were moved to each point. It needs matplotlib.

        At the optimum it is nowhere above 0, and touches 0 at the design's points. With several factors there is a
        panel for each, with a curve through each point. Returns the axes.
        """
        return sensitivity.draw(self._panels, self.points, self.weights, ax)


def _in_order(points: PyTree, weights: np.ndarray) -> tuple[PyTree, np.ndarray]:
    columns = [(column / (np.ptp(column) or 1)).round(4) for column in columns_of(points, "x").values()]
    order = np.lexsort(columns[::-1])
    return take(points, order), weights[order]


def _design(as_given: Any, run: Run, proved: float | None = None) -> Design:
    """With a `proved` bound on the value, or else the run's own."""
    solution, experiment = run.solution(), Experiment(run.problem, run.scanned)
    found = jax.device_get(atoms(run.problem, solution))
    kept = found.weights > NEGLIGIBLE
    points, weights = _in_order(take(found.particles, kept), found.weights[kept] / found.weights[kept].sum())
    whitened = np.tensordot(weights, experiment.informations(points), 1)
    bound = run.energy - run.gap if proved is None else proved
    share = experiment.efficiency(whitened, bound)  # of this design's runs, that would reach the bound
    information = run.problem.loss.natural(whitened)
    return Design(
        points=points,
        weights=weights,
        information=information if run.problem.loss.has_prior else information[0],
        value=experiment.value(whitened),
        efficiency_bound=1 / max(share, 1) if share < UNREACHED else 0.0,
        proved=proved is not None,
        problem=as_given,
        solution=solution,
        _run=run,
    )


def _particles(factors: int, parameters: int, draws: int) -> int:
    """On a line a design has about a point for each parameter. Else it may need one for each entry of the matrix."""
    needed = 2 * parameters if factors == 1 else min(parameters * (parameters + 1) // 2, BLOCK - 8)
    return max((needed + 8) * (2 if draws > 1 and needed < 32 else 1), 2 * parameters)


def optimal(
    model: Callable[[PyTree, PyTree], Any],
    *,
    parameters: PyTree,
    region: PyTree,
    criterion: str | Callable[[Any], Any] = "D",
    of: Callable[[PyTree], Any] | None = None,
    family: str | Callable[[Any], Any] = "normal",
    prior: Any = None,
    constraints: Sequence[Constraint] = (),
    existing: tuple[PyTree, float] | None = None,
    like: PyTree = None,
) -> Design:
    """The best design over the whole region, with no grid. It works in float64, whatever JAX's setting.

    Args:
        model: `model(x, parameters)`: the mean response at one point, a scalar or a vector, written with `jax.numpy`.
        parameters: A guess at them: an array, a list or a dict. For a linear model any values will do.
        region: A domain, or a dict with one for each factor. `x` is shaped to match.
        criterion: "D"; "A"; "I", the mean variance of the fitted response over the region; "c" or "Ds", with `of`; or
            a convex function of the information matrix, to be minimised.
        of: `of(parameters)`: what is to be estimated.
        family: "normal", "binomial" or "poisson"; or a function from the mean to the variance or the covariance.
        prior: `True` if the parameters' leaves have a first axis of draws, or else the draws' weights. The criterion is
            then its mean over them.
        constraints: `Constraint`s on a mean over the new runs, such as their cost.
        existing: The points already run, and their share of the final experiment.
        like: One point. A `Simplex` or a `Sphere` otherwise has the fewest numbers that the model takes.

    Raises:
        ValueError: No design can identify the parameters, or meet the constraints; or the model's derivative is not
            finite somewhere in the region.
    """
    with last_digits():
        words = {"criterion": criterion, "of": of, "family": family, "prior": prior, "existing": existing, "like": like}
        (problem, probes), as_given = stated(model, parameters, region, **words)
        draws, size, estimated = problem.loss.wanted.shape
        factors, is_log = row_size(probes), criterion in ("D", "Ds")

        def goal(value: float) -> float:
            return GAP * (estimated if is_log else abs(value) + callable(criterion) * 1e-3 * abs(first.energy))

        count = _particles(factors, size, draws)
        start = take(probes, np.arange(count) * (length(probes) // count))
        problem = prepare(replace(problem, constraints=constraints), start, constrained=True)[0]
        run = Run(problem, probes, goal, 1 + SEARCHES * (factors - 1))
        first = run.from_particles(start)
        return _design(replace(as_given, constraints=constraints), first.closed())
