"""Whatever a user holds of a run: a solution, a state, optax's `Params`, a bound's network, or bare particles."""

import contextlib
import contextvars
import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from pdajax._base.trees import PyTree
from pdajax._objectives.lagrangian import Multipliers
from pdajax._objectives.prepare import offers_of
from pdajax._objectives.statement import Statement
from pdajax._solvers.carried import TransformState, unpacked
from pdajax._solvers.solution import Solution
from pdajax._solvers.state import State

F = TypeVar("F", bound=Callable[..., Any])

_lent: contextvars.ContextVar[tuple[PyTree, Any]] = contextvars.ContextVar("lent", default=(None, None))


class Ensemble(NamedTuple):
    particles: PyTree
    weights: Any  # or `None`, for `1/M` each
    state: Any  # whose other attributes, such as `dual`, may tell more; or `None`


@contextlib.contextmanager
def with_masses(particles: PyTree, weights: Any) -> Iterator[None]:
    """In this block, these very arrays keep their masses when a user's function passes them on bare."""
    token = _lent.set((particles, weights))
    try:
        yield
    finally:
        _lent.reset(token)


def _own_masses(holder: Any) -> Any:
    if isinstance(holder, Solution):
        return holder._moved_weights
    if hasattr(holder, "particles"):
        return getattr(holder, "weights", None)
    (particles, weights), leaves = _lent.get(), jax.tree.leaves(holder)
    return weights if all(map(operator.is_, jax.tree.leaves(particles), leaves)) else None


def ensemble_of(holder: Any, weights: Any = None) -> Ensemble:
    """`weights` that are given count in place of its own."""
    holder = unpacked(holder) if isinstance(holder, TransformState) else holder
    weights = _own_masses(holder) if weights is None else weights
    if not hasattr(holder, "particles"):
        return Ensemble(holder, weights, None)
    return Ensemble(holder.particles, weights, getattr(holder, "state", holder))


def multipliers_of(holder: Any, problem: Statement) -> Multipliers | None:
    """Those of the run, if it had constraints that fit this prepared problem's."""
    found = getattr(ensemble_of(holder).state, "multipliers", None)
    size = sum(constraint.lower.size for constraint in problem.constraints)
    return found if isinstance(found, Multipliers) and found.values.shape == (size,) else None


def needed_multipliers(holder: Any, problem: Statement, user: str) -> Multipliers | None:
    if (found := multipliers_of(holder, problem)) is None and problem.constraints:
        raise ValueError(f"With constraints, {user} needs their multipliers: pass the run's Solution or its state.")
    return found


def sweep_shape(holder: Any) -> tuple[int, ...]:
    return tuple(holder.status.shape) if isinstance(holder, Solution | State | TransformState) else ()


def check_one_run(holder: Any, user: str) -> None:
    if sweep_shape(holder):
        raise ValueError(
            f"{user} takes one run, but this is a sweep: take a member, such as solutions[0], or use jax.vmap."
        )


def for_each_member(function: Callable[..., Any], problem: Statement, holder: Any, *settings: PyTree) -> Any:
    """`function(problem, holder, *settings)` over a sweep's first axis.

    The problem's two λ, and any number in the `settings`, belong to the members if they have the sweep's axes.
    """
    sweep = sweep_shape(holder)
    offers_of(problem)
    lambdas = {name: getattr(problem, name) for name in ("lambda1", "lambda2")}
    lambdas = {
        name: jnp.asarray(value) if isinstance(value, list | tuple) else value for name, value in lambdas.items()
    }
    for name, value in lambdas.items():
        if np.ndim(value) and not _spans(value, sweep):
            raise ValueError(f"{name} must be one number, or have the sweep's shape, {sweep}; got {np.shape(value)}.")
    leaves, structure = jax.tree.flatten((lambdas, settings))
    swept = {place: jnp.broadcast_to(leaf, sweep) for place, leaf in enumerate(leaves) if _spans(leaf, sweep)}

    def member(own: dict[int, Any], holder: Any) -> Any:
        lambdas, settings = jax.tree.unflatten(structure, [own.get(place, leaf) for place, leaf in enumerate(leaves)])
        return function(replace(problem, **lambdas), holder, *settings)

    return jax.vmap(member)(swept, holder)


def _spans(leaf: Any, sweep: tuple[int, ...]) -> bool:
    shape = getattr(leaf, "shape", ())
    return len(shape) == len(sweep) and all(size in (1, whole) for size, whole in zip(shape, sweep, strict=True))


def takes_sweeps(function: F) -> F:
    """A function of a problem and what the user holds then gives a result for each member of a sweep."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def mapped(*arguments: Any, **options: Any) -> Any:
        given = signature.bind(*arguments, **options)
        problem, holder, *rest = given.args
        if not sweep_shape(holder):
            return function(*arguments, **options)
        return for_each_member(lambda problem, holder: mapped(problem, holder, *rest, **given.kwargs), problem, holder)

    return cast(F, mapped)
