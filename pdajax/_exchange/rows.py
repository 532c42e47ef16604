"""Starts that a mixture's rows suggest. Away from them `V` is flat to within rounding, and a descent stands still."""

import functools

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtr

from pdajax._base.arrays import Array
from pdajax._base.trees import PyTree, take
from pdajax._exchange.region import Region
from pdajax._exchange.search import descend_each
from pdajax._numerics.quasi_newton import Minima
from pdajax._objectives.composite import Composite
from pdajax._objectives.evaluator import Evaluator, kernel

FITTING_STEPS = 12  # for one row's likelihood, which is nearly a parabola
FITTING_STRIDE = 1e3  # times the distance from the origin: a parabola has no wells to jump over


@kernel
def _worst_rows(objective: Composite, theta: Array, weights: Array, normal: Array) -> PyTree:
    """One for each draw. Ranks are spread evenly in their logarithm, and pushed apart so that none is drawn twice."""
    count, places = len(normal), jnp.arange(len(normal))
    ranks = places + (max(objective.count - count, 0) + 2) ** ((places + ndtr(normal)) / count) - 1
    worst_first = jnp.argsort(-objective.outer.losses(objective.outputs(theta, weights)))
    return take(objective.x, worst_first[ranks.astype(int) % objective.count])


@kernel
def _misfits(objective: Composite, rows: PyTree, points: Array) -> tuple[Array, Array]:
    """Minus the log-likelihood of each row at its own point, and its gradient."""

    def misfits(points: Array) -> Array:
        return -jnp.asarray(jax.vmap(objective.features)(objective.shaped(points), rows), points.dtype)

    value, back = jax.vjp(misfits, points)
    return value, objective.space.tangent(points, back(jnp.ones_like(value))[0])


def fit_rows(mixture: Evaluator, region: Region, theta: Array, weights: Array, starts: Array, normal: Array) -> Minima:
    """Each start goes to the best point of one row. The rows that the particles explain worst are preferred."""
    rows = mixture.call(_worst_rows, theta, weights, normal)
    return descend_each(functools.partial(mixture.call, _misfits, rows), region, starts, FITTING_STEPS, FITTING_STRIDE)
