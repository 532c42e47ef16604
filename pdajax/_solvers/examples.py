"""Which examples a solver's steps see, and what is measured on them."""

from dataclasses import replace
from typing import Any, NamedTuple

from jax import Array, lax

from pdajax._base.random import Purpose, key_for
from pdajax._base.trees import flatten
from pdajax._objectives.composite import Composite
from pdajax._objectives.objective import mean_over
from pdajax._objectives.scale import scale_of
from pdajax._solvers.state import State


def dual_weight(t: Array) -> Array:
    """The share of step `t` in a mean that weights step `s` by `s`."""
    return 2 / (t + 1)


class Examples(NamedTuple):
    """
    Attributes:
        batch_size: `None` is all of them, or a stream's own size.
        predicts_all: Whether a step can afford to predict on every example.
    """

    objective: Any
    batch_size: int | None
    predicts_all: bool

    def batch(self, seed: Array, t: Array | int) -> Any:
        """The objective on step `t`'s batch."""
        return self.objective.draw(self.batch_size, key_for(seed, Purpose.BATCH, t))

    def predicted(self, seed: Array, t: Array | int) -> Any:
        """The objective on the examples that are predicted before step `t`: all of them, or else its batch."""
        return self.objective if self.predicts_all else self.batch(seed, t)

    def slopes(self, state: State) -> tuple[Composite, Array]:
        """This step's batch, and `ℓ′` on it."""
        batch = self.batch(state.seed, state.step)
        return batch, batch.outer.slopes(state.outputs[batch.rows] if self.predicts_all else state.outputs)

    def track_dual(self, state: State) -> State:
        """PDA's running mean of `ℓ′`, for solvers that don't move by it: the status and `certify` read it."""
        if state.dual is None:
            return state
        batch, slopes = self.slopes(state)
        weight = dual_weight(state.step.astype(slopes.dtype))
        return replace(state, dual=self.objective.outer.average_in(state.dual, slopes, batch.rows, weight))

    def scale(self, state: State) -> Array:
        """The size of the energy before this step."""
        predicted = self.predicted(state.seed, state.step)
        return lax.stop_gradient(scale_of(predicted, flatten(state.particles), state.outputs, state.weights))

    def measured(self, state: State, known: tuple[Array, Any] | None = None) -> State:
        """With the predictions and the trace's row for its particles. The risk and the outputs may be `known`."""
        predicted, theta = self.predicted(state.seed, state.step + 1), flatten(state.particles)
        risk, outputs = known or predicted.measure(theta, state.weights)
        info = {"risk": risk, "regularizer": mean_over(self.objective.penalties(theta), state.weights)}
        if "residual" in state.info:
            residual = predicted.outer.slopes(outputs) - state.dual[predicted.rows]
            info["residual"] = predicted.outer.mean(residual**2) / 2
        return replace(state, outputs=outputs, info=state.info | info)
