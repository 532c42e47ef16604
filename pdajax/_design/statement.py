"""From the user's words to an `Experiment`."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from pdajax._base.checks import prepare_weights
from pdajax._base.limits import INFORMATION
from pdajax._base.trees import PyTree, flatten, take, unflatten
from pdajax._design.average import mean_products
from pdajax._design.candidates import Candidate, Noise, Several, by_label, candidate, draws_of, mean_of
from pdajax._design.conditioning import responses, whitener, with_limits, with_transition
from pdajax._design.criteria import NAMES, Criterion, Information
from pdajax._design.experiment import Experiment, finite_rows, products
from pdajax._design.factors import Factors
from pdajax._design.model import FAMILIES
from pdajax._design.region import probes, shape_of_a_point, space_of
from pdajax._design.targets import TargetDose, of_function, of_target_dose
from pdajax._exchange.kernels import Kernels
from pdajax._objectives.constraint import Constraint
from pdajax._objectives.forms import scalar_function
from pdajax._objectives.moments import Moments
from pdajax._objectives.prepare import prepare

RIDGE = 1e-6  # on the whitened matrix of the first few points
ANCHORS = 4  # of those, through which the region is averaged along lines


def _check_words(criterion: Any, of: Any, where: Any, noise: Noise) -> None:
    if not callable(criterion) and criterion not in NAMES:
        raise ValueError(f"criterion must be one of {NAMES}, or a function of the matrix; got {criterion!r}.")
    if not callable(noise.family) and noise.family not in FAMILIES:
        raise ValueError(f"family must be one of {tuple(FAMILIES)}, or a function of the mean; got {noise.family!r}.")
    if noise.family != "normal" and (noise.random or noise.error):
        raise ValueError("random= and error= state normal responses, so they can't go with another family.")
    if criterion in ("c", "Ds") and not (callable(of) or isinstance(of, TargetDose | Mapping)):
        raise TypeError(
            f'The criterion "{criterion}" needs of=, a function of the parameters: what is to be estimated.'
        )
    if of is not None and criterion not in ("c", "Ds", "A", "E"):
        raise ValueError('of= goes with the criteria "c", "Ds", "A" and "E". For D-optimality of a part, use "Ds".')
    if where is not None and not callable(where):
        raise TypeError(f"where must be a function of a point, such as lambda x: x['a'] <= 7; got {where!r}.")


def _model_chances(models: Mapping[Any, Any], weights: Any, criterion: Any, noise: Noise) -> np.ndarray:
    if not models:
        raise ValueError("The dict of models is empty.")
    if callable(criterion) or noise.has_prior:
        raise ValueError("Several models take a named criterion and no prior. List a model twice for two guesses.")
    if weights is None or (isinstance(weights, str) and weights == "worst"):
        return np.full(len(models), 1 / len(models))
    if not isinstance(weights, Mapping):
        raise ValueError(f'model_weights must be "worst", or a dict with an entry for each of {list(models)}.')
    weights = prepare_weights("model_weights", by_label(models, "model_weights", weights), len(models), "model")
    return weights / weights.sum()


def _most_informative(rows: np.ndarray) -> list[int]:
    """Twice as many points as parameters. Each in turn is the one that those before it predict worst (Wynn, 1970)."""
    by_draw, chosen = np.moveaxis(rows, 1, 0).reshape(rows.shape[1], -1, rows.shape[3]), []
    information = RIDGE * np.eye(rows.shape[3])[None]
    for _ in range(2 * rows.shape[3]):
        variances = (by_draw @ np.linalg.inv(information) * by_draw).sum(axis=(0, 2)).reshape(len(rows), -1).sum(axis=1)
        chosen.append(int(variances.argmax()))
        information = information + products(rows[chosen[-1]])
    return list(dict.fromkeys(chosen))


def _things_wanted(of: Any, one: Candidate, size: int, model: Any, first: int, points: PyTree) -> np.ndarray:
    """For one candidate, whose draws begin at the model's `first`: draws × things × parameters."""
    if of is None:
        return np.tile(np.eye(size)[None] * (np.arange(size) < len(one.model.names)), (len(one.chances), 1, 1))
    if isinstance(of, TargetDose):
        label = f" of the model {model.labels[first]!r}" if isinstance(model, Several) else ""
        return np.stack([of_target_dose(of.effect, model, first + i, points, label) for i in range(len(one.chances))])
    return np.pad(of_function(of, one), ((0, 0), (0, 0), (0, size - len(one.model.names))))


def _wanted(name: Any, things: list[np.ndarray], white: np.ndarray) -> np.ndarray:
    if len({part.shape[1] for part in things}) > 1:
        raise ValueError("`of` must return as many numbers for each model.")
    wanted = (np.concatenate(things) @ white).swapaxes(1, 2)
    if not np.isfinite(wanted).all() or not wanted.any(axis=(1, 2)).all():
        raise ValueError("The derivative of `of` in the parameters must be finite, and not 0.")
    unit = wanted / np.maximum(np.linalg.norm(wanted, axis=1, keepdims=True), np.finfo(float).tiny)
    if name == "Ds" and (np.linalg.matrix_rank(unit) < wanted.shape[2]).any():
        raise ValueError('For "Ds", none of the numbers that `of` returns may be determined by the others.')
    return wanted


def _existing(existing: Any, model: Any, factors: Factors, like: PyTree) -> tuple[np.ndarray, float]:
    """The rows of the runs already made, scaled to give their part of the information; and their share."""
    is_pair = isinstance(existing, tuple | list) and len(existing) == 2 and np.ndim(existing[1]) == 0
    if not (is_pair and 0 <= existing[1] < 1):
        raise ValueError("existing must be (points already run, their share of the final experiment, below 1).")
    rows = finite_rows(model, factors.stacked("existing", existing[0], like))
    return rows * np.sqrt(existing[1] / len(rows)), float(existing[1])


def _slopes(model: Any, white: np.ndarray, like: PyTree, points: Any) -> np.ndarray:
    return responses(model, unflatten(points, like)).slopes @ white


def _of_solvers_point(constraints: Any, factors: Factors) -> Any:
    """What is no list of constraints is left for `prepare` to refuse."""
    if not isinstance(constraints, list | tuple):
        return constraints
    return [
        replace(one, function=factors.taking(one.function)) if isinstance(one, Constraint) else one
        for one in constraints
    ]


def stated(
    model: Any,
    parameters: PyTree,
    region: Any,
    noise: Noise,
    *,
    criterion: Any,
    of: Any,
    where: Any,
    model_weights: Any,
    existing: Any,
    like: PyTree,
    constraints: Any,
) -> Experiment:
    """The arguments are those of `design.optimal`."""
    _check_words(criterion, of, where, noise)
    is_several, factors = isinstance(model, Mapping), Factors(region, noise.samples)
    if model_weights is not None and not is_several:
        raise ValueError("model_weights goes with a dict of models.")
    chances = _model_chances(model, model_weights, criterion, noise) if is_several else None
    given = (
        list(zip(model.values(), by_label(model, "parameters", parameters, optional=True), strict=True))
        if is_several
        else [(model, parameters)]
    )
    takers = [
        functools.partial(_takes, mean_of(mean, factors, noise), take(draws_of(guess, noise)[0], 0))
        for mean, guess in given
        if callable(mean)
    ]
    like = shape_of_a_point(factors, like, takers + ([factors.taking(where)] if where else []))
    space, where = space_of(factors, like, where)
    candidates = [candidate(mean, guess, factors, space, like, noise) for mean, guess in given]
    size, chances = (
        max(len(one.model.names) for one in candidates),
        candidates[0].chances if chances is None else chances,
    )
    INFORMATION.check("The model", len(chances), size, size)

    def joined(models: list[Any]) -> Any:
        return Several(models=tuple(models), labels=tuple(model)) if is_several else models[0]

    points, columns = probes(space, like), factors.columns(like)
    traced, found = with_limits(joined([one.model for one in candidates]), points, columns)
    points, (rows, *_) = with_transition(traced, space, points, found)
    made, share = (rows[:0], 0.0) if existing is None else _existing(existing, traced, factors, like)
    white = whitener(traced, np.concatenate([rows * np.sqrt((1 - share) / len(rows)), made]))
    start, error = take(points, np.array(_most_informative(rows @ white))), 0.0
    if criterion == "I":
        slopes = functools.partial(_slopes, traced, white, like)
        wanted, error = mean_products(slopes, space, flatten(start)[:ANCHORS], flatten(points))
    elif of is None and criterion not in ("A", "E"):
        wanted = np.broadcast_to(np.eye(size), white.shape)
    else:
        each = by_label(model, "of", of) if is_several and isinstance(of, Mapping) else [of] * len(candidates)
        pairs = enumerate(zip(each, candidates, strict=True))
        wanted = _wanted(criterion, [_things_wanted(*pair, size, traced, i, points) for i, pair in pairs], white)

    if function := Partial(criterion) if callable(criterion) else None:
        function = scalar_function("criterion", function, jax.ShapeDtypeStruct((size, size), float), of="a matrix")
    sizes = [len(one.model.names) if criterion == "D" else wanted.shape[2] for one in candidates]
    loss = Criterion(
        name="given" if function else criterion,
        has_prior=noise.has_prior,
        pooling=("worst" if isinstance(model_weights, str) else "weighted") if is_several else None,
        wanted=wanted,
        colouring=np.linalg.inv(white),
        chances=chances,
        offsets=2 * np.linalg.slogdet(white)[1],
        sizes=np.array(sizes, float),
        bests=np.zeros(len(candidates)),
        function=function,
    )
    information = Information(traced, white, np.float64(1 - share), products(made @ white).sum(axis=0))
    problem = Moments(
        features=information, loss=loss, domain=factors.domain, constraints=_of_solvers_point(constraints, factors)
    )
    own = replace(joined([one.as_given for one in candidates]), nudge=traced.nudge)
    as_given = replace(
        problem,
        features=replace(information, model=own, where=where),
        loss=replace(loss, function=function and Partial(criterion)),
    )
    problem = jax.device_get(prepare(problem, like, constrained=True)[0])
    return Experiment(problem, as_given, factors, space, candidates, points, start, error, Kernels(np, problem, like))


def _takes(mean: Any, parameters: PyTree, point: PyTree) -> None:
    mean(point, jax.tree.map(jnp.asarray, parameters))
