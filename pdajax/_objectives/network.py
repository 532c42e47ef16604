"""A `Problem` on finite data: a neuron, a loss and examples."""

import abc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdajax._objectives.examples import Examples
from pdajax._objectives.tiles import Pairwise, map_tiles, on_pairs, tile_rows
from pdajax._problem import Problem
from pdajax._trees import PyTree, flatten, length, per_row, row_sums, working_dtype

# The near moves that `slack` tries, in units of the predictions' spread: one uphill, none, and then downhill ones. The
# best of them gains at least 8/9 of a parabola's fall. The far ones go on, to 2¹⁴ times the spread or 1.
NEAR = np.array([-(0.5**8), 0, *2.0 ** np.arange(-9, 1)])
FAR = 14
LEVEL = 1.01  # a loss has a floor if the longest move gains no more than this, times the best of the rest


class Factored(abc.ABC):
    """A neuron `readout(θ)·feature(θ, x)` with a scalar feature. Its sum over particles is a matrix product."""

    @abc.abstractmethod
    def _readout(self, theta: PyTree) -> Array: ...

    @abc.abstractmethod
    def _feature(self, theta: PyTree, x: PyTree) -> Array: ...

    def __call__(self, theta: PyTree, x: PyTree) -> Array:
        return self._readout(theta) * self._feature(theta, x)


def _on_each_pair(neuron: Pairwise) -> Pairwise:
    return neuron._feature if isinstance(neuron, Factored) else neuron


def _factors(neuron: Pairwise, particles: PyTree, x: PyTree) -> tuple[Array, Array]:
    """A readout for each particle and features for each pair, whose product is `h`."""
    readout = jax.vmap(neuron._readout)(particles) if isinstance(neuron, Factored) else jnp.ones(length(particles))
    return readout.astype(working_dtype(particles)), on_pairs(_on_each_pair(neuron), particles, x)


def _integral(readout: Array, features: Array, weights: Array | None) -> Array:
    if weights is None:
        return jnp.tensordot(features, readout, (0, 0)) / len(readout)
    return jnp.tensordot(features, per_row(weights, readout) * readout, (0, 0))


def network_outputs(neuron: Pairwise, particles: PyTree, x: PyTree, weights: Array | None = None) -> Array:
    """`zᵢ = Σᵣ wᵣ·h(θᵣ, xᵢ)`."""
    most = tile_rows(_on_each_pair(neuron), particles, x)
    return map_tiles(lambda rows: _integral(*_factors(neuron, particles, rows), weights), x, most)


class Network(Examples):
    def __init__(self, problem: Problem, like: PyTree) -> None:
        super().__init__(problem, like)
        (self.x, self.y), self.shares = problem.data, problem.sample_weight

    def outputs(self, theta: Array, weights: Array | None = None) -> Array:
        return network_outputs(self.problem.neuron, self.shaped(theta), self.x, weights)

    def losses(self, z: Array) -> Array:
        return jnp.asarray(jax.vmap(self.problem.loss)(z, self.y), z.dtype)

    def slopes(self, z: Array) -> Array:
        return jax.grad(lambda z: self.losses(z).sum())(z)

    def rates(self, dual: Array, z: Array) -> Array:
        return dual

    def bend(self, z: Array) -> Callable[[Array], Array]:
        return jax.linearize(self.slopes, z)[1]

    def features(self, theta: Array, z: Array) -> Array:
        return on_pairs(self.problem.neuron, self.shaped(theta), self.x)

    def mean_features(self, theta: Array, z: Array) -> Array:
        return self.outputs(theta)

    def tile_rows(self, theta: Array, *, features: bool = False) -> int:
        neuron = self.problem.neuron
        return tile_rows(neuron if features else _on_each_pair(neuron), self.shaped(theta), self.x)

    def _pull_back(self, theta: Array, weights: Array | None, dual_of: Callable[[Array], Array], shares: Array) -> Any:
        (readout, features), back = jax.vjp(lambda at: _factors(self.problem.neuron, at, self.x), self.shaped(theta))
        z = _integral(readout, features, weights)
        g = dual_of(z)
        g = per_row(shares, g) * g
        by_readout = jnp.tensordot(features, g, features.ndim - 1)
        # For a scalar readout a broadcast fuses with the backward pass, where a matrix product would not.
        by_feature = readout @ g.T if readout.ndim > 1 else per_row(readout, features) * g[None]
        return (row_sums(readout * by_readout), flatten(back((by_readout, by_feature))[0])), z

    def first_dual(self, z: Array) -> Array:
        return jnp.zeros_like(z)

    def average_in(self, dual: Array, slopes: Array, rows: Any, weight: Array) -> Array:
        """On a batch of `b` rows, `ℓ′` counts `n/b` times there and is 0 elsewhere."""
        if rows is ...:
            return dual + weight * (slopes - dual)
        return ((1 - weight) * dual).at[rows].add(weight * len(dual) / len(slopes) * slopes)

    def slack(self, z: Array) -> Array:
        """Each prediction moves downhill: to its loss's floor or, if there is none, by the spread of them all.

        It sets out from a little uphill, so that an exact fit still leaves a scale to call itself settled against.
        """
        centre = self.weighted(z).mean(axis=0, keepdims=True)
        spread = jnp.sqrt(self.mean((z - centre) ** 2))
        spread = jnp.where(spread > 0, spread, 1)
        ratio = 2 * jnp.minimum(spread, 1) ** (-1 / FAR)
        reaches = spread * jnp.concatenate([NEAR.astype(z.dtype), ratio ** jnp.arange(1, FAR + 1, dtype=z.dtype)])
        slopes = self.slopes(z)
        downhill = -slopes / per_row(jnp.maximum(jnp.sqrt(row_sums(slopes**2)), jnp.finfo(z.dtype).tiny), z)
        tried = jax.vmap(lambda reach: self.losses(z + reach * downhill))(reaches)
        falls = jnp.where(jnp.isfinite(tried[:1]), tried[:1], tried[1:2]) - tried
        falls = jnp.where(falls > 0, falls, 0)
        far, near = falls[:-1].max(axis=0), falls[: len(NEAR)].max(axis=0)
        return self.mean(jnp.where(falls[-1] <= LEVEL * far, far, near))
