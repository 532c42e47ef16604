"""What a posterior asks of a prior, and the simplest one: a few atoms."""

import abc
from typing import NamedTuple, Protocol

import numpy as np
from scipy.special import softmax

from pdajax._base.trees import PyTree
from pdajax._priors.likelihood import Likelihood


class Laws(Protocol):
    """The posteriors of some rows. Every figure is shaped rows × numbers, unless it says otherwise."""

    @property
    def is_possible(self) -> np.ndarray:
        """For each row, whether the prior allows it."""

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the variance."""

    def tails(self, value: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The chances of at most this value, and of at least."""

    def chance_of(self, point: np.ndarray) -> np.ndarray:
        """For each row, that of just this point."""

    def quantile(self, level: np.ndarray) -> np.ndarray: ...

    def sample(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Shaped rows × count × numbers."""


class Prior(abc.ABC):
    @property
    @abc.abstractmethod
    def cost(self) -> int:
        """About how many numbers one row's posterior takes."""

    @abc.abstractmethod
    def given(self, likelihood: Likelihood, rows: PyTree) -> Laws: ...

    def density(self, points: np.ndarray) -> np.ndarray:
        """Of what isn't in atoms, in as many of the first numbers as the points have."""
        return np.zeros(len(points))


def drawn(chances: np.ndarray, count: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """An index into a matrix of chances, that takes so many draws from each row."""
    rows = np.arange(len(chances))[:, None]
    sums, levels = chances.cumsum(axis=1), random.random((len(chances), count))
    places = np.searchsorted((sums / sums[:, -1:] + rows).ravel(), levels + rows, side="right")
    return rows, np.minimum(places - rows * chances.shape[1], chances.shape[1] - 1)


class AtomLaws(NamedTuple):
    atoms: np.ndarray
    chances: np.ndarray
    margin: np.ndarray

    @property
    def is_possible(self) -> np.ndarray:
        return np.isfinite(self.chances).all(axis=1)

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        mean = self.chances @ self.atoms
        return mean, np.einsum("nk,nkd->nd", self.chances, (self.atoms - mean[:, None]) ** 2)

    def tails(self, value: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        offsets = self.atoms - value[:, None]
        at_most, at_least = (np.einsum("nk,nkd->nd", self.chances, sign * offsets <= self.margin) for sign in (1, -1))
        return at_most, at_least

    def chance_of(self, point: np.ndarray) -> np.ndarray:
        return self.chances @ (np.abs(self.atoms - point) <= self.margin).all(axis=1)

    def quantile(self, level: np.ndarray) -> np.ndarray:
        def of(values: np.ndarray, level: np.ndarray) -> np.ndarray:
            order = np.argsort(values)
            return values[order][(self.chances[:, order[:-1]].cumsum(axis=1) < level[:, None]).sum(axis=1)]

        return np.stack([of(*column) for column in zip(self.atoms.T, level.T, strict=True)], axis=1)

    def sample(self, count: int, random: np.random.Generator) -> np.ndarray:
        return self.atoms[drawn(self.chances, count, random)[1]]


class Discrete(Prior):
    """They are known only to within the `margin`, so one that is so near to a value counts as that value."""

    def __init__(self, atoms: np.ndarray, masses: np.ndarray, margin: np.ndarray | float = 0.0) -> None:
        self.atoms, self.masses, self.margin = atoms, masses, np.asarray(margin)

    @property
    def cost(self) -> int:
        return self.atoms.size

    def given(self, likelihood: Likelihood, rows: PyTree) -> Laws:
        chances = softmax(likelihood.logs(self.atoms, rows) + np.log(self.masses), axis=1)
        return AtomLaws(self.atoms, chances, self.margin)
