"""Where a particle lives. Pass one as an objective's `domain`, or a pytree of them with `None` for free leaves.

The entropy is relative to the domain's volume. With no free leaf, λ₁ may be 0.
"""

import abc
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr
from jax.tree_util import register_dataclass

from pdajax._checks import concrete

__all__ = ["Box", "Sphere", "Torus"]

Transport = Callable[[Array], Array]  # carries a tangent vector from the start of a move to its end


class _Domain(abc.ABC):
    """Its methods take one leaf of every particle, flattened to a matrix."""

    @abc.abstractmethod
    def _project(self, theta: Array) -> Array:
        """The nearest point of the domain."""

    @abc.abstractmethod
    def _move(self, theta: Array, shift: Array) -> tuple[Array, Transport]:
        """Travel freely by a tangent `shift`. This is reversible and keeps volume, as samplers need."""

    @abc.abstractmethod
    def _uniform(self, normal: Array) -> Array:
        """Uniform draws, from standard normal ones."""

    @abc.abstractmethod
    def _check(self, shape: tuple[int, ...]) -> None:
        """Raise unless it can hold a leaf of this shape."""

    def _fitted(self, shape: tuple[int, ...], dtype: Any) -> Self:
        """With its numbers as rows that broadcast against such a matrix."""
        return type(self)(
            **{k: jnp.broadcast_to(jnp.asarray(v, dtype), shape).reshape(1, -1) for k, v in vars(self).items()}
        )

    def _tangent(self, theta: Array, vector: Array) -> Array:
        return vector


def _check_numbers(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray | None:
    if np.ndim(value) > len(shape) or any(
        a not in (1, b) for a, b in zip(np.shape(value)[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"{name} has shape {np.shape(value)}, which doesn't fit a leaf of shape {shape}.")
    known = concrete(value)
    if known is not None and not np.isfinite(known).all():
        raise ValueError(f"{name} must be finite, got {value}.")
    return known


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Torus(_Domain):
    """Each number wraps around, and lies in `[0, period)`. The default regulariser leaves such numbers out.

    Attributes:
        period: A number, or an array that broadcasts to the leaf.
    """

    period: Any

    def _project(self, theta: Array) -> Array:
        wrapped = theta % self.period
        return jnp.where(wrapped < self.period, wrapped, 0)  # a tiny negative number rounds up to the period

    def _move(self, theta: Array, shift: Array) -> tuple[Array, Transport]:
        return self._project(theta + shift), lambda vector: vector

    def _uniform(self, normal: Array) -> Array:
        return self._project(self.period * ndtr(normal))

    def _check(self, shape: tuple[int, ...]) -> None:
        period = _check_numbers("Torus's period", self.period, shape)
        if period is not None and (period <= 0).any():
            raise ValueError(f"Torus's period must be positive, got {self.period}.")


def _dots(a: Array, b: Array) -> Array:
    return jnp.sum(a * b, axis=1, keepdims=True)


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Sphere(_Domain):
    """Each leaf has unit length."""

    def _project(self, theta: Array) -> Array:
        theta = jnp.where(_dots(theta, theta) == 0, 1, theta)  # the centre is as near to one point as to another
        return theta / jnp.sqrt(_dots(theta, theta))

    def _tangent(self, theta: Array, vector: Array) -> Array:
        return vector - _dots(theta, vector) * theta

    def _move(self, theta: Array, shift: Array) -> tuple[Array, Transport]:
        """Along a great circle. A vector turns with it, in the plane of the circle."""
        angle = jnp.sqrt(_dots(shift, shift) + jnp.finfo(theta.dtype).eps ** 2)
        heading, cos, sin = shift / angle, jnp.cos(angle), jnp.sin(angle)
        turn = (cos - 1) * heading - sin * theta
        return self._project(cos * theta + sin * heading), lambda vector: vector + _dots(vector, heading) * turn

    def _uniform(self, normal: Array) -> Array:
        return self._project(normal)

    def _check(self, shape: tuple[int, ...]) -> None:
        if math.prod(shape) < 2:
            raise ValueError(f"A leaf on a Sphere needs at least 2 numbers, but this one has shape {shape}.")


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Box(_Domain):
    """Each number lies between two walls, which particles bounce off.

    Attributes:
        lower: A finite number, or an array that broadcasts to the leaf.
        upper: The same, above `lower`.
    """

    lower: Any
    upper: Any

    def _project(self, theta: Array) -> Array:
        return jnp.clip(theta, self.lower, self.upper)

    def _move(self, theta: Array, shift: Array) -> tuple[Array, Transport]:
        """Unfolded, the box and its mirror images tile the line. An odd number of bounces ends in an image."""
        width, end = self.upper - self.lower, theta + shift
        bounces = jnp.floor((end - self.lower) / width)
        mirrored, end = bounces % 2 == 1, end - bounces * width
        end = jnp.where(mirrored, self.lower + self.upper - end, end)
        return self._project(end), lambda vector: jnp.where(mirrored, -vector, vector)

    def _uniform(self, normal: Array) -> Array:
        return self._project(self.lower + (self.upper - self.lower) * ndtr(normal))

    def _check(self, shape: tuple[int, ...]) -> None:
        lower, upper = (
            _check_numbers("Box's lower", self.lower, shape),
            _check_numbers("Box's upper", self.upper, shape),
        )
        if lower is not None and upper is not None and (lower >= upper).any():
            raise ValueError(f"Box's lower must be below its upper, got {self.lower} and {self.upper}.")
