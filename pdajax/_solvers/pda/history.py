"""PDA on a stream. The dual has an entry for every example seen, so each step's batch is kept in a slot of its own."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from pdajax._objectives.composite import Composite
from pdajax._objectives.rows import Rows
from pdajax._solvers.state import State


def with_slots(state: State, first: Composite, slots: int) -> State:
    """Empty slots have no weight. They copy real inputs, on which the neuron is sure to be finite."""
    x, dual = jax.tree.map(lambda leaf: jnp.repeat(leaf, slots, axis=0), (first.x, state.outputs))
    return replace(state, dual=jnp.zeros_like(dual), memory=state.memory._replace(x=x))


def keep(state: State, batch: Composite) -> tuple[State, Composite, Array]:
    """Put this step's batch in its slot. Also returns the objective on every slot, and the batch's rows there."""
    rows = (state.step - 1) * batch.count + jnp.arange(batch.count)
    x = jax.tree.map(lambda kept, new: kept.at[rows].set(new), state.memory.x, batch.x)
    return replace(state, memory=state.memory._replace(x=x)), batch.over(Rows(x)), rows
