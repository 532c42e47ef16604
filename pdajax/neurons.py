"""Ready-made neurons `h(θ, x)` for a vector of features `x`.

Each is a pytree, so its `scale` can be swept with `jax.vmap`. Its `like` method gives the one
particle that `init_particles` asks for.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_dataclass

from pdajax._base.activations import relu, tanh
from pdajax._base.trees import Scalar, wrap_callables
from pdajax._objectives.features import Factored

__all__ = ["Bounded", "Paired", "Simple"]


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Simple:
    """`scale·σ(θ·x)`: the neuron of PDA's theory, with a fixed output weight.

    It suits an odd `σ`. With ReLU the network could never be negative: see `Paired`.
    """

    activation: Callable[[Array], Array] = tanh
    scale: Scalar = 1.0

    def __post_init__(self) -> None:
        wrap_callables(self, "activation")

    def __call__(self, theta: Array, x: Array) -> Array:
        return self.scale * self.activation(theta @ x)

    def like(self, num_features: int) -> Array:
        """One particle, of zeros."""
        return jnp.zeros(num_features)


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Paired:
    """`scale·(σ(θ₀·x) − σ(θ₁·x))/2`, which takes both signs whatever `σ` is."""

    activation: Callable[[Array], Array] = relu
    scale: Scalar = 1.0

    def __post_init__(self) -> None:
        wrap_callables(self, "activation")

    def __call__(self, theta: Array, x: Array) -> Array:
        return self.scale * (self.activation(theta[0] @ x) - self.activation(theta[1] @ x)) / 2

    def like(self, num_features: int) -> Array:
        """One particle, of zeros."""
        return jnp.zeros((2, num_features))


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Bounded(Factored):
    """`scale·tanh(a)·σ(b·x + c)`, with `θ = {"a": …, "b": …, "c": …}`: the one to try first on real data.

    The output weight `a` is learned, and is a vector for several outputs. Keeping it inside `tanh`
    keeps the neuron from growing as fast as the regulariser, which would leave no Gibbs distribution.
    """

    activation: Callable[[Array], Array] = tanh
    scale: Scalar = 10.0

    def __post_init__(self) -> None:
        wrap_callables(self, "activation")

    def _readout(self, theta: dict[str, Array]) -> Array:
        return self.scale * jnp.tanh(theta["a"])

    def _feature(self, theta: dict[str, Array], x: Array) -> Array:
        return self.activation(theta["b"] @ x + theta["c"])

    def like(self, num_features: int, *, num_outputs: int | None = None) -> dict[str, Array]:
        """One particle, of zeros. The neuron returns a scalar unless `num_outputs` is given."""
        outputs = () if num_outputs is None else (num_outputs,)
        return {"a": jnp.zeros(outputs), "b": jnp.zeros(num_features), "c": jnp.zeros(())}
