"""The objective as the status sees it: on at most a few thousand rows, and through a handful of kernels.

Outside `jit` each kernel is one compiled program, which compiles when it is first needed, and gives NumPy's arrays.
Traced, it is called as it is. So the status has one source, which takes its namespace `xp` from here.
"""

import copy
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from pdajax._base.arrays import Array
from pdajax._base.compile import KernelCalls, compiled
from pdajax._base.random import Purpose, fixed_key
from pdajax._base.trees import PyTree, device_count
from pdajax._geometry.space import Space
from pdajax._objectives.lagrangian import Multipliers, lagrangian
from pdajax._objectives.objective import Field, Objective
from pdajax._objectives.rows import Rows
from pdajax._solvers.state import State

MOST_ROWS = 6000  # Beyond this, one sample of half as many guides the descents, and another judges them.
FEW = 256  # particles, which give a mean to within a sixteenth of its spread
EXTREME = 8  # of the highest, and of the lowest, stand only for themselves: one stray particle can hold much energy


class Parts(NamedTuple):
    """An objective, as the argument of a compiled program."""

    problem: Any
    like: PyTree
    rows: Rows | None = None
    shifts: Array | None = None  # of the predictions
    multipliers: Multipliers | None = None

    def objective(self) -> Objective:
        objective = self.problem._objective(self.like)
        objective = objective if self.rows is None else objective.over(self.rows)
        return lagrangian(objective if self.shifts is None else objective.shifted(self.shifts), self.multipliers)


def kernel(function: Callable[..., Any]) -> compiled:
    """From a function of an objective and some arrays, one that `Subsample.call` takes."""
    return compiled(functools.wraps(function)(lambda parts, *arguments: function(parts.objective(), *arguments)))


def verdict_key(xp: Any, draw: int) -> Any:
    """The same for every run, so that the same particles get the same status, whichever solver made them."""
    return fixed_key(xp, Purpose.VERDICT, draw)


@kernel
def _field(objective: Objective, theta: Array, weights: Array | None) -> tuple[Field, Array]:
    return objective.field(theta, weights), objective.penalties(theta)


@kernel
def _measure(objective: Objective, theta: Array, weights: Array | None) -> tuple[Array, Any]:
    return objective.measure(theta, weights)


@kernel
def _scale(objective: Objective, theta: Array, outputs: Any, weights: Array | None) -> Array:
    return objective.scale(theta, outputs, weights)


@kernel
def _drawn(objective: Any, key: Array) -> tuple[Rows, Array | None]:
    sample = objective.sample(MOST_ROWS // 2, jax.random.wrap_key_data(key, impl="threefry2x32"))
    return sample.data, sample.rows


class Subsample:
    """It has an `Objective`'s constants, in the namespace `xp`.

    Attributes:
        rows: Where its examples stand in the data: an array, `...` for all of them, or `None` in a stream.
    """

    def __init__(self, xp: Any, problem: Any, like: PyTree) -> None:
        self.xp, self.offers, self.free_mass = xp, problem._offers, getattr(problem, "free_mass", False)
        self.lambda1, self.lambda2, *geometry = self.fetched((problem.lambda1, problem.lambda2, problem.domain, like))
        self.space, self.rows = Space(*geometry), ...
        self.heat = self.space.dimension * self.lambda2 / 2
        self.call = KernelCalls(xp, Parts(problem, like))

    @property
    def parts(self) -> Parts:
        return self.call.first[0]

    def fetched(self, tree: PyTree) -> PyTree:
        """In its namespace, and with no derivative."""
        return jax.device_get(tree) if self.xp is np else lax.stop_gradient(tree)

    def with_parts(self, **parts: Any) -> "Subsample":
        other = copy.copy(self)
        other.call = KernelCalls(self.xp, self.parts._replace(**parts))
        return other

    def field(self, theta: Array, weights: Array | None = None) -> tuple[Field, Array]:
        """With `r` at each particle."""
        return self.call(_field, theta, weights)

    def measure(self, theta: Array, weights: Array | None = None) -> tuple[Array, Any]:
        return self.call(_measure, theta, weights)

    def scale(self, theta: Array, outputs: Any, weights: Array | None) -> Array:
        return self.call(_scale, theta, outputs, weights)

    def is_larger_than(self, size: int) -> bool:
        """Whether all the data are."""
        return self.parts.problem._is_larger_than(size, self.parts.like)

    def drawn(self, draw: int) -> "Subsample":
        data, rows = self.call(_drawn, verdict_key(np, draw))
        other = self.with_parts(rows=data)
        other.rows = rows
        return other


def samples_of(xp: Any, state: State, problem: Any) -> tuple[Subsample, Subsample]:
    """The guide and the judge, for every state of this run. They are at λ₂ = 0 if its solver ignores λ₂."""
    state, problem = (state, problem) if xp is np else lax.stop_gradient((state, problem))
    whole = Subsample(
        xp, replace(problem, lambda2=xp.where(state.record.entropic, problem.lambda2, 0)), state.particles
    )
    return (whole.drawn(1), whole.drawn(2)) if whole.is_larger_than(MOST_ROWS) else (whole, whole)


def thinned(
    guide: Subsample, judge: Subsample, theta: Array, weights: Array | None
) -> tuple[Subsample, Subsample, Array, Any]:
    """A few particles, each of which stands for those nearest to it in `V`; their masses; and the samples for them.

    The predictions start as those of all the particles, and change as the few move. So the few feel the true forces,
    and at the optimum they have nothing to gain. All is left as it is if that would save little, or if the objective
    can't tell what the few stand for. So are particles on several devices, which would be gathered to be ranked.
    """
    count, is_additive = len(theta), guide.offers.additive and guide.parts.multipliers is None
    if count <= 2 * FEW or weights is not None or not is_additive or device_count(guide.parts.like) > 1:
        return guide, judge, theta, weights
    middle = np.linspace(EXTREME, count - EXTREME, FEW - 2 * EXTREME + 1).round().astype(np.int32)
    edges = np.r_[:EXTREME, middle, count - EXTREME + 1 : count + 1]
    field = guide.field(theta)[0]
    few = theta[guide.xp.argsort(field.value, stable=True)[(edges[:-1] + edges[1:]) // 2]]
    masses = guide.xp.asarray(np.diff(edges) / count, theta.dtype)

    def for_few(sample: Subsample, outputs: Array) -> Subsample:
        return sample.with_parts(shifts=outputs - sample.measure(few, masses)[1])

    few_guide = for_few(guide, field.outputs)
    return few_guide, few_guide if judge is guide else for_few(judge, judge.measure(theta)[1]), few, masses
