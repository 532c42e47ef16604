"""What a run returns."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array
from jax.tree_util import register_dataclass

from pdajax._particles import predict_with
from pdajax._trees import PyTree


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Solution:
    """The result of `solve` or `resume`. It is a pytree, so `jax.vmap` can return it.

    Attributes:
        particles: The final particles.
        state: The solver's final state, for `resume`.
        status: A `Status`, as an integer array.
        trace: Arrays with one row for each outer step, describing the particles after it: `risk`,
            `regularizer` (its mean, without λ₁), the solver's `info`, and your `metrics`.
    """

    particles: PyTree
    state: Any
    status: Array
    trace: dict[str, Array]
    _neuron: Any

    def predict(self, x: PyTree) -> Array:
        """The network's outputs for each row of `x`. The axes of a sweep come first."""
        predict = functools.partial(predict_with, x=x)
        for _ in range(self.status.ndim):
            predict = jax.vmap(predict)
        return predict(self._neuron, self.particles)
