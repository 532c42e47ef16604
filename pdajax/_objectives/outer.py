"""The `F` of `F(∫φ dq)`: a weighted mean over examples of a convex loss `ℓ`. It knows nothing of particles."""

import abc
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from pdajax._base.trees import PyTree, per_row, row_sums

Curvature = Callable[[Array], Array]


class Tangent(NamedTuple):
    """A loss, and the line that touches it at the predictions `u` with the slope `dual`: `ℓ*(dual) = dual·u − ℓ(u)`."""

    losses: Callable[[Array], Array]
    u: Array
    dual: Array

    def slopes(self, z: Array) -> Array:
        return jax.grad(lambda z: self.losses(z).sum())(z)


@dataclass(frozen=True, kw_only=True)
class Outer(abc.ABC):
    """It is a loss of predictions `z` on the examples that have these targets `y` and these `shares`."""

    y: PyTree = None
    shares: Array | None = None

    @abc.abstractmethod
    def losses(self, z: Array) -> Array:
        """`ℓ(zᵢ)` for each example."""

    @abc.abstractmethod
    def slopes(self, z: Array) -> Array:
        """The dual that these predictions ask for: `ℓ′(z)`, in the dual's own coordinates."""

    @abc.abstractmethod
    def curvature(self, z: Array) -> Curvature:
        """The map `v ↦ ℓ″(zᵢ)·vᵢ`."""

    @abc.abstractmethod
    def first_dual(self, z: Array) -> Array:
        """The dual that an average starts from."""

    @abc.abstractmethod
    def average_in(self, dual: Array, slopes: Array, rows: Any, weight: Array) -> Array:
        """`g ← g + weight·(ℓ′ − g)`, on average, given the slopes on a batch's `rows`."""

    @abc.abstractmethod
    def slack(self, z: Array) -> Array | None:
        """How far the risk would fall if each prediction could move freely, a moderate way; if there is such a way.

        It stands for the size of the risk, and unlike the risk it doesn't change with a constant in the loss.
        """

    @abc.abstractmethod
    def tangent(self, dual: Array, z: Array) -> tuple[Tangent, Array]:
        """The tangent of that slope, or of the nearest that the loss has, sought from `z`; and that slope as a dual."""

    def own_tangent(self, z: Array) -> tuple[Tangent, Array]:
        """`tangent`, for the slopes at `z`."""
        slopes = self.slopes(z)
        return Tangent(self.losses, z, slopes), slopes

    @property
    def plain(self) -> "Outer":
        """Itself, or the loss that it is the envelope of."""
        return self

    def has_branches(self, row: Any) -> bool:
        """Whether a slope at a prediction of this form may be taken at a brink, or the loss have a kink."""
        return False

    def supporting(self, tangent: Tangent, inside: Callable[[], Array]) -> Tangent:
        """One that is known to lie below the loss. `inside` gives predictions well within its domain."""
        return tangent

    def subgradient(self, z: Array, inside: Callable[[], Array]) -> tuple[Array, Array]:
        """The slopes of a `supporting` tangent near `z`, and how far it is below the risk there."""
        return self.slopes(z), jnp.zeros((), z.dtype)

    def unit_losses(self, dual: Array) -> Array:
        """What a tangent's losses leave out, where they are in units that the dual sets."""
        return jnp.zeros(len(dual), dual.dtype)

    def stiffest_curvature(self, z: Array) -> Curvature:
        """About the largest `curvature` that the predictions will meet on their way down from `z`."""
        return self.curvature(z)

    def within_reach(self, dual: Array, slopes: Array) -> Array:
        """The dual, moved as near to the slopes as it must be for a linear step between the two to mean anything."""
        return dual

    def envelope(self, z: Array) -> tuple[Array, Array] | None:
        """If the loss may have kinks, the dual and the softness for a smooth `enveloped` one."""
        return None

    def enveloped(self, dual: Array, softness: Array) -> "Outer":
        return self

    def largest_fall(self, promised: Array, count: int, is_regularised: Array) -> Array:
        """The most that the energy can fall, if its tangent promises this."""
        return promised

    def gain_over_constant(self, z: Array) -> Array | None:
        """How much lower the risk is than with their mean for every prediction, if that could stand for them."""
        return None

    def over(self, y: PyTree, shares: Array | None) -> Self:
        return replace(self, y=y, shares=shares)

    def weighted(self, values: Array) -> Array:
        """Each example's values times its share."""
        return values if self.shares is None else per_row(self.shares, values) * values

    def mean(self, values: Array) -> Array:
        """The weighted mean over examples, of the sum over a vector's entries."""
        return self.weighted(row_sums(values)).mean()

    def value(self, z: Array) -> Array:
        return jnp.asarray(self.mean(self.losses(z)))
