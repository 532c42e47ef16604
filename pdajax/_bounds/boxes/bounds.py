"""What boxes prove of one dual: with no temperature, and with one."""

from typing import NamedTuple

import numpy as np

from pdajax._base.progress import patience
from pdajax._base.trees import PyTree
from pdajax._bounds.boxes.cover import cover, cover_size
from pdajax._bounds.boxes.integrals import Cover
from pdajax._bounds.boxes.lowest import lowest
from pdajax._bounds.boxes.potential import Potential, highest_excess
from pdajax._bounds.intervals.interval import EPS

FIRST_LOOK = 2048  # boxes, at which the means are first worked out. They are again whenever that has doubled


class Proved(NamedTuple):
    lower: float
    upper: float  # at no temperature, on the best bound that this dual could give
    witness: PyTree
    boxes: int


def _sum_below(*terms: float) -> float:
    found = sum(terms) - EPS * sum(abs(term) for term in terms)
    return float(found) if found < np.inf else -np.inf


def cold(potential: Potential, goal: float, slack: float, most: int) -> Proved:
    """Try to prove that no energy is below the `goal`. If `V` forbids that, the witness is where it is lowest."""
    intercept, program = float(potential.dual.intercept), potential.alone
    if cover_size(potential.space) > most or not np.isfinite(intercept):
        return Proved(-np.inf, np.inf, None, 0)
    level = goal - intercept + 4 * EPS * (abs(goal) + abs(intercept))
    with patience("box") as tick:
        found = lowest(program, cover(potential.space), potential.dual.lengths, level, slack, most, tick)
    witness = potential.particle(found.place) if found.value < level else None
    return Proved(_sum_below(intercept, found.bound), intercept + found.value, witness, found.boxes)


def warm(potential: Potential, like: PyTree, gap: float, most: int) -> Proved:
    """With `Z = ∫exp(−V/λ₂)`, no objective is below `intercept − λ₂·log Z`.

    That of the density `exp(−V/λ₂)/Z` is higher by just what the risk is above its tangent, at its predictions.
    """
    program, dual, problem = potential.at_its_temperature(), potential.dual, potential.objective.problem
    if cover_size(potential.space) > most or not np.isfinite(dual.intercept):
        return Proved(-np.inf, np.inf, None, 0)
    heat, near, due = float(problem.lambda2), np.append(dual.touched, 0.0), FIRST_LOOK

    def excess(lower: np.ndarray, upper: np.ndarray) -> float:
        ends = (end[:-1].reshape(dual.touched.shape) for end in (lower, upper))
        return float(highest_excess(problem, like, dual, *ends)) + max(-lower[-1], upper[-1]) + float(dual.allowance)

    with patience("box") as tick:
        boxes = Cover.of(program, cover(potential.space), tick)
        first = count = len(boxes.spreads)
        while True:
            boxes, before = boxes.refined(program, dual.lengths, most - (2 * count - first), tick), count
            count, (least, greatest) = len(boxes.spreads), boxes.log_total()
            if count > before and (count < due or not heat * (greatest - least) < gap):
                continue
            means, due = boxes.means(program, near, tick), 2 * count
            lower = _sum_below(float(dual.intercept), -heat * float(greatest))
            upper = -_sum_below(-float(dual.intercept), heat * float(least), -excess(*means))
            near = np.where(np.isfinite(middle := means.lo / 2 + means.hi / 2), middle, near)
            own = excess(near, near)  # what no more boxes would remove
            if count == before or upper - lower <= gap or (own > gap and upper - lower <= 2 * own):
                return Proved(lower, upper, None, 2 * count - first)
