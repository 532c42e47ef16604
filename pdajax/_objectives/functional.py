"""A `Functional`, of whose first variation only the gradient at the particles is known: `M·∂F/∂θᵣ`."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array

from pdajax._objectives.objective import Field, Objective


class Opaque(Objective):
    convex = has_first_variation = False

    def measure(self, theta: Array, weights: Array | None = None) -> tuple[Array, None]:
        assert weights is None
        return jnp.asarray(self.problem.energy(self.shaped(theta)), theta.dtype), None

    def field(self, theta: Array, weights: Array | None = None) -> Field:
        """Its `value` holds the regulariser's part of `V` alone."""
        risk, gradient = jax.value_and_grad(lambda theta: self.measure(theta, weights)[0])(theta)
        return Field(*self.regularized(theta, jnp.zeros_like(theta[:, 0]), len(theta) * gradient), risk, None)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "This needs the first variation, which a Functional doesn't give: "
            "state the objective as a Problem, a Mixture or an Interaction."
        )

    first_variation = second_variation = _refuse
