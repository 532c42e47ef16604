"""A wrong shape that costs only entropy, such as wrong shares between level wells, for particles of one dimension.

At the optimum the density `q` is proportional to `exp(−V/λ₂)`. The spacing round a particle, from a neighbour on one
side to one on the other, is about `1/q` (Vasicek, 1976). So `u = spacing·exp(−V/λ₂)` is then the same everywhere, but
for chance. Elsewhere, masses in proportion to a power of `u` lower the objective. The spacings tell their entropy, and
particles that are redrawn with those odds tell their energy.

In more dimensions, balls round the particles would overstate the volume of any thin well, and raise false alarms.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.special import digamma, gammaln

from pdajax._base.trees import PyTree, device_count, length, rounding
from pdajax._diagnostics.regroup import heights_by_removal
from pdajax._geometry.space import Space
from pdajax._objectives.evaluator import kernel
from pdajax._objectives.objective import Objective

SIDE = 2  # gaps on either side of a particle, in its spacing. One would leave twice the scatter, and more blur a well
STEEPEST = 2.0  # λ₂, that the slope of V may add across a spacing. With more, it says little of the density
WIDEST_GAP = 0.9  # of a spacing. Chance leaves a wider one 4 times in 1,000, so it is taken to part two wells
MOST_HEIGHTS = 256  # where each costs an energy
POWERS = np.array([0, 0.1, 0.25, 0.5, 1])
SCATTER = 2.0  # of a gain at equilibrium, in λ₂ over the root of the particles' number: about four standard errors


def has_shape(space: Space, particles: PyTree) -> bool:
    """Whether these can show it. Those on several devices would have to be gathered."""
    return space.sizes == [1] and not space.choices and device_count(particles) == 1 and length(particles) > 8 * SIDE


def _spacings(places: Array, slopes: Array) -> tuple[Array, Array]:
    """Round each of some places in order; and whether it tells the density, given the slopes of `V/λ₂`."""
    windows = np.arange(len(places))[:, None] + np.arange(-SIDE, SIDE + 1)[None]
    is_whole, windows = (windows[:, 0] >= 0) & (windows[:, -1] < len(places)), windows.clip(0, len(places) - 1)
    gaps = jnp.diff(places[windows], axis=1)
    spacings, steepest = gaps.sum(axis=1), jnp.abs(slopes)[windows].max(axis=1)
    return spacings, (steepest * spacings < STEEPEST) & (gaps.max(axis=1) < WIDEST_GAP * spacings) & is_whole


def _opaque_heights(objective: Objective, theta: Array) -> Array:
    """`V` at particles in order, up to a constant. Of many, each stands for a few that follow it."""
    stride = -(-len(theta) // MOST_HEIGHTS)
    heights = heights_by_removal(objective, theta, jnp.arange(0, len(theta), stride))
    return len(theta) * heights.repeat(stride)[: len(theta)]


def _redrawn(theta: Array, masses: Array) -> Array:
    """Systematic resampling, which gives each particle the number of copies that it is due, to within one."""
    marks = (jnp.arange(len(theta), dtype=theta.dtype) + 0.5) / len(theta)
    return theta[jnp.minimum(jnp.searchsorted(jnp.cumsum(masses), marks), len(theta) - 1)]


def _by_chance(count: int) -> np.ndarray:
    """What each power may seem to gain at equilibrium, over λ₂. There `u` is a gamma variable, of one shape a gap."""
    gaps, tilted = 2 * SIDE, 2 * SIDE + POWERS
    return gammaln(tilted) - gammaln(gaps) - digamma(gaps) + (1 - POWERS) * digamma(tilted) + SCATTER / count**0.5


@kernel
def gain_by_reshaping(objective: Objective, theta: Array) -> Array:
    """For particles of equal mass. Under a kernel with a pole, copies would not count as they should."""
    theta, count, temperature = jnp.sort(theta, axis=0), len(theta), objective.lambda2
    field = objective.field(theta)
    heights = field.value if objective.offers.first_variation else _opaque_heights(objective, theta)
    spacings, is_told = _spacings(theta[:, 0], field.gradient[:, 0] / temperature)
    log_spacings = jnp.log(jnp.where(is_told, spacings, 1))
    log_u = log_spacings - (heights - heights.min()) / temperature

    # Mass passes only among the particles whose spacings tell the density.
    tilted = jax.nn.softmax(POWERS.astype(theta.dtype)[:, None] * log_u[None], where=is_told[None])
    masses = jnp.where(is_told[None], is_told.mean(dtype=theta.dtype) * tilted, 1 / count)
    energies = lax.map(lambda odds: objective.energy(_redrawn(theta, odds)), masses)
    entropies = masses @ log_spacings + jax.scipy.special.entr(masses).sum(axis=1)
    beyond_chance = entropies - entropies[0] - _by_chance(count).astype(theta.dtype)
    gains = energies[0] - energies + temperature * beyond_chance - rounding(energies[0])
    return jnp.where(jnp.isfinite(gains) & ~objective.is_singular(theta), gains, 0).max(initial=0)
