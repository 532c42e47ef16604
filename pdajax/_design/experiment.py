"""A design problem once it is stated, and what it makes of any design."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from pdajax._base.arrays import in_batches
from pdajax._base.compile import compiled
from pdajax._base.trees import PyTree, flatten, take, unflatten
from pdajax._design.candidates import Candidate
from pdajax._design.conditioning import BATCH, responses, rounding_error
from pdajax._design.factors import Factors
from pdajax._design.smoothing import WIDTHS
from pdajax._design.walls import Cut, program_on
from pdajax._driver.exactly import Run
from pdajax._exchange.kernels import Kernels
from pdajax._geometry.space import Space
from pdajax._objectives.lagrangian import Constraints
from pdajax._objectives.prepare import objective_of

NULL = 1e-11  # of the largest eigenvalue of a whitened matrix. In a direction with less, a design tells nothing
ESTIMABLE = 1e-3  # of what is wanted, that may lie in those directions: a published design has only some four digits
PUBLISHED = 2e-3  # of an extent or a mean, by which such a design may miss a slanting wall or a constraint
ROUNDING = 1e-9  # the same, for one of ours
EFFICIENCIES = -30.0, 30.0  # the range of their logarithms
BISECTIONS = 50  # of that range, for thirteen digits
GAP = 1e-9  # as a loss of efficiency. The points are then right to about as many digits as they print with
SOLVED_GAP = 1e-7  # the same, for a model that solves something, whose own error is seldom less
KINK_GAP = 5e-8  # the same, for a criterion with a kink: below the last digit that a bound prints with
CLOSER = 1e-2  # of the gap that one smoothing leaves, to which the next is solved. They gain about as much


def products(rows: np.ndarray) -> np.ndarray:
    return rows.swapaxes(-1, -2) @ rows


def finite_rows(model: Any, points: PyTree) -> np.ndarray:
    rows = responses(model, points).rows
    if not np.isfinite(rows).all():
        raise ValueError(f"The model's derivative is not finite at point {np.argwhere(~np.isfinite(rows))[0, 0]}.")
    return rows


@compiled
def _limited(problem: Any, like: PyTree, theta: Array) -> Array:
    return Constraints(objective_of(problem, like)).at(theta)


class Experiment(NamedTuple):
    """Its methods take points as the rows of a matrix.

    Attributes:
        problem: A prepared `Moments`, with the user's functions as they were when it was stated.
        as_given: The same, with those functions themselves, and with features of NaN where no run is allowed.
        probes: Points from all over the region.
        start: Some of them, that make a fair design.
        average_error: The share by which the criterion "I" may be out.
    """

    problem: Any
    as_given: Any
    factors: Factors
    space: Space
    candidates: list[Candidate]
    probes: PyTree
    start: PyTree
    average_error: float
    kernels: Kernels

    @property
    def like(self) -> PyTree:
        return take(self.start, slice(1))

    @property
    def whole_space(self) -> Space:
        return self.space.whole if isinstance(self.space, Cut) else self.space

    @property
    def where(self) -> Any:
        return self.as_given.features.where

    def with_criterion(self, **changes: Any) -> "Experiment":
        problem, as_given = (replace(one, loss=replace(one.loss, **changes)) for one in (self.problem, self.as_given))
        return self._replace(problem=problem, as_given=as_given, kernels=Kernels(np, problem, self.like))

    def information(self, theta: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """Whitened."""
        features = self.problem.features
        rows = finite_rows(features.model, unflatten(theta, self.like)) @ features.whitener
        return features.share * np.tensordot(shares, products(rows), 1) + features.known

    def error(self, theta: np.ndarray) -> float:
        """The share of the efficiency of a design on these points that rounding and averaging leave in doubt."""
        model, white = self.problem.features.model, self.problem.features.whitener
        return 2 * (rounding_error(model, white, responses(model, unflatten(theta, self.like))) + self.average_error)

    def value(self, whitened: np.ndarray) -> float:
        """It is infinite if the design can't estimate what is wanted. What it tells nothing of is left out."""
        criterion = self.problem.loss
        sizes, axes = np.linalg.eigh(whitened)
        is_null = sizes <= NULL * sizes[:, -1:]
        unseen = np.linalg.norm(is_null[:, :, None] * (axes.swapaxes(1, 2) @ criterion.wanted), axis=1)
        is_needed = (unseen > ESTIMABLE * np.linalg.norm(criterion.wanted, axis=1))[criterion.chances > 0].any()
        if is_needed and criterion.function is None:
            return np.inf
        filling = is_null * sizes[:, -1:] * (1 if criterion.function is None else NULL)
        value = self.kernels.loss((whitened + (axes * filling[:, None]) @ axes.swapaxes(1, 2)).ravel(), None)[0]
        return float(value) if value < np.inf else np.inf

    def efficiency(self, whitened: np.ndarray, value: float) -> float:
        """The multiple of this information that has that value: the share of the runs that would do as well."""
        criterion, own = self.problem.loss, self.value(whitened)
        if criterion.logarithms:
            return float(np.exp((own - value) / criterion.logarithms))
        if criterion.function is None:
            return own / value if value > 0 else np.inf
        low, high = EFFICIENCIES
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            low, high = (middle, high) if self.value(np.exp(middle) * whitened) > value else (low, middle)
        return float(np.exp(low)) if low > EFFICIENCIES[0] else 0.0

    def unit(self, value: float) -> float:
        """About the change in the value that doubling the runs would make."""
        if self.problem.loss.function is None:
            return self.problem.loss.logarithms or abs(value)
        even = self.information(start := flatten(self.start), np.full(len(start), 1 / len(start)))
        return abs(self.value(even) - self.value(2 * even)) or abs(value)

    def limited(self, theta: np.ndarray) -> np.ndarray:
        """The constraints' functions, side by side."""
        if not self.problem.constraints:
            return theta[:, :0]
        return in_batches(np, lambda batch: np.asarray(_limited(self.problem, self.like, batch)), theta, BATCH)

    @property
    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        each = self.problem.constraints
        lower, upper = (
            np.concatenate([np.zeros(0), *(np.ravel(getattr(one, end)) for one in each)]) for end in ("lower", "upper")
        )
        return lower, upper

    def missed(self, theta: np.ndarray, shares: np.ndarray, tolerance: float = ROUNDING) -> str:
        """The constraints that a design misses, in words."""
        values, (lower, upper) = self.limited(theta), self.ends
        means, each = shares @ values, self.problem.constraints
        ends = means.clip(lower, upper)
        names = [
            f"constraints[{i}]" + f" at entry {list(entry)}" * bool(entry)
            for i, one in enumerate(each)
            for entry in np.ndindex(one.lower.shape)
        ]
        rows = np.flatnonzero(~(np.abs(means - ends) <= tolerance * (shares @ np.abs(values))))
        return " and ".join(f"{names[row]}, with a mean of {means[row]:.6g} for {ends[row]:.6g}" for row in rows)

    def within_region(self, theta: np.ndarray) -> np.ndarray:
        """A user's points, less any rounding that has left them outside. It raises if one is truly outside."""
        space, columns = self.space, self.factors.columns(self.like)
        is_flat = np.repeat(
            [one._dimension(size) in (0, size) for one, size in zip(space.domains, space.sizes, strict=True)],
            space.sizes,
        )
        whole, allowed = self.whole_space.project(theta), space.project(theta)
        for inside, tolerance, limit in (
            (whole, np.where(is_flat, ROUNDING, PUBLISHED), "the region"),
            (allowed, PUBLISHED, "what where allows"),
        ):
            is_out = np.abs(space.shortest(inside - theta, slice(None))) > 4 * tolerance * space.extents()
            for row in np.flatnonzero(is_out.any(axis=1))[:1]:
                point = ", ".join(column.described(number) for column, number in zip(columns, theta[row], strict=True))
                raise ValueError(f"Point {row}, where {point}, lies outside {limit}.")
        return allowed

    def closed(self) -> Run:
        """The exchange method's run."""
        problem, loss = self.problem, self.problem.loss
        rounding = self._replace(average_error=0.0).error(flatten(self.start))
        share = max(SOLVED_GAP if problem.features.model.has_loop else GAP, rounding / 4)  # a finer gap is only noise
        unit = self.unit if loss.function is None else functools.partial(lambda own, _: own, self.unit(1.0))
        kind = functools.partial(program_on, self.space)
        run = Run.start(problem, self.start, lambda value: share * unit(value), self.start, kind=kind)
        return self._past_kink(run, share) if loss.has_kink else run.closed()

    def _past_kink(self, run: Run, share: float) -> Run:
        """One smoothing after another, until the criterion itself is near their bound, or one can't be solved."""
        criterion, whitened, gap = self.problem.loss, None, 1.0
        for width in WIDTHS:
            criterion, goal = criterion.smoothed(width, whitened), max(CLOSER * min(gap, 1), share)
            start = run._replace(goal=lambda value, goal=goal: goal * self.unit(value))  # type: ignore[misc]
            new = start.on(replace(self.problem, loss=criterion)).closed()
            points, shares, _ = new.support
            value = self.value(whitened := self.information(flatten(points), shares))
            if run.rows and not new.gap <= gap * self.unit(value):
                break
            run, gap = new, (value - new.now.bound) / self.unit(value)
            if gap <= max(KINK_GAP, 2 * share):
                break
        return run._replace(goal=lambda value: max(KINK_GAP, share) * self.unit(value))

    def alone(self) -> list["Experiment"]:
        """Of several models, each by itself."""
        count = len(self.candidates)
        return [self.with_criterion(chances=one, pooling="weighted", bests=np.zeros(count)) for one in np.eye(count)]

    def standard_errors(self, whitened: np.ndarray, runs: int) -> PyTree:
        """Shaped as the parameters. One that is known has 0, and one that the design can't estimate ∞."""
        features, (sizes, axes) = self.problem.features, np.linalg.eigh(whitened)
        is_null, by_axis = (sizes <= NULL * sizes[:, -1:])[:, None], (features.whitener @ axes) ** 2
        variances = np.where(is_null, 0, by_axis / sizes[:, None]).sum(axis=2) * features.share / runs
        errors = np.where((is_null * by_axis).sum(axis=2) > ESTIMABLE**2 * by_axis.sum(axis=2), np.inf, variances**0.5)

        def shaped(one: Candidate, errors: np.ndarray) -> PyTree:
            draws, (places, parameters) = jax.tree.map(np.asarray, one.model.draws), one.estimated_parameters
            every = np.zeros((len(errors), flatten(draws).shape[1]))
            every[:, parameters] = errors[:, places]
            found = unflatten(every, draws)
            return one.shaped(found if self.problem.loss.has_prior else take(found, 0))

        if self.problem.loss.pooling is None:
            return shaped(self.candidates[0], errors)
        return dict(zip(features.model.labels, map(shaped, self.candidates, errors[:, None]), strict=True))
