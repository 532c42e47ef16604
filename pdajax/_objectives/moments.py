"""The general `F(∫φ dq)`: any features under any convex function. It is a `Composite` of one row."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import register_dataclass

from pdajax._base.trees import PyTree, Scalar, take, unflatten, working_dtype
from pdajax._numerics.quasi_newton import Landscape, minimize
from pdajax._objectives.composite import Composite
from pdajax._objectives.features import Neurons
from pdajax._objectives.forms import checked_function, one_row, result_form, scalar_function
from pdajax._objectives.loss import Loss
from pdajax._objectives.objective import Objective
from pdajax._objectives.outer import Curvature, Tangent
from pdajax._objectives.statement import Offers, Statement, squared_norm

TANGENT_STEPS, TANGENT_MEMORY = 200, 16  # of L-BFGS, on the loss alone. Stopping short only loosens a bound


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Moments(Statement):
    """Any convex function of means: the risk is `loss(E_q features(θ))`. The other attributes are those of `Problem`.

    It has a dual, so every solver and diagnostic takes it. That dual is one row, with the features' leaves flattened
    side by side.

    Attributes:
        features: `φ(θ)` for one particle. Returns an array, or a pytree of them.
        loss: A convex scalar function of their means, shaped as they are. Outside its domain it may be infinite or
            NaN, as `−log det` is. It must be finite at the starting particles, unless the solver is
            `ConicDescent`.

    Example:
        ```python
        design = pdajax.Moments(
            features=lambda x: jnp.outer(jnp.array([1, x]), jnp.array([1, x])),
            loss=lambda information: -jnp.linalg.slogdet(information)[1],
            domain=pdajax.domains.Box(lower=-1, upper=1),
        )
        ```
    """

    features: Callable[[PyTree], PyTree]
    loss: Callable[[PyTree], Array]
    lambda1: Scalar = 0
    lambda2: Scalar = 0
    regularizer: Callable[[PyTree], Scalar] = squared_norm
    domain: PyTree = None
    constraints: Any = ()

    _functions: ClassVar[tuple[str, ...]] = "features", "loss"

    @property
    def _offers(self) -> Offers:
        return Offers(dual=True, additive=True, edged=True)

    def _means(self, particles: PyTree) -> PyTree:
        """Their form."""
        dtype = working_dtype(particles)
        found = result_form(self.features, one_row(particles, dtype))
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, dtype), found)

    def _checked(self, particles: PyTree) -> dict[str, Any]:
        one = one_row(particles, working_dtype(particles))
        traced = replace(self, features=checked_function("function `features`", self.features, one))
        if not traced._dual_shape(particles)[1]:
            raise ValueError("features must return an array, or a pytree of them, but gave no numbers.")
        loss = scalar_function("loss", self.loss, traced._means(particles), of="the features' means")
        return {"features": traced.features, "loss": loss}

    def _objective(self, like: PyTree) -> Objective:
        model = jax.tree.map(lambda leaf: np.zeros((1, *leaf.shape), leaf.dtype), self._means(like))

        def features(theta: PyTree, _: Array) -> Array:
            return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(self.features(theta))])

        def loss(z: Array, _: None) -> Array:
            return self.loss(take(unflatten(z[None], model), 0))

        outer = Convex(loss=loss, is_smooth=getattr(self.loss, "is_smooth", False))
        return Composite(self, like, Neurons(features), jnp.zeros(1), outer)

    def _dual_shape(self, particles: PyTree) -> tuple[int, ...]:
        return 1, sum(leaf.size for leaf in jax.tree.leaves(self._means(particles)))


@dataclass(frozen=True, kw_only=True)
class Convex(Loss):
    """A loss of one long prediction, of whose domain and whose units nothing is known."""

    is_smooth: bool = False  # whatever its program holds, as a design's named criterion says of itself

    def has_branches(self, row: Any) -> bool:
        return not self.is_smooth and super().has_branches(row)

    def first_dual(self, z: Array) -> Array:
        """It may have no slope of 0, as `−log det` hasn't."""
        return self.slopes(z)

    def slack(self, z: Array) -> None:
        """One prediction has no spread to say how far is moderate."""

    def stiffest_curvature(self, z: Array) -> Curvature:
        return self.curvature(z)

    def tangent(self, dual: Array, z: Array) -> tuple[Tangent, Array]:
        """By descent on `F(u) − ⟨g, u⟩`. Wherever that ends, the tangent there is exact for its own slope."""

        def evaluate(u: Array) -> tuple[Array, Array]:
            return self.losses(u) - jnp.sum(dual * u, axis=1), self.slopes(u) - dual

        size = jnp.mean(z**2) + jnp.finfo(z.dtype).tiny
        landscape = Landscape(
            evaluate, lambda u: jnp.full_like(u, size), lambda u: u, lambda u, _: jnp.zeros(u.shape, bool)
        )
        u = minimize(landscape, z, TANGENT_STEPS, memory=TANGENT_MEMORY).points
        return Tangent(self.losses, u, self.slopes(u)), self.slopes(u)
