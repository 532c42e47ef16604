"""The Metropolis-adjusted Langevin algorithm."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import log_ndtr
from jax.tree_util import register_dataclass

from pdajax._base.random import normal_like
from pdajax._base.trees import per_row, row_dots, safe_sqrt
from pdajax._samplers.sampler import Pace, Sampler
from pdajax._samplers.target import Chain, Point, Target, travel

HOPELESS = -1000.0  # a log acceptance ratio that no sensible step gives
REACH = 0.8  # η·Λ·p^⅓. With that power of p the acceptance rate is the same in any dimension: about 80% on a Gaussian


class Decisions(NamedTuple):
    """Counts of each particle's proposals."""

    accepted: Array
    plausible: Array  # those that were not hopeless
    undefined: Array  # those where the potential was NaN

    @property
    def failed(self) -> Array:
        """Whether the rejections hide a failure."""
        return self.undefined.any() | ~self.plausible.any()


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class MALA(Sampler):
    """Langevin proposals with an accept/reject test, which removes the step size's bias.

    It needs the exact value of a fixed potential, so it serves only `PDA` and `EFP`, with no `inner_batch_size`.
    The trace gains `acceptance`, the share of each outer step's proposals that were accepted. Rejections hide
    no failure: a NaN proposal, or a step so large that every proposal is hopeless, ends the run as `DIVERGED`.

    Attributes:
        num_steps: The length of the inner scan.
        step_size: `η`, or a function of the outer step `t = 1, 2, …`. `None` takes `0.8/(Λ·p^⅓)`.
    """

    _adjusted: ClassVar[bool] = True
    _info: ClassVar[Any] = Decisions

    def _update(
        self, target: Target, point: Point, velocity: Array, pace: Pace, noise: Array, key: Array
    ) -> tuple[Point, Array, Decisions]:
        """A Langevin proposal is one leapfrog step of length `√(2η)` from a new momentum. So it suits any domain."""
        length, before = safe_sqrt(2 * pace.step), jnp.sqrt(target.temperature) * noise
        midway = before - length / 2 * point.gradient
        end, transport, _ = travel(target, point, length * midway, key)
        after = transport(midway) - length / 2 * end.gradient
        kinetic_rise = (row_dots(after, after) - row_dots(before, before)) / 2
        log_ratio = -(end.value - point.value + kinetic_rise) / target.temperature
        accept = log_ndtr(normal_like(key, log_ratio[:, None])[:, 0]) < log_ratio
        point = jax.tree.map(lambda new, old: jnp.where(per_row(accept, new), new, old), end, point)
        counts = accept, log_ratio > HOPELESS, jnp.isnan(log_ratio)
        return point, velocity, Decisions(*(count.astype(noise.dtype) for count in counts))

    def _safe_step(self, target: Target, theta: Array, chain: Chain) -> Array:
        return REACH / (chain.curvature * theta.shape[1] ** (1 / 3))

    def _curvature_for(self, step: Array, size: int) -> Array:
        return REACH / (step * size ** (1 / 3))
