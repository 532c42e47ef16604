"""The search for the lowest points of `V`: many descents, from starts of several kinds and many scales."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtr

from pdajax._objectives.mixture import Likelihood
from pdajax._objectives.objective import Objective, Potential
from pdajax._random import normal_like, subkey
from pdajax._trees import take
from pdajax._weighted.network import Weighted, rounding
from pdajax._weighted.quasi_newton import Landscape, Minima, minimize
from pdajax._weighted.region import Region, overall_length

MOST_STARTS = 128  # each is offered as a birth, and solving for masses is cubic in their number
NEGLIGIBLE = 16  # roundings of the energy, by which `V` may be lower than its level and still count as level
MEMORY = 6
NUM_STEPS = 24  # of each descent. The lowest few go on in the next search.
FITTING_STEPS = 12  # for one row's likelihood, which is nearly a parabola
CARRIED = 4  # of the lowest ends, from one search to the next


class Found(NamedTuple):
    """
    Attributes:
        points: Where the descents ended.
        excess: `V` there, less its mean over the particles. With free mass, `V` as a share of `λ₁·r`.
            Mass belongs wherever this is negative.
        level: The mean of `V` over the particles.
        is_empty: Whether moving mass promises no more than rounding.
        gradients: How many the descents took.
    """

    points: Array
    excess: Array
    level: Array
    is_empty: Array
    gradients: Array

    def lowest(self) -> Array:
        return self.points[lax.top_k(-self.excess, CARRIED)[1]]


def _descend_each(potential: Potential, region: Region, starts: Array, num_steps: int) -> Minima:
    project = region.space.project
    landscape = Landscape(lambda x: potential(project(x)), lambda _: region.lengths**2, region.confine, region.held)
    ends = minimize(landscape, region.confine(starts), num_steps, memory=MEMORY)
    return ends._replace(points=project(ends.points))


def _fit_single_rows(mixture: Likelihood, region: Region, starts: Array, log_density: Array, key: Array) -> Array:
    """Each start moved to where one row is likeliest, with the rows that the mixture explains worst preferred.

    Away from the rows a mixture's `V` is flat to within rounding, and in many dimensions that is nearly everywhere.
    """
    # Ranks are spread evenly in their logarithm, and pushed apart so that none is drawn twice.
    offsets, places = ndtr(normal_like(key, starts[:, :1])[:, 0]), jnp.arange(len(starts))
    ranks = places + (max(mixture.count - len(starts), 0) + 2) ** ((places + offsets) / len(starts)) - 1
    rows = take(mixture.x, jnp.argsort(log_density)[ranks.astype(int) % mixture.count])

    def surprise(theta: Array) -> Array:
        return -jnp.asarray(jax.vmap(mixture.problem.log_likelihood)(mixture.shaped(theta), rows), theta.dtype)

    def potential(theta: Array) -> tuple[Array, Array]:
        value, back = jax.vjp(surprise, theta)
        return value, region.space.tangent(theta, back(jnp.ones_like(value))[0])

    return _descend_each(potential, region, starts, FITTING_STEPS).points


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


def _per_unit_cost(objective: Objective, potential: Potential, floor: Array) -> Potential:
    """`V/(λ₁·r)`, with `floor` in place of a lower cost. Free mass can make up for any size of particle."""

    def relative(theta: Array) -> tuple[Array, Array]:
        value, gradient = potential(theta)
        cost, back = jax.vjp(lambda at: jnp.maximum(objective.lambda1 * objective.penalties(at), floor), theta)
        by_cost = objective.space.tangent(theta, back(value / cost)[0])
        return value / cost, (gradient - by_cost) / cost[:, None]

    return relative


def search(objective: Objective, region: Region, network: Weighted, carried: Array, count: int, key: Array) -> Found:
    """Descend the particles' first variation from `count` starts, among them those `carried` from the last search."""
    theta, weights, energy = network
    starts, lengths = _draw_starts(region, theta, weights, count, key)
    if isinstance(objective, Likelihood):
        fitted = _fit_single_rows(objective, region, starts[1::2], objective.outputs(theta, weights), subkey(key, 8))
        starts = starts.at[1::2].set(fitted)
    starts = starts.at[-CARRIED:].set(carried)
    potential = objective.first_variation(theta, weights)
    values = potential(theta)[0]
    level = weights @ values
    if objective.free_mass:
        floor = rounding(jnp.abs(values).mean(), energy) + jnp.finfo(theta.dtype).tiny
        potential = _per_unit_cost(objective, potential, floor)
    ends = _descend_each(potential, region._replace(lengths=lengths), starts, NUM_STEPS)
    excess = ends.values if objective.free_mass else ends.values - level
    fall = -excess.min()  # that the tangent promises
    if objective.free_mass:
        fall = jnp.abs(level) + jnp.maximum(fall, 0) * jnp.abs(energy)
    return Found(ends.points, excess, level, fall <= NEGLIGIBLE * rounding(energy, level), ends.gradients)
