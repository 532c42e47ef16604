"""An objective that the library doesn't have: `½·(E θ − goal)²`."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from pdajax._objectives.composite import Composite
from pdajax._objectives.features import Neurons
from pdajax._objectives.moments import Convex
from pdajax._objectives.statement import Offers, Statement, squared_norm


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Tilted(Statement):
    goal: Any
    lambda1: Any = 0
    lambda2: Any
    regularizer: Any = squared_norm
    domain: Any = None

    _functions = ()
    _offers = Offers(dual=True)

    def _checked(self, particles):
        return {}

    def _dual_shape(self, particles):
        return 1, 1

    def _objective(self, like):
        outer = Convex(loss=lambda z, _: (z[0] - self.goal) ** 2 / 2)
        return Composite(self, like, Neurons(lambda theta, _: theta[None]), jnp.zeros(1), outer)
