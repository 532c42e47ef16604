"""Judging many particles by a few, each of which stands for those that are nearest to it in `V`.

The predictions start as those of all the particles, and change as the few move. So the few feel the true forces, and
at the optimum they have nothing to gain. A trial's cost then doesn't grow with the number of particles.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pdajax._base.trees import device_count
from pdajax._objectives.objective import Objective

FEW = 256  # particles, which give a mean to within a sixteenth of its spread
EXTREME = 8  # of the highest, and of the lowest, stand only for themselves: one stray particle can hold much energy


class Sample(NamedTuple):
    """The objectives that choose the trials' moves and read their gain, and the particles that make them."""

    guide: Objective
    judge: Objective
    theta: Array
    weights: Array | None


def thinned(whole: Sample) -> Sample:
    """It is left as it is if that would save little, or if the objective can't tell what the few stand for.

    So are particles on several devices, which would have to be gathered to be ranked.
    """
    guide, judge, theta, weights = whole
    count = len(theta)
    if count <= 2 * FEW or weights is not None or not guide.is_additive or device_count(guide.like) > 1:
        return whole
    middle = np.linspace(EXTREME, count - EXTREME, FEW - 2 * EXTREME + 1).round().astype(np.int32)
    edges = np.r_[:EXTREME, middle, count - EXTREME + 1 : count + 1]
    field = guide.field(theta)
    few = theta[jnp.argsort(field.value)[(edges[:-1] + edges[1:]) // 2]]
    masses = jnp.asarray(np.diff(edges) / count, theta.dtype)
    few_guide = guide.thinned(few, masses, field.outputs)
    return Sample(
        few_guide, few_guide if judge is guide else judge.thinned(few, masses, judge.measure(theta)[1]), few, masses
    )
