"""What is to be minimised."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_dataclass

from pdajax._trees import STATIC, PyTree, Scalar, unwrap, wrap_callables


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
    """

    neuron: Callable[[PyTree, PyTree], Array]
    loss: Callable[[Array, PyTree], Array]
    data: PyTree
    lambda1: Scalar
    lambda2: Scalar
    regularizer: Callable[[PyTree], Array] = squared_norm

    def __post_init__(self) -> None:
        wrap_callables(self, "neuron", "loss", "regularizer")


def is_stream(problem: Problem) -> bool:
    return isinstance(problem.data, Stream)


def has_gaussian_prior(problem: Problem) -> bool:
    return unwrap(problem.regularizer) is squared_norm


def prior_scale(problem: Problem) -> Array:
    """The standard deviation of the Gaussian prior that the two regularisers define."""
    return jnp.sqrt(problem.lambda2 / (2 * problem.lambda1))
