"""Checking a model over its region, and finding parameters in which an even design's information is the identity."""

from dataclasses import replace

import jax
import numpy as np

from pdajax._base.arrays import in_batches
from pdajax._base.compile import compiled
from pdajax._base.trees import PyTree, flatten, take, unflatten
from pdajax._design.factors import Coordinate
from pdajax._design.model import Linearised, ResponseModel
from pdajax._geometry.space import Space
from pdajax._objectives.tiles import map_points

BATCH, SLOW_BATCH = 256, 32  # points, so that the model is compiled for one number of them; and if it has a loop
NUDGES = 1e-60, 1e-30, 1e-15, 1e-10  # the least that overflows nothing is taken, if the next gives the same
SAME = 1e-5  # of a parameter's largest derivative
LARGEST = 1e60  # of a derivative over a standard deviation. Only a variance of 0 makes one larger
DEPENDENT = 1e-14  # of the largest singular value. A digit more would be rounding
INVOLVED = 1e-4  # of a dependence, that is a parameter's at fault
RARE = 0.02  # of the probes. If so few tell anything, the place where the response changes is sought
ZOOMS, GRADUAL = 6, 0.05  # times, or until no step between neighbours is more than this share of the whole change
MOST_ROUNDING = 0.01  # of the information, beyond which no design is offered
EPS = np.finfo(float).eps


@compiled
def _of_batch(model: ResponseModel, points: PyTree) -> Linearised:
    return map_points(model.at, points)


def responses(model: ResponseModel, points: PyTree) -> Linearised:
    size = SLOW_BATCH if model.has_loop else BATCH
    program = _of_batch.program(model, take(points, np.zeros(size, int)))
    return in_batches(np, lambda batch: jax.device_get(program(model, batch)), points, size)


def _is_sound(rows: np.ndarray) -> np.ndarray:
    return (np.abs(rows) < LARGEST).all(axis=(1, 2, 3))


def with_limits(model: ResponseModel, points: PyTree, columns: list[Coordinate]) -> tuple[ResponseModel, Linearised]:
    """The model, nudged off 0 if its derivative is only a limit there; and its responses at these points."""
    found = responses(model, points)
    if (is_sound := _is_sound(found.rows)).all():
        return model, found
    nudged, faulty = [replace(model, nudge=np.float64(nudge)) for nudge in NUDGES], take(points, ~is_sound)
    tried = [responses(one, faulty).rows for one in nudged]
    largest = np.abs(found.rows[is_sound]).max(axis=(0, 2), keepdims=True, initial=0)
    for one, near, further in zip(nudged, tried, tried[1:], strict=False):
        has_limit = (np.abs(near - further) <= SAME * largest) & (np.abs(near) < LARGEST)
        if has_limit.all():
            return one, responses(one, points)
    row = int(np.argmin(has_limit.all(axis=(1, 2, 3))))
    where = ", ".join(map(Coordinate.described, columns, flatten(faulty)[row]))
    draw = int(np.argmin(has_limit[row].all(axis=(1, 2))))
    names = model.names_of(draw, ~has_limit[row, draw].all(axis=0))
    raise ValueError(
        f"At {where}, the information on {names} is NaN or infinite. The "
        "model and its derivative must be finite throughout the region, and the family's variance positive: narrow the "
        "region, or mend the model."
    )


def with_transition(model: ResponseModel, space: Space, points: PyTree, found: Linearised) -> tuple[PyTree, Linearised]:
    """If the response is level nearly everywhere: with more points, where it passes from its lowest to its highest."""
    sizes, means = np.abs(found.rows).max(axis=(1, 2, 3)), found.mean.sum(axis=(1, 2))
    if np.mean(sizes > SAME * sizes.max()) > RARE or not np.ptp(means) > 0:
        return points, found
    low, high = flatten(points)[[means.argmin(), means.argmax()]]
    for _ in range(ZOOMS):
        line = space.inside(low + np.linspace(0, 1, BATCH)[:, None] * ~space.discrete * (high - low))
        along = responses(model, unflatten(line, points))
        steps = np.abs(np.diff(along.mean.sum(axis=(1, 2))))
        if not steps.max() > GRADUAL * np.ptp(means):
            break
        low, high = line[np.clip(steps.argmax() + np.array([-4, 5]), 0, BATCH - 1)]
    more = take((unflatten(line, points), along), _is_sound(along.rows))
    return jax.tree.map(lambda *parts: np.concatenate(parts), (points, found), more)


def whitener(model: ResponseModel, rows: np.ndarray) -> np.ndarray:
    """For each draw a matrix `W`, so that the information of `rows @ W` has the identity for its sum."""
    stacked = np.moveaxis(rows, 1, 0).reshape(rows.shape[1], -1, rows.shape[3])
    largest = np.abs(stacked).max(axis=1, keepdims=True)
    units = np.where(largest > 0, largest, 1)
    _, sizes, axes = np.linalg.svd(np.linalg.qr(stacked / units, mode="r"), full_matrices=False)
    for draw, is_null in enumerate(sizes <= DEPENDENT * sizes[:, :1]):
        if is_null.any():
            names = model.names_of(draw, np.abs(axes[draw, is_null]).max(axis=0) > INVOLVED)
            raise ValueError(
                f"No design can identify {names}: throughout the region, some "
                "change in those parameters leaves the mean as it is, to within rounding. Drop one or make it "
                "known, centre the factors, or move the region to where the response changes."
            )
    return (axes / units / sizes[:, :, None]).swapaxes(1, 2)


def rounding_error(model: ResponseModel, white: np.ndarray, found: Linearised) -> float:
    """About the share of these runs' information that is rounding. It raises if that is much.

    Whitening may cancel most of the digits of `J`, and `1 − chance` those of a chance near 1.
    """
    sizes, errors = (np.linalg.norm(rows, axis=-1) for rows in (found.rows @ white, np.abs(found.rows) @ np.abs(white)))
    by_whitening = EPS * float((sizes * errors).sum() / (sizes**2).sum())
    by_chance = model.is_binomial * float((sizes**2 * EPS / np.maximum(1 - found.mean, EPS)).sum() / (sizes**2).sum())
    if by_chance > MOST_ROUNDING:
        raise ValueError(
            "The chance is so near 1 that rounding hides its variance. State the model for the chance of the other "
            "outcome, which has the same designs."
        )
    if by_whitening > MOST_ROUNDING:
        raise ValueError("The parameters' effects are so nearly alike that rounding hides them: centre the factors.")
    return by_whitening + by_chance
