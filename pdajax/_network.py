"""Sums over examples and particles, a tile at a time, so that no n × M matrix is ever held.

A tile is every particle against a run of examples. Particles are never split, so the same code
runs sharded, and only the sums over particles communicate.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdajax._objectives.network import Factored
from pdajax._trees import PyTree, length, per_row, row_sums, working_dtype

Neuron = Callable[[PyTree, PyTree], Array]

TILE_ENTRIES = 2**20
MIN_TILE_ROWS = 16


def full_precision() -> Any:
    """Accelerators round float32 products by default, and 1/λ₂ magnifies that. A user's setting wins."""
    return jax.default_matmul_precision(jax.config.values["jax_default_matmul_precision"] or "highest")


def activations(neuron: Neuron, particles: PyTree, x: PyTree) -> Array:
    """`h(θᵣ, xᵢ)`, particles on axis 0 and examples on axis 1. For one tile only."""
    with full_precision():
        h = jax.vmap(jax.vmap(neuron, (None, 0)), (0, None))(particles, x)
    return jnp.asarray(h, working_dtype(particles))


def _factors(neuron: Neuron, particles: PyTree, x: PyTree) -> tuple[Array, Array]:
    """A readout for each particle and features for each pair, whose product is `h`."""
    dtype = working_dtype(particles)
    if isinstance(neuron, Factored):
        return jax.vmap(neuron._readout)(particles).astype(dtype), activations(neuron._feature, particles, x)
    return jnp.ones(length(particles), dtype), activations(neuron, particles, x)


def _mean_product(readout: Array, features: Array) -> Array:
    with full_precision():
        return jnp.tensordot(features, readout, (0, 0)) / len(readout)


def tile_rows(neuron: Neuron, particles: PyTree, x: PyTree) -> int:
    """How many examples fit in a tile, allowing for the widest value the neuron makes of each pair."""
    m, n = 101, 103  # sizes by which to recognise the two axes

    def resized(tree: PyTree, rows: int) -> PyTree:
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct((rows, *a.shape[1:]), a.dtype), tree)

    program = jax.make_jaxpr(lambda *pair: activations(neuron, *pair))(resized(particles, m), resized(x, n))
    shapes = [getattr(value.aval, "shape", ()) for step in program.eqns for value in step.outvars]
    width = max((math.prod(shape) // (m * n) for shape in shapes if m in shape and n in shape), default=1)
    devices = max(jax.typeof(jax.tree.leaves(particles)[0]).sharding.mesh.size, 1)
    return max(TILE_ENTRIES * devices // (length(particles) * max(width, 1)), MIN_TILE_ROWS)


def _summed_rows(neuron: Neuron, particles: PyTree, x: PyTree) -> int:
    return tile_rows(neuron._feature if isinstance(neuron, Factored) else neuron, particles, x)


def _tiling(n: int, most: int) -> tuple[int, int]:
    count = -(-n // most)
    return count, -(-n // count)


def _slice(rows: PyTree, start: Array, size: int) -> PyTree:
    return jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, size), rows)


def map_tiles(function: Callable[[PyTree], PyTree], rows: PyTree, most: int) -> PyTree:
    """Apply `function` to runs of at most `most` rows, and join the results."""
    n = length(rows)
    count, size = _tiling(n, most)
    if count == 1:
        return function(rows)
    starts = jnp.minimum(jnp.arange(count) * size, n - size)  # the last tile overlaps, rather than pad
    tiles = lax.map(lambda start: function(_slice(rows, start, size)), starts)
    repeated = count * size - n
    return jax.tree.map(lambda a: jnp.concatenate([a[:-1].reshape(-1, *a.shape[2:]), a[-1, repeated:]]), tiles)


def sum_tiles(function: Callable[[PyTree, Array], PyTree], rows: PyTree, most: int, zero: PyTree) -> PyTree:
    """Add up `function(tile, fresh)`, where `fresh` is false for rows that an earlier tile counted."""
    n = length(rows)
    count, size = _tiling(n, most)
    if count == 1:
        return function(rows, jnp.ones(n, bool))

    def add(total: PyTree, first: Array) -> tuple[PyTree, None]:
        start = jnp.minimum(first, n - size)
        term = function(_slice(rows, start, size), start + jnp.arange(size) >= first)
        return jax.tree.map(jnp.add, total, term), None

    return lax.scan(add, zero, jnp.arange(count) * size)[0]


def outputs(neuron: Neuron, particles: PyTree, x: PyTree, weights: Array | None = None) -> Array:
    """`zᵢ = (1/M) Σᵣ h(θᵣ, xᵢ)`, with each term times its weight if there are any."""

    def tile(rows: PyTree) -> Array:
        readout, features = _factors(neuron, particles, rows)
        return _mean_product(readout if weights is None else per_row(weights, readout) * readout, features)

    return map_tiles(tile, x, _summed_rows(neuron, particles, x))


def pull_back(
    neuron: Neuron, particles: PyTree, x: PyTree, extra: PyTree, dual: Callable[[Array, PyTree], Array]
) -> tuple[Array, PyTree]:
    """`(1/n) Σᵢ gᵢ·h(θᵣ, xᵢ)` and its gradient for each particle, with `g = dual(z, extra)` held fixed.

    `z` shares its forward pass with the gradient. The compiler drops whatever goes unused, so a
    `dual` that ignores `z` sums nothing over particles.
    """

    def term(rows: PyTree, fresh: Array) -> tuple[Array, PyTree]:
        (readout, features), back = jax.vjp(lambda theta: _factors(neuron, theta, rows[0]), particles)
        g = dual(_mean_product(readout, features), rows[1])
        g = jnp.where(per_row(fresh, g), g / length(x), 0)
        by_readout = jnp.tensordot(features, g, features.ndim - 1)
        # For a scalar readout a broadcast fuses with the backward pass, where a matrix product would not.
        by_feature = readout @ g.T if readout.ndim > 1 else per_row(readout, features) * g[None]
        return row_sums(readout * by_readout), back((by_readout, by_feature))[0]

    zero = jnp.zeros(length(particles), working_dtype(particles)), jax.tree.map(jnp.zeros_like, particles)
    with full_precision():
        return sum_tiles(term, (x, extra), _summed_rows(neuron, particles, x), zero)
