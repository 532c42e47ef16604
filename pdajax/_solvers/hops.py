"""Metropolis steps on the finite leaves of particles that interact.

Each of a random share of the particles is offered a change, and takes it with the odds `exp(−ΔV/τ)`. Taken together
they may overshoot, so one more test, on the energy of them all, keeps the lot or undoes it. That makes the step exact
for the density `exp(−M·energy/τ)`. The share runs from all the particles down to one, so some steps suit any stiffness.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import log_ndtr

from pdajax._base.random import normal_like, subkey
from pdajax._objectives.objective import Objective
from pdajax._objectives.rows import GOLDEN_SECTION


def _log_chance(fall: Array, temperature: Array) -> Array:
    """τ times the log of the chance of taking, of two places, the one that is lower by `fall`."""
    return jnp.minimum(fall, 0) - temperature * jnp.log1p(jnp.exp(-jnp.abs(fall) / temperature))


def _step(objective: Objective, theta: Array, temperature: Array, share: Array, key: Array) -> Array:
    normal = normal_like(key, jnp.zeros((len(theta), 4), theta.dtype))
    offered, (for_share, for_choice, for_test) = (
        objective.space.choices.hopped(theta, normal[:, 0]),
        log_ndtr(normal).T[1:],
    )

    def rises(particles: Array) -> Array:
        """Of `V` among these particles, from each old place to the offered one."""
        before, after = jnp.split(objective.first_variation(particles)(jnp.concatenate([theta, offered]))[0], 2)
        return jnp.where((for_share < jnp.log(share)) & ~jnp.isnan(after - before), after - before, jnp.inf)

    rise = rises(theta)
    takes = temperature * for_choice < _log_chance(-rise, temperature)
    new = jnp.where(takes[:, None], offered, theta)
    there, back = _log_chance(jnp.where(takes, -rise, rise), temperature), _log_chance(rises(new), temperature)
    fall = len(theta) * (objective.energy(theta) - objective.energy(new))
    return jnp.where(temperature * for_test[0] < fall + jnp.sum(back - there), new, theta)


def hop_together(
    objective: Objective, theta: Array, temperature: Array, batch_size: int | None, count: int, t: Array, key: Array
) -> Array:
    """`count` steps, at outer step `t`."""
    temperature = jnp.maximum(temperature, jnp.finfo(theta.dtype).tiny)

    def once(k: Array, theta: Array) -> Array:
        rung = ((t * count + k).astype(theta.dtype) * GOLDEN_SECTION % 1) ** 2  # large shares gain the most
        batch = objective.draw(batch_size, subkey(key, 2 * k))
        return _step(batch, theta, temperature, len(theta) ** -rung, subkey(key, 2 * k + 1))

    return lax.fori_loop(0, count, once, theta)
