"""Letting the particles aim at where the dual is going, since they lag behind it.

They sample for `g + lead·w·(ℓ′ − g)`, the dual after `lead` more steps of weight `w` if `ℓ′` held still. At the
optimum `ℓ′ = g`, so it stays where it is; around it, the extra term damps the predictions' noise.
"""

import jax.numpy as jnp
from jax import Array, lax

from pdajax._base.trees import quotient
from pdajax._objectives.composite import Composite

LONGEST = 10  # outer steps
MEMORY = 1 - 2 / LONGEST  # of the running sums, from one outer step to the next: they span half the longest lead


def track(objective: Composite, sums: Array, dual: Array, before: Array, now: Array) -> Array:
    """Running sums of the square of the residual `ℓ′ − g`, and of its change between two steps' predictions."""
    slopes = objective.outer.slopes(now)
    size, change = (
        objective.outer.mean((slopes - dual) ** 2),
        objective.outer.mean((slopes - objective.outer.slopes(before)) ** 2),
    )
    return MEMORY * sums + jnp.stack([size, change]) / 2


def lead(sums: Array, stiffness: Array, inner_steps: int) -> Array:
    """How many outer steps to look ahead: no more than the residual lasts, or than the particles lag.

    A residual that keeps a share ρ of itself each step has `size/change = 1/(2 − 2ρ)`, about half its life. Too
    long a lead makes it swing from side to side, which shortens the lead again. The slowest motion of the particles
    takes about `2√stiffness` updates, with the stiffness `Λ/μ`; where that is 1 they keep up, and need no lead.
    """
    size, change = sums
    lasts = quotient(size, change, jnp.where(size > 0, jnp.inf, 0)) - 1
    lag = 2 * (jnp.sqrt(stiffness) - 1) / inner_steps
    return lax.stop_gradient(jnp.clip(jnp.nan_to_num(jnp.minimum(lasts, lag)), 0, LONGEST))
