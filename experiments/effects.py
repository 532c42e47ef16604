"""Laws of true effects, noisy rows of each family about them, and how a posterior of those rows fares."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy.special import expit

import pdajax
from pdajax import empirical_bayes

Law = Callable[[np.random.Generator, int], np.ndarray]
FREEDOM, RATE, CHANCE = 5, 2.0, 0.25  # of Student's noise; and the null rate and chance, for an effect of 0


def _sparse(share: float, law: Law) -> Law:
    return lambda random, n: (random.random(n) < share) * law(random, n)


DEVELOPED: dict[str, Law] = {
    "All 0": lambda random, n: np.zeros(n),
    "10% N(0, 9)": _sparse(0.1, lambda random, n: random.normal(0, 3, n)),
    "30% t₃": _sparse(0.3, lambda random, n: random.standard_t(3, n)),
    "N(0, 0.09)": lambda random, n: random.normal(0, 0.3, n),
    "N(0, 1)": lambda random, n: random.normal(0, 1, n),
    "Exponential": lambda random, n: random.exponential(1, n),
    "20% at 3": _sparse(0.2, lambda random, n: np.full(n, 3.0)),
    "N(5, 1)": lambda random, n: random.normal(5, 1, n),
    "N(±2, 0.25)": lambda random, n: random.normal(random.choice([-2, 2], n), 0.5),
}
HELD_BACK: dict[str, Law] = {  # no default was chosen on these
    "50% Laplace": _sparse(0.5, lambda random, n: random.laplace(0, 1, n)),
    "U(−1, 3)": lambda random, n: random.uniform(-1, 3, n),
    "2% ±U(3, 6)": _sparse(0.02, lambda random, n: random.choice([-1, 1], n) * random.uniform(3, 6, n)),
}
NOT_UNIMODAL = {"20% at 3", "N(5, 1)", "N(±2, 0.25)", "2% ±U(3, 6)"}  # about 0


class Rows(NamedTuple):
    """
    Attributes:
        fit: Takes the columns, and a `null`.
        scores: How many errors each row's estimate lies from the null.
    """

    fit: Callable[..., empirical_bayes.Fit]
    columns: tuple[np.ndarray, ...]
    truth: np.ndarray
    null: float
    scores: np.ndarray


def normal(random: np.random.Generator, law: Law, n: int) -> Rows:
    truth, errors = law(random, n), random.uniform(0.5, 1.5, n)
    estimates = random.normal(truth, errors)
    return Rows(empirical_bayes.normal, (estimates, errors), truth, 0.0, estimates / errors)


def unimodal(random: np.random.Generator, law: Law, n: int) -> Rows:
    return normal(random, law, n)._replace(
        fit=lambda *rows, **given: empirical_bayes.normal(*rows, shape="unimodal", **given)
    )


def student(random: np.random.Generator, law: Law, n: int) -> Rows:
    truth, errors = law(random, n), random.uniform(0.5, 1.5, n)
    x = truth + errors * random.standard_t(FREEDOM, n)
    return Rows(
        lambda *rows, **given: empirical_bayes.normal(*rows, df=FREEDOM, **given), (x, errors), truth, 0.0, x / errors
    )


def poisson(random: np.random.Generator, law: Law, n: int) -> Rows:
    truth, exposures = RATE * np.exp(law(random, n).clip(-12, 12) / 3), random.uniform(1, 10, n)
    counts, expected = random.poisson(truth * exposures), RATE * exposures
    return Rows(empirical_bayes.poisson, (counts, exposures), truth, RATE, (counts - expected) / expected**0.5)


def binomial(random: np.random.Generator, law: Law, n: int) -> Rows:
    effects, trials = law(random, n), random.integers(5, 50, n)
    truth = np.where(effects == 0, CHANCE, expit(np.log(CHANCE / (1 - CHANCE)) + effects / 2))
    successes = random.binomial(trials, truth)
    scores = (successes - trials * CHANCE) / np.sqrt(trials * CHANCE * (1 - CHANCE))
    return Rows(empirical_bayes.binomial, (successes, trials), truth, CHANCE, scores)


def vectors(random: np.random.Generator, law: Law, n: int) -> Rows:
    """The second effect is the first in half of the rows, and drawn afresh in the others."""
    first, errors = law(random, n), random.uniform(0.5, 1.5, (n, 2))
    truth = np.c_[first, np.where(random.random(n) < 0.5, first, law(random, n))]
    estimates = random.normal(truth, errors)
    return Rows(empirical_bayes.normal, (estimates, errors), truth, 0.0, estimates / errors)


def _waiting(rate: Any, row: Any) -> Any:
    return row["events"] * jnp.log(rate) - rate * row["time"]


def waiting_times(random: np.random.Generator, law: Law, n: int) -> Rows:
    """By `fit`: the time until some number of events."""

    def fit(events: np.ndarray, time: np.ndarray, **given: Any) -> empirical_bayes.Fit:
        domain = pdajax.domains.Box(lower=0, upper=1000)
        return empirical_bayes.fit(_waiting, {"events": events, "time": time}, domain=domain, **given)

    truth, events = RATE * np.exp(law(random, n).clip(-12, 12) / 3), random.integers(4, 30, n)
    time = random.gamma(events, 1 / truth)
    return Rows(fit, (events, time), truth, RATE, np.log(events / time / RATE) * events**0.5)


FAMILIES = {
    family.__name__: family for family in (normal, unimodal, student, poisson, binomial, vectors, waiting_times)
}


class Verdict(NamedTuple):
    """The rates are among the rows with an s-value or a q-value of at most 0.05, and are 0 if there are none."""

    squared_error: float
    coverage: float
    width: float
    strong_rows: float  # with a score beyond 3
    strong_covered: float
    picked: float
    wrong_signs: float
    false_discoveries: float


def judged(rows: Rows) -> Verdict:
    """Intervals are those of the family's default. Signs and discoveries need its null."""
    fit = rows.fit(*rows.columns, null=rows.null)
    default = with_null = fit.posterior()
    if rows.null:  # the most likely prior is the same with no null, and needn't be found again
        default = replace(fit, _sample=fit._sample._replace(null=None)).posterior()
    (lower, upper), effects, is_strong = default.interval(0.95), rows.truth - rows.null, np.abs(rows.scores) > 3
    is_covered, is_signed = (lower <= rows.truth) & (rows.truth <= upper), with_null.s_value <= 0.05
    is_wrong = np.sign(effects) != np.where(with_null.cdf(rows.null) < 0.5, 1, -1)
    is_null, is_found = ~effects.reshape(len(effects), -1).any(axis=1), with_null.q_value <= 0.05
    return Verdict(
        np.mean((with_null.mean - rows.truth) ** 2),
        is_covered.mean(),
        np.mean(upper - lower),
        is_strong.sum(),
        is_covered[is_strong].sum(),
        is_signed.sum(),
        is_wrong[is_signed].sum() / max(is_signed.sum(), 1),
        is_null[is_found].sum() / max(is_found.sum(), 1),
    )
