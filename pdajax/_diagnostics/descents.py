"""Three short descents from a run's particles, one after another. What they gain, the run has yet to gain.

1. *Stretch.* Shift each free column, and stretch it about its mean. A stretch by `s` adds exactly `log s` to the
   entropy, so this descends the whole objective, and finds particles that are too cold or too hot.
2. *Quench.* Let each particle roll down the energy alone. Some of that fall is heat, which must be taken off.
3. *Reweight.* Pass mass from high particles to low ones. The quench has left each near the floor of its well, so
   this compares wells.

Their moves are quasi-Newton steps, which need no step size and no scaling of the columns. Rows count by their masses,
in every inner product. The three share one loop, so that a traced status holds the objective's gradient only once.
"""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pdajax._base.arrays import Array, branch, either, namespace, scan, when
from pdajax._base.trees import quotient
from pdajax._diagnostics.heat import probe_move, reading
from pdajax._diagnostics.sample import Subsample
from pdajax._geometry.space import is_pressed
from pdajax._numerics.quasi_newton import Descent, Place

STRETCH, QUENCH, REWEIGHT = range(3)
GRADIENTS = {STRETCH: 5, QUENCH: 24, REWEIGHT: 9}
QUENCH_START, REWEIGHT_START, END = np.cumsum(list(GRADIENTS.values())).tolist()
PROBE_AT = QUENCH_START + 1  # this gradient goes on a random move, which reads the curvature and is then undone
KICK_AT = QUENCH_START + 4  # if nothing is gained by then, a random move is kept: the top of a hill is flat too

PATIENCE = 3  # moves in a row that gain on a sample and lose on the judge. The descent then overfits, and ends
MEMORY = 5  # steps remembered
FIRST_REACH = 0.02  # of a column's size: the first step, which measures the curvature
LONGEST_REACH = 2.0  # of the columns' size: the longest step, however little curvature there seems to be
STRIDE = 4  # times the way travelled so far, is a long step, however close together the particles are
LONG_LOG = 5  # a long step in the log of a mass: it all but empties a well
ROUNDINGS = 2  # units in the last place that a computed energy may be off by
# Reweighting costs λ₂·KL(new‖old) in entropy where the wells are equally dense. At equilibrium lower wells are denser,
# so it costs more there. Charging double cuts the false gain between two like wells to λ₂/9, and keeps most true ones.
ENTROPY_PRICE = 2


def _joined(theta: Array, last: Array) -> Array:
    return namespace((theta, last)).concatenate([theta, last], axis=1)


def _integrals(masses: Array, *matrices: Array) -> list[Array]:
    """`masses @ matrix`, for each. Traced, every sum is a kernel to compile, while a product of matrices is none."""
    if isinstance(matrices[0], np.ndarray):
        return [masses @ matrix for matrix in matrices]
    sums = jnp.stack([masses, jnp.zeros_like(masses)]) @ jnp.concatenate(matrices, axis=1)
    return list(lax.split(sums[0], [matrix.shape[1] for matrix in matrices]))


class Seen(NamedTuple):
    """What is known of a position, beside its `Place`."""

    sizes: Array  # what counts as a long step from it, in each column
    judged: Array  # the judge's value


class Cloud:
    """The particles as one point. A position holds them, and in a last column the log of a factor on each one's mass.

    Positions on a torus aren't wrapped, so that differences between them are the steps taken.

    Attributes:
        guide: The objective that chooses the moves.
        judge: The one that their gain is read on. It differs where the guide is a sample, which the moves overfit.
    """

    def __init__(self, guide: Subsample, judge: Subsample, theta: Array, weights: Array | None) -> None:
        self.guide, self.judge, self.space, self.xp = guide, judge, guide.space, (xp := guide.xp)
        self.masses = 1 / len(theta) + 0 * theta[:, 0] if weights is None else weights  # sharded as `theta` is
        # A free mass may be 0 in all.
        self.shares = self.masses if weights is None else xp.nan_to_num(weights / weights.sum())
        self.origin = _joined(theta, xp.zeros_like(theta[:, :1]))
        # A constant in the regulariser is taken off before masses multiply it: their sum is 1 only to within rounding.
        penalties = guide.field(theta, self.masses if guide.offers.first_variation else None)[1]
        self.floor = guide.lambda1 * (0 if guide.free_mass else penalties.min())
        [centre], eps = self._means(theta), np.finfo(theta.dtype).eps
        spread = xp.sqrt(self._means((theta - centre) ** 2)[0])
        stretchable = self.space.free[None] & (spread > eps * xp.abs(centre))
        self.centre, self.spread = centre, xp.where(stretchable, spread, 1)
        self.standard = xp.where(stretchable, (theta - centre) / self.spread, 0)  # of mean 0 and variance 1
        # A step must also be long beside the rounding of θ. A column of zeros has no size at all.
        size = xp.maximum(spread, eps**0.5 * xp.abs(centre))
        self.size = xp.where(size > 0, size, 1)

    def _means(self, *matrices: Array) -> list[Array]:
        return [mean[None] for mean in _integrals(self.shares, *matrices)]

    def inner(self, a: Array, b: Array) -> Array:
        return _integrals(self.masses, a * b)[0].sum()

    def inside(self, position: Array) -> Array:
        if self.space.free.all():
            return position
        return _joined(self.space.inside(position[:, :-1]), position[:, -1:])

    def _unblocked(self, theta: Array, gradient: Array) -> Array:
        """Without the parts that only press a particle against a wall."""
        if not self.space.walled.any():
            return gradient
        gradient = self.space.downhill(theta, gradient)
        return self.xp.where(is_pressed(theta, gradient, *self.space.walls()), 0, gradient)

    def evaluate(self, stage: Array, position: Array) -> tuple[Place, Seen, Any]:
        """This stage's objective, with its gradient among the moves it allows; and the judge's outputs."""
        xp, guide, theta, log_factors = self.xp, self.guide, self.space.project(position[:, :-1]), position[:, -1:]
        heat, price = xp.where(stage == STRETCH, guide.lambda2, 0), ENTROPY_PRICE * guide.lambda2
        moved = (position - self.origin)[:, :-1]
        total, widening, travelled = self._means(xp.exp(log_factors), self.standard * moved, moved**2)
        stretch = xp.where(stage == STRETCH, widening / self.spread, 0)
        log_factors = log_factors if guide.free_mass else log_factors - xp.log(total)
        factors = xp.exp(log_factors)
        weights = self.masses * factors[:, 0] if guide.offers.first_variation else None

        field, penalties = guide.field(theta, weights)
        forces = self._unblocked(theta, factors * field.gradient)
        heights = field.value[:, None] - self.floor + price * log_factors
        costs = factors * (guide.lambda1 * penalties[:, None] - self.floor + price * log_factors)
        by_shift, by_stretch, level, cost = self._means(forces, self.standard * forces, factors * heights, costs)
        rest = self.masses.sum() * cost[0, 0] - heat * xp.log1p(stretch).sum()

        affine = self.space.free[None] * by_shift + self.standard * (by_stretch - heat / (self.spread * (1 + stretch)))
        by_theta = xp.where(stage == STRETCH, affine, xp.where(stage == QUENCH, forces, 0))
        by_mass = xp.where(stage == REWEIGHT, factors * (heights if guide.free_mass else heights - level), 0)
        rounding = ROUNDINGS * np.finfo(theta.dtype).eps * (abs(field.risk) + abs(rest) + abs(self.floor))
        sizes = xp.append(xp.maximum(self.size, STRIDE * xp.sqrt(travelled)), theta.dtype.type(LONG_LOG))
        risk, outputs = (field.risk, field.outputs) if self.judge is guide else self.judge.measure(theta, weights)
        place = Place(position, field.risk + rest, _joined(by_theta, by_mass), rounding)
        return place, Seen(sizes, risk + rest), outputs


def _rates(cloud: Cloud, descent: Descent, sizes: Array) -> Array:
    """An inverse curvature for each column: the `D` that minimises `Σ ‖s/√D − y·√D‖²` is `‖s‖/‖y‖`.

    It follows the columns' units, so one that is 10,000 times as stiff as the rest doesn't hold them back.
    """
    xp, squares = cloud.xp, functools.reduce(operator.add, descent.pairs**2)  # written out, it fuses with what follows
    steps, changes, forces = _integrals(cloud.masses, *squares, descent.at.gradient**2)
    whole = quotient(sizes, xp.sqrt(forces))
    measured = xp.sqrt(quotient(steps, changes, np.inf))
    return xp.where(steps > 0, xp.minimum(measured, LONGEST_REACH * whole), FIRST_REACH * whole)


def _downhill_move(cloud: Cloud, descent: Descent, sizes: Array) -> Array:
    xp, move = cloud.xp, descent.newton_step(cloud.inner, descent.at.gradient, _rates(cloud, descent, sizes)[None], 1.0)
    longest = LONGEST_REACH * xp.sqrt(quotient(cloud.masses.sum() * xp.sum(sizes**2), cloud.inner(move, move)))
    return xp.fmin(descent.trust, xp.minimum(descent.trust, 1) * longest) * move


def _random_move(cloud: Cloud, at: Place, normal: Array, is_kick: Array) -> Array:
    theta, [forces] = at.position[:, :-1], _integrals(cloud.shares, at.gradient[:, :-1] ** 2)
    kick = FIRST_REACH * cloud.size * cloud.space.tangent(theta, normal)
    move = cloud.xp.where(is_kick, kick, probe_move(cloud.guide, theta, forces, normal))
    return _joined(move, cloud.xp.zeros_like(theta[:, :1]))


class Descents(NamedTuple):
    """
    Attributes:
        gains: Of each descent. They are infinite if the particles' energy or forces are.
        theta: The particles as the quench began.
        gradient: `∇V` there.
        work: The gain that this gradient promised for the quench's whole move.
        coolness: λ₂ over the temperature that the probe read there.
        quenched: The particles as the quench left them, with any angles unwrapped.
        outputs: The predictions at the very start, and after the quench.
    """

    gains: Array
    theta: Array
    gradient: Array
    work: Array
    coolness: Array
    quenched: Array
    outputs: tuple[Any, Any]


class _Carry(NamedTuple):
    descent: Descent
    seen: Any  # at the descent's point
    gained: Array  # over all the descents so far
    unquenched: Place
    outputs: tuple[Any, Any]
    losses: Array  # moves in a row that the judge found to lose
    probed: Array  # the curvature that the probe read, and its scatter


def _is_first(t: Array) -> Array:
    return (t == 0) | (t == QUENCH_START) | (t == REWEIGHT_START)


def _step(cloud: Cloud, normal: Array, carry: _Carry, t: Array) -> _Carry:
    """One gradient. A descent's first stays where it is, to take the new objective's gradient there."""
    xp, old, at = cloud.xp, carry.descent, carry.descent.at
    stage = xp.where(t < QUENCH_START, STRETCH, xp.where(t < REWEIGHT_START, QUENCH, REWEIGHT))
    first, kicked = _is_first(t), (t == KICK_AT) & (carry.gained <= at.rounding)
    move = branch(
        xp,
        kicked | (t == PROBE_AT),
        lambda: _random_move(cloud, at, normal, kicked),
        lambda: _downhill_move(cloud, old, carry.seen.sizes),
    )
    trial, seen, outputs = cloud.evaluate(stage, cloud.inside(at.position + xp.where(first, 0, move)))
    kicked &= xp.isfinite(trial.value)

    step, change = trial.position - at.position, trial.gradient - at.gradient
    terms = step * change
    slope, curvature, scatter = xp.stack(_integrals(cloud.masses, step * at.gradient, terms, terms**2)).sum(axis=1)
    new, fall = old.learn(trial, change, slope, curvature)
    descent = either(xp, first | kicked, Descent.start(trial, MEMORY), either(xp, t == PROBE_AT, old, new))
    moved = kicked | ~first & (t != PROBE_AT) & (fall > 0)
    # A kick is charged for the rounding of every later step, so that rolling back down gains nothing.
    fall = xp.where(kicked, at.value - trial.value - END * xp.maximum(trial.rounding - at.rounding, 0), fall)
    gained = carry.gained + xp.where(moved, fall if cloud.judge is cloud.guide else carry.seen.judged - seen.judged, 0)

    kept = either(xp, t == 0, outputs, carry.outputs[0]), either(xp, t == REWEIGHT_START, outputs, carry.outputs[1])
    unquenched = either(xp, t == QUENCH_START, trial, carry.unquenched)
    losses = xp.where(first | kicked | (gained > carry.gained), 0, carry.losses + (gained < carry.gained))
    probed = either(xp, t == PROBE_AT, xp.stack([curvature, scatter]), carry.probed)
    return _Carry(descent, either(xp, first | moved, seen, carry.seen), gained, unquenched, kept, losses, probed)


def _step_unless_overfitting(cloud: Cloud, normal: Array, carry: _Carry, t: Array) -> tuple[_Carry, Array]:
    step = functools.partial(_step, cloud, normal, t=t)
    is_wanted = _is_first(t) | (carry.losses < PATIENCE)
    carry = step(carry) if cloud.judge is cloud.guide else when(cloud.xp, is_wanted, step, carry)
    return carry, carry.gained


def _blank(cloud: Cloud) -> tuple[Place, Seen, Any]:
    """What the first step replaces. A traced loop needs its shapes."""
    zero = np.zeros((), cloud.origin.dtype)
    if cloud.xp is np:
        return Place(cloud.origin, zero, 0 * cloud.origin, zero), Seen(zero, zero), None
    forms = jax.eval_shape(cloud.evaluate, np.int32(STRETCH), cloud.origin)
    place, *rest = jax.tree.map(cloud.xp.zeros_like, forms)
    return place._replace(position=cloud.origin), *rest


def descents(cloud: Cloud, normal: Array) -> Descents:
    xp, (blank, seen, outputs) = cloud.xp, _blank(cloud)
    start = _Carry(
        Descent.start(blank, MEMORY),
        seen,
        blank.value,
        blank,
        (outputs, outputs),
        np.int32(0),
        xp.stack([blank.value] * 2),
    )
    steps = np.arange(END if cloud.guide.offers.first_variation else REWEIGHT_START, dtype=np.int32)
    end, gained = scan(xp, functools.partial(_step_unless_overfitting, cloud, normal), start, steps)

    # The judge's gain falls again once a descent overfits, so each descent has the best that it reached.
    so_far = steps[None] < np.array([0, QUENCH_START, REWEIGHT_START, END])[:, None]
    best = xp.where(so_far, gained[None], 0).max(axis=1)
    before = end.unquenched
    work = cloud.inner(before.gradient, before.position - end.descent.at.position)
    theta, gradient = before.position[:, :-1], before.gradient[:, :-1]
    gains = xp.where(xp.isfinite(before.value + cloud.inner(gradient, gradient)), xp.diff(best), np.inf)
    coolness = reading(cloud.guide, len(theta), *end.probed)
    return Descents(gains, theta, gradient, work, coolness, end.descent.at.position[:, :-1], end.outputs)
