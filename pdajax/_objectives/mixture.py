"""A `Mixture`, as a network with `h = exp(l)` and `ℓ = −log z` whose figures are all kept in logarithms.

The outputs are `log z`, and a dual is `log(−g)`, so the slopes are `−log z`. Averaging duals then takes a geometric
mean, which has the same fixed point and soon forgets a start that was a hundred nats out. Features are relative to
`z`, and in those units `ℓ″` is 1.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_dataclass

from pdajax._objectives.examples import Examples
from pdajax._objectives.tiles import Pairwise, map_tiles, on_pairs, tile_rows
from pdajax._problem import Mixture
from pdajax._trees import PyTree, flatten

LARGEST_EXPONENT = 20.0  # past it `exp` goes on as a straight line, so that squared gradients fit in float32
LARGEST_LAG = 3.0  # a twentyfold change in a density, which the noise of a few particles rarely makes


def _log_integral(logs: Array, weights: Array | None) -> Array:
    if weights is None:
        return jax.nn.logsumexp(logs, axis=0) - math.log(len(logs))
    return jax.nn.logsumexp(logs, axis=0, b=weights[:, None])


def _bounded_exp(exponent: Array) -> Array:
    return jnp.exp(jnp.minimum(exponent, LARGEST_EXPONENT)) * (1 + jnp.maximum(exponent - LARGEST_EXPONENT, 0))


@register_dataclass
@dataclass(frozen=True)
class LogDensity:
    """What a mixture predicts with, in place of a neuron."""

    log_likelihood: Pairwise

    def __call__(self, theta: PyTree, x: PyTree) -> Array:
        return self.log_likelihood(theta, x)

    def outputs(self, particles: PyTree, x: PyTree, weights: Array | None) -> Array:
        most = tile_rows(self, particles, x)
        return map_tiles(lambda rows: _log_integral(on_pairs(self, particles, rows), weights), x, most)


class Likelihood(Examples):
    def __init__(self, problem: Mixture, like: PyTree) -> None:
        super().__init__(problem, like)
        self.x, self._density = problem.data, LogDensity(problem.log_likelihood)

    def outputs(self, theta: Array, weights: Array | None = None) -> Array:
        return self._density.outputs(self.shaped(theta), self.x, weights)

    def losses(self, z: Array) -> Array:
        return -z

    def slopes(self, z: Array) -> Array:
        return -z

    def rates(self, dual: Array, z: Array) -> Array:
        return -_bounded_exp(dual + z)

    def bend(self, z: Array) -> Callable[[Array], Array]:
        return lambda change: change

    def features(self, theta: Array, z: Array) -> Array:
        return _bounded_exp(on_pairs(self._density, self.shaped(theta), self.x) - z[None])

    def tile_rows(self, theta: Array, *, features: bool = False) -> int:
        return tile_rows(self._density, self.shaped(theta), self.x)

    def _pull_back(self, theta: Array, weights: Array | None, dual_of: Callable[[Array], Array], shares: Array) -> Any:
        logs, back = jax.vjp(lambda at: on_pairs(self._density, at, self.x), self.shaped(theta))
        z = _log_integral(logs, weights)
        exponent = logs + dual_of(z)[None]
        by_log = -shares[None] * jnp.exp(jnp.minimum(exponent, LARGEST_EXPONENT))
        return (-_bounded_exp(exponent) @ shares, flatten(back(by_log)[0])), z

    def first_dual(self, z: Array) -> Array:
        return self.slopes(z)

    def average_in(self, dual: Array, slopes: Array, rows: Any, weight: Array) -> Array:
        """A logarithm has no 0 for the rows outside a batch, so they stay, and the batch's move further.

        The force grows exponentially with the dual's lag behind the slopes, and a stiff force leaves only tiny steps.
        So the lag is bounded. A lag that all rows share would only change the temperature, and is taken out.
        """
        lag = (1 - jnp.minimum(weight * len(dual) / len(slopes), 1)) * (dual[rows] - slopes)
        lag = jnp.clip(lag, -LARGEST_LAG, LARGEST_LAG)
        return dual.at[rows].set(slopes + lag - _log_integral(lag, None))

    def slack(self, z: Array) -> Array:
        """Each density may double."""
        return jnp.asarray(math.log(2), z.dtype)
