"""From the user's words to a `Moments`, and what that makes of any design."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from pdajax._base.checks import as_arrays, check_finite, check_rows, prepare_weights
from pdajax._base.compile import compiled
from pdajax._base.limits import INFORMATION
from pdajax._base.trees import PyTree, flatten, length, take, unflatten
from pdajax._design.average import mean_products
from pdajax._design.conditioning import responses, rounding_error, whitener, with_limits, with_transition
from pdajax._design.criteria import MOST_SQUARINGS, NAMES, Criterion, Information
from pdajax._design.model import FAMILIES, Model, with_its_derivative
from pdajax._design.region import probes, shape_of_a_point
from pdajax._exchange.kernels import Kernels
from pdajax._geometry.space import Space, prepare_domain
from pdajax._objectives.forms import checked_function, one_row, result_form, scalar_function
from pdajax._objectives.moments import Moments
from pdajax._objectives.prepare import prepare

NULL = 1e-11  # of the largest eigenvalue of a whitened matrix. In a direction with less, a design tells nothing
ESTIMABLE = 1e-3  # of what is wanted, that may lie in those directions: a published design has only some four digits
EFFICIENCIES = -30.0, 30.0  # the range of their logarithms
BISECTIONS = 50  # of that range, for thirteen digits
RIDGE = 1e-6  # on the whitened matrix of the first few points
ANCHORS = 4  # of those, through which the region is averaged along lines


def in_float64(name: str, tree: PyTree) -> PyTree:
    tree = jax.tree.map(lambda leaf: np.asarray(leaf, float), as_arrays(name, tree))
    check_finite(**{name: jax.tree.map(np.atleast_1d, tree)})
    return tree


def as_points(name: str, points: PyTree, like: PyTree) -> PyTree:
    """A stack of points shaped as `like`. A data frame has a column for each factor."""
    if hasattr(points, "columns") and isinstance(like, dict):
        points = {column: np.asarray(points[column]) for column in points.columns}
    points = in_float64(name, list(points) if isinstance(points, tuple) and not isinstance(like, tuple) else points)
    if (found := jax.tree.map(lambda leaf: leaf.shape[1:], points)) != (
        shapes := jax.tree.map(lambda leaf: leaf.shape[1:], like)
    ):
        raise ValueError(f"{name} must be points of shape {shapes}, stacked on axis 0; got {found}.")
    check_rows(**{name: points})
    return points


class Experiment(NamedTuple):
    """
    Attributes:
        problem: A prepared `Moments`, with the user's functions as they were when it was stated.
        as_given: The same, with those functions themselves.
        probes: Points from all over the region.
        start: Some of them, that make a fair design.
        average_error: The share by which the criterion "I" may be out.
    """

    problem: Any
    as_given: Moments
    probes: PyTree
    start: PyTree
    average_error: float
    kernels: Kernels

    def informations(self, points: PyTree) -> np.ndarray:
        """Whitened, for each point."""
        information = self.problem.features
        return (
            information.share * _products(_rows(information.model, points) @ information.whitener) + information.known
        )

    def error(self, points: PyTree) -> float:
        """The share of the efficiency of a design on these points that rounding and averaging leave in doubt."""
        model, white = self.problem.features.model, self.problem.features.whitener
        return 2 * (rounding_error(model, white, responses(model, points)) + self.average_error)

    def value(self, whitened: np.ndarray) -> float:
        """It is infinite if the design can't estimate what is wanted. What it tells nothing of is left out."""
        criterion = self.problem.loss
        sizes, axes = np.linalg.eigh(whitened)
        is_null = sizes <= NULL * sizes[:, -1:]
        unseen = np.linalg.norm(is_null[:, :, None] * (axes.swapaxes(1, 2) @ criterion.wanted), axis=1)
        is_needed = (unseen > ESTIMABLE * np.linalg.norm(criterion.wanted, axis=1)).any()
        if is_needed and criterion.function is None:
            return np.inf
        filling = is_null * sizes[:, -1:] * (1 if criterion.function is None else NULL)
        value = self.kernels.loss((whitened + (axes * filling[:, None]) @ axes.swapaxes(1, 2)).ravel(), None)[0]
        return float(value) if value < np.inf else np.inf

    def efficiency(self, whitened: np.ndarray, value: float) -> float:
        """The multiple of this information that has that value: the share of the runs that would do as well."""
        criterion, own = self.problem.loss, self.value(whitened)
        if criterion.name in ("D", "Ds"):
            return float(np.exp((own - value) / criterion.wanted.shape[2]))
        if criterion.function is None:
            return own / value if value > 0 else np.inf
        low, high = EFFICIENCIES
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            low, high = (middle, high) if self.value(np.exp(middle) * whitened) > value else (low, middle)
        return float(np.exp(low)) if low > EFFICIENCIES[0] else 0.0


def _products(rows: np.ndarray) -> np.ndarray:
    return rows.swapaxes(-1, -2) @ rows


def _rows(model: Model, points: PyTree) -> np.ndarray:
    rows = responses(model, points).rows
    if not np.isfinite(rows).all():
        raise ValueError(f"The model's derivative is not finite at point {np.argwhere(~np.isfinite(rows))[0, 0]}.")
    return rows


def _slopes(model: Model, white: np.ndarray, like: PyTree, points: Any) -> np.ndarray:
    return responses(model, unflatten(points, like)).slopes @ white


def _most_informative(rows: np.ndarray) -> list[int]:
    """Twice as many points as parameters. Each in turn is the one that those before it predict worst (Wynn, 1970)."""
    by_draw, chosen = np.moveaxis(rows, 1, 0).reshape(rows.shape[1], -1, rows.shape[3]), []
    information = RIDGE * np.eye(rows.shape[3])[None]
    for _ in range(2 * rows.shape[3]):
        variances = (by_draw @ np.linalg.inv(information) * by_draw).sum(axis=(0, 2)).reshape(len(rows), -1).sum(axis=1)
        chosen.append(int(variances.argmax()))
        information = information + _products(rows[chosen[-1]])
    return list(dict.fromkeys(chosen))


def _draws(parameters: PyTree, prior: Any) -> tuple[PyTree, np.ndarray]:
    parameters = in_float64("parameters", parameters)
    if not sum(leaf.size for leaf in jax.tree.leaves(parameters)):
        raise ValueError("parameters holds no numbers, so there is nothing to estimate.")
    if prior is None or prior is False:
        return take(parameters, None), np.ones(1)
    check_rows(parameters=parameters)
    count = length(parameters)
    chances = np.ones(count) if prior is True else np.asarray(prepare_weights("prior", prior, count, "draw"), float)
    return take(parameters, chances > 0), chances[chances > 0] / chances.sum()


@compiled
def _derivatives(of: Any, draws: PyTree) -> Array:
    def estimated(draw: Array) -> Array:
        found = as_arrays("of", of(take(unflatten(draw[None], draws), 0)))
        return flatten(take(jax.tree.map(jnp.asarray, found), None))[0]

    return jax.vmap(jax.jacrev(estimated))(flatten(draws))


def _wanted(name: Any, of: Any, model: Model, white: np.ndarray) -> np.ndarray:
    if of is None:
        return white.swapaxes(1, 2) if name in ("A", "E") else np.broadcast_to(np.eye(white.shape[1]), white.shape)
    of = checked_function("function `of`", of, one_row(model.draws), of="parameters")
    wanted = (np.asarray(_derivatives(of, model.draws)) @ white).swapaxes(1, 2)
    if not np.isfinite(wanted).all() or not wanted.any(axis=(1, 2)).all():
        raise ValueError("The derivative of `of` in the parameters must be finite, and not 0.")
    unit = wanted / np.maximum(np.linalg.norm(wanted, axis=1, keepdims=True), np.finfo(float).tiny)
    if name == "Ds" and (np.linalg.matrix_rank(unit) < wanted.shape[2]).any():
        raise ValueError('For "Ds", none of the numbers that `of` returns may be determined by the others.')
    return wanted


def _check_words(model: Any, criterion: Any, of: Any, family: Any) -> None:
    if not callable(model):
        raise TypeError(f"model must be a function of a point and the parameters, got {model!r}.")
    if not callable(criterion) and criterion not in NAMES:
        raise ValueError(f"criterion must be one of {NAMES}, or a function of the matrix; got {criterion!r}.")
    if not callable(family) and family not in FAMILIES:
        raise ValueError(f"family must be one of {tuple(FAMILIES)}, or a function of the mean; got {family!r}.")
    if criterion in ("c", "Ds") and not callable(of):
        raise TypeError(
            f'The criterion "{criterion}" needs of=, a function of the parameters: what is to be estimated.'
        )
    if of is not None and criterion not in ("c", "Ds", "A", "E"):
        raise ValueError('of= goes with the criteria "c", "Ds", "A" and "E". For D-optimality of a part, use "Ds".')


def _existing(existing: Any, model: Model, like: PyTree) -> tuple[np.ndarray, float]:
    """The rows of the runs already made, scaled to give their part of the information; and their share."""
    is_pair = isinstance(existing, tuple | list) and len(existing) == 2 and np.ndim(existing[1]) == 0
    if not (is_pair and 0 <= existing[1] < 1):
        raise ValueError("existing must be (points already run, their share of the final experiment, below 1).")
    rows = _rows(model, as_points("existing", existing[0], like))
    return rows * np.sqrt(existing[1] / len(rows)), float(existing[1])


def stated(
    mean: Any,
    parameters: PyTree,
    region: PyTree,
    *,
    criterion: Any,
    of: Any,
    family: Any,
    prior: Any,
    existing: Any,
    like: PyTree,
    constraints: Any,
) -> Experiment:
    """The arguments are those of `design.optimal`."""
    _check_words(mean, criterion, of, family)
    draws, chances = _draws(parameters, prior)
    like = shape_of_a_point(region, like, lambda x: mean(x, jax.tree.map(jnp.asarray, take(draws, 0))))
    space, size = Space(jax.device_get(prepare_domain(region, like)[0]), like), flatten(draws).shape[1]
    INFORMATION.check("The model", len(chances), size, size)
    own: dict[str, Any] = {"mean": Partial(mean), "variance": Partial(family if callable(family) else FAMILIES[family])}
    mean = checked_function("model", own["mean"], one_row(like), one_row(draws), of="a point")
    if not (count := getattr(result_form(mean, one_row(like), one_row(draws)), "size", 0)):
        raise ValueError("The model must return a scalar or one array: the mean response.")
    variance = checked_function("family", own["variance"], jax.ShapeDtypeStruct((count,), float), of="a mean")
    model = Model(mean=mean, variance=variance, draws=draws)
    points = probes(space, like)
    model, found = with_limits(with_its_derivative(model, take(like, 0), space), points)
    points, (rows, *_) = with_transition(model, space, points, found)
    made, share = (rows[:0], 0.0) if existing is None else _existing(existing, model, like)
    white = whitener(model, np.concatenate([rows * np.sqrt((1 - share) / len(rows)), made]))
    start = take(points, np.array(_most_informative(rows @ white)))
    wanted, error = _wanted(criterion, of, model, white), 0.0
    if criterion == "I":
        wanted, error = mean_products(functools.partial(_slopes, model, white, like), space, flatten(start)[:ANCHORS])

    if function := Partial(criterion) if callable(criterion) else None:
        function = scalar_function("criterion", function, jax.ShapeDtypeStruct((size, size), float), of="a matrix")
    loss = Criterion(
        name="given" if function else criterion,
        has_prior=prior is not None and prior is not False,
        wanted=wanted,
        colouring=np.linalg.inv(white),
        chances=chances,
        offset=2 * chances @ np.linalg.slogdet(white)[1],
        function=function,
        squarings=np.int32(MOST_SQUARINGS),
    )
    information = Information(model, white, np.float64(1 - share), _products(made @ white).sum(axis=0))
    problem = Moments(features=information, loss=loss, domain=region, constraints=constraints)
    as_given = replace(
        problem,
        features=replace(information, model=replace(model, **own)),
        loss=replace(loss, function=function and Partial(criterion)),
    )
    problem = jax.device_get(prepare(problem, like, constrained=True)[0])
    return Experiment(problem, as_given, points, start, error, Kernels(np, problem, like))
