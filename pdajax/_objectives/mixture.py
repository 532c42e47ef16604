"""Maximum likelihood: `φᵢ(θ) = exp l(θ, xᵢ)` under `ℓ = −log`, with every figure kept in logarithms.

The outputs are `log z`, and a dual is `log(−g)`, so the dual of the slopes is `−log z`. Averaging duals then takes a
geometric mean, which has the same fixed point and soon forgets a start that was a hundred nats out. Changes are
relative to `z`, and in those units `ℓ″` is 1.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import register_dataclass

from pdajax._base.trees import PyTree, Scalar, flatten, length, take, working_dtype
from pdajax._objectives.composite import Composite
from pdajax._objectives.features import Features
from pdajax._objectives.objective import Objective
from pdajax._objectives.outer import Curvature, Outer, Tangent
from pdajax._objectives.prepare_examples import prepare_inputs, prepare_shares
from pdajax._objectives.statement import Offers, Statement, squared_norm
from pdajax._objectives.stream import Stream
from pdajax._objectives.tiles import Pairwise, map_tiles, on_pairs, tile_rows

LARGEST_EXPONENT = 20.0  # past it `exp` goes on as a straight line, so that squared gradients fit in float32
LARGEST_LAG = 3.0  # a twentyfold change in a density, which the noise of a few particles rarely makes


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Mixture(Statement):
    """Maximum likelihood over mixing distributions. The risk is `−meanᵢ log E_q exp(l(θ, xᵢ))`.

    It is computed in logarithms, so densities may be far too small for a float. `predict` gives the mixture's log
    density, and a state's `dual` is minus an average of that. The other attributes are those of `Problem`.

    Attributes:
        log_likelihood: `l(θ, x)` for one particle and one row. Returns a scalar.
        data: The rows, on axis 0 of any pytree.

    Example:
        ```python
        mixture = pdajax.Mixture(log_likelihood=lambda mean, x: -((x - mean) ** 2) / 2, data=jnp.array([-2.0, 3.0]))
        ```
    """

    log_likelihood: Callable[[PyTree, PyTree], Array]
    data: PyTree
    lambda1: Scalar = 0
    lambda2: Scalar = 0
    regularizer: Callable[[PyTree], Scalar] = squared_norm
    domain: PyTree = None
    sample_weight: Any = None
    constraints: Any = ()

    _functions: ClassVar[tuple[str, ...]] = ("log_likelihood",)

    @property
    def _offers(self) -> Offers:
        return Offers(dual=True, rows=True, mixture=True)

    def _checked(self, particles: PyTree) -> dict[str, Any]:
        if isinstance(self.data, Stream):
            raise TypeError("A Mixture's data must be the rows themselves, not a Stream.")
        function, x, output = prepare_inputs(self.log_likelihood, particles, self.data, "log_likelihood", "data")
        if output.shape != ():
            raise ValueError(f"The log_likelihood must return a scalar, but gave shape {output.shape}.")
        shares = prepare_shares(self.sample_weight, length(x), working_dtype(particles))
        return {"log_likelihood": function, "data": x, "sample_weight": shares}

    def _objective(self, like: PyTree) -> Objective:
        x, shares = self.data, self.sample_weight
        if shares is not None:  # a row that doesn't count may be impossible, and 0·∞ is NaN
            x = take(x, jnp.where(shares > 0, jnp.arange(len(shares)), jnp.argmax(shares)))
        return Composite(self, like, self._predictor(), x, NegativeLog(shares=shares))

    def _dual_shape(self, particles: PyTree) -> tuple[int, ...]:
        return (length(self.data),)

    def _predictor(self) -> Features:
        return LogDensity(self.log_likelihood)


def _log_integral(logs: Array, weights: Array | None) -> Array:
    if weights is None:
        return jax.nn.logsumexp(logs, axis=0) - math.log(len(logs))
    return jax.nn.logsumexp(logs, axis=0, b=weights[:, None])


def bounded_exp(exponent: Array) -> Array:
    return jnp.exp(jnp.minimum(exponent, LARGEST_EXPONENT)) * (1 + jnp.maximum(exponent - LARGEST_EXPONENT, 0))


def _bounded_lag(lag: Array) -> Array:
    """The force grows exponentially with the dual's lag behind the slopes, and a stiff force leaves only tiny steps.

    So the lag is bounded. A lag that all rows share would only change the temperature, and is taken out.
    """
    lag = jnp.clip(lag, -LARGEST_LAG, LARGEST_LAG)
    return lag - _log_integral(lag, None)


@register_dataclass
@dataclass(frozen=True)
class LogDensity(Features):
    log_likelihood: Pairwise

    def __call__(self, theta: PyTree, x: PyTree) -> Array:
        return self.log_likelihood(theta, x)

    def outputs(self, particles: PyTree, x: PyTree, weights: Array | None) -> Array:
        most = tile_rows(self, particles, x)
        return map_tiles(lambda rows: _log_integral(on_pairs(self, particles, rows), weights), x, most)

    def changes(self, particles: PyTree, x: PyTree, z: Array) -> Array:
        return bounded_exp(on_pairs(self, particles, x) - z[None])

    def in_units(self, theta: PyTree, x: PyTree, dual: Array) -> Array:
        return jnp.exp(self(theta, x) + dual)

    def pull_back(
        self, particles: PyTree, x: PyTree, weights: Array | None, dual_of: Callable[[Array], Array], shares: Array
    ) -> Any:
        logs, back = jax.vjp(lambda at: on_pairs(self, at, x), particles)
        z = _log_integral(logs, weights)
        exponent = logs + dual_of(z)[None]
        by_log = -shares[None] * jnp.exp(jnp.minimum(exponent, LARGEST_EXPONENT))
        return (-bounded_exp(exponent) @ shares, flatten(back(by_log)[0])), z


class NegativeLog(Outer):
    def losses(self, z: Array) -> Array:
        return -z

    def slopes(self, z: Array) -> Array:
        return -z

    def curvature(self, z: Array) -> Curvature:
        return lambda change: change

    def first_dual(self, z: Array) -> Array:
        return self.slopes(z)

    def average_in(self, dual: Array, slopes: Array, rows: Any, weight: Array) -> Array:
        """A logarithm has no 0 for the rows outside a batch, so they stay, and the batch's move further."""
        lag = (1 - jnp.minimum(weight * len(dual) / len(slopes), 1)) * (dual[rows] - slopes)
        return dual.at[rows].set(slopes + _bounded_lag(lag))

    def slack(self, z: Array) -> Array:
        """Each density may double."""
        return jnp.asarray(math.log(2), z.dtype)

    def tangent(self, dual: Array, z: Array) -> tuple[Tangent, Array]:
        """The densities are measured in units of the ones that the dual asks for, so that none underflows."""

        def losses(z: Array) -> Array:
            return jnp.where(z < np.exp(LARGEST_EXPONENT / 2), -jnp.log(z), jnp.inf)  # beyond, `changes` may saturate

        return Tangent(losses, jnp.ones_like(dual), -jnp.ones_like(dual)), dual

    def own_tangent(self, z: Array) -> tuple[Tangent, Array]:
        return self.tangent(self.slopes(z), z)

    def unit_losses(self, dual: Array) -> Array:
        return dual

    def within_reach(self, dual: Array, slopes: Array) -> Array:
        return slopes + _bounded_lag(dual - slopes)

    def largest_fall(self, promised: Array, count: int, is_regularised: Array) -> Array:
        """With no regulariser, Jensen's inequality does better than the tangent. A saturated promise is no bound."""
        least = 1 if self.shares is None else jnp.where(self.shares > 0, self.shares, 1).min()
        is_exact = (1 + promised) * count / least < np.exp(LARGEST_EXPONENT)
        return jnp.where(is_exact, jnp.where(is_regularised, promised, jnp.log1p(promised)), jnp.inf)
