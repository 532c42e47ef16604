"""What is known of the library's own losses, beyond their values. Nothing is assumed of a user's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from pdajax import losses
from pdajax._base.trees import unwrap


class Labels(NamedTuple):
    holds: Callable[[Any], Any]
    wanted: str


class Known(NamedTuple):
    is_smooth: bool = False
    has_floor_zero: bool = False  # for every target, its values come down to 0 and no further
    is_stiffest_at_first: bool = False  # its curvature is no larger near its floor than at a prediction of 0
    target_shape: Callable[[tuple[int, ...]], tuple[int, ...]] | None = None  # from a prediction's
    labels: Callable[[tuple[int, ...]], Labels] | None = None  # from the same
    tangent_point: Callable[[Array, Array], tuple[Array, Array]] | None = None  # from the dual and the targets


def _one_label(output: tuple[int, ...]) -> tuple[int, ...]:
    if output == ():
        raise ValueError("softmax_cross_entropy needs a neuron that returns a vector, one logit for each class.")
    return ()


def _signs(output: tuple[int, ...]) -> Labels:
    return Labels(lambda y: abs(y) == 1, "labels -1 and +1 (for 0/1 labels, pass 2 * y - 1)")


def _indices(output: tuple[int, ...]) -> Labels:
    return Labels(
        lambda y: (y >= 0) & (y < output[0]) & (y % 1 == 0), f"a class index in the range 0 to {output[0] - 1}"
    )


def _on_the_simplex(dual: Array, y: Array) -> tuple[Array, Array]:
    label = (y[:, None] == jnp.arange(dual.shape[1])[None]).astype(dual.dtype)
    probabilities = jax.vmap(optax.projections.projection_simplex)(dual + label)
    return jnp.log(jnp.maximum(probabilities, jnp.finfo(dual.dtype).eps ** 2)), probabilities - label


KNOWN: tuple[tuple[Any, Known], ...] = (
    (losses.squared, Known(True, True, True, tuple)),
    (losses.huber, Known(True, True, False, tuple)),
    (losses.logistic, Known(True, True, True, tuple, _signs)),
    (losses.softmax_cross_entropy, Known(True, True, True, _one_label, _indices, _on_the_simplex)),
)


def known_of(loss: Any) -> Known:
    return next((known for function, known in KNOWN if unwrap(loss) is function), Known())
