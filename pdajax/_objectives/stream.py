"""Endless examples: nothing can be computed but on those that are drawn."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import jax
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial, register_dataclass

from pdajax._base.checks import check_count, validating
from pdajax._base.limits import NUMBERS
from pdajax._base.trees import STATIC, PyTree, length, unwrap, wrap_callables
from pdajax._objectives.composite import Composite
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
    x, y = prepare_examples(neuron, loss, like, sample(key, size))
    if length(x) != size:
        raise ValueError(f"Stream.sample was asked for {size} rows, but returned {length(x)}.")
    return x, y


def drawn_size(stream: Stream) -> int:
    """How many numbers one draw holds."""
    with validating():  # whose verdicts belong to that trace alone
        return sum(leaf.size for leaf in jax.tree.leaves(_draw.eval_shape(stream)))


@jax.jit
def _draw(stream: Stream) -> PyTree:
    return stream.sample(jax.random.key(0), stream.batch_size)


def prepare_stream(stream: Stream, neuron: Any, loss: Any, particles: PyTree) -> Stream:
    check_count("batch_size", stream.batch_size)
    if unwrap(stream.sample) is _sample:
        return stream
    NUMBERS.check("The Stream's batch_size", stream.batch_size)
    NUMBERS.check("The Stream's batch_size × the numbers in an example", drawn_size(stream))
    like = jax.tree.map(lambda leaf: np.zeros((1, *leaf.shape[1:]), leaf.dtype), particles)
    return replace(stream, sample=Partial(_sample, stream.sample, neuron, loss, like))


class Streamed(Objective):
    def over(self, data: Rows) -> Composite:
        """The objective on examples that were drawn."""
        return replace(self.problem, data=data[:2])._objective(self.like).over(data)

    def draw(self, size: int | None, key: Array) -> Composite:
        return self.over(Rows(*self.problem.data.sample(key, size or self.problem.data.batch_size)))

    def sample(self, size: int, key: Array) -> Composite:
        stream = self.problem.data
        keys = jax.random.split(key, -(-size // stream.batch_size))
        batches = lax.map(lambda key: stream.sample(key, stream.batch_size), keys)
        return self.over(Rows(*jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), batches)))

    def is_larger_than(self, size: int) -> bool:
        return True

    @property
    def is_additive(self) -> bool:
        return True

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError("This needs finite data: replace the Stream by a large sample from it.")

    measure = field = first_variation = second_variation = _refuse
