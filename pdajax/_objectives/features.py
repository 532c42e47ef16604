"""The `φ` of `F(∫φ dq)`: what one particle gives on each example. It knows nothing of `F`."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from pdajax._base.traced import is_fixed, traced
from pdajax._base.trees import PyTree, flatten, length, per_row, row_sums, working_dtype
from pdajax._objectives.tiles import Pairwise, map_tiles, on_pairs, tile_rows


class Features(abc.ABC):
    """Its `outputs` stand for `∫φ dq`, and a dual for a slope of `F`, in coordinates that it shares with an `Outer`."""

    @abc.abstractmethod
    def __call__(self, theta: PyTree, x: PyTree) -> Array:
        """The user's function, of one particle and one example."""

    @abc.abstractmethod
    def outputs(self, particles: PyTree, x: PyTree, weights: Array | None) -> Array:
        """The predictions `z`, in bounded memory."""

    @abc.abstractmethod
    def changes(self, particles: PyTree, x: PyTree, z: Array) -> Array:
        """How `z` changes as mass is added at each particle. It holds every pair, so it is for one tile."""

    @abc.abstractmethod
    def pull_back(
        self, particles: PyTree, x: PyTree, weights: Array | None, dual_of: Callable[[Array], Array], shares: Array
    ) -> tuple[tuple[Array, Array], Array]:
        """For one tile: `Σᵢ sharesᵢ·gᵢ·φᵢ(θ)` and its gradient for each particle, with `g = dual_of(z)`; and `z`."""

    def in_units(self, theta: PyTree, x: PyTree, dual: Array) -> Array:
        """`φ` for one particle and one example, exactly, in the units of the tangent that has this dual."""
        return jnp.asarray(self(theta, x), dual.dtype)

    def mean_change(self, particles: PyTree, x: PyTree, z: Array) -> Array:
        return self.changes(particles, x, z).mean(axis=0)

    def tile_rows(self, particles: PyTree, x: PyTree, *, changes: bool) -> int:
        """How many examples fit in a tile with these particles, for sums over them or for their `changes`."""
        return tile_rows(self, particles, x)


class Factored(abc.ABC):
    """A neuron `readout(θ)·feature(θ, x)` with a scalar feature. Its sum over particles is a matrix product."""

    @abc.abstractmethod
    def _readout(self, theta: PyTree) -> Array: ...

    @abc.abstractmethod
    def _feature(self, theta: PyTree, x: PyTree) -> Array: ...

    def __call__(self, theta: PyTree, x: PyTree) -> Array:
        return self._readout(theta) * self._feature(theta, x)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TracedFactors(Factored):
    readout: Any
    feature: Any

    def _readout(self, theta: PyTree) -> Array:
        return self.readout(theta)

    def _feature(self, theta: PyTree, x: PyTree) -> Array:
        return self.feature(theta, x)


def traced_pairwise(name: str, function: Any, first: PyTree, row: PyTree) -> Any:
    """`traced`, for a function that may be a `Factored` neuron, and then stays one."""
    if not isinstance(function, Factored) or is_fixed(function):
        return traced(name, function, first, row)
    readout, feature = (Partial(method, function) for method in (type(function)._readout, type(function)._feature))
    return TracedFactors(traced(name, readout, first), traced(name, feature, first, row))


def _integral(readout: Array, features: Array, weights: Array | None) -> Array:
    if weights is None:
        return jnp.tensordot(features, readout, (0, 0)) / len(readout)
    return jnp.tensordot(features, per_row(weights, readout) * readout, (0, 0))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Neurons(Features):
    """`φᵢ(θ) = h(θ, xᵢ)`, as it is."""

    neuron: Pairwise

    def __call__(self, theta: PyTree, x: PyTree) -> Array:
        return self.neuron(theta, x)

    def _on_each_pair(self) -> Pairwise:
        return self.neuron._feature if isinstance(self.neuron, Factored) else self.neuron

    def _factors(self, particles: PyTree, x: PyTree) -> tuple[Array, Array]:
        """A readout for each particle and features for each pair, whose product is `h`."""
        neuron = self.neuron
        readout = jax.vmap(neuron._readout)(particles) if isinstance(neuron, Factored) else jnp.ones(length(particles))
        return readout.astype(working_dtype(particles)), on_pairs(self._on_each_pair(), particles, x)

    def outputs(self, particles: PyTree, x: PyTree, weights: Array | None) -> Array:
        most = self.tile_rows(particles, x, changes=False)
        return map_tiles(lambda rows: _integral(*self._factors(particles, rows), weights), x, most)

    def changes(self, particles: PyTree, x: PyTree, z: Array) -> Array:
        return on_pairs(self.neuron, particles, x)

    def mean_change(self, particles: PyTree, x: PyTree, z: Array) -> Array:
        return self.outputs(particles, x, None)

    def tile_rows(self, particles: PyTree, x: PyTree, *, changes: bool) -> int:
        return tile_rows(self.neuron if changes else self._on_each_pair(), particles, x)

    def pull_back(
        self, particles: PyTree, x: PyTree, weights: Array | None, dual_of: Callable[[Array], Array], shares: Array
    ) -> Any:
        (readout, features), back = jax.vjp(lambda at: self._factors(at, x), particles)
        z = _integral(readout, features, weights)
        g = dual_of(z)
        g = per_row(shares, g) * g
        by_readout = jnp.tensordot(features, g, features.ndim - 1)
        # For a scalar readout a broadcast fuses with the backward pass, where a matrix product would not.
        by_feature = readout @ g.T if readout.ndim > 1 else per_row(readout, features) * g[None]
        return (row_sums(readout * by_readout), flatten(back((by_readout, by_feature))[0])), z


@dataclass(frozen=True)
class Shifted(Features):
    """Additive features, with a constant added to each prediction. An example pairs an input with its constant."""

    inner: Features

    def __call__(self, theta: PyTree, x: PyTree) -> Array:
        return self.inner(theta, x[0])

    def outputs(self, particles: PyTree, x: PyTree, weights: Array | None) -> Array:
        return self.inner.outputs(particles, x[0], weights) + x[1]

    def changes(self, particles: PyTree, x: PyTree, z: Array) -> Array:
        return self.inner.changes(particles, x[0], z)

    def tile_rows(self, particles: PyTree, x: PyTree, *, changes: bool) -> int:
        return self.inner.tile_rows(particles, x[0], changes=changes)

    def pull_back(
        self, particles: PyTree, x: PyTree, weights: Array | None, dual_of: Callable[[Array], Array], shares: Array
    ) -> Any:
        sums, z = self.inner.pull_back(particles, x[0], weights, lambda z: dual_of(z + x[1]), shares)
        return sums, z + x[1]
