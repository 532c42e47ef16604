"""Letting the particles aim at where the dual is going, since they lag behind it.

They sample for `g + lead·w·(ℓ′ − g)`, the dual after `lead` more steps of weight `w` if `ℓ′` held still. At the
optimum `ℓ′ = g`, so it stays where it is; around it, the extra term damps the predictions' noise.
"""

import jax.numpy as jnp
from jax import Array

from pdajax._risk import half_mean_square

MEMORY = 0.8  # of the running sums, from one outer step to the next
LONGEST = 10  # outer steps


def track(sums: Array, before: Array, now: Array) -> Array:
    """Running sums of the residual's square, and of the square of its change in one step."""
    return MEMORY * sums + jnp.stack([half_mean_square(now), half_mean_square(now - before)])


def lead(sums: Array, stiffness: Array, inner_steps: int) -> Array:
    """How many outer steps to look ahead: no more than the residual lasts, or than the particles lag.

    Too long a lead makes the residual ring, which shortens it again. The lag grows with the root of the
    `stiffness`, `Λ/μ`; particles that reach equilibrium in each inner loop need no lead, and would overshoot.
    """
    lasts, lag = sums[0] / sums[1] - 1, (jnp.sqrt(stiffness) - 1) * 2 / inner_steps
    return jnp.clip(jnp.nan_to_num(jnp.minimum(lasts, lag)), 0, LONGEST)
