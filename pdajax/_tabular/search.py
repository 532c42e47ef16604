"""Choosing λ₁ for a regression. The right value grows with the noise, which only held-out rows reveal."""

import warnings
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array

from pdajax._driver.solve import solve
from pdajax._status import ConvergenceWarning
from pdajax._tabular.encoding import Targets
from pdajax._tabular.model import Model, score

FACTORS = 1, 3, 9, 27  # of the default
ROWS = range(40, 10_001)  # fewer can't rank the candidates, and more seldom overfit


def with_lambdas(
    model: Model,
    x: Any,
    y: Any,
    targets: Targets,
    solver: Any,
    num_steps: int,
    key: Array,
    weights: Any = None,
    tolerance: float | None = None,
) -> Model:
    """The model with both λ set. A regression's unset λ₁ is raised for as long as the held-out risk falls."""
    num_rows = len(y) if weights is None else float(weights.sum())  # a row of weight 2 counts as two
    default = model.resolved(num_rows, targets)
    if model.lambda1 is not None or targets.num_classes or len(y) not in ROWS:
        return default
    for_rows, for_start, for_run = jax.random.split(key, 3)
    held, kept = np.split(np.asarray(jax.random.permutation(for_rows, len(y))), [len(y) // 4])
    kept = np.resize(kept, len(y))  # some twice, so that these fits share the final one's compilation
    kept_weights, held_weights = (None, None) if weights is None else (weights[kept], weights[held])
    best, lowest = default, np.inf
    for factor in FACTORS:
        trial = replace(model, lambda1=factor * float(default.lambda1 or 0)).resolved(num_rows, targets)
        problem, particles = trial.start(x[kept], y[kept], targets, for_start, kept_weights)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            fitted = solve(problem, solver, particles, num_steps=num_steps, tolerance=tolerance, key=for_run).particles
        risk = float(score(targets, problem.neuron, fitted, x[held], y[held], held_weights)[1])
        if not risk < lowest:
            break
        best, lowest = trial, risk
    return best
