"""Where runs may be made: the shape of one point, and points that stand for them all."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from pdajax._base.checks import as_arrays
from pdajax._base.trees import PyTree, take, unflatten
from pdajax._exchange.region import region_of
from pdajax._exchange.scan import scattered
from pdajax._geometry.domain import Domain
from pdajax._geometry.space import KINDS, Space, is_domain

PROBES = 3072
MOST_SHARES = 32  # that are tried, for a simplex whose size isn't given


def _one_point(region: PyTree, size: int) -> PyTree:
    """`size` is that of any leaf whose domain doesn't say."""
    return jax.tree.map(lambda one: np.full(one._shape(size), 1 / size), region, is_leaf=is_domain)


def shape_of_a_point(region: PyTree, like: PyTree, takes: Callable[[PyTree], Any]) -> PyTree:
    """A stack of one. A simplex or a sphere has the fewest numbers that the model takes, unless `like` says."""
    if not all(isinstance(one, Domain) for one in jax.tree.leaves(region, is_leaf=is_domain)) or not region:
        raise TypeError(f"region must be one of {KINDS}, or a dict with one for each factor; got {region!r}.")
    if like is not None:
        return jax.tree.map(lambda leaf: np.zeros((1, *leaf.shape)), as_arrays("like", like))
    shapes = [jax.tree.map(np.shape, _one_point(region, size)) for size in (2, 3)]
    if shapes[0] == shapes[1]:
        return take(_one_point(region, 2), None)
    for size in range(2, MOST_SHARES + 1):
        try:
            takes(point := _one_point(region, size))  # NumPy refuses an index that JAX would clamp
        except (IndexError, TypeError, ValueError):
            continue
        return take(point, None)
    raise ValueError("The model takes no point of the region: pass like=, one point, to say how many numbers it has.")


def probes(space: Space, like: PyTree) -> PyTree:
    """Points spread evenly; points on walls and in corners; and points at every distance from those and from 0."""
    random, region = np.random.default_rng(0), region_of(space, space.extents())
    even = space.scatter(random.normal(size=(PROBES, len(space.free))), 1)
    corners = region.confine(even + 16 * ~space.discrete * space.extents() * random.normal(size=even.shape))
    anchors = np.where(np.arange(PROBES)[:, None] % 2 == 0, corners, region.confine(even * space.discrete))
    return unflatten(space.project(scattered(np, region, anchors, PROBES, random)), like)
