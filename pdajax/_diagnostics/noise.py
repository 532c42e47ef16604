"""Particle noise: the error in the predictions that comes of averaging only `M` independent particles.

Solvers that sample from a dual, such as PDA, have it, and no number of steps removes it. A descent does remove it, so
it must be taken off what a descent gains.
"""

import jax.numpy as jnp
from jax import Array

from pdajax._base.trees import row_sums
from pdajax._objectives.composite import Composite
from pdajax._objectives.evaluator import kernel

CHANCE = 10  # a chi-squared variable passes ten times its mean less than twice in a thousand
PROBED = 64  # particles, and
PROBED_ROWS = 256  # examples, which give a variance to within some 20%


def _every(most: int, count: int) -> slice:
    return slice(None, None, -(-count // most))


def _prediction_variance(objective: Composite, theta: Array, z: Array, normal: Array) -> Array:
    """`Var h/M`, by the smaller of two estimates that both overstate it.

    One is the variance of `h` across the particles, though those in distant wells seldom change places. The other is
    the change in `h` as each is shaken as far as the regulariser would let it, though the loss may hold it tighter.
    """
    variance = jnp.fmin(theta.var(axis=0, keepdims=True), objective.lambda2 / objective.confinement(theta))
    some, rows = theta[_every(PROBED, len(theta))], _every(PROBED_ROWS, objective.count)
    shake = objective.space.tangent(some, jnp.sqrt(variance) * normal[: len(some)])
    both = jnp.concatenate([some, objective.space.move(some, shake)[0]])

    def variances(tile: Composite, z: Array) -> tuple[Array, Array]:
        still, shaken = jnp.split(tile.changes(both, z), 2)
        return row_sums(still.var(axis=0)), row_sums(jnp.mean((shaken - still) ** 2, axis=0))

    few = objective.take(rows)
    across, shaken = few.map_tiles(variances, z[rows], few.tile_rows(both, changes=True))
    return jnp.fmin(few.outer.mean(across), few.outer.mean(shaken)) / len(theta)


@kernel
def particle_noise(
    objective: Composite, theta: Array, z: Array, quenched: Array, dual: Array | None, normal: Array
) -> tuple[Array, Array]:
    """The part of a quench's gain that noise explains, and the noise to report.

    Correcting the predictions by `e = z − quenched` is worth `½·(ℓ′(z) − ℓ′(quenched))·e`. A share of that is noise
    only if both of these allow it:

    - Chance. `e²` is no more than `CHANCE` times the predictions' variance.
    - The dual, which averages past slopes. Noise has averaged out of it, while an error that is still fading has not.
      So the share is the part of `ℓ′(z) − ℓ′(quenched)` that `ℓ′(z) − dual` has too.
    """
    error, slopes = z - quenched, objective.outer.slopes(z)
    worth = objective.outer.mean((slopes - objective.outer.slopes(quenched)) * error)
    expected = jnp.nan_to_num(_prediction_variance(objective, theta, z, normal) / objective.outer.mean(error**2))
    fleeting = 1 if dual is None else jnp.nan_to_num(objective.outer.mean((slopes - dual) * error) / worth)
    share = jnp.clip(jnp.minimum(fleeting, CHANCE * expected), 0, 1)
    reported = jnp.maximum(share, jnp.minimum(expected, 1))
    worth = jnp.nan_to_num(jnp.abs(worth), posinf=0.0) / 2  # a mixture's dual has the opposite sign
    return worth * share, worth * reported
