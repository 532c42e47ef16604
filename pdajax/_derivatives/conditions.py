"""The optimum's conditions on a set of weighted points, and how the points and masses must change to keep them.

The unknowns `u` are moves of the points and changes of their masses. With `L` the Lagrangian, and `h` the constraints
that bind and the total mass, the optimum has `∇L = 0` along `h = 0`. So when the problem changes,

    ∇²L·δu + ∇hᵀ·δν = −δ∇L,        ∇h·δu = −δh

At λ₂ = 0 the points are the atoms, and this is the system of Newton's step. At λ₂ > 0 they are draws of the optimum,
which is `exp(−V/λ₂)`. Then only the masses change, and the entropy adds `λ₂·Σ w·log w − Σ w·V` to `L`: that is linear
response.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from pdajax._base.derivatives import Changes, change_in
from pdajax._base.random import Purpose, fixed_key, signs_like
from pdajax._base.trees import PyTree, quotient
from pdajax._exchange.region import column_lengths
from pdajax._numerics.symmetric import Effort, solution_of
from pdajax._objectives.lagrangian import ROUNDINGS, Constraints
from pdajax._objectives.objective import Objective
from pdajax._objectives.prepare import objective_of
from pdajax._objectives.statement import Statement

NEAR = 1e-3  # of a length. An atom or a mean that is further from its limit is not held by it
RANK = 128  # of the preconditioner
BATCH_ENTRIES = 2**24  # of the predictions' changes that are held at once
SAMPLING_TOLERANCE = 1e-3  # of the linear solve, well below a pool's own error


class Regime(NamedTuple):
    is_hot: bool
    moves_mass: bool
    bounces: bool = False  # whether particles only come near to a wall that holds them


class Support(NamedTuple):
    theta: Array
    weights: Array
    multipliers: Array  # none, if there are no constraints


class Displacement(NamedTuple):
    theta: Array
    weights: Array
    is_smooth: Array  # whether the second derivative describes the Lagrangian there


def _excess(objective: Objective, theta: Array, is_upper: Array, binds: Array) -> Array:
    """For each point, how far each constraint that binds is above its end."""
    if not objective.problem.constraints:
        return theta[:, :0]
    constraints = Constraints(objective)
    ends = jnp.where(binds, jnp.where(is_upper, constraints.upper, constraints.lower), 0)
    return jnp.where(binds[None], constraints.at(theta) - ends[None], 0)


def _binding(objective: Objective, at: Support, is_hot: bool) -> tuple[Array, Array]:
    """Which end each constraint is nearer to, and whether its multiplier outweighs its distance from that end."""
    if not objective.problem.constraints:
        return (at.multipliers > 0,) * 2
    constraints = Constraints(objective)
    (mean, variance, *_), is_equality = constraints.means(*at[:2]), constraints.lower == constraints.upper
    above, below = jnp.abs(constraints.upper - mean), jnp.abs(mean - constraints.lower)
    gap, force = jnp.minimum(above, below), jnp.abs(at.multipliers)
    if is_hot:
        binds = force * variance >= gap * objective.lambda2
    else:
        square = variance + mean**2
        size = jnp.abs(objective.energy(*at[:2])) + force @ jnp.sqrt(square)
        binds = (force * square >= gap * size) & (gap**2 <= NEAR**2 * square)
    return jnp.where(is_equality, at.multipliers > 0, above < below), binds | is_equality


class Conditions:
    """For a prepared problem, and particles shaped as `like`. A function of a `problem` takes this one, or one near it.

    The unknowns are scaled by the root of the mass, so that light atoms weigh on the solve as heavy ones do.
    """

    def __init__(self, problem: Statement, like: PyTree, at: Support, regime: Regime) -> None:
        self.problem, self.like, self.regime, objective = problem, like, regime, objective_of(problem, like)
        self.binding, self.root = _binding(objective, at, regime.is_hot), jnp.sqrt(at.weights)
        self.lengths, self.at = column_lengths(objective.space, *at[:2]), at
        if regime.bounces and objective.space.walled.any():
            self.at = at = at._replace(theta=self._onto_walls(objective))
        lower, upper = objective.space.walls()
        is_loose = (at.theta > lower) & (at.theta < upper) & ~objective.space.discrete[None]
        self.units = is_loose * self.lengths * quotient(1, self.root)[:, None]
        unknowns = None if regime.is_hot else 0 * at.theta, 0 * at.weights if regime.moves_mass else None
        self.origin, self._apart = ravel_pytree(unknowns)
        self.keeps_total = regime.moves_mass and not objective.free_mass
        self.values = 0 * at.weights  # V, with the multipliers' terms
        if regime.moves_mass:
            self.values = jax.grad(self._energy, 2)(objective, objective.space.off_walls(at.theta), at.weights)
        self.heights = self.values - self.keeps_total * (at.weights @ self.values)

    def _energy(self, objective: Objective, theta: Array, weights: Array) -> Array:
        """With the multipliers' terms."""
        energy = objective.energy(theta, weights if objective.offers.first_variation else None)
        return energy + weights @ _excess(objective, theta, *self.binding) @ self.at.multipliers

    def _onto_walls(self, objective: Objective) -> Array:
        space, (theta, weights, _) = objective.space, self.at
        (lower, upper), gradient = space.walls(), jax.grad(self._energy, 1)(objective, space.off_walls(theta), weights)
        wall = jnp.where(space.downhill(theta, gradient) > 0, lower, upper)
        return space.project(jnp.where(jnp.abs(theta - wall) <= NEAR * self.lengths, wall, theta))

    def placed(self, problem: Statement, u: Array) -> tuple[Array, Array, Array]:
        """The points, their masses, and the log of the factor by which the domain's change has stretched each."""
        space, (moves, changes) = objective_of(problem, self.like).space, self._apart(u)
        theta, log_volumes = space.following(self.at.theta)
        theta = space.off_walls(theta)
        if moves is not None:
            theta = space.retracted(theta + jnp.where(self.units > 0, self.units * moves, 0))
        return theta, self.at.weights + (0 if changes is None else self.root * changes), log_volumes

    def limits(self, problem: Statement, u: Array) -> Array:
        """`h`."""
        theta, weights, _ = self.placed(problem, u)
        excess = weights @ _excess(objective_of(problem, self.like), theta, *self.binding)
        return jnp.append(excess, self.keeps_total * (weights.sum() - 1))

    def lagrangian(self, problem: Statement, u: Array) -> Array:
        """Without `λ₂·Σ w·log w`, whose curvature is λ₂ in every direction.

        An atom above the level of the others is held by a barrier, as in an interior-point method. So the traces of
        mass that a weighing leaves there stay traces.
        """
        theta, weights, log_volumes = self.placed(problem, u)
        energy, changes = self._energy(objective_of(problem, self.like), theta, weights), self._apart(u)[1]
        if self.regime.is_hot:
            return energy - problem.lambda2 * weights @ (self.heights / self.problem.lambda2 + log_volumes)
        return energy if changes is None else energy + jnp.maximum(self.heights, 0) @ changes**2 / 2

    def is_smooth(self, curvature: Any) -> Array:
        """Whether a second difference along a random way is no more than the second derivative explains.

        A kink or a jump that the optimum sits on makes it far more. Draws are reweighted by as much as chance does.
        """
        eps, (theta, weights, _) = jnp.finfo(self.origin.dtype).eps, self.at
        reach = 0.5 if self.regime.is_hot else eps ** (1 / 3)
        roots = [jnp.broadcast_to(self.root[:, None], theta.shape), self.root]
        roots = [root for root, part in zip(roots, self._apart(self.origin), strict=True) if part is not None]
        way = reach * ravel_pytree(roots)[0] * signs_like(fixed_key(jnp, Purpose.VERDICT), self.origin[None])[0]
        below, here, above = jax.lax.map(
            lambda times: self.lagrangian(self.problem, times * way), jnp.array([-1, 0, 1], way.dtype)
        )
        size = jnp.abs(here) + weights @ jnp.abs(self.values)
        return jnp.abs(below - 2 * here + above) <= 2 * jnp.abs(way @ curvature(way)) + ROUNDINGS * eps * size

    def effort(self) -> Effort:
        outputs = math.prod(self.problem._dual_shape(self.like) or self.origin.shape)
        batch = max(BATCH_ENTRIES // (outputs * (1 if self.regime.is_hot else len(self.root))), 1)
        if self.regime.is_hot:
            return Effort(min(RANK, outputs), batch, SAMPLING_TOLERANCE)
        return Effort(RANK, batch, float(jnp.finfo(self.origin.dtype).eps) ** 0.5)


def tangent(problem: Statement, changes: Changes, like: PyTree, at: Support, regime: Regime) -> Displacement:
    """By the null-space method: the least `δu` that keeps the constraints, and then the best along them."""
    conditions = Conditions(problem, like, at, regime)
    origin, gradient = conditions.origin, jax.grad(conditions.lagrangian, 1)
    residual, curvature = jax.linearize(lambda u: gradient(problem, u), origin)
    normals = jax.jacrev(conditions.limits, 1)(problem, origin)
    scales = quotient(1, jnp.linalg.norm(normals, axis=1))
    normals = scales[:, None] * normals
    inverse = jnp.linalg.pinv(normals, rtol=float(jnp.finfo(origin.dtype).eps) ** 0.75)

    def along(u: Array) -> Array:
        return u - inverse @ (normals @ u)

    by_gradient, by_limits = change_in(lambda p: (gradient(p, origin), conditions.limits(p, origin)), problem, changes)
    across, zero = -inverse @ (scales * by_limits), jnp.zeros((), origin.dtype)
    # Atoms that miss their conditions by so much can't tell a curvature of that size from none.
    shift, damping = (problem.lambda2, zero) if regime.is_hot else (zero, jnp.linalg.norm(along(residual)))
    force = -along(by_gradient + curvature(across))
    u = across + along(solution_of(lambda u: along(curvature(along(u))), force, shift, damping, conditions.effort()))
    both = changes | {len(jax.tree.leaves(problem)): u}
    theta, weights, _ = change_in(lambda pair: conditions.placed(*pair), (problem, origin), both)
    return Displacement(theta, weights, conditions.is_smooth(curvature))
