"""Optimal design of experiments: where to make the runs, and what share of them at each place."""

import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from pdajax._base.checks import as_scalar, check_count, check_switch, prepare_weights
from pdajax._base.limits import BLOCKS, NUMBERS, RUNS
from pdajax._base.tables import table
from pdajax._base.trees import PyTree, flatten, unflatten
from pdajax._bounds.proof import MOST_BOXES, proved_run
from pdajax._design import sensitivity
from pdajax._design.candidates import Noise
from pdajax._design.experiment import PUBLISHED, Experiment
from pdajax._design.factors import named_columns
from pdajax._design.rounding import Rounding
from pdajax._design.sheets import Blocked, Sheet
from pdajax._design.statement import stated
from pdajax._design.support import tidied, with_few_points
from pdajax._design.targets import TargetDose
from pdajax._driver.exactly import Run
from pdajax._exchange.choice import on_host
from pdajax._objectives.constraint import Constraint

__all__ = ["Design", "Runs", "optimal", "target_dose"]

NEGLIGIBLE = 1e-7  # a share of the runs. Lighter points only keep the matrix of a singular optimum regular
UNREACHED = 1e12  # times the runs
ON_AVERAGE = "The constraints hold for the mean over the runs. For a limit on every run, use where=."


def _unused(name: str, columns: Mapping[Any, Any]) -> str:
    return _unused(f"{name}_", columns) if name in columns else name


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Runs:
    """A design of whole runs.

    Attributes:
        points: Where they are, stacked on axis 0.
        counts: How many are at each.
        efficiency: Relative to the optimal design. No design of whole runs can pass that, so this bounds what any
            other search could gain.
        blocks: The block of each point, counted from 1; or `None`.
    """

    points: PyTree
    counts: np.ndarray
    efficiency: float
    blocks: np.ndarray | None = None
    _errors: PyTree = None
    _seed: int = 0

    @property
    def _table(self) -> dict[Any, np.ndarray]:
        columns = named_columns(self.points)
        return columns if self.blocks is None else {_unused("block", columns): self.blocks} | columns

    def __repr__(self) -> str:
        title = f"{self.counts.sum()} runs, with an efficiency of {self.efficiency:.6f}"
        return table(title, self._table, ("runs", self.counts))

    def to_frame(self, shuffle: bool = True) -> Any:
        """A run sheet, as a pandas frame with a row for each run. `round`'s seed shuffles them within their blocks."""
        import pandas as pd

        check_switch("shuffle", shuffle)
        NUMBERS.check("The run sheet", self.counts.sum(), len(self._table))
        rows = np.repeat(np.arange(len(self.counts)), self.counts)
        rows = np.random.default_rng(self._seed).permutation(rows) if shuffle else rows
        rows = rows if self.blocks is None else rows[np.argsort(self.blocks[rows], kind="stable")]
        index = pd.RangeIndex(1, len(rows) + 1, name=_unused("run", self._table))
        return pd.DataFrame({name: column[rows] for name, column in self._table.items()}, index=index)

    def standard_errors(self, sigma: float = 1.0) -> PyTree:
        """Of the parameters' estimates, shaped as the parameters are. A formula's come by its terms' names.

        Args:
            sigma: The standard deviation of a normal response. Leave it at 1 if `family` or `error` gave the variance.
        """
        if self._errors is None:
            raise ValueError("A pickle of release 0.2 doesn't hold these: call design.optimal and round again.")

        def scaled(errors: PyTree) -> PyTree:
            if isinstance(errors, dict):
                return {name: scaled(part) for name, part in errors.items()}  # JAX would sort them
            return jax.tree.map(lambda leaf: as_scalar("sigma", sigma, np.float64) * leaf, errors)

        return scaled(self._errors)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Design:
    """What `optimal` returns. A pickle keeps its figures and its plot, but not the model.

    Attributes:
        points: Where to make the runs, stacked on axis 0, in order.
        weights: The share of the runs at each.
        information: The mean information matrix of a run. The parameters are in the order of `jax.tree.leaves`, or of
            a formula's terms. Then come the variances of their random effects, and the additive and proportional
            errors. What is known is left out. With a prior there is one for each draw, and with several models a dict.
            Runs already made count.
        value: What is minimised: `−log det M` for "D", the log determinant of the wanted covariance for "Ds", and else
            a variance or a sum of them, for one run. For several models it is the weighted mean of the logarithm of
            that variance, or of a determinant's root; or minus the logarithm of the worst efficiency.
        efficiencies: With several models, a dict of the efficiency under each, against its own optimum.
        efficiency_bound: No design would do as well with less than this share of the runs.
        proved: Whether that bound is proved, or rests on a search.
        problem: The `Moments` that was solved. Its energy is the value.
        solution: Its `Solution`, in float64.
    """

    points: PyTree
    weights: np.ndarray
    information: Any
    value: float
    efficiency_bound: float
    proved: bool
    problem: Any
    solution: Any
    efficiencies: dict[Any, float] | None = None
    _is_constrained: bool = False
    _run: Any = field(default=None)

    def __repr__(self) -> str:
        bound = np.floor(1e7 * self.efficiency_bound) / 1e7
        title = f"Optimal design: value {self.value:.7g}, efficiency at least {bound:.7f}" + " (proved)" * self.proved
        lines = [
            table(title, named_columns(self.points), ("weight", self.weights)),
            *[ON_AVERAGE] * self._is_constrained,
        ]
        each = ", ".join(f"{label} {value:.4f}" for label, value in (self.efficiencies or {}).items())
        return "\n".join(lines + [f"Efficiency under each model: {each}"] * bool(each))

    def __getstate__(self) -> dict[str, Any]:
        return {"_panels": self._panels} | vars(self) | {"problem": None, "solution": None, "_run": None}

    @property
    def _solved(self) -> "_Solved":
        if self._run is None:
            raise ValueError("This needs the model, which a pickle doesn't keep: call design.optimal again.")
        return self._run

    @functools.cached_property
    def _panels(self) -> list[sensitivity.Panel]:
        with on_host():
            experiment, run, theta, _ = self._solved
            return sensitivity.panels(run, experiment, theta, self.weights)

    def to_frame(self) -> Any:
        """A pandas frame with a row for each point, and its share of the runs under `weight`."""
        import pandas as pd

        return pd.DataFrame((columns := named_columns(self.points)) | {_unused("weight", columns): self.weights})

    def efficiency(self, points: PyTree, weights: Any = None) -> float:
        """The share of another design's runs with which this one would do as well. It is 0 if that one is singular.

        Args:
            points: Stacked on axis 0, as `.points` are; one point; or a data frame.
            weights: Their shares or counts. `None` is one run at each.

        Raises:
            ValueError: A point lies outside the region, or the design misses a constraint.
        """
        experiment, _, own, _ = self._solved
        with on_host():
            theta = experiment.within_region(flatten(experiment.factors.stacked("points", points, experiment.like)))
            given = np.ones(len(theta)) if weights is None else weights
            shares = np.asarray(prepare_weights("weights", given, len(theta), "point"), float)
            if missed := experiment.missed(theta, shares := shares / shares.sum(), PUBLISHED):
                raise ValueError(f"That design misses {missed}, so it can't be compared with this one.")
            theirs = experiment.value(experiment.information(theta, shares))
            return experiment.efficiency(experiment.information(own, self.weights), theirs)

    def round(self, runs: int, blocks: Any = None, repeats: bool = True, seed: int = 0) -> Runs:
        """A design of so many whole runs, by exchanges and slides from many starts. It need not be the best.

        Args:
            runs: How many, or with `samples` how many subjects.
            blocks: Their number, or their sizes. Each has a fixed effect, which is not wanted.
            repeats: Whether a point may be run more than once. If not, runs on ranges are a twentieth of one apart.
            seed: Of the search, and of the order of the run sheet.

        Raises:
            ValueError: The runs are too few, or none were found that meet a constraint, which is named.
        """
        check_count("runs", runs)
        RUNS.check("The design", runs)
        check_switch("repeats", repeats)
        (experiment, _, theta, _), sizes = self._solved, _block_sizes(int(runs), blocks)
        with on_host():
            blocked = Blocked(experiment, sizes if len(sizes) > 1 else None)
            is_useless, is_missing, value, sheet = Rounding(blocked, theta, self.weights, sizes, repeats, seed).best()
            if is_useless:
                beside = f", beside the effects of {len(sizes)} blocks" * (len(sizes) > 1)
                raise ValueError(f"{runs} runs are too few to estimate what is wanted{beside}.")
            if is_missing:
                raise ValueError(
                    f"No {runs} whole runs were found that estimate what is wanted and meet the constraints. The best "
                    f"miss {experiment.missed(sheet.theta, sheet.shares)}: take more runs, or ease it."
                )
            sheet = _in_order(experiment, sheet)
            return Runs(
                points=experiment.factors.shown(unflatten(sheet.theta, experiment.like)),
                counts=sheet.counts,
                efficiency=experiment.efficiency(experiment.information(theta, self.weights), value),
                blocks=None if blocks is None else sheet.blocks + 1,
                _errors=experiment.standard_errors(blocked.information(sheet), runs),
                _seed=seed,
            )

    def prove(self, gap: float = 1e-6, max_boxes: int = MOST_BOXES) -> "Design":
        """The design with a proved bound on its efficiency, about `gap` below 1. Any better point joins it.

        See `pdajax.prove` for what it costs, and for the models that it takes.
        """
        experiment, run, _, bests = self._solved
        if run.problem.features.model.has_loop:
            raise NotImplementedError("There is no interval rule for the primitive `while`, as an ODE's solver has.")
        with on_host():
            allowed = float(as_scalar("gap", gap, np.float64)) * experiment.unit(self.value)
            problem = replace(run.problem, features=replace(run.problem.features, where=experiment.where))
            return _design(experiment, bests, *proved_run(problem, run, allowed, max_boxes, Run.closed))

    def plot(self, ax: Any = None) -> Any:
        """The sensitivity: how fast the value would fall as runs were moved to each point. It needs matplotlib.

        At the optimum it is nowhere above 0, and touches 0 at the design's points. With several factors there is a
        panel for each, with a curve through each point. Returns the axes.
        """
        return sensitivity.draw(self._panels, self.points, self.weights, ax)


class _Solved(NamedTuple):
    experiment: Experiment
    run: Run
    theta: np.ndarray  # the design's points
    bests: np.ndarray | None  # with several models, the value of each one's own optimum


def _block_sizes(runs: int, blocks: Any) -> np.ndarray:
    """A number of blocks share the runs as evenly as they can."""
    if blocks is None or isinstance(blocks, numbers.Integral):
        check_count("blocks", 1 if blocks is None else blocks)
        if (count := int(blocks or 1)) > runs:
            raise ValueError(f"{runs} runs can't fill {count} blocks.")
        BLOCKS.check("The design", count)
        return runs // count + (np.arange(count) < runs % count)
    sizes = np.asarray(blocks)
    if sizes.dtype.kind not in "iu" or sizes.ndim != 1 or sizes.sum() != runs or sizes.min() < 1:
        raise ValueError(f"blocks must be their number, or sizes that add up to the {runs} runs; got {blocks!r}.")
    BLOCKS.check("The design", len(sizes))
    return sizes


def _in_order(experiment: Experiment, sheet: Sheet) -> Sheet:
    """By block, and then by each factor in turn."""
    *firsts, last = columns = list(sheet.theta.T[experiment.factors.order(experiment.like)])
    keys = [sheet.blocks, *((column / (np.ptp(column) or 1)).round(4) for column in firsts), last, *columns]
    return Sheet(*(part[np.lexsort(keys[::-1])] for part in sheet))


def _support(experiment: Experiment, run: Run) -> Sheet:
    points, weights, _ = run.support
    theta, kept = flatten(points), weights > NEGLIGIBLE
    if not np.isfinite(experiment.value(experiment.information(theta, kept * weights))):
        kept = weights > 0  # under a tight budget, a tiny share may be all that there is room for
    sheet = Sheet(theta[kept], weights[kept], np.zeros(kept.sum(), int))
    return _in_order(experiment, tidied(Blocked(experiment, None), sheet, experiment.unit(run.energy)))


def _design(experiment: Experiment, bests: np.ndarray | None, run: Run, proved: float | None = None) -> Design:
    """With a `proved` bound on the value, or else the run's own."""
    solution, criterion, sheet = run.solution(), run.problem.loss, _support(experiment, run)
    whitened = experiment.information(sheet.theta, sheet.shares)
    bound = float(run.now.bound) if proved is None else proved
    share = experiment.efficiency(whitened, bound)  # of this design's runs, that would reach the bound
    information, efficiencies = criterion.natural(whitened), None
    if bests is not None:
        labels, sizes = run.problem.features.model.labels, (len(one.model.names) for one in experiment.candidates)
        values = np.array([alone.value(whitened) for alone in experiment.alone()])
        efficiencies = dict(zip(labels, np.exp(bests - values).clip(max=1).tolist(), strict=True))
        information = {label: one[:size, :size] for label, one, size in zip(labels, information, sizes, strict=True)}
    return Design(
        points=experiment.factors.shown(unflatten(sheet.theta, experiment.like)),
        weights=sheet.shares,
        information=information if criterion.has_prior or criterion.pooling else information[0],
        value=experiment.value(whitened),
        efficiency_bound=max(1 - experiment.error(sheet.theta), 0) / max(share, 1) if share < UNREACHED else 0.0,
        proved=proved is not None,
        problem=experiment.as_given,
        solution=solution,
        efficiencies=efficiencies,
        _is_constrained=bool(run.problem.constraints),
        _run=_Solved(experiment, run, sheet.theta, bests),
    )


def target_dose(effect: float) -> TargetDose:
    """For `of=`, with `criterion="c"`: the least dose that adds `effect` to the response at the region's lowest dose.

    The effect is negative for a response that falls.
    """
    if not isinstance(effect, numbers.Real) or not 0 < abs(effect) < np.inf:
        raise ValueError(f"target_dose needs the effect as a finite number other than 0, got {effect!r}.")
    return TargetDose(float(effect))


def optimal(
    model: Any,
    *,
    region: Any,
    parameters: PyTree = None,
    where: Callable[[PyTree], Any] | None = None,
    criterion: str | Callable[[Any], Any] = "D",
    of: Any = None,
    family: str | Callable[[Any], Any] = "normal",
    prior: Any = None,
    model_weights: Mapping[Any, float] | str | None = None,
    samples: int | None = None,
    random: Mapping[str, float] | None = None,
    error: Mapping[str, float] | None = None,
    known: Sequence[str] = (),
    constraints: Sequence[Constraint] = (),
    existing: tuple[PyTree, float] | None = None,
    like: PyTree = None,
) -> Design:
    """The best design over the whole region, with no grid. It works in float64, whatever JAX's setting.

    Args:
        model: `model(x, parameters)`: the mean response at one point, a scalar or a vector, written with `jax.numpy`.
            Or "linear", "interactions" or "quadratic"; or a formula, such as `"a*b + I(a**2) + kind"`, which needs the
            `design` extra. Or a dict of several models.
        region: A range such as `(0, 9)`, a list of levels, a data frame of candidates, or a domain; or a dict with one
            of these for each factor. `x` is shaped to match, and a level of text is compared by name.
        parameters: A guess at them: an array, a list or a dict. A formula needs none under the normal family. With
            several models, a dict of each one's.
        where: `where(x)`: what must be true of every run, as comparisons joined by `&` and `|`.
        criterion: "D"; "A"; "E"; "I", the mean variance of the fitted response over the region; "c" or "Ds", with
            `of`; or a convex function of the information matrix, to be minimised.
        of: What is to be estimated: `of(parameters)`, or a `target_dose`. Several models may have a dict of those.
        family: "normal", "binomial" or "poisson"; or for a quasi-likelihood, a function from the mean to the variance
            or the covariance.
        prior: `True` if the parameters' leaves have a first axis of draws, or else the draws' weights. The criterion is
            then its mean over them.
        model_weights: For several models: a dict of the weights of their log-efficiencies, which are otherwise equal;
            or "worst", for the maximin design.
        samples: How many are taken from each subject. A point is then a schedule of so many times, while the model
            still takes one. `region` may have a range for each.
        random: The variances of log-normal random effects, by the parameters' names. They are estimated too.
        error: The variances of the "additive" and the "proportional" error. They are estimated too.
        known: The names of what is not estimated: parameters, errors, or a variance such as "var(CL)".
        constraints: `Constraint`s on a mean over the new runs, such as their cost.
        existing: The points already run, and their share of the final experiment.
        like: One point. A `Simplex` or a `Sphere` otherwise has the fewest numbers that the model and `where` take.

    Raises:
        ValueError: No design can identify the parameters, or meet the constraints; the model's derivative is not
            finite somewhere in the region; or rounding hides the information.
    """
    with on_host():
        words = {"criterion": criterion, "of": of, "where": where, "model_weights": model_weights, "like": like}
        noise, bests = Noise(family, prior, samples, random, error, known), None
        experiment = stated(model, parameters, region, noise, **words, existing=existing, constraints=constraints)
        if pooling := experiment.problem.loss.pooling:
            bests = np.array([alone.closed().energy for alone in experiment.alone()])
            experiment = experiment.with_criterion(bests=bests) if pooling == "worst" else experiment
        return _design(experiment, bests, with_few_points(experiment.closed()))
