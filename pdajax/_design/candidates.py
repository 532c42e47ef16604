"""One model or several, from the user's words."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial, register_dataclass

from pdajax._base.arrays import Array
from pdajax._base.checks import check_rows, prepare_weights
from pdajax._base.tables import columns_of
from pdajax._base.trees import STATIC, PyTree, length, row_size, take
from pdajax._design.factors import Factors, in_float64
from pdajax._design.formula import LINKS, NAMED, linear_model
from pdajax._design.model import FAMILIES, Linearised, ResponseModel, with_its_derivative
from pdajax._design.population import variances_of
from pdajax._geometry.space import Space
from pdajax._objectives.forms import checked_function, one_row, result_form


class Noise(NamedTuple):
    """What `design.optimal` is told of the responses, beside their mean."""

    family: Any
    prior: Any
    samples: int | None
    random: Any
    error: Any
    known: Any

    @property
    def has_prior(self) -> bool:
        return self.prior is not None and self.prior is not False


class Candidate(NamedTuple):
    """
    Attributes:
        as_given: The model, with the user's functions themselves.
        shaped: From parameters as the model holds them, to those as the user does.
    """

    model: ResponseModel
    as_given: ResponseModel
    chances: np.ndarray
    shaped: Callable[[PyTree], PyTree]

    @property
    def estimated_parameters(self) -> tuple[np.ndarray, np.ndarray]:
        """Their places among all that is estimated, which may hold variances too; and among the parameters."""
        estimated = np.asarray(self.model.estimated)
        places = np.flatnonzero(estimated < row_size(self.model.draws))
        return places, estimated[places]


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Several:
    """Models that stand as the draws of one.

    A smaller one gets idle parameters, each of which every run tells one unit of. So its criteria are unchanged.
    """

    models: tuple[ResponseModel, ...]
    nudge: Any = None
    labels: tuple[Any, ...] = field(metadata=STATIC)

    @property
    def has_loop(self) -> bool:
        return any(model.has_loop for model in self.models)

    @property
    def walls(self) -> Any:
        return next(model.walls for model in self.models if model.has_loop)

    @property
    def is_binomial(self) -> bool:
        return self.models[0].is_binomial

    def names_of(self, draw: int, chosen: np.ndarray) -> str:
        model = self.models[draw]
        return f"{model.names_of(0, chosen[: len(model.names)])} of the model {self.labels[draw]!r}"

    def _stacked(self, parts: list[Array], idle: float) -> Array:
        count, size = (max(part.shape[axis] for part in parts) for axis in (1, 2))
        spare = size - min(part.shape[2] for part in parts)

        def padded(part: Array) -> Array:
            own = jnp.pad(part[0], ((0, count - part.shape[1]), (0, size - part.shape[2])))
            return jnp.concatenate([own, idle * np.eye(spare, size, part.shape[2])])

        return jnp.stack(list(map(padded, parts)))

    def at(self, x: PyTree) -> Linearised:
        rows, slopes, means = zip(*(replace(model, nudge=self.nudge).at(x) for model in self.models), strict=True)
        stacked = self._stacked(list(rows), 1)
        padded = [jnp.pad(mean, ((0, 0), (0, stacked.shape[1] - mean.shape[1]))) for mean in means]
        return Linearised(stacked, self._stacked(list(slopes), 0), jnp.concatenate(padded))

    def rows(self, x: PyTree) -> Array:
        return self._stacked([replace(model, nudge=self.nudge).rows(x) for model in self.models], 1)


def draws_of(parameters: PyTree, noise: Noise) -> tuple[PyTree, np.ndarray]:
    parameters = in_float64("parameters", parameters)
    if not sum(leaf.size for leaf in jax.tree.leaves(parameters)):
        raise ValueError("parameters holds no numbers, so there is nothing to estimate: pass a guess at them.")
    if not noise.has_prior:
        return take(parameters, None), np.ones(1)
    check_rows(parameters=parameters)
    count, prior = length(parameters), noise.prior
    chances = np.ones(count) if prior is True else np.asarray(prepare_weights("prior", prior, count, "draw"), float)
    return take(parameters, chances > 0), chances[chances > 0] / chances.sum()


def mean_of(model: Callable[..., Any], factors: Factors, noise: Noise) -> Callable[[PyTree, PyTree], Any]:
    """As a function of the solver's point. With several samples, the user's takes one time."""
    return factors.taking(model if noise.samples is None else jax.vmap(model, (0, None)))


def _coefficients(names: tuple[str, ...], given: Any, noise: Noise) -> np.ndarray:
    """A formula's, from a list in its order or a dict by name."""
    listed = ", ".join(map(repr, names))
    if given is None and (noise.family != "normal" or noise.error or noise.has_prior):
        raise ValueError(f"Here the design depends on the formula's parameters: pass a guess at each of {listed}.")
    if isinstance(given, Mapping) and set(given) != set(names):
        raise ValueError(f"parameters must have just the formula's terms, {listed}; got {', '.join(map(repr, given))}.")
    if isinstance(given, Mapping):
        return np.stack(np.broadcast_arrays(*(in_float64("parameters", given[name]) for name in names)), axis=-1)
    values = np.zeros(len(names)) if given is None else np.asarray(in_float64("parameters", list(given)))
    if values.shape[noise.has_prior :] != (len(names),):
        raise ValueError(f"parameters must have a number for each of the formula's {len(names)} terms: {listed}.")
    return values


def _estimated(known: Any, names: dict[str, bool]) -> tuple[int, ...]:
    """A name stands for all the entries of its array too."""
    known = [known] if isinstance(known, str) else list(known or ())

    def stands_for(given: str, name: str) -> bool:
        return name == given or name.startswith(f"{given}[")

    if unknown := [given for given in known if not any(stands_for(given, name) for name in names)]:
        raise ValueError(
            f"known has {unknown[0]!r}, but can have only {', '.join(repr(n) for n in names if names[n])}."
        )
    places = [i for i, name in enumerate(names) if names[name] and not any(stands_for(one, name) for one in known)]
    if not places:
        raise ValueError("Everything is known, so there is nothing to estimate.")
    return tuple(places)


def candidate(model: Any, parameters: PyTree, factors: Factors, space: Space, like: PyTree, noise: Noise) -> Candidate:
    shaped: Callable[[PyTree], PyTree] = lambda values: values  # noqa: E731
    if isinstance(model, str):
        if noise.samples is not None:
            raise ValueError("With samples the model must be a function of one time and the parameters, not a formula.")
        linear, link = linear_model(model, factors, space, like), LINKS.get(noise.family, shaped)
        (draws, chances), names = draws_of(_coefficients(linear.names, parameters, noise), noise), linear.names
        mean: Any = lambda point, coefficients: link(linear(point, coefficients))  # noqa: E731
        if parameters is None or isinstance(parameters, Mapping):
            shaped = lambda values: {name: values[..., place] for place, name in enumerate(names)}  # noqa: E731
    elif callable(model):
        (draws, chances), mean = draws_of(parameters, noise), mean_of(model, factors, noise)
        names = tuple(columns_of(draws, "parameters"))
    else:
        raise TypeError(
            f"model must be a function of a point and the parameters, a formula, or one of {NAMED}; got {model!r}."
        )
    variances, more = variances_of(noise.random, noise.error, names)
    if shared := set(names) & set(more):
        raise ValueError(f"A parameter is named {shared.pop()!r}, as a variance is: give it another name.")
    every = dict.fromkeys(names, True) | more
    estimated, variance = (
        _estimated(noise.known, every),
        noise.family if callable(noise.family) else FAMILIES[noise.family],
    )
    own: dict[str, Any] = {"mean": Partial(mean), "variance": Partial(variance)}
    mean = checked_function("model", own["mean"], one_row(like), one_row(draws), of="a point")
    if not (count := getattr(result_form(mean, one_row(like), one_row(draws)), "size", 0)):
        raise ValueError("The model must return a scalar or one array: the mean response.")
    traced = ResponseModel(
        mean=mean,
        variance=checked_function("family", own["variance"], jax.ShapeDtypeStruct((count,), float), of="a mean"),
        draws=draws,
        variances=variances,
        estimated=estimated,
        names=tuple(list(every)[place] for place in estimated),
    )
    traced = with_its_derivative(traced, take(like, 0), space)
    return Candidate(traced, replace(traced, **own), chances, shaped)


def by_label(models: Mapping[Any, Any], what: str, given: Any, *, optional: bool = False) -> list[Any]:
    """From a dict with an entry for each model."""
    needed = {label for label, model in models.items() if not (optional and isinstance(model, str))}
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not needed <= set(given) <= set(models):
        raise ValueError(f"With several models, {what} must be a dict with an entry for each of {list(models)}.")
    return [given.get(label) for label in models]
