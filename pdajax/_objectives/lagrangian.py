"""Constraints, by the method of multipliers. With `m = E c(θ)` the means of all their functions, the risk gains

    P(m) = min over y between the ends of  ν·(m − y) + ½·(m − y)ᵀR(m − y)

`P` is convex, and at most 0 wherever the constraints are met. So for any multipliers `ν` and any stiffness `R`, a lower
bound on this *Lagrangian* holds for the constrained problem. Moving `ν` to the slope of `P`, again and again, brings
the Lagrangian's optimum to the true one.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pdajax._base.trees import PyTree, flatten, namespace, take
from pdajax._objectives.composite import Composite
from pdajax._objectives.features import Neurons
from pdajax._objectives.moments import Convex
from pdajax._objectives.objective import Field, Objective, Potential

ROUNDINGS = 64  # of a mean's terms, by which it may miss an end and still count as on it
STANDARD_ERRORS = 4  # by which a mean over particles at a temperature may


class Multipliers(NamedTuple):
    """One entry for each number of each constraint."""

    values: Array  # ν
    stiffness: Array  # R, a positive definite matrix. Only equalities have entries off its diagonal


class Means(NamedTuple):
    """Of the constraints' functions, over some particles."""

    mean: Array
    variance: Array
    miss: Array  # how far the mean is above its upper end, or below its lower if negative
    rounding: Array


def apart(constraints: Any, entries: Array) -> tuple[Array, ...]:
    """An array for each constraint, in its own shape."""
    pieces = namespace(entries).split(entries, np.cumsum([one.lower.size for one in constraints[:-1]], dtype=int))
    return tuple(piece.reshape(one.lower.shape) for piece, one in zip(pieces, constraints, strict=True))


class Constraints:
    """An objective's constraints, flattened side by side."""

    def __init__(self, objective: Objective) -> None:
        self.objective, self.each = objective, objective.problem.constraints
        self.lower = jnp.concatenate([jnp.ravel(one.lower) for one in self.each])
        self.upper = jnp.concatenate([jnp.ravel(one.upper) for one in self.each])

    def under(self, loss: Callable[[Array], Array]) -> Composite:
        """The objective `loss(m)`, with no regulariser."""

        def features(theta: PyTree, _: Array) -> Array:
            return jnp.concatenate([jnp.ravel(one.function(theta)) for one in self.each])

        problem = getattr(self.objective.problem, "problem", self.objective.problem)  # a minibatch's is inside it
        bare = replace(problem, lambda1=jnp.zeros_like(problem.lambda1))
        return Composite(bare, self.objective.like, Neurons(features), jnp.zeros(1), Convex(loss=lambda m, _: loss(m)))

    def at(self, theta: Array) -> Array:
        """`c(θ)`, with a row for each particle."""
        return self.under(jnp.sum).changes(theta, theta)[:, 0]

    def means(self, theta: Array, weights: Array | None = None) -> Means:
        values = self.at(theta)
        shares = jnp.full_like(theta[:, 0], 1 / len(theta)) if weights is None else weights
        mean, size = shares @ values, shares @ jnp.abs(values)
        miss, variance = mean - jnp.clip(mean, self.lower, self.upper), shares @ (values - mean[None]) ** 2
        return Means(mean, variance, miss, ROUNDINGS * jnp.finfo(theta.dtype).eps * size)

    def _over(self, multipliers: Multipliers, mean: Array) -> tuple[Array, Array]:
        """`m − y`, and which entries have `y` at an end."""
        shifted = mean + multipliers.values / jnp.diag(multipliers.stiffness)
        is_high, is_low = shifted >= self.upper, shifted <= self.lower
        return mean - jnp.where(is_high, self.upper, jnp.where(is_low, self.lower, shifted)), is_high | is_low

    def penalty(self, multipliers: Multipliers, mean: Array) -> Array:
        """`P`."""
        over = self._over(multipliers, mean)[0]
        return over @ (multipliers.values + multipliers.stiffness @ over / 2)

    def slope(self, multipliers: Multipliers, mean: Array) -> Array:
        """`P′`: the multipliers that this mean asks for."""
        over, binds = self._over(multipliers, mean)
        return jnp.where(binds, multipliers.values + multipliers.stiffness @ over, 0)

    def tilted(self, values: Array) -> Any:
        """The objective with no constraints, and `ν·(c(θ) − b)` in its regulariser. No optimum of it is higher."""
        objective, ends = self.objective, self.pressed(values)

        def regularizer(particle: PyTree) -> Array:
            theta = flatten(take(particle, None))
            return objective.lambda1 * objective.penalties(theta)[0] + (self.at(theta)[0] - ends) @ values

        problem = replace(objective.problem, constraints=(), regularizer=regularizer, lambda1=jnp.ones_like(values[0]))
        return problem._objective(objective.like)

    def pressed(self, values: Array) -> Array:
        """`b`: the end that each multiplier presses on."""
        return jnp.where(values > 0, self.upper, jnp.where(values < 0, self.lower, 0))

    def beyond_rounding(self, theta: Array, weights: Array | None) -> Array:
        """Which entries are missed."""
        means = self.means(theta, weights)
        return ~(jnp.abs(means.miss) <= means.rounding)

    def beyond_chance(
        self, theta: Array, weights: Array | None, own: Multipliers | None, heat: Array, trifle: Array
    ) -> Array:
        """At a temperature `heat`, a miss within sampling error is excused.

        If the run's multipliers are known, it must also be within the jitter that their stiffness leaves, or else be
        worth only a `trifle` of energy.
        """
        means = self.means(theta, weights)
        chance = STANDARD_ERRORS * jnp.sqrt(means.variance / len(theta))
        if own is not None:
            jitter = STANDARD_ERRORS * jnp.sqrt(heat / (len(theta) * jnp.diag(own.stiffness)))
            chance = jnp.minimum(chance, jnp.fmax(jitter, trifle / jnp.abs(self.slope(own, means.mean))))
        return ~(jnp.abs(means.miss) <= means.rounding + jnp.where(heat > 0, chance, 0))


def _sum(one: Potential, other: Potential, points: Array) -> tuple[Array, Array]:
    (value, gradient), (added, by_added) = one(points), other(points)
    return value + added, gradient + by_added


class Lagrangian(Objective):
    """Its outputs pair the objective's own with the constraints' means."""

    def __init__(self, plain: Any, multipliers: Multipliers) -> None:
        vars(self).update(vars(plain))
        self.plain, self.multipliers, constraints = plain, multipliers, Constraints(plain)
        self.added = constraints.under(functools.partial(constraints.penalty, multipliers))

    def measure(self, theta: Array, weights: Array | None = None) -> tuple[Array, Any]:
        (risk, outputs), (penalty, means) = self.plain.measure(theta, weights), self.added.measure(theta, weights)
        return risk + penalty, (outputs, means)

    def _with_added(self, own: Field, theta: Array, weights: Array | None) -> Field:
        added = self.added.field(theta, weights)
        outputs = own.outputs, added.outputs
        return Field(own.value + added.value, own.gradient + added.gradient, own.risk + added.risk, outputs)

    def field(self, theta: Array, weights: Array | None = None) -> Field:
        return self._with_added(self.plain.field(theta, weights), theta, weights)

    def smoothed_field(self, theta: Array, thermal_move: Array) -> Field:
        return self._with_added(self.plain.smoothed_field(theta, thermal_move), theta, None)

    def first_variation(self, theta: Array, weights: Array | None = None, outputs: Any = None) -> Potential:
        parts = zip((self.plain, self.added), outputs or (None, None), strict=True)
        own, added = (part.first_variation(theta, weights, known) for part, known in parts)
        return functools.partial(_sum, own, added)

    def second_variation(self, points: Array, outputs: Any) -> Array:
        return self.plain.second_variation(points, outputs[0]) + self.added.second_variation(points, outputs[1])

    def draw(self, size: int | None, key: Array) -> Objective:
        return Lagrangian(self.plain.draw(size, key), self.multipliers)

    def sample(self, size: int, key: Array) -> Objective:
        return Lagrangian(self.plain.sample(size, key), self.multipliers)

    def halves(self) -> tuple[Objective, Objective]:
        one, other = self.plain.halves()
        return Lagrangian(one, self.multipliers), Lagrangian(other, self.multipliers)

    def is_singular(self, theta: Array) -> Array:
        return self.plain.is_singular(theta)

    def risk_scale(self, theta: Array, outputs: Any, weights: Array | None = None) -> Array:
        """The multipliers' own term counts, as a linear risk has no scale. The stiffness doesn't."""
        linear = Constraints(self.plain).under(lambda mean: self.multipliers.values @ mean)
        return self.plain.risk_scale(theta, outputs[0], weights) + linear.risk_scale(theta, None, weights)  # type: ignore[arg-type]


def lagrangian(objective: Objective, multipliers: Multipliers | None) -> Objective:
    return objective if multipliers is None else Lagrangian(objective, multipliers)
