"""Numbers between walls. Each formula measures from the nearer wall, so a far one costs no digits."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import register_dataclass

from pdajax._base.arrays import namespace, special
from pdajax._base.checks import require
from pdajax._geometry.domain import Balls, Domain, Pair, Transport, check_numbers, column_means, positive
from pdajax._geometry.rules import Axis, interval

DRAGGED = 4  # standard deviations. Points that fill the box evenly are then all stretched alike


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Box(Domain):
    """Each number lies between two walls, which particles bounce off.

    Attributes:
        lower: A finite number, or an array that broadcasts to the leaf.
        upper: The same, above `lower`.
    """

    lower: Any
    upper: Any

    def _project(self, theta: Array) -> Array:
        return namespace((theta, self)).clip(theta, self.lower, self.upper)

    def _move(self, theta: Array, shift: Array) -> tuple[Array, Transport]:
        """Past a wall, two more bounces lead back to where the particle was."""
        width, end = self.upper - self.lower, theta + shift
        wall = self._project(end)
        past = jnp.abs(end - wall) % (2 * width)
        is_back = (end != wall) & (past <= width)
        inward = jnp.sign(wall - end) * jnp.where(is_back, past, 2 * width - past)
        return self._project(jnp.where(end == wall, end, wall + inward)), lambda v: jnp.where(is_back, -v, v)

    def _uniform(self, normal: Array) -> Array:
        return self._project(self.lower + (self.upper - self.lower) * special(normal).ndtr(normal))

    def _check(self, shape: tuple[int, ...]) -> None:
        check_numbers("Box's lower", self.lower, shape)
        check_numbers("Box's upper", self.upper, shape)
        message = "Box's lower must be below its upper, got {} and {}."
        require(lambda a, b: a < b, self.lower, self.upper, message=lambda *_: message.format(self.lower, self.upper))

    def _walls(self) -> tuple[Any, Any]:
        return self.lower, self.upper

    def _following(self, theta: Array) -> tuple[Array, Array]:
        """A wall drags only the points within a few spreads of it. To move the rest would only add noise."""
        lower, upper = lax.stop_gradient((self.lower, self.upper))
        width, moved, stretch = upper - lower, theta, jnp.zeros_like(theta)
        reach = jnp.clip(DRAGGED * theta.std(axis=0, keepdims=True), jnp.finfo(theta.dtype).eps * width, width)
        for wall, change, outward in (lower, self.lower - lower, -1), (upper, self.upper - upper, 1):
            share = jnp.maximum(1 - outward * (wall - theta) / reach, 0)
            moved, stretch = moved + share * change, stretch + (share > 0) * outward * change / reach
        return moved, stretch.sum(axis=1)

    def _extent(self, size: int) -> Array:
        return (self.upper - self.lower) / 4

    def _outflow(self, theta: Array, gradient: Array) -> tuple[Array, Array]:
        """A stretch of the line that the logit maps the box onto."""
        centre, margin = column_means(theta), jnp.finfo(theta.dtype).eps
        below, above, width = theta - self.lower, self.upper - theta, self.upper - self.lower
        rise, fall = (theta - centre) / positive(centre - self.lower), (centre - theta) / positive(self.upper - centre)
        xp = namespace(rise)
        logit = xp.log1p(xp.maximum(rise, margin - 1)) - xp.log1p(xp.maximum(fall, margin - 1))
        outward = logit - column_means(logit)
        return 1 + (above - below) / width * outward, below * (above / width) * outward * gradient

    def _balls(self, theta: Array) -> Balls:
        """An interval for each number, cut off at the walls."""
        spread = positive(theta.std(axis=0, keepdims=True))

        def log_volume(radius: Array) -> Array:
            reach = radius[:, None] * spread
            return jnp.log(jnp.minimum(reach, self.upper - theta) + jnp.minimum(reach, theta - self.lower)).sum(axis=1)

        return Balls((theta - column_means(theta)) / spread, lambda gap: jnp.max(gap**2, axis=-1), log_volume)

    def _parabola(self, theta: Array) -> Array:
        """`A`, which is 0 at either wall."""
        return 4 * (theta - self.lower) * (self.upper - theta) / (self.upper - self.lower) ** 2

    def _drift(self, theta: Array, score: Array) -> Array:
        slope = 4 * (self.lower + self.upper - 2 * theta) / (self.upper - self.lower) ** 2
        return self._parabola(theta) * score + slope

    def _pair(self, a: Array, b: Array) -> Pair:
        at_a, at_b = self._parabola(a), self._parabola(b)
        return Pair(jnp.sum((a - b) ** 2), 2 * at_a * (a - b), 2 * at_b * (b - a), -2 * jnp.sum(at_a * at_b))

    def _axes(self, size: int, radius: float, count: int) -> list[Axis]:
        return [interval(a, b, count) for a, b in zip(np.ravel(self.lower), np.ravel(self.upper), strict=True)]

    def _cover(self, size: int) -> tuple[Any, Any]:
        return self.lower, self.upper
