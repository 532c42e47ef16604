"""The nearest point of a polyhedron, for many at once, by Goldfarb and Idnani's dual active-set method (1983)."""

from typing import NamedTuple

import numpy as np

DEPENDENT = 1e-12  # the square of what is left of a unit normal beside the active ones, over that of its coefficients


class Nearest(NamedTuple):
    point: np.ndarray
    multipliers: np.ndarray  # `point = multipliers @ normals`. They are positive on the active faces
    exists: np.ndarray


def least_distance(normals: np.ndarray, levels: np.ndarray) -> Nearest:
    """For each problem on axis 0, the shortest `y` with `normals @ y ≥ levels`. A normal has a length of 1, or is 0.

    The most violated face is made active, and any face whose multiplier would then turn negative is dropped.
    """
    count, faces = levels.shape
    gram, multipliers, is_active = normals @ normals.mT, np.zeros((count, faces)), np.zeros((count, faces), bool)
    entering, exists, rows = np.full(count, -1), np.ones(count, bool), np.arange(count)
    rounding = 4 * np.finfo(float).eps * levels.max(axis=1).clip(0)
    for _ in range(4 * faces):
        violations = np.where(is_active[rows], 0, levels[rows] - (gram[rows] @ multipliers[rows, :, None])[..., 0])
        face = np.where(entering[rows] < 0, violations.argmax(axis=1), entering[rows])
        violation = violations[np.arange(len(rows)), face]
        goes_on = (violation > rounding[rows]) & exists[rows]
        if not goes_on.any():
            break
        rows, face, violation = rows[goes_on], face[goes_on], violation[goes_on]
        active, overlaps = is_active[rows], is_active[rows] * gram[rows, face]
        system = np.where(active[:, None] & active[..., None], gram[rows], np.eye(faces))
        reliefs = np.linalg.solve(system, overlaps[..., None])[..., 0]
        left = gram[rows, face, face] - (overlaps * reliefs).sum(axis=1)
        whole = np.where(left > DEPENDENT * (1 + (reliefs**2).sum(axis=1)), violation / left, np.inf)
        partial = np.where(reliefs > DEPENDENT, multipliers[rows] / reliefs, np.inf)
        length, enters = np.minimum(whole, partial.min(axis=1)), whole <= partial.min(axis=1)
        exists[rows] = length < np.inf
        length = np.where(exists[rows], length, 0)
        multipliers[rows] -= length[:, None] * reliefs
        multipliers[rows, face] += length
        is_active[rows, np.where(enters, face, partial.argmin(axis=1))] = enters & exists[rows]
        entering[rows] = np.where(enters, -1, face)
    return Nearest((multipliers[:, None] @ normals)[:, 0], is_active * multipliers, exists)
