"""A search's bound, proved where that is cheap."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from pdajax._base.compile import float64_on_cpu
from pdajax._base.trees import PyTree
from pdajax._bounds.boxes.bounds import cold
from pdajax._bounds.boxes.potential import exactly
from pdajax._bounds.intervals.program import Unsupported
from pdajax._geometry.domain import Uncovered
from pdajax._geometry.space import Space

MOST_DIMENSIONS, MOST_PREDICTIONS = 3, 2_000
MOST_WORK, MOST_BOXES = 5 * 10**7, 100_000  # values over all the boxes: a few seconds' worth
LOOSER = 0.05  # of the search's gap, by which the proof's may be wider
FINEST = 1e-9  # of the energy. No proof aims at less, nor at less than
ROUNDINGS = 8  # of the run's floats


class Searched(NamedTuple):
    """What a search's bound was taken at."""

    particles: PyTree
    weights: Any
    dual: Any  # or `None`, for the slopes at those particles
    multipliers: Any


def may_be_cheap(problem: Any, particles: PyTree) -> bool:
    if not problem._offers.own_dual or getattr(problem, "free_mass", False) or jax.process_count() > 1:
        return False
    is_small = math.prod(problem._dual_shape(particles)) <= MOST_PREDICTIONS
    return is_small and Space(problem.domain, particles).dimension <= MOST_DIMENSIONS


def confirmed(problem: Any, searched: Searched, bound: Any, best: Any) -> tuple[Any, bool]:
    """The bound, and whether it is proved. Where boxes find a well that the search missed, it is lower either way."""
    if not np.isfinite(bound):
        return bound, False
    with float64_on_cpu():
        potential = exactly(problem, searched.particles, searched.weights, searched.multipliers).potential(
            searched.dual
        )
        size = abs(float(potential.dual.intercept)) + abs(float(best))
        slack = LOOSER * float(best - bound) + size * max(ROUNDINGS * float(np.finfo(bound.dtype).eps), FINEST)
        try:
            most = min(MOST_WORK // potential.alone.work, MOST_BOXES)
            found = cold(potential, float(bound) - slack, slack, most)
        except (Unsupported, Uncovered):
            return bound, False
    is_proved = found.lower >= min(float(bound), found.upper) - slack or (
        found.witness is not None and found.boxes + 2 <= most
    )
    lower = min(found.lower if is_proved else found.upper, float(bound))
    return (bound if lower == bound else np.nextafter(bound.dtype.type(lower), bound.dtype.type(-np.inf))), is_proved
