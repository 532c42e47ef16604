"""Choosing λ₁ for a regression. The right value grows with the noise, which only held-out rows reveal."""

import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from pdajax._base.status import ConvergenceWarning, Status
from pdajax._base.trees import PyTree
from pdajax._driver.solve import solve_briefly
from pdajax._tabular.encoding import Targets
from pdajax._tabular.model import Model
from pdajax._tabular.split import encoded_copies, hold_out

HELD_SHARE = 0.25  # of the rows
FACTOR = 3.0  # between candidates
FARTHEST = {1: 3, -1: 2}  # how many candidates to try above the default, and below it
ROWS = range(40, 10_001)  # fewer can't rank the candidates, and more seldom overfit
ROUGH = 0.05  # a tolerance that is enough to rank them
WORTHWHILE = 0.005  # of R². A smaller λ₁ takes longer to fit, so it must gain this much


class Trial(NamedTuple):
    model: Model
    particles: PyTree  # fitted to three quarters of the rows, or `None`
    error: float  # the mean square on the other quarter, of standardised targets


def search_lambdas(
    model: Model,
    x: Any,
    y: Any,
    targets: Targets,
    solver: Any,
    num_steps: int,
    key: Array,
    weights: Any = None,
    tolerance: float | None = None,
) -> Trial:
    """The model with both λ set. A regression's unset λ₁ goes up, or else down, while the held-out error falls.

    Each fit starts from the particles of the best so far, and the final fit can start from those returned.
    """
    num_rows = len(y) if weights is None else float(weights.sum())  # a row of weight 2 counts as two
    default = model.resolved(num_rows, targets)
    if model.lambda1 is not None or targets.num_classes or len(y) not in ROWS:
        return Trial(default, None, np.nan)
    for_rows, for_start, for_run = jax.random.split(key, 3)
    kept, held = hold_out(encoded_copies(x, y), HELD_SHARE, int(np.asarray(jax.random.key_data(for_rows))[0]))
    kept = np.resize(kept, len(y))  # some twice, so that these fits share the final one's compilation
    kept_weights, held_weights = (None, None) if weights is None else (weights[kept], weights[held])
    rough = tolerance and max(ROUGH, tolerance)

    def fit(power: int, start: PyTree) -> Trial:
        trial = replace(model, lambda1=FACTOR**power * float(default.lambda1 or 0)).resolved(num_rows, targets)
        problem, drawn = trial.start(x[kept], y[kept], targets, for_start, kept_weights)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            start = drawn if start is None else start
            fitted = solve_briefly(
                problem, solver, start, num_steps=num_steps, tolerance=rough, key=for_run, is_draft=True
            )
        if int(fitted.status) == Status.DIVERGED:
            return Trial(trial, None, np.inf)
        squares = (np.asarray(fitted.predict(x[held])) - y[held]) ** 2
        return Trial(trial, fitted.particles, float(np.average(squares, axis=0, weights=held_weights).mean()))

    best = first = fit(0, None)
    for direction, margin in (1, 0.0), (-1, WORTHWHILE):
        for distance in range(1, FARTHEST[direction] + 1):
            trial = fit(direction * distance, best.particles)
            if not trial.error < best.error - margin:
                break
            best = trial
        if best is not first:
            break
    return best
