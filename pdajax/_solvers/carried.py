"""A `State` as an optax pipeline carries it: in named tuples, which Flax and Orbax know how to save."""

from typing import Any, NamedTuple

import jax.numpy as jnp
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
    independent: Any = None  # `None` for false, so that it is known under `jit`
    record: Any = None
    multipliers: Any = None

    @property
    def weights(self) -> Array:
        moved = getattr(self.memory, "weights", None)
        return equal_masses(self.particles, len(self.status.shape)) if moved is None else moved


def carried(state: State) -> TransformState:
    arrays = {name: getattr(state, name) for name in TransformState._fields}
    return TransformState(**arrays | {"independent": jnp.bool_(True) if state.independent else None})


def unpacked(state: TransformState) -> State:
    return State(**state._replace(independent=state.independent is not None)._asdict(), outputs=None)
