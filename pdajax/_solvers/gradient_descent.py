"""Gradient descent on the particles."""

from dataclasses import dataclass, replace
from typing import Any, Self

import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_dataclass

from pdajax._checks import as_schedule
from pdajax._potentials import mean_field_potential
from pdajax._problem import Problem
from pdajax._samplers.sampler import Moved, at_step
from pdajax._solvers.solver import Solver, after_move
from pdajax._solvers.state import State
from pdajax._solvers.verdict import descent_verdict
from pdajax._trees import Scalar, Schedule, flatten, wrap_callables


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class GradientDescent(Solver):
    """`θ ← θ − η·∇V(θ)`, where `∇V` is `M` times the gradient of `risk + λ₁·mean r(θ)`.

    It ignores λ₂, and finds a stationary point, which need not be the optimum.

    Attributes:
        step_size: `η`, or a function of the step `t = 1, 2, …`.
    """

    step_size: Scalar | Schedule

    def __post_init__(self) -> None:
        wrap_callables(self, "step_size")

    def _advance(self, problem: Problem, state: State, t: Array) -> State:
        theta, (x, y, _) = flatten(state.particles), self._batch(problem, state.seed, t)
        step = at_step(self.step_size, t, theta.dtype)
        theta = theta - step * mean_field_potential(problem, x, y, theta, state.particles)[1]
        return after_move(self._track_dual(problem, state, t), Moved(theta, None, step, jnp.int32(1)))

    def _verdict(self, problem: Problem, state: State) -> Array:
        return descent_verdict(problem, state)

    def _checked(self, problem: Problem, dtype: Any) -> Self:
        if self.step_size is None:
            raise ValueError("GradientDescent needs a step_size. MFLD() with lambda2=0 chooses its own.")
        return replace(self, step_size=as_schedule("step_size", self.step_size, dtype))
