"""A `Problem` on a `Stream`: nothing can be computed but on the examples that are drawn from it."""

from dataclasses import replace
from typing import Any, ClassVar, NoReturn

import jax
from jax import Array, lax

from pdajax._objectives.network import Network
from pdajax._objectives.objective import Objective
from pdajax._trees import PyTree


class Streamed(Objective):
    finite: ClassVar[bool] = False

    def over(self, x: PyTree, y: PyTree = None) -> Network:
        """The objective on examples that were drawn."""
        network = Network(replace(self.problem, data=(x, y)), self.like)
        network.rows = None
        return network

    def draw(self, size: int | None, key: Array) -> Network:
        return self.over(*self.problem.data.sample(key, size or self.problem.data.batch_size))

    def sample(self, size: int, key: Array) -> Network:
        stream = self.problem.data
        keys = jax.random.split(key, -(-size // stream.batch_size))
        batches = lax.map(lambda key: stream.sample(key, stream.batch_size), keys)
        return self.over(*jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), batches))

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError("This needs finite data: replace the Stream by a large sample from it.")

    measure = field = first_variation = second_variation = _refuse
