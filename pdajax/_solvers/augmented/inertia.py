"""More inertia for a coordinate that the predictions are far more sensitive to than to the others.

One raw column, such as a year, can make a mode a million times stiffer than the rest. Softening it by that much
would let it shake. Inertia slows it without any noise: the sampler moves `θ·√m` in place of θ.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdajax._base.random import normal_like, subkey
from pdajax._base.trees import take
from pdajax._objectives.composite import Composite
from pdajax._objectives.rows import Rows

ROWS, PARTICLES = 128, 8  # an order of magnitude is all that is needed
OUTLYING = 1000.0  # times the usual sensitivity. A network's own layers differ by less, and softening handles that


def root_inertia(objective: Composite, theta: Array, z: Array, key: Array) -> Array:
    """`√m` for each coordinate, as a row. Each is a power of 2, so that changing variables rounds nothing."""
    sample, few = objective.sample(ROWS, subkey(key, 0)), theta[:: -(-len(theta) // PARTICLES)]
    z = z[sample.rows]
    signs = jnp.sign(normal_like(subkey(key, 1), z.reshape(len(z), -1))).reshape(z.shape)

    def squared_gradient(example: Any, z: Array, signs: Array) -> Array:
        one = sample.over(Rows(take(example, None)))
        return jnp.sum(jax.grad(lambda at: jnp.sum(signs * one.mean_change(at, z[None])[0]))(few) ** 2, axis=0)

    sensitivity = jax.vmap(squared_gradient)(sample.x, z, signs).mean(axis=0)
    usual = jnp.nanquantile(jnp.where(sensitivity > 0, sensitivity, jnp.nan), 0.25, method="lower")
    inertia = jnp.fmax(sensitivity / (OUTLYING * usual), 1)
    doublings = jnp.where(objective.space.free & jnp.isfinite(inertia), jnp.round(jnp.log2(inertia) / 2), 0)
    return lax.stop_gradient(jnp.ldexp(jnp.ones_like(inertia), doublings.astype(jnp.int32)))[None]
