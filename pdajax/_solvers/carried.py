"""A `State` as an optax pipeline carries it: in named tuples, which Flax and Orbax know how to save."""

from typing import Any, NamedTuple

from jax import Array

from pdajax._base.trees import PyTree
from pdajax._solvers.solution import equal_masses
from pdajax._solvers.state import State


class TransformState(NamedTuple):
    """The fields of `State`, but for the predictions, which no update may take on trust."""

    particles: PyTree
    dual: Any = None
    step: Any = None
    status: Any = None
    seed: Any = None
    offset: Any = None
    chain: Any = None
    info: Any = None
    memory: Any = None
    record: Any = None

    @property
    def weights(self) -> Array:
        moved = getattr(self.memory, "weights", None)
        return equal_masses(self.particles, len(self.status.shape)) if moved is None else moved


class IndependentTransformState(TransformState):
    """`State.independent` is no array, so the class holds it."""


def carried(state: State) -> TransformState:
    kind = IndependentTransformState if state.independent else TransformState
    return kind(*(getattr(state, name) for name in kind._fields))


def unpacked(state: TransformState) -> State:
    return State(**state._asdict(), outputs=None, independent=isinstance(state, IndependentTransformState))
