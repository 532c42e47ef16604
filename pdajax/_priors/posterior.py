"""What a prior says of each row."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from pdajax._base.checks import check_count
from pdajax._base.limits import NUMBERS
from pdajax._base.tables import columns_of, table
from pdajax._base.trees import PyTree, flatten, length, row_size, take, unflatten
from pdajax._exchange.choice import on_host
from pdajax._priors.binning import copies
from pdajax._priors.columns import shaped_as
from pdajax._priors.likelihood import Likelihood, runs
from pdajax._priors.prior import Discrete, Laws, Prior
from pdajax._priors.smooth import Priors, each_number


class _Summary(NamedTuple):
    mean: np.ndarray
    variance: np.ndarray
    false_sign_rate: np.ndarray
    null_chance: np.ndarray


def _among_those_picked(rates: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each row, the mean rate of the rows whose own is no higher."""
    values, places = np.unique(rates, return_inverse=True)
    totals = np.bincount(places, weights)
    counts = totals.cumsum()
    return np.divide((totals * values).cumsum(), counts, out=values.copy(), where=counts > 0)[places]


@dataclass(frozen=True, repr=False, eq=False)
class Posterior:
    """Each figure has a row for each row of the data, shaped as an atom is. For a vector it is each number's own.

    A sign is that of the true value less the null, or of the value itself if there is no null.
    """

    _likelihood: Likelihood
    _priors: Priors
    _rows: PyTree
    _weights: np.ndarray
    _null: np.ndarray | None = None
    _labels: Any = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle of 0.2 has only the atoms."""
        if "_atoms" in state:
            atoms, masses, rows = state["_atoms"], state["_weights"], state["_rows"]
            with on_host():
                priors = Priors(Discrete(flatten(atoms), masses, 1e-7 * np.ptp(flatten(atoms), axis=0)))
            likelihood = Likelihood(state["_log_likelihood"], None, atoms, masses)
            state = vars(Posterior(likelihood, priors, rows, np.ones(length(rows))))
        vars(self).update(state)

    def _each(self, prior: Prior, figure: Callable[..., PyTree], *columns: np.ndarray, draws: int = 0) -> PyTree:
        """`figure(laws, *columns)`, a run of rows at a time. With no columns, equal rows are worked out once."""
        rows, places = (self._rows, np.arange(len(self._weights))) if columns else self._distinct

        def of(run: slice) -> PyTree:
            laws = prior.given(self._likelihood, take(rows, run))
            if not (is_possible := laws.is_possible).all():
                row = np.argmax(places == run.start + is_possible.argmin())
                raise ValueError(f"Row {row} is impossible under every value that the prior allows.")
            return figure(laws, *take(columns, run))

        with on_host():
            parts = map(of, runs(rows, prior.cost + draws))
            return jax.tree.map(lambda *pieces: np.concatenate(pieces)[places], *parts)

    @functools.cached_property
    def _distinct(self) -> tuple[PyTree, np.ndarray]:
        return copies(self._rows)

    def _shaped(self, figures: np.ndarray) -> PyTree:
        with on_host():
            return unflatten(figures, self._likelihood.atoms)

    def _flat(self, name: str, given: PyTree) -> np.ndarray:
        with on_host():
            flat = shaped_as(name, given, take(self._likelihood.atoms, np.zeros(len(self._weights), int)))
        if np.isnan(flat).any():
            raise ValueError(f"{name} is missing in row {np.isnan(flat).any(axis=1).argmax()}.")
        return flat

    @functools.cached_property
    def _summary(self) -> _Summary:
        def summary(laws: Laws) -> _Summary:
            mean, variance = laws.moments()
            null = np.zeros(mean.shape[1]) if self._null is None else self._null
            wrong_sign = np.minimum(*laws.tails(np.broadcast_to(null, mean.shape)))
            return _Summary(mean, variance, wrong_sign.clip(0, 1), laws.chance_of(null).clip(0, 1))

        return self._each(self._priors.main, summary)

    @functools.cached_property
    def _sign_rates(self) -> np.ndarray:
        if self._null is None or not self._priors.numbers:
            return self._summary.false_sign_rate
        with on_host():
            numbers = zip(self._priors.numbers, each_number(self._likelihood, self._rows), self._null, strict=True)
        alone = [Posterior(one, Priors(prior), rows, self._weights, null[None]) for (one, prior), rows, null in numbers]
        return np.maximum(self._summary.false_sign_rate, np.hstack([number._sign_rates for number in alone]))

    @property
    def mean(self) -> PyTree:
        """The shrunken estimate."""
        return self._shaped(self._summary.mean)

    @property
    def std(self) -> PyTree:
        """The standard deviation."""
        return self._shaped(np.sqrt(self._summary.variance))

    @property
    def false_sign_rate(self) -> PyTree:
        """The local false sign rate: the chance that the likelier sign is wrong. The null counts against both."""
        return self._shaped(self._sign_rates)

    @functools.cached_property
    def s_value(self) -> PyTree:
        """The expected share of wrong signs, if this row is picked with all whose `false_sign_rate` is as low."""
        rates = self._sign_rates
        return self._shaped(np.stack([_among_those_picked(column, self._weights) for column in rates.T], axis=1))

    @property
    def false_discovery_rate(self) -> np.ndarray:
        """The local false discovery rate: the chance that the row's whole value is the null."""
        if self._null is None:
            raise ValueError("A discovery rate needs a null value: fit again with one, such as null=0.")
        return self._summary.null_chance

    @functools.cached_property
    def q_value(self) -> np.ndarray:
        """The expected share of nulls, if this row is picked with all whose `false_discovery_rate` is as low."""
        return _among_those_picked(self.false_discovery_rate, self._weights)

    def cdf(self, t: PyTree) -> PyTree:
        """The chance that the true value is at most `t`, which is one value or one for each row."""
        return self._shaped(
            self._each(self._priors.main, lambda laws, t: laws.tails(t)[0].clip(0, 1), self._flat("t", t))
        )

    def quantile(self, p: PyTree) -> PyTree:
        """The least value whose `cdf` is `p` or more. That is one number, or one for each row."""
        if not ((levels := self._flat("p", p)) > 0).all() or not (levels < 1).all():
            raise ValueError(f"p must be between 0 and 1, such as 0.5; got {p}.")
        return self._shaped(self._each(self._priors.main, lambda laws, levels: laws.quantile(levels), levels))

    def interval(self, level: float = 0.95) -> tuple[PyTree, PyTree]:
        """The lower and the upper ends, each with at most half of `1 − level` beyond it.

        That holds too under the widest prior that the rows allow, so the ends may lie beyond the quantiles.
        """
        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, such as 0.95; got {level}.")
        width = row_size(self._likelihood.atoms)

        def ends(laws: Laws) -> list[np.ndarray]:
            shape = len(laws.is_possible), width
            return [laws.quantile(np.full(shape, (1 + sign * level) / 2)) for sign in (-1, 1)]

        lowers, uppers = zip(*(self._each(prior, ends) for prior in self._priors[:2] if prior), strict=True)
        return self._shaped(np.min(lowers, axis=0)), self._shaped(np.max(uppers, axis=0))

    def sample(self, count: int, seed: int = 0) -> PyTree:
        """So many draws for each row, shaped draws × rows × an atom's shape."""
        check_count("count", count)
        rows, width, random = len(self._weights), row_size(self._likelihood.atoms), np.random.default_rng(seed)
        NUMBERS.check("The sample", count, rows, width)
        draws = self._each(
            self._priors.main, lambda laws, _: laws.sample(count, random), self._weights, draws=count * width**2
        )
        stacked = self._shaped(draws.swapaxes(0, 1).reshape(-1, width))
        return jax.tree.map(lambda leaf: leaf.reshape(count, rows, *leaf.shape[1:]), stacked)

    def to_frame(self, level: float = 0.95) -> Any:
        """Every figure in a pandas frame, with the index of the input if it had one. `level` is the interval's."""
        import pandas as pd

        lower, upper = self.interval(level)
        figures = {"mean": self.mean, "std": self.std, "lower": lower, "upper": upper}
        figures |= {"false_sign_rate": self.false_sign_rate, "s_value": self.s_value}
        if self._null is not None:
            figures |= {"false_discovery_rate": self.false_discovery_rate, "q_value": self.q_value}
        columns = [column for name, values in figures.items() for column in columns_of({name: values}, "").items()]
        return pd.DataFrame(dict(columns), self._labels)

    def __repr__(self) -> str:
        *columns, last = (columns_of({"mean": self.mean, "std": self.std}, "")).items()
        return table("Posterior", dict(columns), last)
