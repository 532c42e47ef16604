"""Examples, checked against the neuron and the loss, and put in the form that these take."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial

from pdajax import losses
from pdajax._checks import (
    as_arrays,
    cast,
    check_count,
    check_finite,
    check_rows,
    concrete,
    first_bad_row,
    is_float,
    prepare_weights,
)
from pdajax._limits import NUMBERS
from pdajax._objectives.forms import one_row, result_form, shapes
from pdajax._problem import Problem, Stream
from pdajax._trees import PyTree, length, unwrap, working_dtype

ELEMENTWISE_LOSSES = (losses.squared, losses.logistic, losses.huber)


def _fit(what: str, function: Any, first: PyTree, rows: PyTree, dtype: Any) -> tuple[PyTree, Any]:
    """`rows` as floats, unless `function(first, row)` needs its integers; and the shape of the result."""
    floats = jax.tree.map(lambda leaf: cast(leaf, dtype), rows)
    mixed = jax.tree.map(lambda leaf, converted: converted if is_float(leaf) else leaf, rows, floats)
    for candidate in floats, mixed:
        try:
            return candidate, result_form(function, first, one_row(candidate))
        except (TypeError, ValueError, IndexError, KeyError, AssertionError) as error:
            cause = error
    raise ValueError(what.format(shapes(first), shapes(one_row(rows))) + f": {cause}") from cause


def prepare_inputs(
    neuron: Any, particles: PyTree, x: PyTree, called: str = "neuron", name: str = "x"
) -> tuple[PyTree, tuple[int, ...]]:
    """The inputs as arrays that the neuron takes, and the shape of one prediction."""
    dtype = working_dtype(particles)
    x = as_arrays(name, x)
    check_rows(**{name: x})
    what = f"The {called} can't take one of the particles, of shape {{}}, with one row of {name}, of shape {{}}"
    x, output = _fit(what, neuron, one_row(particles, dtype), x, dtype)
    if not hasattr(output, "shape") or output.ndim > 1:
        raise ValueError(
            f"The {called} must return a scalar or a vector, but gave shape {shapes(output)} "
            f"for one of the particles, of shape {shapes(one_row(particles))}."
        )
    check_finite(**{name: x})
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
            f"each row of y must have shape {wanted}; y has shape {shapes(y)}."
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


def prepare_examples(neuron: Any, loss: Any, particles: PyTree, data: Any) -> tuple[PyTree, PyTree]:
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise TypeError("data must be a pair (x, y), where y may be None, or a Stream that draws such pairs.")
    dtype = working_dtype(particles)
    x, output = prepare_inputs(neuron, particles, data[0])
    y = as_arrays("y", data[1])
    check_rows(x=x, y=y)
    what = "The loss can't take one prediction, of shape {}, with one row of y, of shape {}"
    y, value = _fit(what, loss, jax.ShapeDtypeStruct(output, dtype), _match_targets(loss, y, output), dtype)
    if shapes(value) != ():
        raise ValueError(f"The loss must return a scalar for one example, but gave shape {shapes(value)}.")
    check_finite(y=y)
    _check_labels(loss, y, output)
    return x, y


def _sample(sample: Any, neuron: Any, loss: Any, like: PyTree, key: Array, size: int) -> tuple[PyTree, PyTree]:
    """A draw from a stream, prepared as finite data is."""
    x, y = prepare_examples(neuron, loss, like, sample(key, size))
    if length(x) != size:
        raise ValueError(f"Stream.sample was asked for {size} rows, but returned {length(x)}.")
    return x, y


def drawn_size(stream: Stream) -> int:
    """How many numbers one draw holds."""
    return sum(leaf.size for leaf in jax.tree.leaves(_draw.eval_shape(stream)))


@jax.jit
def _draw(stream: Stream) -> PyTree:
    return stream.sample(jax.random.key(0), stream.batch_size)


def prepare_stream(problem: Problem, particles: PyTree) -> Stream:
    stream = problem.data
    check_count("batch_size", stream.batch_size)
    if problem.sample_weight is not None:
        raise ValueError("sample_weight has one entry for each example, so it needs finite data, not a Stream.")
    if unwrap(stream.sample) is _sample:
        return stream
    NUMBERS.check("The Stream's batch_size", stream.batch_size)
    NUMBERS.check("The Stream's batch_size × the numbers in an example", drawn_size(stream))
    like = jax.tree.map(lambda leaf: np.zeros((1, *leaf.shape[1:]), leaf.dtype), particles)
    sample = Partial(_sample, stream.sample, problem.neuron, problem.loss, like)
    return dataclasses.replace(stream, sample=sample)


def prepare_shares(sample_weight: Any, count: int, dtype: Any) -> Any:
    """The examples' weights, scaled to a mean of 1."""
    if sample_weight is None:
        return None
    weights = prepare_weights("sample_weight", sample_weight, count, "example")
    return cast(weights / weights.mean(), dtype)
