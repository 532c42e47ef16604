"""The optimum's derivative on real tables: against differences of long runs, its cost, and tuning λ₁ by it."""

import functools
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from sklearn.model_selection import ShuffleSplit, cross_validate

import pdajax
import tasks
from benchmarks.measure import header, row, seconds
from pdajax._driver.solve import solve_briefly
from pdajax._tabular.encoding import Targets
from pdajax._tabular.model import Model
from pdajax._tabular.search import FACTOR, FARTHEST, HELD_SHARE, ROUGH, Trial, search_lambdas
from pdajax._tabular.split import encoded_copies, hold_out
from pdajax.sklearn import MeanFieldClassifier, MeanFieldRegressor

TABLES = {
    "Diabetes": tasks.diabetes,
    "Tumours": tasks.tumours,
    "Concrete": tasks.concrete,
    "Digits": tasks.digits,
    "Power plant": tasks.power_plant,
}
MOST_ROWS = 2000  # of each table, as the differences take many long runs
PARTICLES, STEPS, KEYS = 128, 100, 6
LONG, LONG_KEYS, CHANGE = 300, 3, 0.35  # the differences' runs, and how far they lie to each side in log λ₁
CLEAR = 3  # standard errors
SPLITS = 5
FACTORS = 1, 10  # of the table's usual λ₁


class Table:
    """Three quarters of the rows are fitted, and the rest give the error."""

    def __init__(self, task: Any) -> None:
        problem, self.like = task()
        order = np.random.default_rng(0).permutation(len(problem.data[1]))[:MOST_ROWS]
        fitted, self.validation = (
            tuple(jnp.asarray(rows, jnp.float32)[part] for rows in problem.data)
            for part in np.split(order, [3 * len(order) // 4])
        )
        self.problem = replace(problem, data=fitted)

    def at(self, change: Any) -> pdajax.Problem:
        return replace(self.problem, lambda1=self.problem.lambda1 * jnp.exp(change))

    def error_of(self, particles: Any) -> Array:
        x, y = self.validation
        return jax.vmap(self.problem.loss)(pdajax.predict(self.problem, particles, x), y).mean()

    def solved(self, change: Any, key: Array, **options: Any) -> pdajax.Solution:
        particles = pdajax.init_particles(self.problem, like=self.like, num_particles=PARTICLES, key=key)
        return pdajax.solve(self.at(change), pdajax.AugmentedPDA(), particles, key=key, **options)

    def error(self, change: Any, key: Array) -> Array:
        return self.error_of(self.solved(change, key, num_steps=STEPS))

    def long_error(self, change: Any, key: Array) -> float:
        """Of the mean prediction over the last half of a long run."""
        (x, y), seen = self.validation, []
        self.solved(change, key, num_steps=LONG, callback=lambda so_far: seen.append(so_far.predict(x)), every=5)
        return float(jax.vmap(self.problem.loss)(np.mean(seen[len(seen) // 2 :], axis=0), y).mean())


def accuracy(name: str, table: Table, factor: float) -> Iterator[float]:
    """It yields each key's relative error, if the differences are clear."""
    at, keys = np.float32(np.log(factor)), jax.random.split(jax.random.key(0), KEYS)
    pairs = [[table.long_error(at + side * CHANGE, key) for side in (-1, 1)] for key in keys[:LONG_KEYS]]
    differences = np.diff(pairs)[:, 0] / (2 * CHANGE)
    mean, error = differences.mean(), differences.std(ddof=1) / LONG_KEYS**0.5
    slopes = np.array([jax.grad(table.error)(at, key) for key in keys])
    alone, both = seconds(*(functools.partial(f, at, keys[0]) for f in (table.error, jax.grad(table.error))), rounds=1)
    is_clear = abs(mean) > CLEAR * error
    right = f"{np.sum(slopes * mean > 0)} of {KEYS}" if is_clear else "unclear"
    row(name, factor, f"{mean:.2g} ± {error:.1g}", f"{slopes.mean():.2g} ± {slopes.std():.1g}", right, both / alone - 1)
    yield from np.abs(slopes / mean - 1) if is_clear else ()


def by_gradient(
    model: Model,
    x: Any,
    y: Any,
    targets: Targets,
    solver: Any,
    num_steps: int,
    key: Array,
    weights: Any,
    tolerance: Any,
) -> Trial:
    """In place of the estimators' search, on the same split and range.

    It steps downhill until the slope turns, and then takes the secant's zero. Each fit starts from the last.
    """
    default, (for_rows, for_start, for_run) = model.resolved(len(y), targets), jax.random.split(key, 3)
    kept, held = hold_out(encoded_copies(x, y), HELD_SHARE, int(np.asarray(jax.random.key_data(for_rows))[0]))
    problem, particles = default.start(x[np.resize(kept, len(y))], y[np.resize(kept, len(y))], targets, for_start)

    def error(power: Array, particles: Any) -> tuple[Array, Any]:
        scaled = replace(problem, lambda1=FACTOR**power * problem.lambda1, lambda2=FACTOR**power * problem.lambda2)
        fitted = solve_briefly(
            scaled, solver, particles, num_steps=num_steps, tolerance=ROUGH, key=for_run, is_draft=True
        )
        return jax.vmap(problem.loss)(fitted.predict(x[held]), y[held]).mean(), fitted.particles

    power, (slope, particles) = 0.0, jax.grad(error, has_aux=True)(0.0, particles)
    for _ in range(FARTHEST[way := 1 if slope < 0 else -1]):
        before, (slope, particles) = slope, jax.grad(error, has_aux=True)(power := power + way, particles)
        if not slope * before > 0:
            power -= way * float(np.nan_to_num(slope / (slope - before)))
            break
    return Trial(replace(model, lambda1=FACTOR**power * problem.lambda1).resolved(len(y), targets), particles, np.nan)


def race(name: str, task: Any, splits: int) -> None:
    """The gradient wins if its fits are no worse on test rows and no slower, once compiled."""
    problem, cells = task()[0], []
    x, y = (np.asarray(rows)[:: -(-len(rows) // MOST_ROWS)] for rows in problem.data)
    has_classes = problem.loss.func is not pdajax.losses.squared
    model = (MeanFieldClassifier if has_classes else MeanFieldRegressor)(random_state=0)
    for tuner in search_lambdas, by_gradient:
        with mock.patch("pdajax.sklearn.search_lambdas", tuner), warnings.catch_warnings(action="ignore"):
            folds = ShuffleSplit(splits, test_size=0.25, random_state=0)
            found = cross_validate(
                model, x, y, cv=folds, scoring="neg_log_loss" if has_classes else "neg_mean_squared_error"
            )
        cells += [-found["test_score"].mean(), np.median(found["fit_time"][-max(splits - 1, 1) :])]
    row(name, *cells)


def main(quick: bool) -> None:
    header("table", "λ₁ × ", "differences", "derivative, and its spread", "right signs", "its cost, in solves")
    tables = {name: Table(TABLES[name]) for name in (["Diabetes"] if quick else TABLES)}
    errors = [error for name, table in tables.items() for f in FACTORS[quick:] for error in accuracy(name, table, f)]
    print(f"\nWhere they are clear, one run's derivative is {np.mean(errors):.0%} from the differences on average.")
    print()
    header("table", "search: test risk", "its seconds", "gradient: test risk", "its seconds")
    for name in tables:
        race(name, TABLES[name], 1 if quick else SPLITS)
