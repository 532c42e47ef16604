"""A problem and its particles, checked against each other and put in the form that the objectives expect."""

from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from pdajax._checks import as_arrays, as_scalar, cast, check_finite, prepare_particles
from pdajax._objectives.forms import one_row, result_form, shapes
from pdajax._objectives.functional import Opaque
from pdajax._objectives.interaction import Pairs
from pdajax._objectives.mixture import Likelihood, LogDensity
from pdajax._objectives.network import Network
from pdajax._objectives.objective import Objective
from pdajax._objectives.prepare_examples import prepare_examples, prepare_inputs, prepare_shares, prepare_stream
from pdajax._objectives.stream import Streamed
from pdajax._problem import AnyProblem, Functional, Interaction, Mixture, Problem, Stream
from pdajax._space import is_domain, leaf_domains
from pdajax._trees import PyTree, length, working_dtype

P = TypeVar("P", bound=AnyProblem)


def objective_class(problem: AnyProblem) -> type[Objective]:
    if isinstance(problem, Problem):
        return Streamed if isinstance(problem.data, Stream) else Network
    for stated, computed in (Mixture, Likelihood), (Interaction, Pairs), (Functional, Opaque):
        if isinstance(problem, stated):
            return computed
    raise TypeError(
        f"problem must be a pdajax.Problem, Mixture, Interaction or Functional; got {type(problem).__name__}."
    )


def objective_of(problem: AnyProblem, like: PyTree) -> Any:
    """The `Objective` of a prepared problem, for particles shaped as these."""
    return objective_class(problem)(problem, like)


def predictor_of(problem: AnyProblem) -> Any:
    """The function of a particle and an input that predictions come from, or `None` if there are no inputs."""
    return LogDensity(problem.log_likelihood) if isinstance(problem, Mixture) else getattr(problem, "neuron", None)


def _check_scalar(name: str, function: Any, *arguments: PyTree) -> None:
    try:
        result = result_form(function, *arguments)
    except (TypeError, ValueError, IndexError, KeyError) as error:
        raise ValueError(f"The {name} can't take particles of shape {shapes(arguments[0])}: {error}") from error
    if shapes(result) != ():
        raise ValueError(f"The {name} must return a scalar, but gave shape {shapes(result)}.")


def _check_functions(problem: AnyProblem) -> None:
    for name in "neuron", "loss", "log_likelihood", "kernel", "potential", "energy", "regularizer":
        function = getattr(problem, name, callable)
        if not callable(function) and not (name == "potential" and function is None):
            raise TypeError(f"{name} must be a function, got {function!r}.")


def prepare_domain(domain: PyTree, particles: PyTree) -> tuple[PyTree, bool]:
    """The domain with its numbers as arrays, and whether it leaves any leaf free."""
    leaf_domains(domain, particles)

    def with_arrays(one: Any) -> Any:
        numbers = {name: list(value) if isinstance(value, tuple) else value for name, value in vars(one).items()}
        return jax.tree.map(lambda a: cast(a, working_dtype(particles)), replace(one, **as_arrays("domain", numbers)))

    domain = jax.tree.map(lambda one: one and with_arrays(one), domain, is_leaf=is_domain)
    domains = leaf_domains(domain, particles)
    for one, leaf in zip(domains, jax.tree.leaves(particles), strict=True):
        if one is not None:
            one._check(leaf.shape[1:])
    return domain, any(one is None for one in domains)


def _prepared_parts(problem: AnyProblem, particles: PyTree) -> dict[str, Any]:
    """Check what is particular to this kind of problem, and return the fields that were converted."""
    dtype = working_dtype(particles)
    one = one_row(particles, dtype)
    match problem:
        case Problem(data=Stream()):
            return {"data": prepare_stream(problem, particles)}
        case Problem():
            x, y = prepare_examples(problem.neuron, problem.loss, particles, problem.data)
            return {"data": (x, y), "sample_weight": prepare_shares(problem.sample_weight, length(x), dtype)}
        case Mixture():
            if isinstance(problem.data, Stream):
                raise TypeError("A Mixture's data must be the rows themselves, not a Stream.")
            x, output = prepare_inputs(problem.log_likelihood, particles, problem.data, "log_likelihood", "data")
            if output != ():
                raise ValueError(f"The log_likelihood must return a scalar, but gave shape {output}.")
            return {"data": x}
        case Interaction():
            _check_scalar("kernel", problem.kernel, one, one)
            if problem.potential is not None:
                _check_scalar("potential", problem.potential, one)
        case Functional():
            _check_scalar(
                "energy", problem.energy, jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, dtype), particles)
            )
    return {}


def prepare(problem: P, particles: PyTree, *, gibbs: bool = False) -> tuple[P, PyTree]:
    """Check and convert both. A Gibbs distribution needs a positive λ₂, and a positive λ₁ if any leaf is free."""
    objective_class(problem)
    _check_functions(problem)
    particles = prepare_particles(particles)
    dtype = working_dtype(particles)
    domain, unbounded = prepare_domain(problem.domain, particles)
    lambda1 = as_scalar("lambda1", problem.lambda1, dtype, allow_zero=not (gibbs and unbounded))
    lambda2 = as_scalar("lambda2", problem.lambda2, dtype, allow_zero=not gibbs)
    parts = _prepared_parts(problem, particles)
    _check_scalar("regularizer", problem.regularizer, one_row(particles, dtype))
    return replace(problem, lambda1=lambda1, lambda2=lambda2, domain=domain, **parts), particles


def check_first_draw(problem: AnyProblem, key: Array) -> None:
    """Values drawn inside the loop can't be checked, so look at one batch of a stream beforehand."""
    if isinstance(problem, Problem) and isinstance(problem.data, Stream):
        problem.data.sample(key, problem.data.batch_size)


def dual_shape(problem: AnyProblem, particles: PyTree) -> tuple[int, ...] | None:
    """The shape of a prepared problem's dual, which is that of its predictions; or `None` if it has no dual."""
    match problem:
        case Problem(data=(x, _)):
            return length(x), *result_form(
                problem.neuron, one_row(particles, working_dtype(particles)), one_row(x)
            ).shape
        case Mixture():
            return (length(problem.data),)
    return None


def prepare_dual(problem: AnyProblem, particles: PyTree, dual: Any) -> Array:
    if (shape := dual_shape(problem, particles)) is None:
        raise ValueError(
            "A dual vector has one entry for each example, so it needs a Mixture, or a Problem on finite data "
            "and not a Stream."
        )
    dual = as_arrays("dual", dual)
    if shapes(dual) != shape:
        raise ValueError(f"dual must have the predictions' shape, {shape}; got {shapes(dual)}.")
    dual = cast(dual, working_dtype(particles))
    check_finite(dual=dual)
    return jnp.asarray(dual)
