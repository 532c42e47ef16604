"""Numbers that wrap around."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import register_dataclass

from pdajax._base.arrays import namespace, special
from pdajax._base.checks import require
from pdajax._geometry.domain import Balls, Domain, Pair, Transport, check_numbers, column_means, positive, unchanged
from pdajax._geometry.rules import Axis, circle


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Torus(Domain):
    """Each number wraps around, and lies in `[0, period)`. The default regulariser leaves such numbers out.

    Attributes:
        period: A number, or an array that broadcasts to the leaf.
    """

    period: Any

    _penalised: ClassVar[bool] = False

    def _project(self, theta: Array) -> Array:
        wrapped = theta % self.period
        return namespace(wrapped).where(
            wrapped < self.period, wrapped, 0
        )  # a tiny negative number rounds up to the period

    def _move(self, theta: Array, shift: Array) -> tuple[Array, Transport]:
        return self._project(theta + shift), unchanged

    def _uniform(self, normal: Array) -> Array:
        return self._project(self.period * special(normal).ndtr(normal))

    def _check(self, shape: tuple[int, ...]) -> None:
        check_numbers("Torus's period", self.period, shape)
        require(lambda p: p > 0, self.period, message=lambda *_: f"Torus's period must be positive, got {self.period}.")

    def _inside(self, theta: Array) -> Array:
        return theta

    def _following(self, theta: Array) -> tuple[Array, Array]:
        return theta * (self.period / lax.stop_gradient(self.period)), jnp.zeros_like(theta[:, 0])

    def _period(self) -> Array:
        return self.period

    def _radius(self) -> Array:
        return self.period / (2 * math.pi)

    def _centre(self, theta: Array) -> Array:
        angle = theta / self._radius()
        xp = namespace(angle)
        return self._radius() * xp.arctan2(column_means(xp.sin(angle)), column_means(xp.cos(angle)))

    def _gathered(self, theta: Array) -> Array:
        return theta - self.period * ((theta - self._centre(theta)) / self.period).round()

    def _extent(self, size: int) -> Array:
        return self.period / 4

    def _outflow(self, theta: Array, gradient: Array) -> tuple[Array, Array]:
        angle = (theta - self._centre(theta)) / self._radius()
        xp = namespace(angle)
        return xp.cos(angle), self._radius() * xp.sin(angle) * gradient

    def _balls(self, theta: Array) -> Balls:
        """An arc for each number."""
        spread = positive(self._gathered(theta).std(axis=0, keepdims=True))

        def squared_distance(gap: Array) -> Array:
            rows = gap.reshape(-1, theta.shape[1])
            shortest = rows - self.period * jnp.round(rows / self.period)
            return jnp.max((shortest / spread) ** 2, axis=1).reshape(gap.shape[:-1])

        def log_volume(radius: Array) -> Array:
            return jnp.log(jnp.minimum(2 * radius[:, None] * spread, self.period)).sum(axis=1)

        return Balls(theta, squared_distance, log_volume)

    def _drift(self, theta: Array, score: Array) -> Array:
        return score

    def _pair(self, a: Array, b: Array) -> Pair:
        """Between points of circles."""
        angle, diameter = (a - b) / self._radius(), 2 * self._radius()
        away = diameter * jnp.sin(angle)
        return Pair(jnp.sum((diameter * jnp.sin(angle / 2)) ** 2), away, -away, -2 * jnp.cos(angle).sum())

    def _axes(self, size: int, radius: float, count: int) -> list[Axis]:
        return [circle(period, count) for period in np.ravel(self.period)]

    def _cover(self, size: int) -> tuple[Any, Any]:
        return np.zeros((1, size)), self.period
