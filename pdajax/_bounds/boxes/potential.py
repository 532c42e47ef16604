"""A dual's bound, as a number and a function of one particle, for intervals to be run on.

    energy ≥ intercept + ∫V dq,        V(θ) = mean gᵢ·φᵢ(θ) + λ₁·r(θ) + ν·(c(θ) − b)

for every `q` that meets the constraints. The intercept is `−F*(g)`. It and `g` come from JAX, at one point
where no branch of the loss is at its brink.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdajax._base.checks import prepare_particles
from pdajax._base.compile import compiled
from pdajax._base.trees import PyTree, flatten, length, take, working_dtype
from pdajax._bounds.intervals.program import IntervalProgram
from pdajax._diagnostics.ensemble import ensemble_of, multipliers_of
from pdajax._exchange.choice import widened
from pdajax._exchange.region import column_lengths
from pdajax._exchange.tiled import is_concave
from pdajax._objectives.lagrangian import Constraints
from pdajax._objectives.particles import masses
from pdajax._objectives.prepare import composite_of, prepare

ROUNDING = 2.0**-44  # of the terms of the intercept: 256 times the spacing of floats
OFFERS = 2.0 ** -np.arange(20)


class ExactDual(NamedTuple):
    """All in float64.

    Attributes:
        kept: `g` as the objective keeps it, which for a mixture fixes the units of its features.
        touched: The predictions `u`, in those units, at which the loss has this slope.
        slopes: `g` in those units.
        allowance: Twice what was taken off the intercept for rounding.
        energy: The particles' own.
        lengths: A natural one for each column.
        is_met: Whether the particles meet the constraints, to within the rounding of their own floats.
    """

    kept: Any
    touched: Any
    slopes: Any
    intercept: Any
    allowance: Any
    multipliers: Any
    energy: Any
    lengths: Any
    is_met: Any
    is_concave: Any


@compiled
def dual_of(
    problem: Any, particles: PyTree, weights: Array, given: Array | None, multipliers: Any, coarseness: Array
) -> ExactDual:
    """The `given` dual, or else the slopes at the particles' own predictions."""
    objective = composite_of(problem, particles)
    theta, outer, weights = objective.space.project(flatten(particles)), objective.outer, weights / weights.sum()
    z = objective.outputs(theta, weights)
    tangent, kept = outer.own_tangent(z) if given is None else outer.tangent(given, z)
    tangent = outer.supporting(tangent, objective.spread_outputs)
    terms = outer.unit_losses(kept), tangent.losses(tangent.u), -tangent.dual * tangent.u
    is_met = jnp.bool_(True)
    if problem.constraints:
        means = Constraints(objective).means(theta, weights)
        is_met = jnp.all(jnp.abs(means.miss) <= coarseness * means.rounding)
    return ExactDual(
        kept=kept,
        touched=tangent.u,
        slopes=tangent.dual,
        intercept=sum(outer.mean(term - ROUNDING * jnp.abs(term)) for term in terms),
        allowance=2 * ROUNDING * sum(outer.mean(jnp.abs(term)) for term in terms),
        multipliers=multipliers,
        energy=objective.energy(theta, weights),
        lengths=column_lengths(objective.space, theta, weights)[0],
        is_met=is_met,
        is_concave=is_concave(problem, particles, theta, weights),
    )


class Potential:
    """It is traced from the user's own functions, with nothing that saturates or goes by tiles."""

    def __init__(self, problem: Any, like: PyTree, dual: ExactDual) -> None:
        self.objective, self.dual = composite_of(problem, take(like, slice(1))), dual
        self.space, outer = self.objective.space, self.objective.outer
        self._weights = np.asarray(outer.weighted(dual.slopes)) / self.objective.count
        self._ends = problem.constraints and np.asarray(Constraints(self.objective).pressed(dual.multipliers))

    def _parts(self, coordinates: Array) -> tuple[Array, Array, Array, Array]:
        """`V`, the features, the constraints' term, and the log of the volume that a unit of the coordinates has."""
        objective, (theta, log_volume) = self.objective, self.space.charted(coordinates[None])
        particle = take(objective.shaped(theta), 0)
        features = jax.vmap(objective.features.in_units, (None, 0, 0))(particle, objective.x, self.dual.kept)
        value, tilt = jnp.ravel(features) @ self._weights.ravel(), jnp.zeros(())
        if objective.lambda1:
            value += objective.lambda1 * objective.penalties(theta)[0]
        if objective.problem.constraints:
            limited = jnp.concatenate([jnp.ravel(one.function(particle)) for one in objective.problem.constraints])
            tilt = (limited - self._ends) @ self.dual.multipliers
        return value + tilt, features, tilt, log_volume

    @functools.cached_property
    def alone(self) -> IntervalProgram:
        return IntervalProgram(lambda coordinates: self._parts(coordinates)[:1], len(self.space.free))

    def at_its_temperature(self) -> IntervalProgram:
        """Minus the log of the Gibbs density; and the features, with the constraints' term last."""

        def parts(coordinates: Array) -> tuple[Array, Array]:
            value, features, tilt, log_volume = self._parts(coordinates)
            return value / self.objective.lambda2 - log_volume, jnp.append(features, tilt)

        return IntervalProgram(parts, len(self.space.free))

    def particle(self, coordinates: np.ndarray) -> PyTree:
        return jax.device_get(take(self.objective.shaped(self.space.charted(jnp.asarray(coordinates)[None])[0]), 0))


class ExactRun(NamedTuple):
    """A run in float64. Its `coarseness` is the rounding of its own floats, over that of these."""

    problem: Any
    particles: PyTree
    weights: np.ndarray
    multipliers: Any
    coarseness: float

    def potential(self, dual: Array | None = None) -> Potential:
        """Multipliers that aren't known are taken as 0, which gives a bound that is only weaker."""
        values = np.zeros(sum(one.lower.size for one in self.problem.constraints))
        values = values if self.multipliers is None else self.multipliers.values
        found = dual_of(self.problem, self.particles, self.weights, widened(dual), values, np.float64(self.coarseness))
        return Potential(self.problem, self.particles, jax.device_get(found))


def exactly(problem: Any, particles: PyTree, weights: Any, multipliers: Any) -> ExactRun:
    particles = prepare_particles(particles)
    coarseness = float(jnp.finfo(working_dtype(particles)).eps / np.finfo(float).eps)
    problem, particles = prepare(widened(problem), widened(particles), constrained=True)
    weights = np.ones(length(particles)) if weights is None else masses(widened(weights), particles)
    return ExactRun(problem, particles, weights / weights.sum(), widened(multipliers), coarseness)


def exactly_held(problem: Any, holder: Any) -> ExactRun:
    found = exactly(problem, *ensemble_of(holder)[:2], None)
    return found._replace(multipliers=widened(multipliers_of(holder, found.problem)))


@compiled
def offered_energy(problem: Any, particles: PyTree, weights: Array, newcomer: PyTree) -> Array:
    """The lowest that a share of the mass at one more particle gives."""
    objective = composite_of(problem, particles)
    pool = objective.space.project(jnp.concatenate([flatten(particles), flatten(take(newcomer, None))]))
    energies = jax.lax.map(lambda share: objective.energy(pool, jnp.append((1 - share) * weights, share)), OFFERS)
    return jnp.nanmin(energies)


@compiled
def highest_excess(problem: Any, like: PyTree, dual: ExactDual, lower: Array, upper: Array) -> Array:
    """The most that the risk lies above its tangent, for predictions between these ends.

    It is convex. So on a row of `m` predictions it is at most the mean, over them, of its highest when that one alone
    goes `m` times as far from the middle.
    """
    outer = composite_of(problem, like).outer
    losses, (middle, half) = outer.own_tangent(dual.touched)[0].losses, ((upper + lower) / 2, (upper - lower) / 2)
    size = middle[0].size

    def excess(z: Array) -> Array:
        terms = losses(z), -losses(dual.touched), (dual.slopes * (dual.touched - z)).reshape(len(z), -1).sum(axis=1)
        return jnp.nan_to_num(sum(term + ROUNDING * jnp.abs(term) for term in terms), nan=jnp.inf, posinf=jnp.inf)

    def along(entry: Array) -> Array:
        move = size * half * (jnp.arange(size) == entry).reshape(1, *middle.shape[1:])
        return jnp.maximum(excess(middle + move), excess(middle - move))

    return outer.mean(jax.lax.map(along, jnp.arange(size)).mean(axis=0))
