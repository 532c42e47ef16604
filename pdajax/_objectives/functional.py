"""A `Functional`, of whose first variation only the gradient at the particles is known: `M·∂F/∂θᵣ`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_dataclass

from pdajax._base.trees import PyTree, Scalar, working_dtype
from pdajax._objectives.forms import scalar_function
from pdajax._objectives.objective import Field, Objective
from pdajax._objectives.scale import cost_of_shrinking
from pdajax._objectives.statement import Offers, Statement, squared_norm


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Functional(Statement):
    """Any risk that can be differentiated. The other attributes are those of `Problem`.

    Attributes:
        energy: The risk, as a function of all the particles, stacked on axis 0. It must not depend on their order.

    Example:
        ```python
        spread = pdajax.Functional(energy=lambda particles: (particles.var() - 4) ** 2, lambda1=1e-2, lambda2=1e-2)
        ```
    """

    energy: Callable[[PyTree], Array]
    lambda1: Scalar = 0
    lambda2: Scalar
    regularizer: Callable[[PyTree], Scalar] = squared_norm
    domain: PyTree = None

    _functions: ClassVar[tuple[str, ...]] = ("energy",)

    @property
    def _offers(self) -> Offers:
        return Offers(first_variation=False, convex=False)

    def _checked(self, particles: PyTree) -> dict[str, Any]:
        dtype = working_dtype(particles)
        form = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, dtype), particles)
        return {"energy": scalar_function("energy", self.energy, form)}

    def _objective(self, like: PyTree) -> Objective:
        return Opaque(self, like)


class Opaque(Objective):
    def measure(self, theta: Array, weights: Array | None = None) -> tuple[Array, None]:
        assert weights is None
        return jnp.asarray(self.problem.energy(self.shaped(theta)), theta.dtype), None

    def field(self, theta: Array, weights: Array | None = None) -> Field:
        """Its `value` holds the regulariser's part of `V` alone."""
        risk, gradient = jax.value_and_grad(lambda theta: self.measure(theta, weights)[0])(theta)
        return Field(*self.regularized(theta, jnp.zeros_like(theta[:, 0]), len(theta) * gradient), risk, None)

    def risk_scale(self, theta: Array, outputs: Any, weights: Array | None = None) -> Array:
        return cost_of_shrinking(self, theta, weights)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "This needs the first variation, which a Functional doesn't give: "
            "state the objective as a Problem, a Mixture, Moments or an Interaction."
        )

    first_variation = second_variation = _refuse
