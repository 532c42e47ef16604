"""A problem and its particles, checked against each other and put in the form the solvers expect."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from pdajax import losses
from pdajax._checks import (
    as_arrays,
    as_scalar,
    cast,
    check_count,
    check_finite,
    check_rows,
    concrete,
    first_bad_row,
    is_float,
)
from pdajax._problem import Problem, Stream, is_stream
from pdajax._trees import PyTree, length, unwrap, working_dtype

ELEMENTWISE_LOSSES = (losses.squared, losses.logistic, losses.huber)


def prepare_particles(particles: PyTree) -> PyTree:
    particles = as_arrays("particles", particles)
    check_rows(particles=particles)
    particles = jax.tree.map(lambda leaf: cast(leaf, float_dtype(leaf)), particles)
    check_finite(particles=particles)
    return particles


def float_dtype(array: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(array.dtype if is_float(array) else float)


def one_row(tree: PyTree, dtype: Any = None) -> PyTree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], dtype or leaf.dtype), tree)


@jax.jit
def _call(function: Any, *arguments: PyTree) -> Any:
    """Its `eval_shape` is cached, so a second solve doesn't trace the user's functions again."""
    return function(*arguments)


def _shapes(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.shape, tree)


def _fit(what: str, function: Any, first: PyTree, rows: PyTree, dtype: Any) -> tuple[PyTree, Any]:
    """`rows` as floats, unless `function(first, row)` needs its integers; and the shape of the result."""
    floats = jax.tree.map(lambda leaf: cast(leaf, dtype), rows)
    mixed = jax.tree.map(lambda leaf, converted: converted if is_float(leaf) else leaf, rows, floats)
    for candidate in floats, mixed:
        try:
            return candidate, _call.eval_shape(function, first, one_row(candidate))
        except (TypeError, ValueError, IndexError, KeyError, AssertionError) as error:
            cause = error
    raise ValueError(what.format(_shapes(first), _shapes(one_row(rows))) + f": {cause}") from cause


def prepare_inputs(neuron: Any, particles: PyTree, x: PyTree) -> tuple[PyTree, tuple[int, ...]]:
    """The inputs as arrays that the neuron takes, and the shape of one prediction."""
    dtype = working_dtype(particles)
    x = as_arrays("x", x)
    check_rows(x=x)
    what = "The neuron can't take one of the particles, of shape {}, with one row of x, of shape {}"
    x, output = _fit(what, neuron, one_row(particles, dtype), x, dtype)
    if not hasattr(output, "shape") or output.ndim > 1:
        raise ValueError(
            f"The neuron must return a scalar or a vector, but gave shape {_shapes(output)} "
            f"for one of the particles, of shape {_shapes(one_row(particles))}."
        )
    check_finite(x=x)
    return x, output.shape


def _match_targets(loss: Any, y: PyTree, output: tuple[int, ...]) -> PyTree:
    """Drop or add a column axis of length one, and refuse shapes that a built-in loss would broadcast."""
    classes = unwrap(loss) is losses.softmax_cross_entropy
    if classes and output == ():
        raise ValueError("softmax_cross_entropy needs a neuron that returns a vector, one logit for each class.")
    wanted = () if classes else output
    if hasattr(y, "shape") and {y.shape[1:], wanted} == {(), (1,)}:
        y = y.reshape(len(y), *wanted)
    if (classes or unwrap(loss) in ELEMENTWISE_LOSSES) and getattr(y, "shape", (0, None))[1:] != wanted:
        raise ValueError(
            f"With losses.{unwrap(loss).__name__} and a neuron that returns shape {output}, "
            f"each row of y must have shape {wanted}; y has shape {_shapes(y)}."
        )
    return y


def _check_labels(loss: Any, y: PyTree, output: tuple[int, ...]) -> None:
    if unwrap(loss) is losses.logistic:
        allowed, wanted = [-1, 1], "labels -1 and +1 (for 0/1 labels, pass 2 * y - 1)"
    elif unwrap(loss) is losses.softmax_cross_entropy:
        allowed, wanted = list(range(output[0])), f"a class index in the range 0 to {output[0] - 1}"
    else:
        return
    known = concrete(y)
    if known is not None and (row := first_bad_row(~np.isin(known, allowed))) is not None:
        raise ValueError(f"losses.{unwrap(loss).__name__} needs {wanted}, but y is {known[row]} in row {row}.")


def _prepare_examples(neuron: Any, loss: Any, particles: PyTree, data: Any) -> tuple[PyTree, PyTree]:
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise TypeError("data must be a pair (x, y), where y may be None, or a Stream that draws such pairs.")
    dtype = working_dtype(particles)
    x, output = prepare_inputs(neuron, particles, data[0])
    y = as_arrays("y", data[1])
    check_rows(x=x, y=y)
    what = "The loss can't take one prediction, of shape {}, with one row of y, of shape {}"
    y, value = _fit(what, loss, jax.ShapeDtypeStruct(output, dtype), _match_targets(loss, y, output), dtype)
    if _shapes(value) != ():
        raise ValueError(f"The loss must return a scalar for one example, but gave shape {_shapes(value)}.")
    check_finite(y=y)
    _check_labels(loss, y, output)
    return x, y


def _sample(sample: Any, neuron: Any, loss: Any, like: PyTree, key: Array, size: int) -> tuple[PyTree, PyTree]:
    """A draw from a stream, prepared as finite data is."""
    x, y = _prepare_examples(neuron, loss, like, sample(key, size))
    if length(x) != size:
        raise ValueError(f"Stream.sample was asked for {size} rows, but returned {length(x)}.")
    return x, y


def _prepare_stream(problem: Problem, particles: PyTree) -> Stream:
    stream = problem.data
    check_count("batch_size", stream.batch_size)
    if unwrap(stream.sample) is _sample:
        return stream
    like = jax.tree.map(lambda leaf: np.zeros((1, *leaf.shape[1:]), leaf.dtype), particles)
    sample = Partial(_sample, stream.sample, problem.neuron, problem.loss, like)
    return dataclasses.replace(stream, sample=sample)


def prepare(problem: Problem, particles: PyTree, *, gibbs: bool = False) -> tuple[Problem, PyTree]:
    """Check and convert both. A Gibbs distribution needs both λ to be positive."""
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a pdajax.Problem, got {type(problem).__name__}.")
    for name in "neuron", "loss", "regularizer":
        if not callable(getattr(problem, name)):
            raise TypeError(f"{name} must be a function, got {getattr(problem, name)!r}.")
    particles = prepare_particles(particles)
    dtype = working_dtype(particles)
    lambda1 = as_scalar("lambda1", problem.lambda1, dtype, allow_zero=not gibbs)
    lambda2 = as_scalar("lambda2", problem.lambda2, dtype, allow_zero=not gibbs)
    if is_stream(problem):
        data: Any = _prepare_stream(problem, particles)
    else:
        data = _prepare_examples(problem.neuron, problem.loss, particles, problem.data)
    penalty = _call.eval_shape(problem.regularizer, one_row(particles, dtype))
    if _shapes(penalty) != ():
        raise ValueError(f"The regularizer must return a scalar, but gave shape {_shapes(penalty)}.")
    return dataclasses.replace(problem, data=data, lambda1=lambda1, lambda2=lambda2), particles


def check_first_draw(problem: Problem, key: Array) -> None:
    """Values drawn inside the loop can't be checked, so look at one batch of a stream beforehand."""
    if is_stream(problem):
        problem.data.sample(key, problem.data.batch_size)


def prepare_dual(problem: Problem, particles: PyTree, dual: Any) -> Array:
    if is_stream(problem):
        raise ValueError("A dual vector has one entry for each example, so it needs finite data, not a Stream.")
    x, output = prepare_inputs(problem.neuron, particles, problem.data[0])
    dual = as_arrays("dual", dual)
    if _shapes(dual) != (length(x), *output):
        raise ValueError(f"dual must have the predictions' shape, {(length(x), *output)}; got {_shapes(dual)}.")
    dual = cast(dual, working_dtype(particles))
    check_finite(dual=dual)
    return jnp.asarray(dual)
