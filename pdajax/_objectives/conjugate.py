"""The convex conjugate of any loss: `ℓ*(g) = g·u − ℓ(u)`, at the point `u` where the loss has slope `g`."""

import jax.numpy as jnp
from jax import Array, lax

from pdajax._objectives.outer import Outer

FARTHEST = 20.0  # the search reaches sinh(20), about 2e8, from its start
SPARE_BISECTIONS = 25  # beyond the bits of a float, so that even a small `u` ends within rounding of a kink
SWEEPS = 16  # over a vector's entries


def tangent_point(outer: Outer, dual: Array, start: Array) -> tuple[Array, Array]:
    """`u`, and the slope there: `dual` itself if the loss has that slope anywhere, or else its projection."""
    u, g = start.reshape(len(dual), -1), dual.reshape(len(dual), -1)
    entries, eps = u.shape[1], jnp.finfo(u.dtype).eps
    bisections = jnp.finfo(u.dtype).nmant + SPARE_BISECTIONS

    def slope(u: Array, j: Array, shift: Array) -> Array:
        """Beyond the loss's domain, as for `−log z` below 0, the slope counts as infinite."""
        z = u.at[:, j].add(shift).reshape(dual.shape)
        inside = jnp.isfinite(outer.losses(z))
        return jnp.where(inside, outer.slopes(z).reshape(u.shape)[:, j], jnp.sign(shift) * jnp.inf)

    def solve_entry(index: Array, u: Array) -> Array:
        """Move entry `j` no further than it takes for its slope to reach `g`, or to level off."""
        j = index % entries
        here = slope(u, j, jnp.zeros_like(u[:, 0]))
        sign = jnp.sign(g[:, j] - here)
        goal = jnp.fmin(sign * g[:, j], sign * slope(u, j, sign * jnp.sinh(FARTHEST)))
        goal = goal - eps * (jnp.abs(goal) + jnp.abs(here))

        def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (bounds[0] + bounds[1]) / 2
            short = sign * slope(u, j, sign * jnp.sinh(middle)) < goal
            return jnp.where(short, middle, bounds[0]), jnp.where(short, bounds[1], middle)

        _, far = lax.fori_loop(0, bisections, halve, (jnp.zeros_like(sign), jnp.full_like(sign, FARTHEST)))
        return u.at[:, j].add(sign * jnp.sinh(far))

    def subgradient(j: Array) -> Array:
        reach = 16 * eps * (jnp.abs(u[:, j]) + jnp.abs(start.reshape(u.shape)[:, j]) + eps)  # across a kink
        return jnp.clip(g[:, j], slope(u, j, -reach), slope(u, j, reach))

    u = lax.fori_loop(0, entries * (SWEEPS if entries > 1 else 1), solve_entry, u)
    return u.reshape(dual.shape), lax.map(subgradient, jnp.arange(entries)).T.reshape(dual.shape)
