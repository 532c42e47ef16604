"""Where runs may be made: the shape of one point, and points that stand for them all."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy.special import ndtri

from pdajax._base.trees import PyTree, take, unflatten
from pdajax._design.factors import Factors
from pdajax._design.walls import Cut, all_true
from pdajax._exchange.region import region_of
from pdajax._exchange.scan import scattered
from pdajax._geometry.box import Box
from pdajax._geometry.simplex import Simplex
from pdajax._geometry.space import Space, is_domain, prepare_domain
from pdajax._objectives.forms import checked_function, one_row

PROBES = 3072
MOST_SHARES = 32  # that are tried, for a simplex whose size isn't given
PADDING = 0.02  # of the span of the allowed points that are known, by which the box round them is wider
DRAWS, MOST_DRAWS = 2**14, 2**22  # of points of that box, at a time and in all
NOTHING_ALLOWED = (
    "where is true of no point of the region, or of no part with any volume. An equality can't be stated by it: for "
    "shares of a whole use Simplex(), and else leave one factor out."
)


def _one_point(domain: PyTree, size: int) -> PyTree:
    """`size` is that of any leaf whose domain doesn't say."""
    return jax.tree.map(lambda one: np.full(one._shape(size), 1 / size), domain, is_leaf=is_domain)


def shape_of_a_point(factors: Factors, like: PyTree, takers: list[Callable[[PyTree], Any]]) -> PyTree:
    """A stack of one. A simplex or a sphere has the fewest numbers that the functions take, unless `like` says."""
    if like is not None:
        return jax.tree.map(lambda leaf: np.zeros((1, *leaf.shape)), factors.coded("like", like))
    shapes = [jax.tree.map(np.shape, _one_point(factors.domain, size)) for size in (2, 3)]
    if shapes[0] == shapes[1]:
        return take(_one_point(factors.domain, 2), None)
    for size in range(2, MOST_SHARES + 1) if takers else ():
        try:
            for takes in takers:
                takes(point := _one_point(factors.domain, size))  # NumPy refuses an index that JAX would clamp
        except (IndexError, TypeError, ValueError):
            continue
        return take(point, None)
    raise ValueError("The model doesn't show how many numbers a point has: pass like=, which is any one point.")


def _scattered(space: Space) -> np.ndarray:
    random, region = np.random.default_rng(0), region_of(space, space.extents())
    even = space.scatter(random.normal(size=(PROBES, len(space.free))), 1)
    corners = region.confine(even + 16 * ~space.discrete * space.extents() * random.normal(size=even.shape))
    anchors = np.where(np.arange(PROBES)[:, None] % 2 == 0, corners, region.confine(even * space.discrete))
    return space.project(scattered(np, region, anchors, PROBES, random))


def probes(space: Space, like: PyTree) -> PyTree:
    """Points spread evenly; points on walls and in corners; and points at every distance from those and from 0."""
    return unflatten(_scattered(space), like)


def _from_cube(space: Space, cube: np.ndarray, least: np.ndarray, most: np.ndarray) -> np.ndarray:
    """Even draws. Between walls they keep to a box, and a simplex's widest share is what the rest leave."""
    blocks, is_kept = space.blocks(space.scatter(ndtri(cube), 1)), np.ones(len(cube), bool)
    for index, (one, inside, width) in enumerate(
        zip(space.domains, space.blocks(least + cube * (most - least)), space.blocks(most - least), strict=True)
    ):
        if isinstance(one, Simplex) and np.prod(np.sort(width)[0, :-1]) < 1 / math.factorial(width.size - 1):
            inside[:, width.argmax()] += 1 - inside.sum(axis=1)
            blocks[index], is_kept = inside, is_kept & (inside >= 0).all(axis=1)
        elif isinstance(one, Box):
            blocks[index] = inside
    return np.concatenate(blocks, axis=1)[is_kept]


def even_draws(space: Cut, known: np.ndarray, count: int, seed: int) -> np.ndarray:
    """About so many of Sobol's points that are allowed. They are sought in a box round the `known` ones."""
    from scipy.stats import qmc  # it takes half a second to import

    (lower, upper), padding = space.walls(), PADDING * np.ptp(known, axis=0) + PADDING**2 * space.extents()
    least, most = np.maximum(known.min(axis=0) - padding, lower), np.minimum(known.max(axis=0) + padding, upper)
    sobol, found = qmc.Sobol(known.shape[1], seed=seed), [known[:0]]
    while sum(map(len, found)) < count and sobol.num_generated < MOST_DRAWS:
        cube = sobol.random(max(DRAWS, sobol.num_generated)).clip(np.finfo(float).eps)
        drawn = _from_cube(space.whole, cube, least, most)
        found.append(drawn[space.allows(drawn)])
    return np.concatenate(found)


def space_of(factors: Factors, like: PyTree, where: Any) -> tuple[Space, Any]:
    """With `where`, traced as a function of the solver's point."""
    domain = jax.device_get(prepare_domain(factors.domain, like)[0])
    if where is None:
        return Space(domain, like), None
    where = checked_function("function `where`", all_true(factors.taking(where)), one_row(like), of="a point")
    space = Cut(domain, like, where)
    known, is_allowed = space.nearest(_scattered(space.whole))
    if is_allowed.any():
        space.anchors = even_draws(space, known[is_allowed], PROBES, 0)[: 8 * PROBES]
    if not len(space.anchors):
        raise ValueError(NOTHING_ALLOWED)
    return space, where
