"""Optimal design of experiments: where to make the runs, and what share of them at each place."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pdajax._base.checks import as_scalar, check_count, prepare_weights
from pdajax._base.limits import RUNS
from pdajax._base.status import ConvergenceWarning
from pdajax._base.tables import columns_of, table
from pdajax._base.trees import PyTree, length, take
from pdajax._bounds.proof import MOST_BOXES, proved_run
from pdajax._design import sensitivity
from pdajax._design.experiment import Experiment, as_points, stated
from pdajax._design.rounding import whole_runs
from pdajax._design.support import with_few_points
from pdajax._driver.exactly import Run
from pdajax._exchange.choice import on_host
from pdajax._objectives.constraint import Constraint

__all__ = ["Design", "Runs", "optimal"]

GAP = 1e-9  # as a loss of efficiency. The points are then right to about as many digits as they print with
SOLVED_GAP = 1e-7  # the same, for a model that solves something, whose own error is seldom less
NEGLIGIBLE = 1e-7  # a share of the runs. Lighter points only keep the matrix of a singular optimum regular
UNREACHED = 1e12  # times the runs
SQUARINGS = 3, 8, 13, 18, 24  # that smooth the criterion "E", in turn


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
    def _solved(self) -> tuple[Experiment, Run]:
        if self._run is None:
            raise ValueError("This needs the model, which a pickle doesn't keep: call design.optimal again.")
        return self._run

    @functools.cached_property
    def _panels(self) -> list[sensitivity.Panel]:
        with on_host():
            experiment, run = self._solved
            return sensitivity.panels(run, self.points, self.weights, experiment.probes)

    def efficiency(self, points: PyTree, weights: Any = None) -> float:
        """The share of another design's runs with which this one would do as well. It is 0 if that one is singular.

        Args:
            points: Stacked on axis 0, as `.points` are; or a data frame.
            weights: Their shares or counts. `None` is one run at each.
        """
        experiment = self._solved[0]
        with on_host():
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
        with on_host():
            points, counts, is_met = whole_runs(self._solved[0], self.points, self.weights, int(runs))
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
        experiment, run = self._solved
        if run.problem.features.model.has_loop:
            raise NotImplementedError("There is no interval rule for the primitive `while`, as an ODE's solver has.")
        with on_host():
            allowed = float(as_scalar("gap", gap, np.float64)) * _unit(experiment, self.value)
            return _design(experiment, *proved_run(run.problem, run, allowed, max_boxes, Run.closed))

    def plot(self, ax: Any = None) -> Any:
        """The sensitivity: how fast the value would fall as runs were moved to each point. It needs matplotlib.

        At the optimum it is nowhere above 0, and touches 0 at the design's points. With several factors there is a
        panel for each, with a curve through each point. Returns the axes.
        """
        return sensitivity.draw(self._panels, self.points, self.weights, ax)


def _in_order(points: PyTree, weights: np.ndarray) -> tuple[PyTree, np.ndarray]:
    *firsts, last = columns = list(columns_of(points, "x").values())
    order = np.lexsort([*((column / (np.ptp(column) or 1)).round(4) for column in firsts), last, *columns][::-1])
    return take(points, order), weights[order]


def _unit(experiment: Experiment, value: float) -> float:
    """About the change in the value that doubling the runs would make."""
    criterion = experiment.problem.loss
    if criterion.function is None:
        return criterion.wanted.shape[2] if criterion.name in ("D", "Ds") else abs(value)
    even = experiment.informations(experiment.start).mean(axis=0)
    return abs(experiment.value(even) - experiment.value(2 * even)) or abs(value)


def _design(experiment: Experiment, run: Run, proved: float | None = None) -> Design:
    """With a `proved` bound on the value, or else the run's own."""
    solution, (points, weights, _), criterion = run.solution(), run.support, run.problem.loss
    kept = weights > NEGLIGIBLE
    if not np.isfinite(experiment.value(np.tensordot(kept * weights, experiment.informations(points), 1))):
        kept = weights > 0  # under a tight budget, a tiny share may be all that there is room for
    points, weights = _in_order(take(points, kept), weights[kept] / weights[kept].sum())
    whitened = np.tensordot(weights, experiment.informations(points), 1)
    bound = float(run.now.bound) if proved is None else proved
    if criterion.name == "E":
        bound /= criterion.wanted.shape[2] ** (0.5 ** float(criterion.squarings))
    share = experiment.efficiency(whitened, bound)  # of this design's runs, that would reach the bound
    information = criterion.natural(whitened)
    return Design(
        points=points,
        weights=weights,
        information=information if criterion.has_prior else information[0],
        value=experiment.value(whitened),
        efficiency_bound=max(1 - experiment.error(points), 0) / max(share, 1) if share < UNREACHED else 0.0,
        proved=proved is not None,
        problem=experiment.as_given,
        solution=solution,
        _run=(experiment, run),
    )


def _closed(experiment: Experiment) -> Run:
    problem, start = experiment.problem, experiment.start
    rounding = experiment._replace(average_error=0.0).error(start)
    share = max(SOLVED_GAP if problem.features.model.has_loop else GAP, rounding / 4)  # a finer gap is only noise
    unit = functools.partial(_unit, experiment)
    if problem.loss.function is not None:
        unit = functools.partial(lambda own, _: own, _unit(experiment, 1.0))
    run = Run.start(problem, start, lambda value: share * unit(value), start)
    if problem.loss.name != "E":
        return run.closed()
    for squarings in SQUARINGS:
        smooth = replace(problem, loss=replace(problem.loss, squarings=np.int32(squarings)))
        run = run._replace(goal=functools.partial(np.multiply, max(0.5**squarings, share))).on(smooth).closed()
    return run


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
        criterion: "D"; "A"; "E"; "I", the mean variance of the fitted response over the region; "c" or "Ds", with
            `of`; or a convex function of the information matrix, to be minimised.
        of: `of(parameters)`: what is to be estimated.
        family: "normal", "binomial" or "poisson"; or a function from the mean to the variance or the covariance.
        prior: `True` if the parameters' leaves have a first axis of draws, or else the draws' weights. The criterion is
            then its mean over them.
        constraints: `Constraint`s on a mean over the new runs, such as their cost.
        existing: The points already run, and their share of the final experiment.
        like: One point. A `Simplex` or a `Sphere` otherwise has the fewest numbers that the model takes.

    Raises:
        ValueError: No design can identify the parameters, or meet the constraints; the model's derivative is not
            finite somewhere in the region; or rounding hides the information.
    """
    with on_host():
        words = {"criterion": criterion, "of": of, "family": family, "prior": prior, "existing": existing, "like": like}
        experiment = stated(model, parameters, region, **words, constraints=constraints)
        return _design(experiment, with_few_points(_closed(experiment)))
