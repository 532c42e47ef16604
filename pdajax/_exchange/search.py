"""The search of a `Tiled` program: many descents by L-BFGS, from starts of several kinds and many scales."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtr

from pdajax._base.random import normal_like, subkey
from pdajax._base.trees import rounding
from pdajax._exchange.listing import listed, rechosen
from pdajax._exchange.program import values_of
from pdajax._exchange.region import WIDEST, Region, overall_length
from pdajax._exchange.rounds import CARRIED
from pdajax._numerics.quasi_newton import Landscape, Minima, minimize
from pdajax._objectives.objective import Objective, Potential

MOST_STARTS = 128  # each is offered as a birth, and solving for masses is cubic in their number
MEMORY = 6
NUM_STEPS = 24  # of each descent. The lowest few go on in the next search.
FITTING_STEPS = 12  # for one row's likelihood, which is nearly a parabola
FITTING_STRIDE = 1e3  # times the distance from the origin: a parabola has no wells to jump over
SCREENED = 64  # candidates for each wide start. Their values cost about a tenth of the descents' gradients


class Ends(NamedTuple):
    """
    Attributes:
        points: Where the descents ended.
        excess: `V` there, less its mean over the particles. With free mass, `V` as a share of `λ₁·r`.
            Mass belongs wherever this is negative.
        level: The mean of `V` over the particles.
        gradients: How many the descents took.
    """

    points: Array
    excess: Array
    level: Array
    gradients: Array


def _descend_each(potential: Potential, region: Region, starts: Array, num_steps: int, stride: float = 1.0) -> Minima:
    project = region.space.project

    def evaluate(x: Array) -> tuple[Array, Array]:
        value, gradient = potential(theta := project(x))
        return value, region.space.downhill(theta, gradient)

    landscape = Landscape(evaluate, lambda _: region.lengths**2, region.confine, region.pressed)
    ends = minimize(landscape, region.confine(starts), num_steps, memory=MEMORY, stride=stride)
    return ends._replace(points=project(ends.points))


def _descend_and_choose(potential: Potential, region: Region, starts: Array, key: Array) -> Minima:
    """Finite leaves are listed before the descents. Then every other end chooses them anew, and descends again."""
    space = region.space
    if not space.choices:
        return _descend_each(potential, region, starts, NUM_STEPS)
    starts = starts.at[:-CARRIED].set(listed(space, values_of(potential), starts[:-CARRIED], subkey(key, 0)))

    def descend(points: Array, _: None) -> tuple[Array, Minima]:
        ends = _descend_each(potential, region, points, NUM_STEPS if space.dimension else 1)
        is_lowest = jnp.arange(len(points)) == ends.values.argmin()
        changes = (jnp.arange(len(points)) % 2 == 0) | is_lowest  # the rest keep the births varied
        return jnp.where(
            changes[:, None], rechosen(space, values_of(potential), ends.points, subkey(key, 1)), ends.points
        ), ends

    points, values, gradients = lax.scan(descend, starts, length=2)[1]
    return Minima(points[-1], values[-1], gradients.sum())


def fit_rows(misfits: Potential, region: Region, starts: Array) -> Minima:
    return _descend_each(misfits, region, starts, FITTING_STEPS, FITTING_STRIDE)


def _draw_starts(region: Region, theta: Array, weights: Array, count: int, key: Array) -> tuple[Array, Array]:
    """Starts, and the lengths that each measures its moves in.

    Half are fresh draws, a quarter are particles nudged, and a quarter are particles moved by the difference of two
    others. The columns' own lengths may mislead, so some starts take one length for all, and some take 1.
    """
    space, kind = region.space, (jnp.arange(count) % 8)[:, None]
    normal = normal_like(key, jnp.zeros((count, theta.shape[1] + 4), theta.dtype))
    noise, scale = normal[:, 4:], jnp.exp(normal[:, :1])  # two in three scales lie within a factor of 2.7
    odds = jnp.cumsum(jnp.sqrt(weights) + jnp.finfo(theta.dtype).eps)
    parents = jnp.sum(odds[None, None, :-1] < odds[-1] * ndtr(normal[:, 1:4].T)[..., None], axis=2)
    first, second, third = theta[parents]
    common = jnp.where(kind == 0, 1, overall_length(space, region.lengths))
    lengths = jnp.where(space.free[None] & (kind % 2 == 0), common, region.lengths)
    fresh = space.scatter(noise, 1) * jnp.where(space.free[None], scale * lengths, 1)
    related = first + scale * jnp.where(kind < 6, lengths * noise / 3, second - third)
    return space.project(jnp.where(kind < 4, fresh, related)), lengths


def _wide_candidates(region: Region, theta: Array, weights: Array, count: int, key: Array) -> tuple[Array, Array]:
    """Draws at every scale, from the smallest to the largest, and those scales.

    They lie round the likeliest places for a well: the origin, the middle of the domain, and the heaviest particle.
    """
    space, place = region.space, jnp.arange(count)[:, None]
    normal = normal_like(key, jnp.zeros((count, theta.shape[1] + 1), theta.dtype))
    widest = jnp.where(space.free[None], WIDEST * jnp.maximum(region.lengths, 1), 2 * space.extents())
    least = jnp.minimum(region.lengths.min(), 1) / WIDEST
    scales = jnp.minimum(least * (widest.max() / least) ** ((place + ndtr(normal[:, :1])) / count), widest)
    origin, heaviest = jnp.zeros_like(theta[:1]), theta[weights.argmax()][None]
    centres = jnp.where(place % 3 == 0, origin, jnp.where(place % 3 == 1, space.scatter(origin, 1), heaviest))
    return region.confine(space.project(space.project(centres) + scales * normal[:, 1:])), scales


def _lowest_of_each(values: Array, groups: int) -> Array:
    """The row of the lowest value in each of so many runs of rows."""
    runs = jnp.where(jnp.isnan(values), jnp.inf, values).reshape(groups, -1)
    return runs.argmin(axis=1) + runs.shape[1] * jnp.arange(groups)


def _per_unit_cost(objective: Objective, potential: Potential, floor: Array) -> Potential:
    """`V/(λ₁·r)`, with `floor` in place of a lower cost. Free mass can make up for any size of particle."""

    def relative(theta: Array) -> tuple[Array, Array]:
        value, gradient = potential(theta)
        cost, back = jax.vjp(lambda at: jnp.maximum(objective.lambda1 * objective.penalties(at), floor), theta)
        by_cost = objective.space.tangent(theta, back(value / cost)[0])
        return value / cost, (gradient - by_cost) / cost[:, None]

    return relative


def _above_noise(objective: Objective, potential: Potential, theta: Array, weights: Array) -> Potential:
    """Far out, `V` may be a difference of large terms. Their rounding is added, so that it never passes for a well."""
    usual = jnp.where(weights > 0, rounding(objective.cancelled(theta)), 0).max()

    def raised(theta: Array) -> tuple[Array, Array]:
        value, gradient = potential(theta)
        return value + 2 * jnp.maximum(rounding(objective.cancelled(theta)) - usual, 0), gradient

    return raised


def search(
    objective: Objective, region: Region, theta: Array, weights: Array, carried: Array, count: int, key: Array
) -> Ends:
    """Descend the particles' first variation from `count` starts, among them those `carried` from the last search."""
    starts, lengths = _draw_starts(region, theta, weights, count, key)
    potential, wide = _above_noise(objective, objective.minorant(theta, weights)[0], theta, weights), len(starts[3::8])
    if (misfits := objective.row_misfits(theta, weights, count // 2, subkey(key, 0))) is not None:
        starts = starts.at[1::2].set(fit_rows(misfits, region, starts[1::2]).points)
        values = potential(theta)[0]
    else:
        candidates, scales = _wide_candidates(region, theta, weights, wide * SCREENED, subkey(key, 1))
        values, screened = jnp.split(potential(jnp.concatenate([theta, candidates]))[0], [len(theta)])
        chosen = _lowest_of_each(screened, wide)
        starts, lengths = starts.at[3::8].set(candidates[chosen]), lengths.at[3::8].set(scales[chosen])
    starts = starts.at[-CARRIED:].set(carried)
    level = weights @ values
    if objective.free_mass:
        floor = rounding(jnp.abs(values).mean(), objective.energy(theta, weights)) + jnp.finfo(theta.dtype).tiny
        potential = _per_unit_cost(objective, potential, floor)
    ends = _descend_and_choose(potential, region._replace(lengths=lengths), starts, subkey(key, 2))
    excess = ends.values if objective.free_mass else ends.values - level
    return Ends(ends.points, excess, level, ends.gradients)
