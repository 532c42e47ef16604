"""A product of one-dimensional rules that covers a particle's space."""

import functools
from typing import NamedTuple

import numpy as np

from pdajax._geometry.rules import Axis
from pdajax._geometry.space import Space


class Grid(NamedTuple):
    axes: list[Axis]
    points: np.ndarray  # one row for each
    volumes: np.ndarray  # that each point stands for
    dimension: int  # the axes that are not lists


def make_grid(space: Space, radius: float, count: int) -> Grid:
    """With about `count` points on each axis, and free numbers within `radius` of 0."""
    by_leaf = [domain._axes(size, radius, count) for domain, size in zip(space.domains, space.sizes, strict=True)]
    axes = [axis for leaf in by_leaf for axis in leaf]
    coordinates = iter(np.meshgrid(*(axis.nodes for axis in axes), indexing="ij"))
    columns: list[np.ndarray] = []
    for domain, leaf in zip(space.domains, by_leaf, strict=True):
        columns += domain._placed([next(coordinates).ravel() for _ in leaf])
    volumes = functools.reduce(np.multiply.outer, [axis.weights for axis in axes])
    return Grid(axes, np.stack(columns, axis=1), volumes.ravel(), space.dimension)
