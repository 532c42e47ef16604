"""A model that solves something, such as an ODE, tabulated once as a Chebyshev series over the region.

A solver's step holds dozens of copies of the features, and compiling as many of an ODE's solver takes minutes.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import chebyshev

from pdajax._geometry.space import Space

FIRST_DEGREE, MOST_DEGREE, MOST_POINTS = 16, 1024, 2**15
RESOLVED = 1e-10  # of the largest coefficient: the last quarter of a series that is complete
NOISY = 1e-6  # the same, for one that has stopped falling: it is down to the solver's own error


class Series(NamedTuple):
    """Along one number of a point. The degree is a power of 2."""

    lower: Any
    upper: Any

    def nodes(self, degree: int) -> np.ndarray:
        return (self.lower + (self.upper - self.lower) * (chebyshev.chebpts1(degree + 1) + 1) / 2)[:, None]

    def basis(self, x: Array, count: int) -> Array:
        """By doubling: `T(n + j) = 2·T(n)·T(j) − T(n − j)`."""
        terms = jnp.concatenate([jnp.ones(1), 2 * (x - self.lower) / (self.upper - self.lower) - 1])
        while len(terms) < count:
            terms = jnp.concatenate([terms, 2 * terms[-1] * terms[1:] - terms[-2::-1]])
        return terms


class Listing(NamedTuple):
    """Along a finite leaf."""

    values: Any

    def nodes(self, _: int) -> np.ndarray:
        return self.values

    def basis(self, x: Array, count: int) -> Array:
        return 1.0 * jnp.all(x[None] == self.values, axis=1)


class Table(NamedTuple):
    axes: tuple[Series | Listing, ...]
    coefficients: Any  # with one axis for each, and then the values' own

    def at(self, point: Array) -> Array:
        found = self.coefficients
        for axis in self.axes:
            own, point = jnp.split(point, [axis.values.shape[1] if isinstance(axis, Listing) else 1])
            found = jnp.tensordot(axis.basis(own, len(found)), found, 1)
        return found


def _axes(space: Space) -> list[Series | Listing] | None:
    """Unless the region is something other than boxes and finite sets."""
    axes: list[Series | Listing] = []
    for domain in space.domains:
        if domain._discrete:
            axes.append(Listing(np.asarray(domain._values())))
        elif (walls := domain._walls()) and np.isfinite(walls[1]).all():
            axes += map(Series, *map(np.ravel, walls))
        else:
            return None
    return axes


def _fitted(function: Callable[[np.ndarray], np.ndarray], axes: list[Any], nodes: list[np.ndarray]) -> np.ndarray:
    values = function(np.array([np.concatenate(point) for point in itertools.product(*nodes)]))
    values = values.reshape(*map(len, nodes), *values.shape[1:])
    for place, (axis, count) in enumerate(zip(axes, map(len, nodes), strict=True)):
        if isinstance(axis, Series):
            to_series = np.linalg.inv(chebyshev.chebvander(chebyshev.chebpts1(count), count - 1))
            values = np.moveaxis(np.tensordot(to_series, values, (1, place)), 0, place)
    return values


def tabulated(function: Callable[[np.ndarray], np.ndarray], space: Space) -> Table | None:
    """`function` takes a row for each point. It is `None` if no table of a moderate size is true to it."""
    if (axes := _axes(space)) is None:
        return None
    degrees, last = np.full(len(axes), FIRST_DEGREE), np.full(len(axes), np.inf)
    while degrees.max() <= MOST_DEGREE:
        nodes = [axis.nodes(degree) for axis, degree in zip(axes, degrees, strict=True)]
        if math.prod(map(len, nodes)) > MOST_POINTS:
            break
        coefficients = _fitted(function, axes, nodes)
        sizes = np.abs(coefficients) / np.abs(coefficients).max()
        tails = [np.moveaxis(sizes, k, 0)[-degrees[k] // 4 :].max() * isinstance(a, Series) for k, a in enumerate(axes)]
        is_open = ~(np.less(tails, RESOLVED) | np.less(tails, NOISY) & np.greater(tails, last / 10))
        if not is_open.any():
            return Table(tuple(axes), coefficients)
        degrees, last = np.where(is_open, 2, 1) * degrees, np.where(is_open, tails, last)
    return None
