"""Sums over pairs, a tile at a time, so that no matrix of all the pairs is ever held.

A tile is every particle against a run of rows. Particles are never split, so the same code runs sharded, and
only the sums over particles communicate.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdajax._base.jaxprs import equations
from pdajax._base.trees import PyTree, device_count, length, working_dtype

Pairwise = Callable[[PyTree, PyTree], Any]

TILE_ENTRIES = 2**20  # 4 MB of float32: large enough for matrix products, and near the size of a cache
WIDER = 64  # an accelerator's tiles, over a CPU's: 256 MB. There each turn of a loop is a round trip to the host
MIN_TILE_ROWS = 16
UNSPLIT = 4  # tiles: so little data is left whole, as two passes over it can then share their first half


def on_pairs(function: Pairwise, particles: PyTree, rows: PyTree) -> Any:
    """`function(θᵣ, rowᵢ)`, with particles on axis 0 and rows on axis 1. For one tile only."""
    values = jax.vmap(jax.vmap(function, (None, 0)), (0, None))(particles, rows)
    return jax.tree.map(lambda value: jnp.asarray(value, working_dtype(particles)), values)


def _shapes_made(program: Any) -> Iterator[tuple[int, ...]]:
    return (getattr(value.aval, "shape", ()) for equation in equations(program) for value in equation.outvars)


def tile_rows(function: Pairwise, particles: PyTree, rows: PyTree) -> int:
    """How many rows fit in a tile, allowing for the widest value that the function makes of each pair."""
    m, n = 101, 103  # sizes by which to recognise the two axes

    def resized(tree: PyTree, count: int) -> PyTree:
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct((count, *a.shape[1:]), a.dtype), tree)

    program = jax.make_jaxpr(lambda *pair: on_pairs(function, *pair))(resized(particles, m), resized(rows, n))
    width = max(
        (math.prod(shape) // (m * n) for shape in _shapes_made(program) if m in shape and n in shape), default=1
    )
    most = max(TILE_ENTRIES * device_count(particles) // (length(particles) * max(width, 1)), MIN_TILE_ROWS)
    return UNSPLIT * most if length(rows) <= UNSPLIT * most else most


def scan_tiles(
    function: Callable[[PyTree, Array], tuple[PyTree, PyTree]], rows: PyTree, most: int, zero: PyTree
) -> tuple[PyTree, PyTree]:
    """Add up the first results of `function(tile, fresh)`, and join the second, over runs of `most` rows.

    On an accelerator the runs are `WIDER` times as long.
    """
    if length(rows) <= most:
        return _scan(function, rows, most, zero)
    return lax.platform_dependent(
        cpu=lambda: _scan(function, rows, most, zero), default=lambda: _scan(function, rows, WIDER * most, zero)
    )


def _scan(
    function: Callable[[PyTree, Array], tuple[PyTree, PyTree]], rows: PyTree, most: int, zero: PyTree
) -> tuple[PyTree, PyTree]:
    """The last tile overlaps the one before, rather than be padded. `fresh` is false for the rows counted already.

    Rows on several devices are cut into as many parts, and a tile is the same run of each: so none leaves its device.
    """
    if length(rows) <= most:
        return function(rows, jnp.ones(length(rows), bool))
    parts = math.gcd(device_count(rows), length(rows))
    n = length(rows) // parts
    count = -(-length(rows) // most)
    size = -(-n // count)
    count = -(-n // size)

    def split(leaf: Array) -> Array:
        return leaf.reshape(parts, -1, *leaf.shape[1:])

    @jax.checkpoint  # or a gradient through this would keep every tile
    def add(total: PyTree, first: Array) -> tuple[PyTree, PyTree]:
        start = jnp.minimum(first, n - size)
        tile = jax.tree.map(
            lambda leaf: lax.collapse(lax.dynamic_slice_in_dim(split(leaf), start, size, 1), 0, 2), rows
        )
        term, mapped = function(tile, jnp.tile(start + jnp.arange(size) >= first, parts))
        return jax.tree.map(jnp.add, total, term), jax.tree.map(split, mapped)

    def join(tiles: Array) -> Array:
        tiles = jnp.moveaxis(tiles, 1, 0)
        whole, rest = lax.collapse(tiles[:, :-1], 1, 3), tiles[:, -1, count * size - n :]
        return lax.collapse(jnp.concatenate([whole, rest], axis=1), 0, 2)

    total, tiles = lax.scan(add, zero, jnp.arange(count) * size)
    return total, jax.tree.map(join, tiles)


def map_tiles(function: Callable[[PyTree], PyTree], rows: PyTree, most: int) -> PyTree:
    """Apply `function` to runs of at most `most` rows, and join the results."""
    return scan_tiles(lambda tile, _: (None, function(tile)), rows, most, None)[1]


def sum_tiles(function: Callable[[PyTree, Array], PyTree], rows: PyTree, most: int, zero: PyTree) -> PyTree:
    """Add up `function(tile, fresh)` over runs of at most `most` rows."""
    return scan_tiles(lambda tile, fresh: (function(tile, fresh), None), rows, most, zero)[0]


def map_points(function: Callable[[PyTree], PyTree], points: PyTree) -> PyTree:
    """`vmap` of a function of one particle, in runs short enough for the widest value that it makes."""
    m = 101  # a size by which to recognise the axis
    resized = jax.tree.map(lambda a: jax.ShapeDtypeStruct((m, *a.shape[1:]), a.dtype), points)
    shapes = _shapes_made(jax.make_jaxpr(jax.vmap(function))(resized))
    width = max((math.prod(shape) // m for shape in shapes if m in shape), default=1)
    return map_tiles(jax.vmap(function), points, max(TILE_ENTRIES // max(width, 1), MIN_TILE_ROWS))
