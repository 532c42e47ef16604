"""Priors with one mode. Each mixes even laws that have one end at the mode (Khintchine), and θ is the other end."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import erfc

from pdajax._geometry.box import Box
from pdajax._priors.families import Family, Normal, Peaks, Rows, Student

Law = tuple[Array, ...]  # Student's degrees of freedom and log density at 0; or nothing, for the normal

SHORT = 5e-3  # a range's half length, times the log density's slope. Below it, a difference of tails loses digits
NODES, SHARES = np.polynomial.legendre.leggauss(20)  # for nine digits of Cauchy's tail, and more of others
FALL = 27.0  # of the log density, beyond which a tail has no more mass
FAR = 30.0  # deviates, beyond which the normal tail is its asymptotic series


def _log_density(z: Array, law: Law) -> Array:
    if not law:
        return -(z**2 + np.log(2 * np.pi)) / 2
    freedom, log_peak = law
    return log_peak - (freedom + 1) / 2 * jnp.log1p(z**2 / freedom)


def _student_tail(z: Array, freedom: Array, log_peak: Array) -> Array:
    """Its logarithm. In `u² = ν·log(1 + z²/ν)` the density is the normal's times a slow factor."""
    start = jnp.sqrt(freedom * jnp.log1p(z**2 / freedom))
    half = FALL / (jnp.sqrt(start**2 + 2 * FALL) + start)
    steps = jnp.outer(1 + NODES, half)
    v = (start[None] + steps) ** 2 / freedom
    total = SHARES @ (jnp.exp(-steps * (start[None] + steps / 2)) * jnp.sqrt(v / -jnp.expm1(-v)))
    beyond = log_peak - start**2 / 2 + jnp.log(half * total)
    return jnp.where(z < 0, jnp.log1p(-jnp.exp(beyond)), beyond)


@jax.custom_jvp
def _log_tail(z: Array, law: Law) -> Array:
    """Of the chance above `z`."""
    if law:
        return _student_tail(z, *law)
    series = jnp.polyval(np.array([-945.0, 105, -15, 3, -1, 1]), 1 / z**2) / z
    return jnp.log(jnp.where(z < FAR, erfc(z / np.sqrt(2)) / 2, series)) + (z >= FAR) * _log_density(z, law)


@_log_tail.defjvp
def _hazard(primals: tuple[Array, Law], tangents: tuple[Array, Law]) -> tuple[Array, Array]:
    log_tail = _log_tail(*primals)
    return log_tail, -jnp.exp(_log_density(*primals) - log_tail) * tangents[0]


def _log_likelihood(mode: Array, theta: Array, row: Any) -> Array:
    """The mean density over the range from the mode to θ: by the tails at its ends, or at Gauss's two nodes."""
    estimate, whitener, *freedom, constant = row
    law = (*freedom, constant - jnp.log(whitener)) if freedom else ()
    offsets = whitener * (estimate - (mode + theta) / 2), whitener * (theta - mode) / 2
    middle, half = (jnp.where(offset < 0, -offset, offset) for offset in offsets)
    is_short, sides = half * jnp.maximum(middle, 1) < SHORT, np.array([-1.0, 1.0])
    long = jnp.where(is_short, 1, half)
    nearer, further = _log_tail(middle + long * sides, law)
    first, second = _log_density(middle + half * sides / np.sqrt(3), law)
    by_tails = nearer + jnp.log(-jnp.expm1(further - nearer) / (2 * long))
    return jnp.log(whitener) + jnp.where(is_short, (first + second) / 2 + (first - second) ** 2 / 8, by_tails)


@dataclass(frozen=True)
class Unimodal(Family):
    """On the rows of another family."""

    noise: Normal | Student
    mode: float

    @property
    def log_likelihood(self) -> Any:
        return jax.tree_util.Partial(_log_likelihood, np.float64(self.mode))

    def peaks(self, rows: Rows) -> Peaks:
        return self.noise.peaks(rows)

    def domain(self, rows: Rows) -> Box:
        """No row is likelier under a range that ends twice as far out as it lies, and a few errors more."""
        centres, widths, _ = self.peaks(rows)
        far, margin = 2 * centres - self.mode, 4 * np.maximum(widths, np.spacing(np.abs(centres)))
        return Box(lower=min((far - margin).min(), self.mode), upper=max((far + margin).max(), self.mode))

    def ladder(self, peaks: Peaks) -> np.ndarray:
        """Ends that double, until they are beyond every row."""
        least, offsets = np.median(peaks.widths), peaks.centres - self.mode
        steps = np.unique(np.sign(offsets) * least * 2 ** np.ceil(np.log2(1 + np.abs(offsets) / least)))
        return self.mode + steps.clip(2 * offsets.min(initial=0), 2 * offsets.max(initial=0))
