"""Shares of a whole. A descent sees a cone with a wall at each 0, on whose rays every function is constant."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import register_dataclass

from pdajax._base.arrays import namespace, special
from pdajax._geometry.box import Box
from pdajax._geometry.domain import Balls, Domain, Pair, Transport, column_means, positive
from pdajax._geometry.rules import Axis, interval

MOST_BOUNCES = 12  # in one move. A particle that would need more stays where it is, and turns round


def _sums(values: Array) -> Array:
    return values.sum(axis=1, keepdims=True)


def _level(vector: Array) -> Array:
    return vector - vector.mean(axis=1, keepdims=True)


def _reflected(vector: Array, face: Array) -> Array:
    """In the face where the number marked by a 1 is 0. With no mark, as it was."""
    normal = _level(face)
    return vector - 2 * _sums(vector * normal) * normal / (1 - 1 / face.shape[1])


def _replicated(theta: Array, vector: Array) -> Array:
    """`A·vector`, for `A = diag θ − θθᵀ`, which keeps the sum and stops at each face."""
    return theta * (vector - _sums(theta * vector))


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Simplex(Domain):
    """Each leaf's numbers are non-negative and sum to 1. Volume is measured on all but the last, as Dirichlet's is."""

    def _project(self, theta: Array) -> Array:
        xp = namespace(theta)
        theta = xp.where(theta >= 0, theta, 0)
        theta = xp.where(_sums(theta) == 0, 1, theta)
        return theta / _sums(theta)

    def _tangent(self, theta: Array, vector: Array) -> Array:
        return _level(vector)

    def _downhill(self, theta: Array, gradient: Array) -> Array:
        return gradient - _sums(theta * gradient)

    def _move(self, theta: Array, shift: Array) -> tuple[Array, Transport]:
        """As a billiard ball does."""

        def to_next_face(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
            at, rest = carry
            is_hit = at + rest < 0
            shares = jnp.where(is_hit, at / jnp.where(is_hit, -rest, 1), 1)
            share = shares.min(axis=1, keepdims=True)
            face = (is_hit & (jnp.arange(at.shape[1])[None] == shares.argmin(axis=1, keepdims=True))).astype(at.dtype)
            return (jnp.maximum(at + share * rest, 0), _reflected((1 - share) * rest, face)), face

        (end, _), faces = lax.scan(to_next_face, (theta, shift), length=MOST_BOUNCES + 1)
        is_refused = _sums(faces[-1]) > 0

        def transport(vector: Array) -> Array:
            carried = lax.scan(lambda v, face: (_reflected(v, face), None), vector, faces)[0]
            return jnp.where(is_refused, -vector, carried)

        return jnp.where(is_refused, theta, end / _sums(end)), transport

    def _uniform(self, normal: Array) -> Array:
        return self._project(-special(normal).log_ndtr(normal))

    def _check(self, shape: tuple[int, ...]) -> None:
        if math.prod(shape) < 2:
            raise ValueError(f"A leaf on a Simplex needs at least 2 numbers, but this one has shape {shape}.")

    def _dimension(self, size: int) -> int:
        return size - 1

    def _walls(self) -> tuple[Any, Any]:
        return 0, np.inf

    def _extent(self, size: int) -> float:
        return 1 / (size + 2)

    def _longest_move(self, size: int) -> float:
        """A move of `d` in each number meets about `0.4·d·size²` faces."""
        return min(self._extent(size), MOST_BOUNCES / 2 / size**2)

    def _outflow(self, theta: Array, gradient: Array) -> tuple[Array, Array]:
        """A stretch of each share's logit, for which the others make room in proportion."""
        xp, margin = namespace(theta), jnp.finfo(theta.dtype).eps
        logit = xp.log(positive(theta)) - xp.log(xp.maximum(1 - theta, margin))
        outward = logit - column_means(logit)
        return 1 + (1 - theta.shape[1] * theta) * outward, outward * _replicated(theta, gradient)

    def _balls(self, theta: Array) -> Balls:
        """Those of a cube. Each share of what the ones before it left is mapped so that volume is kept."""
        size, left = theta.shape[1], lax.cumsum(theta, axis=1, reverse=True)
        cube = (left[:, 1:] / positive(left[:, :-1])) ** np.arange(size - 1, 0, -1)[None]
        balls = Box(lower=0, upper=1)._balls(cube)
        return balls._replace(log_volume=lambda radius: balls.log_volume(radius) - math.lgamma(size))

    def _drift(self, theta: Array, score: Array) -> Array:
        return _replicated(theta, score) + 1 - theta.shape[1] * theta

    def _pair(self, a: Array, b: Array) -> Pair:
        trace = jnp.sum(a * b * (1 - a - b)) + jnp.sum(a * b) ** 2
        return Pair(jnp.sum((a - b) ** 2), 2 * _replicated(a, a - b), 2 * _replicated(b, b - a), -2 * trace)

    def _axes(self, size: int, radius: float, count: int) -> list[Axis]:
        """Each number's share of what the ones before it left."""
        share = interval(0, 1, count)
        return [share._replace(weights=share.weights * (1 - share.nodes) ** k) for k in range(size - 2, -1, -1)]

    def _placed(self, coordinates: list[np.ndarray]) -> list[np.ndarray]:
        first, *rest = coordinates
        return [first, *((1 - first) * column for column in (self._placed(rest) if rest else [1]))]

    def _cover(self, size: int) -> tuple[Any, Any]:
        """The faces of the unit cube that it looks at."""
        return np.eye(size), np.ones((size, size))

    def _charted(self, coordinates: Array) -> tuple[Array, Array]:
        return coordinates / coordinates.sum(), -coordinates.size * jnp.log(coordinates.sum())
