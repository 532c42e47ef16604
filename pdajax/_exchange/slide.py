"""The move of a `Tiled` program: L-BFGS on positions and masses together, in the metric of Chizat (2019)."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pdajax._exchange.region import Region, region_of
from pdajax._numerics.quasi_newton import Landscape, minimize
from pdajax._objectives.evaluator import kernel
from pdajax._objectives.objective import Objective

MEMORY = 16
LIGHTEST = 1e-3  # of the mean mass. A lighter particle moves slower than the rest, lest it be flung away.


def _join(by_position: Array, by_root: Array) -> Array:
    return jnp.concatenate([by_position, by_root[:, None]], axis=1)[None]


class Conic(NamedTuple):
    """Positions and masses as one point: each particle's row, and the root of its share of the `total` mass."""

    objective: Objective
    region: Region
    total: Array

    @property
    def _unit(self) -> Array:
        return jnp.maximum(self.total, jnp.finfo(self.total.dtype).tiny ** 0.25)

    def point(self, theta: Array, weights: Array) -> Array:
        return _join(theta, jnp.sqrt(weights / self._unit))

    def split(self, x: Array) -> tuple[Array, Array]:
        squares = x[0, :, -1] ** 2
        weights = self._unit * squares if self.objective.free_mass else squares / squares.sum()
        return self.region.space.project(x[0, :, :-1]), weights

    def _evaluate(self, x: Array) -> tuple[Array, Array]:
        (theta, weights), roots, objective = self.split(x), x[0, :, -1], self.objective
        field = objective.field(theta, weights)
        energy = field.risk + objective.lambda1 * weights @ objective.penalties(theta)
        excess = (
            self._unit * field.value if objective.free_mass else (field.value - weights @ field.value) / (roots @ roots)
        )
        return energy[None], _join(
            weights[:, None] * self.region.space.downhill(theta, field.gradient), 2 * roots * excess
        )

    def landscape(self) -> Landscape:
        """In the conic metric, whose gradient flow is `θ̇ = −∇V` and `ẇ = −w·V`."""
        region = self.region

        def metric(x: Array) -> Array:
            shares = x[0, :, -1] ** 2
            return _join(region.lengths**2 / (shares + LIGHTEST / len(shares))[:, None], jnp.ones_like(shares))

        def confine(x: Array) -> Array:
            return _join(region.confine(x[0, :, :-1]), x[0, :, -1])

        def pressed(x: Array, gradient: Array) -> Array:
            return _join(region.pressed(x[0, :, :-1], gradient[0, :, :-1]), x[0, :, -1] == 0)

        return Landscape(self._evaluate, metric, confine, pressed)


@kernel
def slide(
    objective: Objective, lengths: Array, theta: Array, weights: Array, num_steps: Array
) -> tuple[Array, Array, Array]:
    """The particles, their masses, and the number of gradients taken. The energy never rises."""
    conic = Conic(objective, region_of(objective.space, lengths), weights.sum())
    x, energy, gradients = minimize(conic.landscape(), conic.point(theta, weights), num_steps, memory=MEMORY)
    moved, masses = conic.split(x)
    return (
        jnp.where(jnp.isfinite(energy[0]), moved, theta),
        jnp.where(jnp.isfinite(energy[0]), masses, weights),
        gradients,
    )
