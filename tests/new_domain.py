"""A domain that the library doesn't have, written without its `Box`: a number from 0 to `upper`."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from pdajax._base.arrays import namespace, special
from pdajax._geometry.domain import Balls, Domain
from pdajax._geometry.rules import interval


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Segment(Domain):
    upper: Any

    def _project(self, theta):
        return namespace((theta, self)).clip(theta, 0, self.upper)

    def _move(self, theta, shift):
        folded = (theta + shift) % (2 * self.upper)
        is_back = folded > self.upper
        return jnp.where(is_back, 2 * self.upper - folded, folded), lambda vector: jnp.where(is_back, -vector, vector)

    def _uniform(self, normal):
        return self.upper * special(normal).ndtr(normal)

    def _check(self, shape):
        assert shape == ()

    def _walls(self):
        return 0, self.upper

    def _balls(self, theta):
        def log_volume(radius):
            return jnp.log(jnp.minimum(radius, theta[:, 0]) + jnp.minimum(radius, (self.upper - theta)[:, 0]))

        return Balls(theta, lambda gap: gap[..., 0] ** 2, log_volume)

    def _drift(self, theta, score):
        """With `A = θ·(upper − θ)`."""
        return theta * (self.upper - theta) * score + self.upper - 2 * theta

    def _pair(self, a, b):
        flat, at_a, at_b = super()._pair(a, b), a * (self.upper - a), b * (self.upper - b)
        return flat._replace(away=at_a * flat.away, back=at_b * flat.back, trace=-2 * jnp.sum(at_a * at_b))

    def _axes(self, size, radius, count):
        return [interval(0, self.upper.item(), count)]
