"""What the exchange method asks of a problem, and what it keeps from round to round."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pdajax._base.arrays import Array, lowest_rows
from pdajax._geometry.space import Space
from pdajax._objectives.lagrangian import ROUNDINGS

Values = Callable[[Array], Array]  # of `V`, at some points


def values_of(potential: Callable[[Array], Any]) -> Values:
    return lambda points: potential(points)[0]


class Iterate(NamedTuple):
    """Points with masses. One that has none counts for nothing.

    Attributes:
        multipliers: ν, with an entry for each number of each constraint.
        means: Of the constraints' functions.
        spans: The same, of their absolute values.
        size: That of the terms of the energy, which its rounding is a share of.
    """

    points: Array
    weights: Array
    multipliers: Array
    energy: Array
    means: Array
    spans: Array
    size: Array


class Found(NamedTuple):
    """By a search.

    Attributes:
        points: Candidates for mass, lowest first.
        excess: `V` at each, less its mean over the iterate. It is +∞ for one that is not worth weighing.
        bound: No distribution that meets the constraints has a lower energy, unless the search missed a well.
        gradients: How many of one point it took.
    """

    points: Array
    excess: Array
    bound: Array
    gradients: Array


class Program(abc.ABC):
    """A convex program over distributions. `V` is its first variation, with the multipliers times the constraints."""

    searches: Any  # that must all find a gap closed

    def __init__(self, xp: Any, constraints: Any, space: Space) -> None:
        self.xp, self.space, self.eps = xp, space, np.finfo(space.dtype).eps
        self.precision = self.eps  # of the floats that the result will be held in
        none = np.zeros(0, space.dtype)
        self.lower = xp.concatenate([none, *(xp.ravel(one.lower) for one in constraints)])
        self.upper = xp.concatenate([none, *(xp.ravel(one.upper) for one in constraints)])

    @abc.abstractmethod
    def iterate(self, points: Array, weights: Array, multipliers: Array) -> Iterate: ...

    @abc.abstractmethod
    def minorant(self, at: Iterate) -> tuple[Values, Array]:
        """The `V` of a tangent that lies below the energy, and how far below it is at this iterate."""

    @abc.abstractmethod
    def search(self, at: Iterate, carried: Array, key: Any, tolerance: Array, turn: Any = 0) -> Found:
        """For the minima of `V`, to within the tolerance. Some of its descents start from the `carried` points.

        `turn` counts the searches that have already found this iterate's gap closed.
        """

    @abc.abstractmethod
    def exchanged(self, at: Iterate, found: Found, capacity: int, key: Any, tolerance: Array) -> tuple[Iterate, Array]:
        """A better iterate of at most `capacity` points, and how many gradients of one point it took."""

    def is_exact(self, fall: Array) -> Array:
        """Whether `V` is the true first variation where it lies so far below its mean. A mixture's saturates."""
        return self.xp.isfinite(fall)

    def search_tolerance(self, at: Iterate) -> Array:
        """The finest that rounding allows."""
        return self.eps * (at.size + self.xp.abs(at.multipliers) @ at.spans) + np.finfo(self.space.dtype).tiny ** 0.5

    def least_tolerance(self, at: Iterate) -> Array:
        """For a weighing. At an optimum on the edge of the loss's domain, about this share of the mass holds it off."""
        return self.precision**0.7 * at.size + np.finfo(self.space.dtype).tiny ** 0.5

    def misses(self, at: Iterate) -> Array:
        """Of the constraints, beyond rounding."""
        beyond = self.xp.abs(at.means - self.xp.clip(at.means, self.lower, self.upper))
        return self.xp.maximum(beyond - ROUNDINGS / 2 * self.eps * at.spans, 0)

    def tilt(self, at: Iterate) -> Array:
        """What the multipliers add to the energy, in the Lagrangian."""
        ends = self.xp.where(at.multipliers > 0, self.upper, self.xp.where(at.multipliers < 0, self.lower, at.means))
        return at.multipliers @ (at.means - ends)

    def gap(self, at: Iterate, bound: Array) -> Array:
        """An iterate that misses a constraint may lie below the bound, so that counts with either sign."""
        gap = self.xp.abs(at.energy - bound) + self.xp.abs(at.multipliers) @ self.misses(at)
        return self.xp.where(gap >= 0, gap, np.inf)

    def is_refuted(self, at: Iterate, bound: Array) -> Array:
        """Whether the multipliers have outgrown the energy, and show that every distribution misses the constraints."""
        tilt = self.tilt(at)
        return (tilt > self.xp.maximum(at.size, 1) / self.eps**0.75) & (bound - at.energy > tilt / 2)

    def is_no_worse(self, new: Iterate, old: Iterate, allowance: Array | float = 0.0) -> Array:
        """A miss costs more than the multipliers say that it gains, which makes this an exact penalty."""
        prices = 2 * self.xp.maximum(self.xp.abs(new.multipliers), self.xp.abs(old.multipliers))
        one, other = (at.energy + prices @ self.misses(at) for at in (new, old))
        return self.xp.isfinite(one) & ~(one > other + allowance + 4 * self.eps * old.size)

    def heaviest(self, at: Iterate, count: int) -> Iterate:
        """With only so many points. Its figures are still those of them all."""
        rows = lowest_rows(self.xp, self.xp.where(at.weights > 0, -at.weights, np.inf), count)
        return at._replace(points=at.points[rows], weights=at.weights[rows])

    def padded(self, at: Iterate, count: int) -> Iterate:
        """With so many points. Those that are added are copies, and have none."""
        points = self.xp.resize(self.space.project(at.points), (count, at.points.shape[1]))
        return at._replace(points=points, weights=self.xp.pad(at.weights, (0, count - len(at.weights))))
