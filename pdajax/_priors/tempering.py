"""A prior's masses at a temperature: those that maximise `Σ wᵢ·log(table·masses)ᵢ − τ·KL(masses ‖ reference)`.

That is the objective of a `Mixture` with `λ₂ = τ/n`, on a finite set of components. Newton's method solves it.
"""

from typing import NamedTuple

import numpy as np

from pdajax._base.arrays import with_rows

SLACK = 2.0  # of log-likelihood, that is given up for smoothness: about what a test at 5% can't tell
COOLING = 2.0  # from one temperature to the next
COLDEST = 0.25  # at which the fit is as good as the best, to well within the slack
DECREMENT = 1e-4  # of the objective, that Newton's next step would gain
MOST_STEPS, MOST_HALVINGS = 100, 30
LEAST_MASS = 1e-30  # from which one can still grow back


class Table(NamedTuple):
    """Each row's likelihood under each component, in a unit of its own, and how many times the row counts."""

    likelihoods: np.ndarray
    weights: np.ndarray

    def fit(self, masses: np.ndarray) -> float:
        return self.weights @ np.log(self.likelihoods @ masses)

    def scaled(self, masses: np.ndarray) -> np.ndarray:
        """The rows' scores, in units of the masses' roots. There the divergence has the identity for its Hessian."""
        ratios = self.likelihoods * (1 / (self.likelihoods @ masses))[:, None] - 1
        ratios *= np.sqrt(self.weights)[:, None]
        ratios *= np.sqrt(masses)
        return ratios


def _tempered(table: Table, reference: np.ndarray, temperature: float, masses: np.ndarray) -> np.ndarray:
    """From these masses. A step multiplies each, so that none reaches 0."""

    def objective(masses: np.ndarray) -> float:
        return table.fit(masses) - temperature * masses @ np.log(masses / reference)

    value, root_weights = objective(masses), np.sqrt(table.weights)
    for _ in range(MOST_STEPS):
        roots, scaled = np.sqrt(masses), table.scaled(masses)
        gradient = root_weights @ scaled - temperature * roots * np.log(masses / reference)
        gradient -= roots * (roots @ gradient)
        step = np.linalg.solve(scaled.T @ scaled + temperature * np.eye(len(roots)), gradient)
        if not gradient @ step > DECREMENT:
            break
        for halvings in range(MOST_HALVINGS):
            change = step / roots / 2**halvings
            trial = np.maximum(masses * (1 + change.clip(min=0)) * np.exp(change.clip(max=0)), LEAST_MASS)
            if (reached := objective(trial := trial / trial.sum())) > value:
                masses, value = trial, reached
                break
        else:
            break
    return masses


def _cooled(table: Table, reference: np.ndarray, coldest: float) -> dict[float, np.ndarray]:
    """The masses at ever lower temperatures, from the reference's own. A component with no reference gets no mass."""
    is_used = reference > 0
    table, own = table._replace(likelihoods=table.likelihoods[:, is_used]), reference[is_used] / reference.sum()
    count = max(int(np.log(table.weights.sum() / coldest) / np.log(COOLING)), 0) + 1
    path, masses = {np.inf: reference / reference.sum()}, own
    for temperature in coldest * COOLING ** np.arange(count)[::-1]:
        masses = _tempered(table, own, temperature, masses)
        path[temperature] = with_rows(np, 0 * reference, is_used, masses)
    return path


def at_temperature(table: Table, reference: np.ndarray, temperature: float) -> np.ndarray:
    return _cooled(table, reference, temperature)[temperature]


def most_predictive(table: Table, reference: np.ndarray, price: float) -> np.ndarray:
    """By Akaike's criterion, with this price for each effective parameter. Those are counted as in ridge regression."""

    def score(temperature: float, masses: np.ndarray) -> float:
        scaled = table.scaled(masses)[:, masses > LEAST_MASS**0.5]
        curvatures = np.linalg.eigvalsh(scaled.T @ scaled).clip(min=0)
        return table.fit(masses) - price * np.sum(curvatures / (curvatures + temperature))

    return max(_cooled(table, reference, COLDEST).items(), key=lambda entry: score(*entry))[1]


def smoothest(table: Table, reference: np.ndarray, rival: np.ndarray) -> np.ndarray:
    """The masses at the highest temperature whose log-likelihood is within the slack of the rival's."""
    path = list(_cooled(table, reference, COLDEST).values())
    fits = np.array([table.fit(masses) for masses in path])
    least = min(fits.max(), table.fit(rival)) - SLACK
    if not (index := int(np.argmax(fits >= least))):
        return path[0]
    share = (fits[index] - least) / (fits[index] - fits[index - 1])  # the fit is concave, so it is no lower than that
    return (1 - share) * path[index] + share * path[index - 1]
