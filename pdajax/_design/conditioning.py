"""Checking a model over its region, and finding parameters in which an even design's information is the identity."""

from dataclasses import replace

import jax
import numpy as np
from jax import Array

from pdajax._base.compile import compiled_in_haste
from pdajax._base.tables import columns_of
from pdajax._base.trees import PyTree, length, take
from pdajax._design.model import Model
from pdajax._objectives.tiles import map_points

BATCH = 256  # points, so that the model is compiled for one number of them
NUDGES = 1e-60, 1e-30, 1e-15, 1e-10  # the least that overflows nothing is taken, if the next gives the same
SAME = 1e-5  # of a parameter's largest derivative
LARGEST = 1e60  # of a derivative over a standard deviation. Only a variance of 0 makes one larger
DEPENDENT = 1e-12  # of the largest singular value. A few more digits would be rounding
INVOLVED = 1e-4  # of a dependence, that is a parameter's at fault


@compiled_in_haste
def _rows_of_batch(model: Model, points: PyTree) -> Array:
    return map_points(model.rows, points)


def rows_at(model: Model, points: PyTree) -> np.ndarray:
    count = length(points)
    batches = (take(points, np.arange(first, first + BATCH) % count) for first in range(0, count, BATCH))
    return np.concatenate([_rows_of_batch(model, batch) for batch in batches])[:count]


def _is_sound(rows: np.ndarray) -> np.ndarray:
    return (np.abs(rows) < LARGEST).all(axis=(1, 2, 3))


def with_limits(model: Model, points: PyTree) -> tuple[Model, np.ndarray]:
    """The model, nudged off 0 if its derivative is only a limit there; and its rows at these points."""
    rows = rows_at(model, points)
    if (is_sound := _is_sound(rows)).all():
        return model, rows
    nudged = [replace(model, nudge=np.float64(nudge)) for nudge in NUDGES]
    tried = [rows_at(one, points) for one in nudged]
    for one, near, further in zip(nudged, tried, tried[1:], strict=False):
        if (
            _is_sound(near).all()
            and (
                np.abs(near - further) <= SAME * np.abs(rows[is_sound]).max(axis=(0, 2), keepdims=True, initial=0)
            ).all()
        ):
            return one, near
    where = ", ".join(f"{name} = {value[0]:.6g}" for name, value in columns_of(take(points, ~is_sound), "x").items())
    faulty = ~(np.abs(rows[~is_sound][0]) < LARGEST).all(axis=(0, 1))
    raise ValueError(
        f"At {where}, the information on {_names(model, faulty)} is NaN or infinite. The model and its derivative must "
        "be finite throughout the region, and the family's variance positive: narrow the region, or mend the model."
    )


def _names(model: Model, chosen: np.ndarray) -> str:
    return ", ".join(np.array(list(columns_of(jax.device_get(model.draws), "parameters")))[chosen])


def whitener(model: Model, rows: np.ndarray) -> np.ndarray:
    """For each draw a matrix `W`, so that the information of `rows @ W` has the identity for its mean."""
    stacked = np.moveaxis(rows, 1, 0).reshape(rows.shape[1], -1, rows.shape[3]) / len(rows) ** 0.5
    largest = np.abs(stacked).max(axis=1, keepdims=True)
    units = np.where(largest > 0, largest, 1)
    _, sizes, axes = np.linalg.svd(stacked / units, full_matrices=False)
    for draw, is_null in enumerate(sizes <= DEPENDENT * sizes[:, :1]):
        if is_null.any():
            names = _names(model, np.abs(axes[draw, is_null]).max(axis=0) > INVOLVED)
            raise ValueError(
                f"No design can identify {names}{f' at draw {draw}' * (len(sizes) > 1)}: throughout the region, some "
                "change in those parameters leaves the mean as it is. Fix one of them, or widen the region."
            )
    return (axes / units / sizes[:, :, None]).swapaxes(1, 2)
