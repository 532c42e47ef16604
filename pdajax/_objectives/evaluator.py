"""An objective through a handful of kernels, for an algorithm that has one source for NumPy and for JAX.

Outside `jit` each kernel is one compiled program, which compiles when it is first needed, and gives NumPy's arrays.
Traced, it is called as it is. The status and the tiled exchange method both work so, and share their programs.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import lax

from pdajax._base.arrays import Array, in_batches
from pdajax._base.compile import KernelCalls, compiled
from pdajax._base.trees import PyTree
from pdajax._geometry.space import Space
from pdajax._objectives.lagrangian import Constraints, Multipliers, lagrangian
from pdajax._objectives.objective import Field, Objective
from pdajax._objectives.rows import Rows
from pdajax._objectives.statement import Offers


class Parts(NamedTuple):
    """An objective, as the argument of a compiled program."""

    problem: Any
    like: PyTree
    rows: Rows | None = None
    shifts: Array | None = None  # of the predictions
    envelope: tuple[Array, Array] | None = None  # the dual and the softness of one that stands for the loss
    tilt: Array | None = None  # multipliers, whose linear term stands for the constraints
    multipliers: Multipliers | None = None  # of an augmented Lagrangian

    def objective(self) -> Objective:
        objective = self.problem._objective(self.like)
        objective = objective if self.rows is None else objective.over(self.rows)
        objective = objective if self.shifts is None else objective.shifted(self.shifts)
        objective = objective if self.envelope is None else objective.enveloped(*self.envelope)
        objective = objective if self.tilt is None else Constraints(objective).tilted(self.tilt)
        return lagrangian(objective, self.multipliers)


def kernel(function: Callable[..., Any]) -> compiled:
    """From a function of an objective and some arrays, one that `Evaluator.call` takes."""
    return compiled(functools.wraps(function)(lambda parts, *arguments: function(parts.objective(), *arguments)))


@kernel
def _field(objective: Objective, theta: Array, weights: Array | None) -> tuple[Field, Array]:
    return objective.field(theta, weights), objective.penalties(theta)


@kernel
def _measure(objective: Objective, theta: Array, weights: Array | None) -> tuple[Array, Any]:
    return objective.measure(theta, weights)


class Evaluator:
    """It has the constants of a prepared problem's `Objective`, in the namespace `xp`."""

    def __init__(self, xp: Any, problem: Any, like: PyTree) -> None:
        self.xp, self.free_mass = xp, getattr(problem, "free_mass", False)
        self.offers: Offers = problem._offers
        constants = problem.lambda1, problem.lambda2, problem.constraints, problem.domain, like
        self.lambda1, self.lambda2, self.constraints, *geometry = self.fetched(constants)
        self.space, self.call = Space(*geometry), KernelCalls(xp, Parts(problem, like))

    @property
    def parts(self) -> Parts:
        return self.call.first[0]

    def fetched(self, tree: PyTree) -> PyTree:
        """In its namespace, and with no derivative."""
        return jax.device_get(tree) if self.xp is np else lax.stop_gradient(tree)

    def with_parts(self, **parts: Any) -> Self:
        other = copy.copy(self)
        other.call = KernelCalls(self.xp, self.parts._replace(**parts))
        return other

    def of_points(self, function: compiled, *given: Any, batch: int) -> Callable[[Array], Any]:
        """A kernel whose last argument is points, as a function of any number of them. It compiles for one `batch`."""
        return functools.partial(in_batches, self.xp, functools.partial(self.call, function, *given), size=batch)

    def field(self, theta: Array, weights: Array | None = None) -> tuple[Field, Array]:
        """With `r` at each particle."""
        return self.call(_field, theta, weights)

    def measure(self, theta: Array, weights: Array | None = None) -> tuple[Array, Any]:
        return self.call(_measure, theta, weights)
