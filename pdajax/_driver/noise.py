"""What an optax transformation needs for its noise to be right: a seed of its own, and parameters that can hold it."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from pdajax._base.checks import named_leaves
from pdajax._base.random import threefry
from pdajax._base.trees import PyTree, flatten


def _forked(seed: Array, label: Any) -> Array:
    key = jax.random.wrap_key_data(seed, impl="threefry2x32")
    return threefry(key, jnp.asarray(label, jnp.uint32), jnp.arange(2, dtype=jnp.uint32))


def _shard(axis: Any, grads: PyTree) -> Any:
    """Its index along a manual axis of the mesh; or 0 if the shards are copies, which must get the same noise."""
    index, total = lax.axis_index(axis), jnp.sum(flatten(jax.tree.map(lambda leaf: leaf.reshape(1, -1), grads)))
    if axis in jax.typeof(index).mat.varying:
        return index if axis in jax.typeof(total).mat.varying else 0
    return jnp.where(lax.pmax(total, axis) == lax.pmin(total, axis), 0, index)  # where JAX keeps no track of copies


def own_seed(seed: Array, grads: PyTree) -> Array:
    """One for each group of `optax.partition`, and each shard under `shard_map`, though all were given one key."""
    slots = jax.tree.leaves(grads, is_leaf=lambda node: isinstance(node, optax.MaskedNode))
    if place := next(index for index, slot in enumerate(slots) if not isinstance(slot, optax.MaskedNode)):
        seed = _forked(seed, place)
    for axis in jax.sharding.get_abstract_mesh().manual_axes:
        seed = _forked(seed, ~jnp.asarray(_shard(axis, grads)))
    return seed


def check_precision(params: PyTree) -> None:
    for name, leaf in named_leaves("params", params):
        if jnp.issubdtype(dtype := jnp.result_type(leaf), jnp.floating) and jnp.finfo(dtype).bits < 32:
            raise ValueError(
                f"{name} is {dtype}, which would round most of each Langevin move away. Keep the particles in "
                "float32, and cast them where the model uses them."
            )
