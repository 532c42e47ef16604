"""What a run returns."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_dataclass

from pdajax._base.compile import PER_PARTICLE
from pdajax._base.trees import PyTree, working_dtype
from pdajax._objectives.particles import predict_with
from pdajax._solvers.state import State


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

    particles: PyTree = field(metadata=PER_PARTICLE)
    state: Any
    status: Array
    trace: dict[str, Array]
    _neuron: Any

    @property
    def weights(self) -> Array:
        """Each particle's mass: `1/M`, unless the solver moves it. The axes of a sweep come first."""
        if (moved := self._moved_weights) is not None:
            return moved
        shape = jax.tree.leaves(self.particles)[0].shape[: self.status.ndim + 1]
        return jnp.full(shape, 1 / shape[-1], working_dtype(self.particles))

    @property
    def _moved_weights(self) -> Array | None:
        return self.state.weights if isinstance(self.state, State) else None

    def predict(self, x: PyTree) -> Array:
        """The network's outputs, or a mixture's log density, for each row of `x`. The axes of a sweep come first."""

        def predict(neuron: Any, particles: PyTree, weights: Array | None) -> Array:
            return predict_with(neuron, particles, x, weights)

        for _ in range(self.status.ndim):
            predict = jax.vmap(predict)
        return predict(self._neuron, self.particles, self._moved_weights)
