"""Where runs may be made: the shape of one point, and points that stand for them all."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdajax._base.checks import as_arrays
from pdajax._base.compile import compiled_in_haste
from pdajax._base.trees import PyTree, flatten, take, unflatten
from pdajax._geometry.domain import Domain
from pdajax._geometry.space import KINDS, Space, is_domain, prepare_domain
from pdajax._quadrature.grid import make_grid

PROBES = 1024  # of each kind
DECADES = 9  # below the region's size, down to which probes crowd against its walls
MOST_SHARES = 32  # that are tried, for a simplex whose size isn't given
AVERAGED, FEWEST_NODES = 2**17, 6  # the points in a mean over the region; and on each axis, for a rule to beat chance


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


def probes(region: PyTree, like: PyTree) -> PyTree:
    """Points spread evenly; points on walls and in corners; and points at every small distance from those."""
    random, size = np.random.default_rng(0), flatten(like).shape[1]
    normal, nearness = random.normal(size=(2, PROBES, size)), 10 ** -random.uniform(0, DECADES, (PROBES, 1))
    return jax.device_get(_probes(prepare_domain(region, like)[0], like, normal, nearness))


@compiled_in_haste
def _probes(domain: PyTree, like: PyTree, normal: Array, nearness: Array) -> PyTree:
    space = Space(domain, like)
    even = space.scatter(normal[0], 1)
    outer = space.project(even + 4 * ~space.discrete[None] * space.extents() * normal[1])
    return unflatten(jnp.concatenate([even, outer, space.project(outer + nearness * (even - outer))]), like)


def averaging_rule(region: PyTree, like: PyTree) -> tuple[PyTree, np.ndarray]:
    """Points and their shares, for a mean over the region: a product of rules if that is fine enough, else draws."""
    space = Space(prepare_domain(region, like)[0], like)
    nodes = min(int((AVERAGED / space.choices.combinations) ** (1 / max(space.dimension, 1))), PROBES)
    if nodes >= (FEWEST_NODES if space.dimension else 1):
        _, points, volumes, _ = make_grid(space, 1, nodes + 1)
    else:
        points = np.asarray(
            space.scatter(jnp.asarray(np.random.default_rng(0).normal(size=(AVERAGED, len(space.free)))), 1)
        )
        volumes = np.ones(AVERAGED)
    return unflatten(jnp.asarray(points), like), volumes / volumes.sum()
