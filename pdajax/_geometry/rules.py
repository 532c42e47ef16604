"""Rules of quadrature in one dimension.

Each converges faster than any power for a smooth density, and has a coarse rule on every other one of its points.
Where the two disagree, the grid doesn't resolve the density.
"""

from typing import NamedTuple

import numpy as np


class Axis(NamedTuple):
    nodes: np.ndarray
    weights: np.ndarray
    coarse: np.ndarray  # the coarse rule's weights, over these
    inside: np.ndarray  # false at the two ends of a free axis, where the grid cuts the space off


def _alternate(count: int) -> np.ndarray:
    return 2.0 * (np.arange(count) % 2 == 0)


def line(radius: float, count: int) -> Axis:
    nodes, spacing = np.linspace(-radius, radius, count, retstep=True)
    return Axis(nodes, np.full(count, spacing), _alternate(count), np.abs(nodes) < radius)


def circle(period: float, count: int) -> Axis:
    count -= count % 2
    nodes, spacing = np.linspace(0, period, count, endpoint=False, retstep=True)
    return Axis(nodes, np.full(count, spacing), _alternate(count), np.ones(count, bool))


def listing(count: int) -> Axis:
    """Of the indices of so many values. It is exact."""
    return Axis(np.arange(count, dtype=float), np.ones(count), np.ones(count), np.ones(count, bool))


def _fejer_weights(parts: int) -> np.ndarray:
    """On [0, 1], for nodes at the angles `φ = πk/parts`: `2·sin φ/parts · Σ sin(jφ)/j`, over odd `j < parts`."""
    j = np.arange(parts)
    sines = -np.fft.fft(j % 2 / np.maximum(j, 1), 2 * parts).imag[1:parts]
    return 2 * np.sin(np.pi * j[1:] / parts) * sines / parts


def interval(lower: float, upper: float, count: int) -> Axis:
    """Fejér's second rule. It has no point on a wall, where a function may be infinite."""
    parts = count + count % 2
    shares, weights = (1 - np.cos(np.pi * np.arange(1, parts) / parts)) / 2, _fejer_weights(parts)
    coarse = np.zeros_like(weights)
    coarse[1::2] = _fejer_weights(parts // 2) / weights[1::2]
    return Axis(lower + (upper - lower) * shares, (upper - lower) * weights, coarse, np.ones(parts - 1, bool))
