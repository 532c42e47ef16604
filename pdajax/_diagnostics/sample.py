"""The objective as the status sees it: on at most a few thousand rows, and a few hundred particles."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import lax

from pdajax._base.arrays import Array
from pdajax._base.random import Purpose, fixed_key
from pdajax._base.trees import PyTree, device_count
from pdajax._objectives.evaluator import Evaluator, kernel
from pdajax._objectives.objective import Objective
from pdajax._objectives.rows import Rows
from pdajax._objectives.scale import scale_of
from pdajax._solvers.state import State

MOST_ROWS = 6000  # Beyond this, one sample of half as many guides the descents, and another judges them.
FEW = 256  # particles, which give a mean to within a sixteenth of its spread
EXTREME = 8  # of the highest, and of the lowest, stand only for themselves: one stray particle can hold much energy


def verdict_key(xp: Any, draw: int) -> Any:
    """The same for every run, so that the same particles get the same status, whichever solver made them."""
    return fixed_key(xp, Purpose.VERDICT, draw)


@kernel
def _scale(objective: Objective, theta: Array, outputs: Any, weights: Array | None) -> Array:
    return scale_of(objective, theta, outputs, weights)


@kernel
def _drawn(objective: Any, key: Array) -> tuple[Rows, Array | None]:
    sample = objective.sample(MOST_ROWS // 2, jax.random.wrap_key_data(key, impl="threefry2x32"))
    return sample.data, sample.rows


class Subsample(Evaluator):
    """
    Attributes:
        rows: Where its examples stand in the data: an array, `...` for all of them, or `None` in a stream.
    """

    def __init__(self, xp: Any, problem: Any, like: PyTree) -> None:
        super().__init__(xp, problem, like)
        self.rows, self.heat = ..., self.space.dimension * self.lambda2 / 2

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
