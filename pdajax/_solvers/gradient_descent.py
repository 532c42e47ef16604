"""Gradient descent on the particles."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from jax.tree_util import register_dataclass

from pdajax._base.status import Status
from pdajax._base.trees import Scalar, Schedule, flatten, wrap_callables
from pdajax._objectives.objective import Objective
from pdajax._objectives.statement import Offers, Statement
from pdajax._samplers.sampler import as_schedule, at_step
from pdajax._solvers.solver import Advice, Solver
from pdajax._solvers.state import State


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class GradientDescent(Solver):
    """`θ ← θ − η·∇V(θ)`, where `∇V` is `M` times the gradient of `risk + λ₁·mean r(θ)`.

    It takes every objective, ignores λ₂, and finds a stationary point, which need not be the optimum.

    Attributes:
        step_size: `η`, or a function of the step `t = 1, 2, …`.
    """

    step_size: Scalar | Schedule

    _entropic: ClassVar[bool] = False

    def __post_init__(self) -> None:
        wrap_callables(self, "step_size")

    def _advance(self, objective: Objective, state: State) -> State:
        examples = self._examples(objective)
        theta, space = flatten(state.particles), objective.space
        step = at_step(self.step_size, state.step, theta.dtype)
        gradient = examples.batch(state.seed, state.step).field(theta).gradient
        particles = objective.particles(space.project(theta - step * space.downhill(theta, gradient)))
        info = state.info | {"step_size": step, "grad_evals": state.info["grad_evals"] + 1}
        return examples.measured(replace(examples.track_dual(state), particles=particles, info=info))

    def _start(self, objective: Objective, state: State) -> State:
        if objective.space.choices:
            raise ValueError("A Finite leaf has no gradient to descend: use ConicDescent() or MFLD().")
        return state

    def _for_batches(self) -> Self:
        return self

    def _advice(self, offers: Offers) -> Advice:
        return [
            (Status.DIVERGED, "Use a smaller step_size."),
            (Status.NOT_CONVERGED, "If the risk is not falling steadily, change step_size."),
            *super()._advice(offers),
        ]

    def _checked(self, problem: Statement, dtype: Any) -> Self:
        if self.step_size is None:
            raise ValueError("GradientDescent needs a step_size. MFLD() with lambda2=0 chooses its own.")
        return replace(self, step_size=as_schedule("step_size", self.step_size, dtype))
