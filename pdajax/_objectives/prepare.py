"""A statement and its particles, checked against each other and put in the form that the objectives expect."""

from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from pdajax._base.checks import as_arrays, as_scalar, cast, check_finite, prepare_particles
from pdajax._base.trees import PyTree, working_dtype
from pdajax._geometry.space import is_domain, prepare_domain
from pdajax._objectives.composite import Composite
from pdajax._objectives.constraint import prepare_constraints
from pdajax._objectives.forms import one_row, scalar_function, shapes
from pdajax._objectives.objective import Objective
from pdajax._objectives.statement import Offers, Statement
from pdajax._objectives.stream import Stream, with_prepared_draws

S = TypeVar("S", bound=Statement)

NO_CONSTRAINTS = (
    "This can't honour constraints. ConicDescent(), MFLD() and AugmentedPDA() do, and so do diagnose and the "
    "certificates."
)
NEEDS_DUAL = "a Problem on finite data and not a Stream, a Mixture, or Moments"


def offers_of(problem: Any) -> Offers:
    if not isinstance(problem, Statement):
        kinds = "pdajax.Problem, Mixture, Interaction or Functional, or Moments"
        raise TypeError(f"problem must be a {kinds}; got {type(problem).__name__}.")
    return problem._offers


def objective_of(problem: Statement, like: PyTree) -> Objective:
    """The objective of a prepared problem, for particles shaped as these."""
    return problem._objective(like)


def composite_of(problem: Statement, like: PyTree) -> Composite:
    """The same, of one that offers its own dual."""
    return problem._objective(like)


def _check_functions(problem: Statement) -> None:
    for name in *problem._functions, "regularizer":
        function = getattr(problem, name)
        if not callable(function) and not (function is None and getattr(type(problem), name, ...) is None):
            raise TypeError(f"{name} must be a function, got {function!r}.")


def prepare(problem: S, particles: PyTree, *, gibbs: bool = False, constrained: bool = False) -> tuple[S, PyTree]:
    """Check and convert both, and trace the functions.

    A Gibbs distribution needs a positive λ₂, and a positive λ₁ if any leaf is free. Constraints may hold it in place of
    λ₁. They are refused, unless the caller says that it heeds them.
    """
    offers = offers_of(problem)
    _check_functions(problem)
    particles = prepare_particles(particles)
    dtype = working_dtype(particles)
    domain, unbounded = prepare_domain(problem.domain, particles)
    lambda1 = as_scalar(
        "lambda1", problem.lambda1, dtype, allow_zero=not (gibbs and unbounded and not problem.constraints)
    )
    lambda2 = as_scalar("lambda2", problem.lambda2, dtype, allow_zero=not gibbs)
    parts = problem._checked(particles) | {"lambda1": lambda1, "lambda2": lambda2, "domain": domain}
    if constraints := prepare_constraints(problem.constraints, particles):
        parts["constraints"] = constraints
        if getattr(problem, "free_mass", False):
            raise ValueError("Constraints are on the means of a distribution, so they can't go with free_mass.")
        if not constrained:
            raise ValueError(NO_CONSTRAINTS)
    if any(one._discrete for one in jax.tree.leaves(domain, is_leaf=is_domain) if one) and not offers.first_variation:
        raise TypeError("A Finite leaf is chosen by the first variation, which a Functional doesn't give: use Moments.")
    regularizer = scalar_function("regularizer", problem.regularizer, one_row(particles, dtype))
    return replace(problem, **parts, regularizer=regularizer), particles


def with_own_functions(prepared: S, stated: S, particles: PyTree) -> S:
    """With the functions that the user stated, for the user's own code: they take arguments of any shape."""
    parts = {name: getattr(stated, name) for name in (*stated._functions, "regularizer")}
    if pairs := list(zip(prepared.constraints, stated.constraints, strict=True)):
        parts["constraints"] = tuple(replace(one, function=own.function) for one, own in pairs)
    if isinstance(stream := getattr(stated, "data", None), Stream):
        parts["data"] = with_prepared_draws(stream, parts["neuron"], parts["loss"], particles)
    return replace(prepared, **parts)


def prepare_dual(problem: Statement, particles: PyTree, dual: Any) -> Array:
    if (shape := problem._dual_shape(particles)) is None:
        raise ValueError(f"A dual vector has one entry for each prediction, so it needs {NEEDS_DUAL}.")
    dual = as_arrays("dual", dual)
    if shapes(dual) != shape:
        raise ValueError(f"dual must have the predictions' shape, {shape}; got {shapes(dual)}.")
    dual = cast(dual, working_dtype(particles))
    check_finite(dual=dual)
    return jnp.asarray(dual)
