"""A product of one-dimensional rules that covers a particle's space.

Each rule converges faster than any power for a smooth density, and has a coarse rule on every other one of its
points. Where the two disagree, the grid doesn't resolve the density.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from pdajax._space import Space
from pdajax.domains import Box, Sphere, Torus


class Axis(NamedTuple):
    nodes: np.ndarray
    weights: np.ndarray
    coarse: np.ndarray  # the coarse rule's weights, over these
    inside: np.ndarray  # false at the two ends of a free axis, where the grid cuts the space off


class Grid(NamedTuple):
    axes: list[Axis]
    points: np.ndarray  # one row for each
    volumes: np.ndarray  # that each point stands for


def _alternate(count: int) -> np.ndarray:
    return 2.0 * (np.arange(count) % 2 == 0)


def _line(radius: float, count: int) -> Axis:
    nodes, spacing = np.linspace(-radius, radius, count, retstep=True)
    return Axis(nodes, np.full(count, spacing), _alternate(count), np.abs(nodes) < radius)


def _circle(period: float, count: int) -> Axis:
    count -= count % 2
    nodes, spacing = np.linspace(0, period, count, endpoint=False, retstep=True)
    return Axis(nodes, np.full(count, spacing), _alternate(count), np.ones(count, bool))


def _fejer_weights(parts: int) -> np.ndarray:
    """On [0, 1], for nodes at the angles `φ = πk/parts`: `2·sin φ/parts · Σ sin(jφ)/j`, over odd `j < parts`."""
    j = np.arange(parts)
    sines = -np.fft.fft(j % 2 / np.maximum(j, 1), 2 * parts).imag[1:parts]
    return 2 * np.sin(np.pi * j[1:] / parts) * sines / parts


def _interval(lower: float, upper: float, count: int) -> Axis:
    """Fejér's second rule. It has no point on a wall, where a function may be infinite."""
    parts = count + count % 2
    shares, weights = (1 - np.cos(np.pi * np.arange(1, parts) / parts)) / 2, _fejer_weights(parts)
    coarse = np.zeros_like(weights)
    coarse[1::2] = _fejer_weights(parts // 2) / weights[1::2]
    return Axis(lower + (upper - lower) * shares, (upper - lower) * weights, coarse, np.ones(parts - 1, bool))


def _axes(domain: Any, size: int, radius: float, count: int) -> list[Axis]:
    """Those of one leaf. A sphere has polar angles, and then an azimuth."""
    match domain:
        case Torus(period=periods):
            return [_circle(period, count) for period in np.ravel(periods)]
        case Box(lower=lower, upper=upper):
            return [_interval(a, b, count) for a, b in zip(np.ravel(lower), np.ravel(upper), strict=True)]
        case Sphere():
            polar = _interval(0, math.pi, count)
            widths = [np.sin(polar.nodes) ** power for power in range(size - 2, 0, -1)]
            return [*(polar._replace(weights=polar.weights * w) for w in widths), _circle(2 * math.pi, count)]
    return [_line(radius, count)] * size


def _on_sphere(first: np.ndarray, *rest: np.ndarray) -> list[np.ndarray]:
    """Unit vectors from their angles. The first angle is measured from the last coordinate's pole."""
    if not rest:
        return [np.cos(first), np.sin(first)]
    return [*(np.sin(first) * column for column in _on_sphere(*rest)), np.cos(first)]


def make_grid(space: Space, radius: float, count: int) -> Grid:
    """With about `count` points on each axis, and free numbers within `radius` of 0."""
    by_leaf = [_axes(domain, size, radius, count) for domain, size in zip(space.domains, space.sizes, strict=True)]
    axes = [axis for leaf in by_leaf for axis in leaf]
    coordinates = iter(np.meshgrid(*(axis.nodes for axis in axes), indexing="ij"))
    columns: list[np.ndarray] = []
    for domain, leaf in zip(space.domains, by_leaf, strict=True):
        own = [next(coordinates).ravel() for _ in leaf]
        columns += _on_sphere(*own) if isinstance(domain, Sphere) else own
    volumes = functools.reduce(np.multiply.outer, [axis.weights for axis in axes])
    return Grid(axes, np.stack(columns, axis=1), volumes.ravel())
