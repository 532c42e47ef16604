"""Measuring what limits the step: the largest curvature Λ, and the noise of a subsampled gradient."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdajax._samplers.target import Chain, Target

FIRST_PROBES = 8
PROBE_LENGTH = 0.25  # as a share of a typical move, √(τ/Λ)
MEMORY = 0.9  # how slowly Λ and the noise may fall, from one call to the next


def _norms(rows: Array) -> Array:
    return jnp.linalg.norm(rows, axis=1, keepdims=True)


def probe(
    target: Target, theta: Array, gradient: Array, chain: Chain, key: Array, due: Array | bool = True
) -> tuple[Chain, Array]:
    """Update Λ by power iteration, if that is `due`, and return the number of gradients that took.

    The products are secants over part of a move rather than Hessian products, which are blind to a kink
    such as ReLU's. They also cost one gradient each, where a Hessian product costs two.
    """
    rounding = jnp.finfo(theta.dtype).eps ** 0.5 * (_norms(theta) + jnp.sqrt(target.temperature) + 1e-3)

    def iterate(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        direction, curvature = carry
        move = jnp.sqrt(target.temperature / jnp.maximum(curvature, chain.curvature))
        reach = jnp.maximum(PROBE_LENGTH * jnp.nan_to_num(move, posinf=0.0), rounding)
        sizes = _norms(direction)
        if target.coupled:
            reach, sizes = reach.mean(), sizes.max()
        shift = reach * direction / sizes
        change = target.evaluate(theta + shift, key)[1] - gradient
        secant = jnp.linalg.norm(change) / jnp.linalg.norm(shift) if target.coupled else _norms(change) / reach
        flat = secant == 0
        return jnp.where(flat, direction, change / (secant * reach)), jnp.broadcast_to(secant, curvature.shape)

    count = jnp.where(chain.curvature > 0, due, FIRST_PROBES).astype(jnp.int32)
    start = chain.direction, target.confinement + 0 * theta[:, :1]
    direction, secants = lax.fori_loop(0, count, iterate, start)
    curvature = jnp.maximum(
        secants.max(), jnp.maximum(MEMORY ** count.astype(theta.dtype) * chain.curvature, target.confinement)
    )
    return chain._replace(direction=direction, curvature=jnp.where(curvature == 0, 1, curvature)), count


def measure_noise(target: Target, theta: Array, gradient: Array, chain: Chain, key: Array) -> Chain:
    """Update the gradient's variance from a second, independent, subsample."""
    assert target.heat_budget is not None
    other = target.evaluate(theta, jax.random.fold_in(key, 1))[1]
    noise = 0.5 * jnp.sum((other - gradient) ** 2, axis=1).mean() / target.heat_budget
    return chain._replace(noise=jnp.where(chain.noise > 0, MEMORY * chain.noise + (1 - MEMORY) * noise, noise))


def quiet_step(chain: Chain) -> Array:
    """The Langevin step `η` at which the gradient's noise, adding `η·Var/4` of energy, spends its budget."""
    return 4 / chain.noise
