"""Running a user's own solver, which promises only `init`, `step` and `state.particles`."""

from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial, register_dataclass

from pdajax._batches import draw_batch
from pdajax._network import outputs
from pdajax._problem import Problem
from pdajax._risk import mean_penalty, risk
from pdajax._status import Status
from pdajax._trees import PyTree, all_finite, select, widened


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Wrapped:
    """The user's state, with what the driver needs to know of it."""

    inner: Any
    step: Array
    status: Array
    info: dict[str, Array]

    @property
    def particles(self) -> PyTree:
        return self.inner.particles


@register_dataclass
@dataclass(frozen=True)
class Foreign:
    step: Any

    @classmethod
    def of(cls, solver: Any) -> Self:
        """A solver that is a pytree compiles once. Any other may have changed since the last call."""
        if not (hasattr(solver, "init") and hasattr(solver, "step")) or isinstance(solver, type):
            raise TypeError(f"solver must be an object with init and step, such as pdajax.PDA(); got {solver!r}.")
        if jax.tree_util.all_leaves([solver]):
            return cls(Partial(lambda problem, state: solver.step(problem, state)))
        return cls(Partial(type(solver).step, solver))

    def wrap(self, problem: Problem, inner: Any) -> Wrapped:
        if not hasattr(inner, "particles"):
            raise TypeError("A solver's state must have a `particles` attribute.")
        info = jax.tree.map(jnp.zeros_like, jax.eval_shape(self.step, problem, inner)[1])
        if not isinstance(info, dict):
            raise TypeError(f"A solver's step must return (state, info), with info a dict; got {type(info).__name__}.")
        info = info | _describe(problem, inner.particles)
        return Wrapped(inner=inner, step=jnp.int32(0), status=jnp.int32(Status.OK), info=info)

    def _guarded_step(self, problem: Problem, state: Wrapped) -> Wrapped:
        inner, info = self.step(problem, state.inner)
        described = _describe(problem, inner.particles)
        good = (state.status == Status.OK) & all_finite((inner.particles, described))
        new = replace(state, inner=inner, step=state.step + 1, info=info | described)
        return select(good, new, replace(state, status=jnp.int32(Status.DIVERGED)))

    def _verdict(self, problem: Problem, state: Wrapped) -> Array:
        return state.status


def _describe(problem: Problem, particles: PyTree) -> dict[str, Array]:
    """On a stream the risk is that of one fixed batch, which the solver never sees."""
    x, y, _ = draw_batch(problem, None, jax.random.key(0))
    z = outputs(problem.neuron, widened(particles), x)
    return {"risk": risk(problem, z, y), "regularizer": mean_penalty(problem, particles)}
