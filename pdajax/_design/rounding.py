"""From shares to whole runs: apportion them, exchange one run at a time, and slide the points."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdajax._base.compile import compiled
from pdajax._base.trees import PyTree, flatten, length, take
from pdajax._design.experiment import Experiment
from pdajax._exchange.region import region_of
from pdajax._numerics.quasi_newton import Landscape, minimize
from pdajax._objectives.lagrangian import Constraints
from pdajax._objectives.prepare import objective_of, prepare

RIDGE = 1e-9  # on the whitened matrix, so that an exchange can leave a singular design
OTHERS = 192  # of the probes, that a run may be exchanged for
STARTS = 8  # the apportionment, and random draws from the shares
MOST_PASSES = 200  # over the points. Rounding in the criterion could make exchanges go round in a circle
GAIN = 1e-10  # the least that an exchange must make, as a share of the value
SLIDE_STEPS, MEMORY = 200, 16
TOGETHER = 1e-5  # of the region's extent: points as near as this are one


def apportioned(weights: np.ndarray, runs: int) -> np.ndarray:
    """Pukelsheim and Rieder's efficient rounding (1992). With fewer runs than points, the heaviest get one each."""
    if runs < len(weights):
        return np.isin(np.arange(len(weights)), np.argsort(-weights)[:runs]).astype(int)
    counts = np.ceil((runs - len(weights) / 2) * weights).astype(int)
    while excess := counts.sum() - runs:
        counts[np.argmax((counts - 1) / weights) if excess > 0 else np.argmin(counts / weights)] -= np.sign(excess)
    return counts


def _ridged(criterion: Any, whitened: Array) -> Array:
    return criterion(whitened + RIDGE * jnp.eye(whitened.shape[-1])[None])


@compiled
def _values(criterion: Any, rest: Array, added: Array) -> Array:
    return jnp.nan_to_num(jax.vmap(lambda one: _ridged(criterion, rest + one))(added), nan=jnp.inf)


@compiled
def _limited(problem: Any, points: PyTree) -> tuple[Array, Array, Array]:
    constraints = Constraints(objective_of(problem, points))
    return constraints.at(flatten(points)), constraints.lower, constraints.upper


class _Candidates(NamedTuple):
    """What one run at each adds to the mean information, and to the constraints' means."""

    criterion: Any
    informations: np.ndarray
    limited: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    @classmethod
    def of(cls, experiment: Experiment, points: PyTree, runs: int) -> "_Candidates":
        problem = prepare(experiment.problem, points, constrained=True)[0]
        none = np.zeros((length(points), 0)), np.zeros(0), np.zeros(0)
        values, lower, upper = jax.device_get(_limited(problem, points)) if problem.constraints else none
        return cls(problem.loss, experiment.informations(points) / runs, values / runs, lower, upper)

    def misses(self, means: np.ndarray) -> np.ndarray:
        sizes = np.maximum(np.abs(self.limited).max(axis=0), np.finfo(float).tiny)
        return (np.abs(means - np.clip(means, self.lower, self.upper)) / sizes).sum(axis=-1).round(7)

    def scores(self, counts: np.ndarray) -> list[tuple[float, float]]:
        """With one more run at each candidate: how far the constraints are missed, and the value."""
        values = _values(self.criterion, np.tensordot(counts, self.informations, 1), self.informations)
        return list(zip(self.misses(counts @ self.limited + self.limited).tolist(), values.tolist(), strict=True))

    def exchanged(self, counts: np.ndarray) -> tuple[tuple[float, float], np.ndarray]:
        """Each point in turn gives a run to the best candidate, until none gains."""
        counts = counts.copy()
        for _ in range(MOST_PASSES):
            has_gained = False
            for point in np.flatnonzero(counts):
                counts[point] -= 1
                scores = self.scores(counts)
                (miss, value), best = scores[point], min(range(len(scores)), key=scores.__getitem__)
                is_better = scores[best] < (miss, value - GAIN * abs(value) if np.isfinite(value) else value)
                counts[best if is_better else point] += 1
                has_gained |= is_better
            if not has_gained:
                break
        return (miss, value), counts


@compiled
def _slid(problem: Any, points: PyTree, shares: Array) -> tuple[PyTree, Array]:
    """The best places for these shares, and which of them have come together."""
    objective = objective_of(problem, points)
    space = objective.space
    region = region_of(space, space.extents())

    def value(x: Array) -> Array:
        each = jax.vmap(problem.features)(objective.shaped(space.off_walls(space.project(x[0]))))
        return _ridged(problem.loss, jnp.tensordot(shares, each, 1))

    def evaluate(x: Array) -> tuple[Array, Array]:
        found, gradient = jax.value_and_grad(value)(x)
        return found[None], jnp.where(space.discrete[None, None], 0, gradient)

    landscape = Landscape(
        evaluate,
        lambda x: jnp.broadcast_to(region.lengths**2, x.shape),
        lambda x: region.confine(x[0])[None],
        lambda x, gradient: region.pressed(x[0], gradient[0])[None],
    )
    theta = space.project(minimize(landscape, flatten(points)[None], SLIDE_STEPS, memory=MEMORY).points[0])
    is_near = jnp.abs((theta[:, None] - theta[None]) / region.lengths[None]).max(axis=2) < TOGETHER
    return objective.particles(theta), is_near.argmax(axis=1)


def whole_runs(
    experiment: Experiment, support: PyTree, weights: np.ndarray, runs: int
) -> tuple[PyTree, np.ndarray, bool]:
    """Points, their counts, and whether they meet the constraints."""
    others = take(experiment.probes, slice(None, None, length(experiment.probes) // OTHERS))
    points = jax.tree.map(lambda *parts: np.concatenate(parts), support, others)
    candidates, random = _Candidates.of(experiment, points, runs), np.random.default_rng(0)
    # With many runs to a point, the apportionment is next to the best, and a random start only far from it.
    starts = [apportioned(weights, runs), *random.multinomial(runs, weights, (STARTS - 1) * (runs < 4 * len(weights)))]
    ends = [candidates.exchanged(np.pad(start, (0, length(others)))) for start in starts]
    (miss, _), counts = min(ends, key=lambda end: end[0])
    points, counts = take(points, counts > 0), counts[counts > 0]

    slid, heirs = jax.device_get(_slid(prepare(experiment.problem, points, constrained=True)[0], points, counts / runs))
    moved = _Candidates.of(experiment, slid, runs)
    if moved.misses(counts @ moved.limited) == 0:
        counts, miss = np.bincount(heirs, counts, len(counts)).astype(int), 0
        points, counts = take(slid, counts > 0), counts[counts > 0]
    return points, counts, miss == 0
