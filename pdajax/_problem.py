"""What is to be minimised, as users state it. `_objectives` computes with these statements."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_dataclass

from pdajax._trees import STATIC, PyTree, Scalar, wrap_callables


def squared_norm(theta: PyTree) -> Array:
    return jnp.asarray(sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(theta)))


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


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Problem:
    """Minimise `mean ℓ(E_q h(θ, x), y) + λ₁·E_q r(θ) + λ₂·E_q log q` over densities `q`.

    Attributes:
        neuron: `h(θ, x)` for one particle and one example, both any pytrees. Returns a scalar or a vector.
        loss: `ℓ(z, y)` for one prediction and one target. Returns a scalar, and is convex in `z`.
        data: `(x, y)` with examples on axis 0, where `y` may be `None`; or a `Stream`.
        lambda1: The weight of the regulariser.
        lambda2: The weight of the negative entropy.
        regularizer: `r(θ)` for one particle. The default is `‖θ‖²`.
        sample_weight: One weight for each example, zero or more. They count only relative to one another.
        domain: Where a particle lives: see `pdajax.domains`. The default is everywhere.
        free_mass: Let the particles' masses sum to anything. Only `ConicDescent` takes this.

    Example:
        ```python
        x, y = pdajax.datasets.teacher(jax.random.key(0), 32, weights=jnp.array([0.6, -0.8]))
        problem = pdajax.Problem(
            neuron=pdajax.neurons.Simple(), loss=pdajax.losses.squared, data=(x, y), lambda1=0.01, lambda2=0.01
        )
        ```
    """

    neuron: Callable[[PyTree, PyTree], Array]
    loss: Callable[[Array, PyTree], Array]
    data: PyTree
    lambda1: Scalar
    lambda2: Scalar
    regularizer: Callable[[PyTree], Scalar] = squared_norm
    sample_weight: Any = None
    domain: PyTree = None
    free_mass: bool = field(default=False, metadata=STATIC)

    def __post_init__(self) -> None:
        wrap_callables(self, "neuron", "loss", "regularizer")


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Mixture:
    """Maximum likelihood over mixing distributions. The risk is `−meanᵢ log E_q exp(l(θ, xᵢ))`.

    It is computed in logarithms, so densities may be far too small for a float. `predict` gives the mixture's log
    density, and a state's `dual` is minus an average of that. The other attributes are those of `Problem`.

    Attributes:
        log_likelihood: `l(θ, x)` for one particle and one row. Returns a scalar.
        data: The rows, on axis 0 of any pytree.

    Example:
        ```python
        mixture = pdajax.Mixture(log_likelihood=lambda mean, x: -((x - mean) ** 2) / 2, data=jnp.array([-2.0, 3.0]))
        ```
    """

    log_likelihood: Callable[[PyTree, PyTree], Array]
    data: PyTree
    lambda1: Scalar = 0
    lambda2: Scalar = 0
    regularizer: Callable[[PyTree], Scalar] = squared_norm
    domain: PyTree = None

    def __post_init__(self) -> None:
        wrap_callables(self, "log_likelihood", "regularizer")


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Interaction:
    """Particles that act on one another in pairs. The risk is `½·E k(θ, θ′) + E U(θ)`, for independent θ and θ′.

    Pairs that coincide count, unless `k` is infinite there. The other attributes are those of `Problem`.

    Attributes:
        kernel: `k(θ, θ′)` for two particles. Returns a scalar, and is symmetric.
        potential: `U(θ)` for one particle, if there is one.
        convex: Your word that the risk is convex in the distribution, as it is for a positive definite kernel.
            A lower bound rests on it.

    Example:
        ```python
        gas = pdajax.Interaction(kernel=lambda a, b: -jnp.log(abs(a - b)), potential=lambda a: a**2 / 4, lambda2=1e-3)
        ```
    """

    kernel: Callable[[PyTree, PyTree], Array]
    potential: Callable[[PyTree], Array] | None = None
    convex: bool = field(default=False, metadata=STATIC)
    lambda1: Scalar = 0
    lambda2: Scalar
    regularizer: Callable[[PyTree], Scalar] = squared_norm
    domain: PyTree = None

    def __post_init__(self) -> None:
        wrap_callables(self, "kernel", "potential", "regularizer")


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Functional:
    """Any risk that can be differentiated. The other attributes are those of `Problem`.

    Attributes:
        energy: The risk, as a function of all the particles, stacked on axis 0. It must not depend on their order.

    Example:
        ```python
        spread = pdajax.Functional(energy=lambda particles: (particles.var() - 4) ** 2, lambda1=1e-2, lambda2=1e-2)
        ```
    """

    energy: Callable[[PyTree], Array]
    lambda1: Scalar = 0
    lambda2: Scalar
    regularizer: Callable[[PyTree], Scalar] = squared_norm
    domain: PyTree = None

    def __post_init__(self) -> None:
        wrap_callables(self, "energy", "regularizer")


AnyProblem = Problem | Mixture | Interaction | Functional
