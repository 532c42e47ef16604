"""The particles as one point to descend from, and the three objectives that it descends.

1. *Stretch.* Shift each free column, and stretch it about its mean. A stretch by `s` adds exactly `log s` to the
   entropy, so this descends the whole objective, and finds particles that are too cold or too hot.
2. *Quench.* Let each particle roll down the energy alone. Some of that fall is heat, which must be taken off.
3. *Reweight.* Pass mass from high particles to low ones. The quench has left each near the floor of its well, so
   this compares wells.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from pdajax._diagnostics.reach import integrals
from pdajax._geometry.space import is_held
from pdajax._numerics.quasi_newton import Place
from pdajax._objectives.objective import Objective

STRETCH, QUENCH, REWEIGHT = range(3)
ROUNDINGS = 2  # units in the last place that a computed energy may be off by
STRIDE = 4  # times the way travelled so far, is a long step, however close together the particles are
LONG_LOG = 5  # a long step in the log of a mass: it all but empties a well
# Reweighting costs λ₂·KL(new‖old) in entropy where the wells are equally dense. At equilibrium lower wells are denser,
# so it costs more there. Charging double cuts the false gain between two like wells to λ₂/9, and keeps most true ones.
ENTROPY_PRICE = 2


def joined(theta: Array, last: Array) -> Array:
    return jnp.concatenate([theta, last], axis=1)


class Seen(NamedTuple):
    """What is known of a position, beside its `Place`."""

    sizes: Array  # what counts as a long step from it, in each column
    judged: Array  # the judge's value


class Cloud:
    """A position holds the particles, and in a last column the log of a factor on each one's mass.

    Positions on a torus aren't wrapped, so that differences between them are the steps taken.

    Attributes:
        guide: The objective that chooses the moves.
        judge: The one that their gain is read on. It differs where the guide is a sample, which the moves overfit.
    """

    def __init__(self, guide: Objective, judge: Objective, theta: Array, weights: Array | None) -> None:
        self.guide, self.judge, self.space = guide, judge, guide.space
        self.masses = 1 / len(theta) + 0 * theta[:, 0] if weights is None else weights  # sharded as `theta` is
        # A free mass may be 0 in all.
        self.shares = self.masses if weights is None else jnp.nan_to_num(weights / weights.sum())
        self.origin = joined(theta, jnp.zeros_like(theta[:, :1]))
        # A constant in the regulariser is taken off before masses multiply it: their sum is 1 only to within rounding.
        self.floor = guide.lambda1 * (0 if guide.free_mass else guide.penalties(theta).min())
        [centre], eps = self._means(theta), jnp.finfo(theta.dtype).eps
        spread = jnp.sqrt(self._means((theta - centre) ** 2)[0])
        stretchable = self.space.free[None] & (spread > eps * jnp.abs(centre))
        self.centre, self.spread = centre, jnp.where(stretchable, spread, 1)
        self.standard = jnp.where(stretchable, (theta - centre) / self.spread, 0)  # of mean 0 and variance 1
        # A step must also be long beside the rounding of θ. A column of zeros has no size at all.
        size = jnp.maximum(spread, eps**0.5 * jnp.abs(centre))
        self.size = jnp.where(size > 0, size, 1)

    def _means(self, *matrices: Array) -> list[Array]:
        return [mean[None] for mean in integrals(self.shares, *matrices)]

    def inside(self, position: Array) -> Array:
        if self.space.free.all():
            return position
        return joined(self.space.inside(position[:, :-1]), position[:, -1:])

    def _unblocked(self, theta: Array, gradient: Array) -> Array:
        """Without the parts that only press a particle against a wall."""
        if not self.space.walled.any():
            return gradient
        gradient = self.space.downhill(theta, gradient)
        return jnp.where(is_held(theta, gradient, *self.space.walls()), 0, gradient)

    def evaluate(self, stage: Array, position: Array) -> tuple[Place, Seen, Any]:
        """This stage's objective, with its gradient among the moves it allows; and the judge's outputs."""
        guide, theta, log_factors = self.guide, self.space.project(position[:, :-1]), position[:, -1:]
        heat, price = jnp.where(stage == STRETCH, guide.lambda2, 0), ENTROPY_PRICE * guide.lambda2
        moved = (position - self.origin)[:, :-1]
        total, widening, travelled = self._means(jnp.exp(log_factors), self.standard * moved, moved**2)
        stretch = jnp.where(stage == STRETCH, widening / self.spread, 0)
        log_factors = log_factors if guide.free_mass else log_factors - jnp.log(total)
        factors = jnp.exp(log_factors)
        weights = self.masses * factors[:, 0] if guide.offers.first_variation else None

        field = guide.field(theta, weights)
        forces = self._unblocked(theta, factors * field.gradient)
        heights = field.value[:, None] - self.floor + price * log_factors
        costs = factors * (guide.lambda1 * guide.penalties(theta)[:, None] - self.floor + price * log_factors)
        by_shift, by_stretch, level, cost = self._means(forces, self.standard * forces, factors * heights, costs)
        rest = self.masses.sum() * cost[0, 0] - heat * jnp.log1p(stretch).sum()

        affine = self.space.free[None] * by_shift + self.standard * (by_stretch - heat / (self.spread * (1 + stretch)))
        by_theta = jnp.where(stage == STRETCH, affine, jnp.where(stage == QUENCH, forces, 0))
        by_mass = jnp.where(stage == REWEIGHT, factors * (heights if guide.free_mass else heights - level), 0)
        rounding = ROUNDINGS * jnp.finfo(theta.dtype).eps * (jnp.abs(field.risk) + jnp.abs(rest) + jnp.abs(self.floor))
        sizes = jnp.append(jnp.maximum(self.size, STRIDE * jnp.sqrt(travelled)), LONG_LOG)
        risk, outputs = (field.risk, field.outputs) if self.judge is guide else self.judge.measure(theta, weights)
        return (
            Place(position, field.risk + rest, joined(by_theta, by_mass), rounding),
            Seen(sizes, risk + rest),
            outputs,
        )
