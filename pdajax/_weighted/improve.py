"""One round of descent with births. The energy never rises in it, beyond rounding."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdajax._base.random import normal_like
from pdajax._base.trees import rounding, select
from pdajax._numerics.masses import newton_masses, separations
from pdajax._numerics.quasi_newton import Landscape, minimize
from pdajax._objectives.objective import Objective
from pdajax._weighted.network import Weighted, weighted
from pdajax._weighted.region import Region, column_lengths
from pdajax._weighted.search import WIDEST, Found

BLOCK = 320  # the most particles whose masses are solved for together, at a cost that is cubic in their number
BIRTH_REACH = WIDEST  # lengths from the origin. Where `V` is unbounded below, births would otherwise overflow.
SLIDE_STEPS = 48  # enough for the memory to pay, and few enough that births come often
MEMORY = 16
TWINS = 100  # roundings, within which two particles have the same effect
DISTINCT = 1e-3  # lengths, between the ends of descents that have found different wells
FEW_COLUMNS = 16  # each of which costs a gradient, to measure the wells' widths
BACKTRACKS = 10  # each to a third of the step before
LIGHTEST = 1e-3  # of the mean mass. A lighter particle moves slower than the rest, lest it be flung away.


def _no_higher(energy: Array, than: Array) -> Array:
    return energy <= than + rounding(than)


def _shift_mass(objective: Objective, start: Weighted, goal: Array) -> Weighted:
    """Move the masses as far towards `goal` as lowers the energy."""

    def failed(trial: tuple[Array, Weighted]) -> Array:
        return (trial[0] < BACKTRACKS) & ~_no_higher(trial[1].energy, start.energy)

    def shorten(trial: tuple[Array, Weighted]) -> tuple[Array, Weighted]:
        share = 3 ** -trial[0]
        return trial[0] + 1, weighted(objective, start.theta, (1 - share) * start.weights + share * goal)

    untried = jnp.zeros_like(start.energy), start._replace(energy=jnp.full_like(start.energy, jnp.nan))
    _, end = lax.while_loop(failed, shorten, untried)
    return select(_no_higher(end.energy, start.energy), end, start)


def _merge_twins(weights: Array, hessian: Array) -> Array:
    """Each particle's mass goes to the heaviest that has the same effect, which frees its place for a birth."""
    sizes = jnp.abs(jnp.diag(hessian))
    near = separations(hessian) < TWINS * jnp.finfo(sizes.dtype).eps * (sizes[:, None] + sizes[None])
    heirs = jnp.argmax(jnp.where(near | jnp.eye(len(weights), dtype=bool), weights[None], -1), axis=1)
    # A scatter would add them in any order on a GPU, and a run would not repeat.
    return jnp.where(heirs[None] == jnp.arange(len(weights))[:, None], weights[None], 0).sum(axis=1)


def _births(objective: Objective, old: Weighted, found: Found) -> tuple[Array, Array]:
    """The lowest distinct ends of a search, no more than could be kept; and which of them promise a fall."""
    if len(found.points) <= len(old.theta):
        return found.points, found.excess < 0
    order = jnp.argsort(found.excess)
    scaled = found.points[order] / column_lengths(objective.space, old.theta, old.weights)
    is_copy = jnp.tril(jnp.abs(scaled[:, None] - scaled[None]).max(axis=2) < DISTINCT, -1).any(axis=1)
    rows = order[jnp.argsort(is_copy)[: len(old.theta)]]
    return found.points[rows], found.excess[rows] < 0


def admit(objective: Objective, old: Weighted, found: Found, key: Array) -> Weighted:
    """Solve for the masses of the particles and the births together, and keep the heaviest, as many as there were."""
    count, (births, promising) = len(old.theta), _births(objective, old, found)
    pool = Weighted(jnp.concatenate([old.theta, births]), jnp.pad(old.weights, (0, len(births))), old.energy)
    block = jnp.arange(len(pool.theta))
    if count > BLOCK:  # the births, and a random choice of those with mass
        priority = jnp.where(old.weights > 0, normal_like(key, old.weights[:, None])[:, 0], -jnp.inf)
        block = jnp.concatenate([lax.top_k(priority, BLOCK)[1], block[count:]])
    # Newton's method can do no more than double a density that is far too low, so births first get some mass outright.
    total = old.weights.sum()
    seeded = jnp.concatenate([old.weights / 2, total * promising / (2 * jnp.maximum(promising.sum(), 1))])
    pool = _shift_mass(objective, pool, jnp.where(promising.any(), seeded, pool.weights))

    def solve_and_prune(carry: tuple[Weighted, Array, Array]) -> tuple[Weighted, Array, Array]:
        """If more particles want mass than can be kept, those that are kept need a second solve."""
        pool, candidates, _ = carry
        field = objective.field(pool.theta, pool.weights)
        value, hessian = field.value[block], objective.second_variation(pool.theta[block], field.outputs)
        allowed = candidates[block] & jnp.isfinite(value + jnp.diag(hessian))
        goal = newton_masses(pool.weights[block], value, hessian, allowed, free_mass=objective.free_mass)
        weights = _shift_mass(objective, pool, pool.weights.at[block].set(goal)).weights
        weights = weights.at[block].set(_merge_twins(weights[block], hessian))
        kept = jnp.zeros_like(candidates).at[lax.top_k(jnp.where(candidates, weights, -1), count)[1]].set(True)
        pruned = kept * weights if objective.free_mass else kept * weights / jnp.sum(kept * weights)
        return weighted(objective, pool.theta, pruned), kept, candidates.all() & jnp.any(~kept & (weights > 0))

    start = pool, jnp.ones(len(pool.theta), bool), jnp.asarray(True)
    pool, kept, _ = lax.while_loop(lambda carry: carry[2], solve_and_prune, start)
    # A particle that stays keeps its row, and births take the rows of those that go.
    arrivals = count + jnp.argsort(~kept[count:])[jnp.cumsum(~kept[:count]) - 1]
    rows = jnp.where(kept[:count], jnp.arange(count), arrivals)
    return select(_no_higher(pool.energy, old.energy), Weighted(pool.theta[rows], pool.weights[rows], pool.energy), old)


def with_own_lengths(objective: Objective, region: Region, network: Weighted) -> Region:
    """Each particle's lengths are cut to the width of its well, so that all are about as stiff as the masses are."""
    theta, weights, _ = network
    if theta.shape[1] > FEW_COLUMNS:
        return region
    heavy, rows = lax.top_k(weights, min(len(theta), BLOCK))
    own = jnp.diag(objective.second_variation(theta[rows], objective.measure(theta, weights)[1]))
    by_mass = jnp.where(heavy > 0, heavy**2 * jnp.abs(own), 0).sum() / heavy.sum()
    potential = objective.first_variation(theta, weights)

    def curvature(axis: Array) -> Array:
        return jax.jvp(lambda at: potential(at)[1], (theta,), (jnp.broadcast_to(axis, theta.shape),))[1] @ axis

    widths = jnp.sqrt(by_mass / jnp.abs(lax.map(curvature, jnp.eye(theta.shape[1], dtype=theta.dtype)).T))
    return region._replace(lengths=jnp.where(widths > 0, jnp.minimum(widths, region.lengths), region.lengths))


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

        def held(x: Array, gradient: Array) -> Array:
            return _join(region.held(x[0, :, :-1], gradient[0, :, :-1]), x[0, :, -1] == 0)

        return Landscape(self._evaluate, metric, confine, held)


def slide(objective: Objective, region: Region, start: Weighted, num_steps: Array | int) -> tuple[Weighted, Array]:
    """Descend on positions and masses together, by L-BFGS. Also returns the number of gradients taken."""
    conic = Conic(objective, region, start.weights.sum())
    x, energy, gradients = minimize(
        conic.landscape(), conic.point(start.theta, start.weights), num_steps, memory=MEMORY
    )
    return select(jnp.isfinite(energy[0]), Weighted(*conic.split(x), energy[0]), start), gradients
