"""Examples, checked against the neuron and the loss, and put in the form that these take."""

from typing import Any, NamedTuple

import jax

from pdajax._base.checks import (
    as_arrays,
    cast,
    check_finite,
    check_rows,
    check_unrounded,
    is_float,
    named_leaves,
    prepare_weights,
    require,
)
from pdajax._base.traced import Untraceable
from pdajax._base.trees import PyTree, unwrap, working_dtype
from pdajax._objectives.features import traced_pairwise
from pdajax._objectives.forms import check_real, explained, one_row, result_form, shapes
from pdajax._objectives.known_losses import known_of


class RowFunction(NamedTuple):
    function: Any  # traced for one row
    rows: PyTree
    result: Any  # its form


def _fit(what: str, called: str, function: Any, first: PyTree, name: str, rows: PyTree, dtype: Any) -> RowFunction:
    """With `rows` as floats, unless `function(first, row)` needs their integers."""

    def converted(leaf: Any, keeps_integers: bool) -> Any:
        return cast(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype) if keeps_integers and not is_float(leaf) else dtype)

    for keeps_integers in False, True:
        candidate = jax.tree.map(lambda leaf, keeps=keeps_integers: converted(leaf, keeps), rows)
        try:
            found = traced_pairwise(called, function, first, one_row(candidate))
            result = result_form(found, first, one_row(candidate))
        except Untraceable:
            raise
        except (TypeError, ValueError, IndexError, KeyError, AssertionError) as error:
            cause = error
            continue
        for (where, given), taken in zip(named_leaves(name, rows), jax.tree.leaves(candidate), strict=True):
            check_unrounded(where, given, taken.dtype)
        check_real(called, result)
        return RowFunction(found, candidate, result)
    raise ValueError(what.format(shapes(first), shapes(one_row(rows))) + f": {explained(cause)}") from cause


def prepare_inputs(neuron: Any, particles: PyTree, x: PyTree, called: str = "neuron", name: str = "x") -> RowFunction:
    """The neuron, the inputs as arrays that it takes, and the form of one prediction."""
    dtype = working_dtype(particles)
    x = as_arrays(name, x)
    check_rows(**{name: x})
    what = f"The {called} can't take one of the particles, of shape {{}}, with one row of {name}, of shape {{}}"
    neuron, x, output = _fit(what, called, neuron, one_row(particles, dtype), name, x, dtype)
    if not hasattr(output, "shape") or output.ndim > 1:
        raise ValueError(
            f"The {called} must return a scalar or a vector, but gave shape {shapes(output)} "
            f"for one of the particles, of shape {shapes(one_row(particles))}."
        )
    check_finite(**{name: x})
    return RowFunction(neuron, x, output)


def _match_targets(loss: Any, y: PyTree, output: tuple[int, ...]) -> PyTree:
    """Drop or add a column axis of length one, and refuse shapes that a built-in loss would broadcast."""
    target_shape = known_of(loss).target_shape
    wanted = output if target_shape is None else target_shape(output)
    if hasattr(y, "shape") and {y.shape[1:], wanted} == {(), (1,)}:
        y = y.reshape(len(y), *wanted)
    if target_shape is not None and getattr(y, "shape", (0, None))[1:] != wanted:
        raise ValueError(
            f"With losses.{unwrap(loss).__name__} and a neuron that returns shape {output}, "
            f"each row of y must have shape {wanted}; y has shape {shapes(y)}."
        )
    return y


def _check_labels(loss: Any, y: PyTree, output: tuple[int, ...]) -> None:
    if (labels := known_of(loss).labels) is not None:
        holds, wanted = labels(output)
        needs = f"losses.{unwrap(loss).__name__} needs {wanted}"
        require(holds, y, message=lambda row, y: f"{needs}, but y is {y[row]} in row {row}.")


def prepare_examples(neuron: Any, loss: Any, particles: PyTree, data: Any) -> dict[str, Any]:
    """Those three fields of a `Problem`."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise TypeError("data must be a pair (x, y), where y may be None, or a Stream that draws such pairs.")
    dtype = working_dtype(particles)
    neuron, x, form = prepare_inputs(neuron, particles, data[0])
    y, output = as_arrays("y", data[1]), form.shape
    check_rows(x=x, y=y)
    what = "The loss can't take one prediction, of shape {}, with one row of y, of shape {}"
    z = jax.ShapeDtypeStruct(output, dtype)
    loss, y, value = _fit(what, "loss", loss, z, "y", _match_targets(loss, y, output), dtype)
    if shapes(value) != ():
        raise ValueError(f"The loss must return a scalar for one example, but gave shape {shapes(value)}.")
    check_finite(y=y)
    _check_labels(loss, y, output)
    return {"neuron": neuron, "loss": loss, "data": (x, y)}


def prepare_shares(sample_weight: Any, count: int, dtype: Any) -> Any:
    """The examples' weights, scaled to a mean of 1."""
    if sample_weight is None:
        return None
    weights = prepare_weights("sample_weight", sample_weight, count, "example")
    return cast(weights / weights.mean(), dtype)
