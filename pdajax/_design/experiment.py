"""From the user's words to a `Moments`, and what that makes of any design."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from pdajax._base.checks import as_arrays, check_finite, check_rows, prepare_weights
from pdajax._base.compile import compiled_in_haste
from pdajax._base.limits import INFORMATION
from pdajax._base.trees import PyTree, flatten, length, take, unflatten
from pdajax._design.conditioning import rows_at, whitener, with_limits
from pdajax._design.criteria import NAMES, Criterion, Information
from pdajax._design.model import FAMILIES, Model, with_its_derivative
from pdajax._design.region import averaging_rule, probes, shape_of_a_point
from pdajax._design.table import tabulated
from pdajax._geometry.space import Space, prepare_domain
from pdajax._objectives.forms import checked_function, one_row, result_form, scalar_function
from pdajax._objectives.moments import Moments
from pdajax._objectives.tiles import map_points

NULL = 1e-11  # of the largest eigenvalue of a whitened matrix. In a direction with less, a design tells nothing
ESTIMABLE = 1e-3  # of what is wanted, that may lie in those directions: a published design has only some four digits
EFFICIENCIES = -30.0, 30.0  # the range of their logarithms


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
    problem: Any  # a `Moments`
    probes: PyTree

    def informations(self, points: PyTree) -> np.ndarray:
        """Whitened, for each point."""
        return _informations(self.problem.features, points)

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
        return float(
            np.nan_to_num(_value(criterion, whitened + (axes * filling[:, None]) @ axes.swapaxes(1, 2)), nan=np.inf)
        )

    def efficiency(self, whitened: np.ndarray, value: float) -> float:
        """The multiple of this information that has that value: the share of the runs that would do as well."""
        low, high = EFFICIENCIES
        while high - low > 1e-13:
            middle = (low + high) / 2
            low, high = (middle, high) if self.value(np.exp(middle) * whitened) > value else (low, middle)
        return float(np.exp(low)) if low > EFFICIENCIES[0] else 0.0


def _informations(information: Information, points: PyTree) -> np.ndarray:
    rows = rows_at(information.model, points) @ information.whitener
    if not np.isfinite(rows).all():
        raise ValueError(f"The model's derivative is not finite at point {np.argwhere(~np.isfinite(rows))[0, 0]}.")
    return information.share * (rows.swapaxes(2, 3) @ rows) + information.known


@compiled_in_haste
def _value(criterion: Criterion, whitened: Array) -> Array:
    return criterion(whitened)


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


@compiled_in_haste
def _slopes_at(model: Model, points: PyTree) -> Array:
    return map_points(lambda x: model.slopes(x)[0], points)


@compiled_in_haste
def _derivatives(of: Any, draws: PyTree) -> Array:
    def estimated(draw: Array) -> Array:
        found = as_arrays("of", of(take(unflatten(draw[None], draws), 0)))
        return flatten(take(jax.tree.map(jnp.asarray, found), None))[0]

    return jax.vmap(jax.jacrev(estimated))(flatten(draws))


def _wanted(name: Any, of: Any, model: Model, white: np.ndarray, region: PyTree, like: PyTree) -> np.ndarray:
    """For "I", columns whose variances add up to the mean over the region of the response's."""
    if name == "I":
        points, shares = averaging_rule(region, like)
        slopes = np.moveaxis(np.asarray(_slopes_at(model, points)), 1, 0) @ white[:, None]
        sizes, axes = np.linalg.eigh(np.einsum("n,dnri,dnrj->dij", shares, slopes, slopes, optimize=True))
        return axes * np.sqrt(np.maximum(sizes, 0))[:, None]
    if of is None:
        return white.swapaxes(1, 2) if name == "A" else np.broadcast_to(np.eye(white.shape[1]), white.shape)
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
    if of is not None and criterion not in ("c", "Ds", "A"):
        raise ValueError('of= goes with the criteria "c", "Ds" and "A". For D-optimality of a part, use "Ds".')


def _with_existing(information: Information, existing: Any, like: PyTree) -> Information:
    if not (
        isinstance(existing, tuple | list) and len(existing) == 2 and np.ndim(existing[1]) == 0 and 0 <= existing[1] < 1
    ):
        raise ValueError("existing must be (points already run, their share of the final experiment, below 1).")
    known = _informations(information, as_points("existing", existing[0], like)).mean(axis=0)
    return replace(information, share=np.float64(1 - existing[1]), known=existing[1] * known)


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
) -> tuple[Experiment, Moments]:
    """With the user's functions as they now trace, and as they were given. The arguments are those of `optimal`."""
    _check_words(mean, criterion, of, family)
    draws, chances = _draws(parameters, prior)
    like = shape_of_a_point(region, like, lambda x: mean(x, jax.tree.map(jnp.asarray, take(draws, 0))))
    space, points, size = Space(prepare_domain(region, like)[0], like), probes(region, like), flatten(draws).shape[1]
    INFORMATION.check("The model", len(chances), size, size)
    own: dict[str, Any] = {"mean": Partial(mean), "variance": Partial(family if callable(family) else FAMILIES[family])}
    mean = checked_function("model", own["mean"], one_row(like), one_row(draws), of="a point")
    if not (responses := getattr(result_form(mean, one_row(like), one_row(draws)), "size", 0)):
        raise ValueError("The model must return a scalar or one array: the mean response.")
    variance = checked_function("family", own["variance"], jax.ShapeDtypeStruct((responses,), float), of="a mean")
    model = Model(mean=mean, variance=variance, draws=draws)
    model, rows = with_limits(with_its_derivative(model, take(like, 0), space), points)
    white = whitener(model, rows)

    if function := Partial(criterion) if callable(criterion) else None:
        function = scalar_function("criterion", function, jax.ShapeDtypeStruct((size, size), float), of="a matrix")
    loss = Criterion(
        name="given" if function else criterion,
        has_prior=prior is not None and prior is not False,
        wanted=_wanted(criterion, of, model, white, region, like),
        colouring=np.linalg.inv(white),
        chances=chances,
        offset=2 * chances @ np.linalg.slogdet(white)[1],
        function=function,
    )

    def whitened_rows(theta: np.ndarray) -> np.ndarray:
        return rows_at(model, jax.device_get(unflatten(jnp.asarray(theta), like))) @ white

    information = Information(model, white, table=tabulated(whitened_rows, space) if model.has_loop else None)
    information = information if existing is None else _with_existing(information, existing, like)
    as_given = Moments(
        features=replace(information, model=replace(model, **own)),
        loss=replace(loss, function=function and Partial(criterion)),
        domain=region,
    )
    return Experiment(Moments(features=information, loss=loss, domain=region), points), as_given
