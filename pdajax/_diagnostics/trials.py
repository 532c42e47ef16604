"""Three short descents from a run's particles. What each gains, the run has yet to gain.

They follow one another in one loop, so the objective's gradient is compiled once:

1. *Stretch.* Shift each free column, and stretch it about its mean. A stretch by `s` adds exactly
   `log s` to the entropy, so this descends the whole objective, and finds particles that are too cold or too hot.
2. *Quench.* Let each particle roll down the energy alone. Some of that fall is heat, which the caller takes off.
3. *Reweight.* Pass mass from high particles to low ones. The quench has left each near the floor of its well, so
   this compares wells.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdajax._diagnostics.descent import Descent, Point, inner
from pdajax._objectives.objective import Objective
from pdajax._trees import select

STRETCH, QUENCH, REWEIGHT = range(3)
GRADIENTS = 6, 20, 6  # for each descent
ROUNDINGS = 2  # units in the last place that a computed energy may be off by
# Reweighting costs λ₂·KL(new‖old) in entropy where the wells are equally dense. At equilibrium lower wells are denser,
# so it costs more there. Charging double cuts the false gain between two like wells to λ₂/9, and keeps most true ones.
ENTROPY_PRICE = 2


class Outcome(NamedTuple):
    """Of each descent, on axis 0.

    Attributes:
        fall: What it gained.
        work: The gain that the gradient at its start promised for the same move.
        theta: The particles at its start.
        gradient: The gradient of its objective there.
        outputs: The predictions there, or `None`.
    """

    fall: Array
    work: Array
    theta: Array
    gradient: Array
    outputs: Any


class Cloud:
    """The particles as a point to descend from: their positions, and a last column for the log of a factor on the mass.

    Positions on a torus aren't wrapped, so that differences between points are the steps taken.
    """

    def __init__(self, objective: Objective, theta: Array, weights: Array | None) -> None:
        self.objective, self.space = objective, objective.space
        self.masses = jnp.full_like(theta[:, 0], 1 / len(theta)) if weights is None else weights
        self.shares = self.masses / self.masses.sum()
        self.movable = weights is not None or objective.has_first_variation
        self.origin = _joined(theta, jnp.zeros_like(self.masses))
        offsets = jnp.where(self.space.free[None], theta - self._mean(theta), 0)
        spread = jnp.sqrt(self._mean(offsets**2))
        self.stretchable = spread > jnp.finfo(theta.dtype).eps * jnp.abs(self._mean(theta))
        self.standard = jnp.where(self.stretchable, offsets / spread, 0)  # of mean 0 and variance 1
        self.spread = jnp.where(self.stretchable, spread, 1)

    def _mean(self, values: Array) -> Array:
        return jnp.sum(self.shares[:, None] * values, axis=0, keepdims=True)

    def inside(self, position: Array) -> Array:
        theta = position[:, :-1]
        return _joined(jnp.where(self.space.periodic[None], theta, self.space.project(theta)), position[:, -1])

    def sizes(self, position: Array) -> Array:
        """What counts as a long step in each column. A column of zeros has no size of its own, and takes 1."""
        size = jnp.sqrt(self._mean(position[:, :-1] ** 2))[0]
        return jnp.append(jnp.where(size > 0, size, 1), 1)

    def allowed(self, stage: Array, vector: Array) -> Array:
        """The nearest move that this descent may make."""
        move = vector[:, :-1]
        shift = jnp.where(self.space.free[None], self._mean(move), 0)
        affine = shift + self.standard * self._mean(self.standard * move)
        move = jnp.where(stage == STRETCH, affine, jnp.where(stage == QUENCH, move, 0))
        return _joined(move, jnp.where(stage == REWEIGHT, vector[:, -1], 0))

    def evaluate(self, stage: Array, position: Array, guide: Objective, judge: Objective) -> Point:
        """The descent's objective on the examples of `guide`. Its `extra` is the value and outputs on `judge`'s."""
        objective, theta, log_factors = self.objective, self.space.project(position[:, :-1]), position[:, -1]
        if not objective.free_mass:
            log_factors = log_factors - jax.nn.logsumexp(log_factors, b=self.shares)
        factors = jnp.exp(log_factors)
        weights = self.masses * factors
        field = guide.field(theta, weights if self.movable else None)

        stretch = self._mean(self.standard * (position - self.origin)[:, :-1]) / self.spread
        heat, price = jnp.where(stage == STRETCH, objective.lambda2, 0), ENTROPY_PRICE * objective.lambda2
        stretch = jnp.where(stage == STRETCH, stretch, 0)
        costs = objective.lambda1 * objective.penalties(theta) + price * log_factors
        rest = jnp.sum(weights * costs) - heat * jnp.log1p(stretch).sum()

        by_theta = factors[:, None] * field.gradient - heat * self.standard / (self.spread * (1 + stretch))
        against_wall = ~self.space.free[None] & ~self.space.periodic[None]
        against_wall &= self.space.project(theta - jnp.sign(by_theta)) == theta
        heights = field.value + price * log_factors
        by_mass = factors * (heights if objective.free_mass else heights - jnp.sum(weights * heights))
        gradient = _joined(jnp.where(against_wall, 0, by_theta), jnp.where(stage == REWEIGHT, by_mass, 0))

        risk, outputs = (field.risk, field.outputs) if judge is guide else judge.measure(theta, weights)
        magnitude = jnp.abs(field.risk) + jnp.sum(weights * jnp.abs(costs))
        rounding = ROUNDINGS * jnp.finfo(theta.dtype).eps * magnitude
        return Point(position, field.risk + rest, gradient, rounding, (risk + rest, outputs))


def _joined(theta: Array, last: Array) -> Array:
    return jnp.concatenate([theta, last[:, None]], axis=1)


def try_moves(guide: Objective, judge: Objective, theta: Array, weights: Array | None) -> Outcome:
    """Moves are chosen on `guide`. Where that is a sample they overfit it, so their gain is read on `judge`."""
    cloud = Cloud(guide, theta, weights)
    form = jax.eval_shape(lambda: cloud.evaluate(jnp.int32(STRETCH), cloud.origin, guide, judge))
    blank = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), form)

    def descend(position: Array, stage: Array) -> tuple[Array, Outcome]:
        def step(index: Array, carry: tuple[Descent, Point, Point]) -> tuple[Descent, Point, Point]:
            descent, first, best = carry
            at = descent.at.position
            move = descent.propose(cloud.masses, cloud.sizes(at), lambda vector: cloud.allowed(stage, vector))
            trial = cloud.evaluate(stage, cloud.inside(at + move), guide, judge)
            descent = select(index == 0, Descent.start(trial), descent.learn(cloud.masses, trial))
            better = (index == 0) | (trial.extra[0] < best.extra[0])
            return descent, select(index == 0, trial, first), select(better, trial, best)

        start = blank._replace(position=position)  # with no gradient, so the first step stays there
        descent, first, best = lax.fori_loop(0, jnp.array(GRADIENTS)[stage], step, (Descent.start(start), start, start))
        if judge is guide:
            best, fall = descent.at, descent.fall
        else:
            fall = jnp.maximum(first.extra[0] - best.extra[0] - first.rounding, 0)
        work = inner(cloud.masses, first.gradient, first.position - best.position)
        fall = jnp.where(jnp.isfinite(first.value + jnp.sum(first.gradient**2)), fall, jnp.inf)
        return best.position, Outcome(fall, work, first.position[:, :-1], first.gradient[:, :-1], first.extra[1])

    return lax.scan(descend, cloud.origin, jnp.arange(3 if cloud.movable else 2))[1]
