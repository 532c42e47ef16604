"""Minibatches that wait in an optax state, until there are enough of them for a step."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pdajax._base.compile import compiled
from pdajax._base.trees import PyTree, length
from pdajax._solvers.carried import TransformState


class Waiting(NamedTuple):
    """A slot for each batch but the last of a set. A slot is as long as the longest batch so far."""

    rows: PyTree  # slots × rows
    weights: Array  # 0 for rows that only fill a slot
    used: Array  # how many of the slots are


def empty(rows: PyTree, accumulate: int) -> Waiting:
    """Its rows are copies of these, so that the user's functions can take them."""
    slots = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (accumulate - 1, *leaf.shape)), rows)
    return Waiting(slots, jnp.zeros((accumulate - 1, length(rows))), jnp.int32(0))


def keeping(state: TransformState, waiting: Waiting) -> TransformState:
    """They go in `info`, as a new field would stop Flax from reading the states that have none."""
    return state._replace(info=state.info | {"waiting": waiting})


def apart(state: TransformState) -> tuple[TransformState, Waiting | None]:
    info = dict(state.info)
    waiting = info.pop("waiting", None)
    return state._replace(info=info), waiting


def joined(stated: Any, rows: PyTree, waiting: Waiting) -> tuple[Any, Waiting, Array]:
    """The problem on its own prepared `rows` and those that wait; what waits afterwards; and whether a step is due."""
    weights = stated.sample_weight
    weights = jnp.ones(length(rows)) if weights is None else jnp.asarray(weights)
    rows, weights, waiting, is_due = _joined(rows, weights, waiting)
    return replace(stated, data=rows, sample_weight=weights), waiting, is_due


def _filled(rows: PyTree, weights: Array, size: int) -> tuple[PyTree, Array]:
    """Made up to this size, with copies that have no weight."""
    copies = jnp.arange(size) % len(weights)
    return jax.tree.map(lambda leaf: leaf[copies], rows), jnp.pad(weights, (0, size - len(weights)))


@compiled
def _joined(rows: PyTree, weights: Array, waiting: Waiting) -> tuple[PyTree, Array, Waiting, Array]:
    slots, size = len(waiting.weights), max(waiting.weights.shape[1], len(weights))
    new = _filled(rows, weights.astype(waiting.weights.dtype), size)
    old = jax.vmap(lambda rows, weights: _filled(rows, weights, size))(waiting.rows, waiting.weights)
    all_rows, all_weights = jax.tree.map(
        lambda kept, last: jnp.concatenate([jax.lax.collapse(kept, 0, 2), last]), old, new
    )
    kept, kept_weights = jax.tree.map(lambda kept, last: kept.at[waiting.used].set(last, mode="drop"), old, new)
    is_due = waiting.used == slots
    waiting = Waiting(kept, jnp.where(is_due, 0, kept_weights), (waiting.used + 1) % (slots + 1))
    return all_rows, all_weights, waiting, is_due
