"""Leaves of unit length."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import betainc, betaln
from jax.tree_util import register_dataclass

from pdajax._base.arrays import namespace
from pdajax._geometry.domain import Balls, Domain, Pair, Transport, column_means, log_ball, positive
from pdajax._geometry.rules import Axis, circle, interval


def _dots(a: Array, b: Array) -> Array:
    return (a * b).sum(axis=1, keepdims=True)


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Sphere(Domain):
    """Each leaf has unit length."""

    def _project(self, theta: Array) -> Array:
        xp = namespace(theta)
        theta = xp.where(_dots(theta, theta) == 0, 1, theta)  # the centre is as near to one point as to another
        return theta / xp.sqrt(_dots(theta, theta))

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

    def _dimension(self, size: int) -> int:
        return size - 1

    def _outflow(self, theta: Array, gradient: Array) -> tuple[Array, Array]:
        """One flow: the tangent part of minus the particles' centre."""
        centre = column_means(theta) / namespace(theta).linalg.norm(column_means(theta))
        return theta @ centre.T, -gradient @ centre.T / (theta.shape[1] - 1)

    def _balls(self, theta: Array) -> Balls:
        """Caps. Between uniform points in `p` numbers, `x = (chord/2)²` is Beta(a, a), with `a = (p − 1)/2`."""
        size, spread = theta.shape[1], positive(jnp.sqrt(theta.var(axis=0).mean()))
        a, log_area = (size - 1) / 2, math.log(size) + log_ball(size)

        def log_volume(radius: Array) -> Array:
            x = jnp.minimum((radius * spread / 2) ** 2, 1)
            first_term = a * jnp.log(x * (1 - x)) - math.log(a) - betaln(a, a)  # of its series: this can't underflow
            return log_area + jnp.maximum(jnp.log(betainc(a, a, x)), first_term)

        return Balls(theta, lambda gap: jnp.sum((gap / spread) ** 2, axis=-1), log_volume)

    def _drift(self, theta: Array, score: Array) -> Array:
        """With `A = I − θθᵀ`."""
        return score - (theta.shape[1] - 1) * theta

    def _pair(self, a: Array, b: Array) -> Pair:
        cos = jnp.sum(a * b)
        return Pair(jnp.sum((a - b) ** 2), 2 * (cos * a - b), 2 * (cos * b - a), -2 * (a.size - 2 + cos**2))

    def _axes(self, size: int, radius: float, count: int) -> list[Axis]:
        """Polar angles, and then an azimuth."""
        polar = interval(0, math.pi, count)
        widths = [np.sin(polar.nodes) ** power for power in range(size - 2, 0, -1)]
        return [*(polar._replace(weights=polar.weights * w) for w in widths), circle(2 * math.pi, count)]

    def _placed(self, coordinates: list[np.ndarray]) -> list[np.ndarray]:
        """The first angle is measured from the last number's pole."""
        first, *rest = coordinates
        if not rest:
            return [np.cos(first), np.sin(first)]
        return [*(np.sin(first) * column for column in self._placed(rest)), np.cos(first)]

    def _cover(self, size: int) -> tuple[Any, Any]:
        """The faces of the cube round it."""
        faces = np.r_[np.eye(size), -np.eye(size)]
        return np.where(faces, faces, -1), np.where(faces, faces, 1)

    def _charted(self, coordinates: Array) -> tuple[Array, Array]:
        square = jnp.sum(coordinates**2)
        return coordinates * square**-0.5, -coordinates.size / 2 * jnp.log(square)
