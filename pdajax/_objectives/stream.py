"""Endless examples: nothing can be computed but on those that are drawn."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial, register_dataclass

from pdajax._base.checks import check_count, validating
from pdajax._base.limits import NUMBERS
from pdajax._base.random import Purpose, fixed_key, subkey
from pdajax._base.traced import is_fixed, traced
from pdajax._base.trees import STATIC, PyTree, length, unwrap, working_dtype, wrap_callables
from pdajax._objectives.composite import Composite
from pdajax._objectives.features import traced_pairwise
from pdajax._objectives.forms import one_row, result_form
from pdajax._objectives.objective import Objective
from pdajax._objectives.prepare_examples import prepare_examples
from pdajax._objectives.rows import Rows


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Stream:
    """A source of fresh examples, for minimising the expected risk.

    Attributes:
        sample: `sample(key, batch_size)` returns `(x, y)` with `batch_size` rows. It is traced by JAX.
        batch_size: The number of examples in each draw.
    """

    sample: Callable[[Array, int], tuple[PyTree, PyTree]]
    batch_size: int = field(metadata=STATIC)

    def __post_init__(self) -> None:
        wrap_callables(self, "sample")


def _sample(sample: Any, neuron: Any, loss: Any, like: PyTree, key: Array, size: int) -> tuple[PyTree, PyTree]:
    """A draw from a stream, prepared as finite data is."""
    x, y = prepare_examples(neuron, loss, like, sample(key, size))["data"]
    if length(x) != size:
        raise ValueError(f"Stream.sample was asked for {size} rows, but returned {length(x)}.")
    return x, y


def with_prepared_draws(stream: Stream, neuron: Any, loss: Any, particles: PyTree) -> Stream:
    like = jax.tree.map(lambda leaf: np.zeros((1, *leaf.shape[1:]), leaf.dtype), particles)
    return replace(stream, sample=Partial(_sample, stream.sample, neuron, loss, like))


@register_dataclass
@dataclass(frozen=True)
class _Draws:
    """A stream's `sample`, traced for each size that it will be asked for."""

    by_size: dict[int, Any]

    def __call__(self, key: Array, size: int) -> PyTree:
        return self.by_size[size](key)


def _traced_draw(stream: Stream, size: int) -> dict[int, Any]:
    draw = Partial(lambda sample, key: sample(key, size), stream.sample)
    return {size: traced("Stream's sample", draw, jax.eval_shape(_any_key))}


def _any_key() -> Array:
    return fixed_key(jnp, Purpose.BATCH)


def drawn_size(stream: Stream) -> int:
    """How many numbers one draw holds."""
    with validating():  # whose verdicts belong to that trace alone
        return sum(leaf.size for leaf in jax.tree.leaves(_draw.eval_shape(stream)))


@jax.jit
def _draw(stream: Stream) -> PyTree:
    return stream.sample(_any_key(), stream.batch_size)


def prepare_stream(stream: Stream, neuron: Any, loss: Any, particles: PyTree) -> dict[str, Any]:
    """Those three fields of a `Problem`."""
    check_count("batch_size", stream.batch_size)
    if unwrap(stream.sample) is _sample and is_fixed(stream.sample):
        return {}
    NUMBERS.check("The Stream's batch_size", stream.batch_size)
    stream = replace(stream, sample=_Draws(_traced_draw(stream, stream.batch_size)))
    NUMBERS.check("The Stream's batch_size × the numbers in an example", drawn_size(stream))
    with validating():  # the values are checked on the first draw
        x, y = jax.eval_shape(lambda: _sample(stream.sample, neuron, loss, particles, _any_key(), stream.batch_size))
    one = one_row(particles, dtype := working_dtype(particles))
    neuron = traced_pairwise("neuron", neuron, one, one_row(x))
    loss = traced("loss", loss, jax.ShapeDtypeStruct(result_form(neuron, one, one_row(x)).shape, dtype), one_row(y))
    return {"neuron": neuron, "loss": loss, "data": with_prepared_draws(stream, neuron, loss, particles)}


def also_drawing(prepared: Any, stated: Any, size: int) -> Any:
    """A prepared problem whose stream, if it has one, can also give batches of this size."""
    if not isinstance(getattr(stated, "data", None), Stream) or size in prepared.data.sample.args[0].by_size:
        return prepared
    draws, *rest = prepared.data.sample.args
    sample = Partial(_sample, _Draws(draws.by_size | _traced_draw(stated.data, size)), *rest)
    return replace(prepared, data=replace(prepared.data, sample=sample))


class Streamed(Objective):
    def over(self, data: Rows) -> Composite:
        """The objective on examples that were drawn."""
        return replace(self.problem, data=data[:2])._objective(self.like).over(data)

    def draw(self, size: int | None, key: Array) -> Composite:
        return self.over(Rows(*self.problem.data.sample(key, size or self.problem.data.batch_size)))

    def in_turn(self, size: int | None, k: Array, key: Array) -> Composite:
        return self.draw(size, subkey(key, k))

    def sample(self, size: int, key: Array) -> Composite:
        stream = self.problem.data
        keys = jax.random.split(key, -(-size // stream.batch_size))
        batches = lax.map(lambda key: stream.sample(key, stream.batch_size), keys)
        return self.over(Rows(*jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), batches)))

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError("This needs finite data: replace the Stream by a large sample from it.")

    measure = field = first_variation = second_variation = risk_scale = _refuse
