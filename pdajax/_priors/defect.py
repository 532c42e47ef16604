"""What binning changes in `V`, as a function that can be added back.

The rows' `V` less the bins' is small and smooth, so one pass over the rows gives it at a few nodes, and polynomials
between them. With that *defect* as a regulariser, the bins have the rows' `V` at the present prior. Their optimum is a
better prior, and a prior that no longer moves is the rows' own optimum.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import register_dataclass
from numpy.polynomial import chebyshev
from scipy.special import logsumexp

from pdajax._base.compile import compiled
from pdajax._exchange.dense import Dense
from pdajax._exchange.program import Iterate
from pdajax._geometry.box import Box
from pdajax._priors.binning import padded
from pdajax._priors.families import Peaks

NODES, WIDTHS = 24, 7.0  # in a panel, which spans so many of the narrowest likelihood's widths: for eleven digits
FEWEST_PANELS = 64  # that are held, so that another table seldom compiles anew


def edges_for(peaks: Peaks, domain: Box) -> np.ndarray:
    """Of panels. Far from every peak, one may be as long as it is far. None is too short for distinct nodes."""
    centres, widths, edges = peaks.centres, peaks.widths, [float(domain.lower)]
    while edges[-1] < domain.upper:
        distances = np.maximum(edges[-1] - centres, (centres - edges[-1]) / 2)
        length = max(np.maximum(WIDTHS * widths, distances).min(), NODES**2 * np.spacing(abs(edges[-1])))
        edges.append(min(edges[-1] + length, float(domain.upper)))
    return np.array(edges)


@compiled
def _sums(problem: Any, points: Array, log_masses: Array, count: Array, logs: Array) -> tuple[Array, Array]:
    """Over so many points: the log densities with their masses added; and each one's mean likelihood ratio."""

    def log_likelihoods(point: Array) -> Array:
        return jax.vmap(problem.log_likelihood, (None, 0))(point, problem.data)

    def added(index: Array, logs: Array) -> Array:
        return jnp.logaddexp(logs, log_masses[index] + log_likelihoods(points[index]))

    def measured(index: Array, ratios: Array) -> Array:
        return ratios.at[index].set(jnp.mean(problem.sample_weight * jnp.exp(log_likelihoods(points[index]) - logs)))

    return jax.lax.fori_loop(0, count[0], added, logs), jax.lax.fori_loop(0, count[1], measured, 0 * points)


def log_densities(problem: Any, atoms: Any, masses: Any) -> Array:
    """For a prepared problem."""
    logs = jax.device_put(np.full(len(problem.sample_weight), -np.inf))
    for first in range(0, len(atoms), NODES):
        points, some = (np.resize(values[first : first + NODES], NODES) for values in (atoms, masses))
        logs = _sums(problem, points, np.log(some), np.array([min(len(atoms) - first, NODES), 0]), logs)[0]
    return logs


@register_dataclass
@dataclass(frozen=True)
class Defect:
    """A Chebyshev series on each panel."""

    starts: Any
    lengths: Any
    coefficients: Any

    @classmethod
    def none(cls, edges: np.ndarray) -> Self:
        starts, lengths = padded((edges[:-1], np.diff(edges)), FEWEST_PANELS)
        is_panel = np.arange(len(starts)) < len(edges) - 1
        return cls(np.where(is_panel, starts, np.inf), lengths, np.zeros((len(starts), NODES)))

    def __call__(self, value: Array) -> Array:
        panel = jnp.maximum(jnp.sum(self.starts <= value) - 1, 0)
        start, length, terms = (jnp.asarray(part)[panel] for part in (self.starts, self.lengths, self.coefficients))
        place = 2 * (value - start) / length - 1

        def clenshaw(sums: tuple[Array, Array], term: Array) -> tuple[tuple[Array, Array], None]:
            return (term + 2 * place * sums[0] - sums[1], sums[0]), None

        last, before = jax.lax.scan(clenshaw, (0 * place, 0 * place), terms, reverse=True)[0]
        return last - place * before

    @property
    def error(self) -> float:
        return float(np.abs(self.coefficients[:, -2:]).sum(axis=1).max())

    def measured(self, whole: Any, bins: Dense, at: Iterate) -> Self:
        """At this prior, between the `whole` problem, prepared, and the bins."""
        places, is_panel, atoms = chebyshev.chebpts1(NODES), np.isfinite(self.starts), at.points[:, 0]
        nodes = (self.starts[:, None] + self.lengths[:, None] * (1 + places) / 2)[is_panel]
        logs = log_densities(whole, atoms, at.weights)
        ratios = np.array([_sums(whole, panel, panel, np.array([0, NODES]), logs)[1] for panel in nodes])
        densities = logsumexp(bins.raw_columns(at.points)[:, : bins.count], axis=0, b=at.weights[:, None])
        own = np.exp(bins.raw_columns(nodes.reshape(-1, 1))[:, : bins.count] - densities) @ bins.problem.sample_weight
        coefficients = 0 * self.coefficients
        coefficients[is_panel] = chebyshev.chebfit(
            places, (own.reshape(nodes.shape) / bins.count - ratios).T, NODES - 1
        ).T
        return replace(self, coefficients=coefficients)
