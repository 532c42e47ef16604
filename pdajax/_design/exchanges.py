"""Exchanging one whole run at a time for the best point of a pool (Fedorov, 1972; Cook and Nachtsheim, 1980).

Many designs are improved side by side. Each is a row of places in the pool, with one place for each run.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdajax._base.compile import compiled
from pdajax._design.sheets import without_blocks

RIDGES = 1e-3, 1e-8  # of the optimum's information: in the first pass, where a design may be singular, and after it
MOST_PASSES = 12
GAIN = 1e-9  # in efficiency: the least that an exchange must make
SINGULAR = 1e-9  # the least that it may multiply the determinant by
PATIENCE = 4  # generations in a row that find no better design


class RunPool(NamedTuple):
    """Everything is a share of a mean over all the runs.

    Attributes:
        rows: For each block, what one run at each point adds: blocks × points × draws × responses × columns.
        fixed: The information of the runs that aren't exchanged.
        optimum: A regular matrix that is about the optimum's information.
        limited: What one run at each point adds to the constraints' means, in units of their spread.
        lower: The least that the exchanged runs may add.
        upper: The most.
        unit: Of the criterion's value.
    """

    criterion: Any
    rows: np.ndarray
    fixed: np.ndarray
    optimum: np.ndarray
    limited: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    unit: float

    def misses(self, means: np.ndarray) -> np.ndarray:
        return np.abs(means - means.clip(self.lower, self.upper)).sum(axis=-1).round(10)

    def informations(self, designs: np.ndarray, blocks: np.ndarray, ridge: float) -> np.ndarray:
        rows = self.rows[blocks[None], designs].swapaxes(1, 2)
        rows = rows.reshape(*rows.shape[:2], -1, rows.shape[-1])
        return self.fixed + ridge * self.optimum + rows.mT @ rows


@compiled
def _values(criterion: Any, rest: Array, rows: Array) -> Array:
    size = criterion.wanted.shape[1]
    values = jax.vmap(lambda one: criterion(without_blocks(rest + one.mT @ one, size)[0]))(rows)
    return jnp.nan_to_num(values, nan=jnp.inf)


class Direct:
    """The value after each exchange in one block, for any criterion."""

    def __init__(self, pool: RunPool, block: int, informations: np.ndarray) -> None:
        self.pool, self.rows, self.informations = pool, pool.rows[block], informations
        self._stated = jax.device_put((pool.criterion, self.rows))
        self._program = _values.program(self._stated[0], informations[0], self._stated[1])

    def after(self, leaving: np.ndarray) -> np.ndarray:
        rests = self.informations - self.rows[leaving].mT @ self.rows[leaving]
        return np.stack([self._program(self._stated[0], rest, self._stated[1]) for rest in rests]) / self.pool.unit

    def add(self, designs: np.ndarray, places: np.ndarray, sign: int) -> None:
        self.informations[designs] += sign * self.rows[places].mT @ self.rows[places]


class RankOne:
    """The same, by Sherman and Morrison's formula, for one response under "D" or a sum of variances.

    With `A` the inverse of the information and `W` what is wanted, it keeps `gᵀAg` and `‖WᵀAg‖²` for each point's row.
    """

    def __init__(self, pool: RunPool, block: int, informations: np.ndarray) -> None:
        self.unit, self.rows, self.inverses = pool.unit, pool.rows[block, :, 0, 0], np.linalg.inv(informations[:, 0])
        [wanted], spare = pool.criterion.wanted, self.rows.shape[1] - pool.criterion.wanted.shape[1]
        self.wanted = None if pool.criterion.name == "D" else np.pad(wanted @ wanted.T, (0, spare))
        self.variances = np.einsum("dpq,pq->dp", self.rows @ self.inverses, self.rows)
        if self.wanted is None:
            self.values = -np.linalg.slogdet(informations[:, 0])[1]
        else:
            self.values = (self.inverses * self.wanted).sum(axis=(1, 2))
            self.gains = np.einsum("dpq,pq->dp", self.rows @ (self.inverses @ self.wanted @ self.inverses), self.rows)

    @staticmethod
    def suits(pool: RunPool) -> bool:
        """Under "D" the blocks' own information must be the same for every design."""
        criterion, size = pool.criterion, pool.criterion.wanted.shape[1]
        is_plain = pool.rows.shape[2:4] == (1, 1) and criterion.pooling is None
        return is_plain and criterion.name in (
            ("A", "I", "c", "D") if not np.ptp(pool.rows[..., size:], axis=1).any() else ("A", "I", "c")
        )

    def _with_pool(self, designs: Any, places: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`A·g` for these places, and its products with the pool's rows: plain, and through `W`."""
        inverses = self.inverses[designs]
        solved = (inverses @ self.rows[places, :, None])[..., 0]
        through = (
            solved if self.wanted is None else (inverses @ (solved @ self.wanted)[..., None])[..., 0] @ self.rows.T
        )
        return solved, solved @ self.rows.T, through

    def after(self, leaving: np.ndarray) -> np.ndarray:
        (_, cross, through), own = self._with_pool(slice(None), leaving), (np.arange(len(leaving)), leaving)
        spare, grown = 1 - self.variances[own][:, None], 1 + self.variances
        ratios = spare * grown + cross**2
        if self.wanted is None:
            falls = np.log(ratios)
        else:
            falls = (spare * self.gains + 2 * cross * through - grown * self.gains[own][:, None]) / ratios
        falls[~(ratios > SINGULAR)] = -np.inf
        falls[own] = 0
        return (self.values[:, None] - falls) / self.unit

    def add(self, designs: np.ndarray, places: np.ndarray, sign: int) -> None:
        solved, cross, through = self._with_pool(designs, places)
        ratios = 1 + sign * self.variances[designs, places]
        factors = (-sign / ratios)[:, None]
        self.inverses[designs] += (factors * solved)[:, :, None] * solved[:, None]
        self.variances[designs] += factors * cross * cross
        if self.wanted is None:
            self.values[designs] -= np.log(ratios)
        else:
            own = self.gains[designs, places][:, None]
            self.values[designs] += (factors * own)[:, 0]
            self.gains[designs] += factors * cross * (2 * through + factors * own * cross)


class Rules(NamedTuple):
    """
    Attributes:
        blocks: That of each run.
        prices: For each design, of missing the constraints.
    """

    blocks: np.ndarray
    prices: np.ndarray
    repeats: bool


def _passed(pool: RunPool, designs: np.ndarray, rules: Rules, ridge: float) -> np.ndarray:
    """Each run in turn is exchanged, in place. Returns the designs' values."""
    every, kind = np.arange(len(designs)), RankOne if RankOne.suits(pool) else Direct
    for block in np.unique(rules.blocks):
        state = kind(pool, block, pool.informations(designs, rules.blocks, ridge))
        for run in np.flatnonzero(rules.blocks == block):
            leaving, others = designs[:, run].copy(), np.delete(designs, run, axis=1)
            scores = values = state.after(leaving)
            if len(pool.lower):
                means = pool.limited[others].sum(axis=1)[:, None] + pool.limited[None]
                scores = values + rules.prices[:, None] * pool.misses(means)
            if not rules.repeats:
                scores = scores.copy()
                scores[every[:, None], others] = np.inf
            best = scores.argmin(axis=1)
            moved = np.flatnonzero(scores[every, best] < scores[every, leaving] - GAIN)
            if len(moved):
                designs[moved, run] = best[moved]
                state.add(moved, best[moved], 1)
                state.add(moved, leaving[moved], -1)
    return np.nan_to_num(values[every, designs[:, run]], nan=np.inf, posinf=np.inf)


def exchanged(pool: RunPool, designs: np.ndarray, rules: Rules) -> tuple[np.ndarray, np.ndarray]:
    """Until no exchange gains. Returns the designs and their values."""
    designs, values, open_ones = designs.copy(), np.zeros(len(designs)), np.arange(len(designs))
    for passes in range(MOST_PASSES):
        moved = designs[open_ones]
        values[open_ones] = _passed(pool, moved, rules._replace(prices=rules.prices[open_ones]), RIDGES[passes > 0])
        has_changed = (moved != designs[open_ones]).any(axis=1) | (passes == 0)
        designs[open_ones], open_ones = moved, open_ones[has_changed]
        if not len(open_ones):
            break
    return designs, values


def _shaken(designs: np.ndarray, rules: Rules, random: np.random.Generator, count: int) -> np.ndarray:
    """A few runs of each go to any of so many points, and with blocks a few pairs change places."""
    (size, runs), every = designs.shape, np.arange(len(designs))
    chances = (2 + random.uniform(0, runs / 5, (size, 1))) / runs
    designs = np.where(
        random.uniform(size=designs.shape) < chances, random.integers(count, size=designs.shape), designs
    )
    for one, other in random.integers(runs, size=(2 * rules.blocks.any(), 2, size)):
        designs[every, one], designs[every, other] = designs[every, other], designs[every, one]
    return designs


def searched(
    pool: RunPool, starts: np.ndarray, rules: Rules, generations: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """An iterated local search: each design is shaken and improved again, and the better is kept. With their scores.

    That gains far more than as many fresh starts. A few take over a better rival in each generation.
    """

    def scores(designs: np.ndarray, values: np.ndarray) -> np.ndarray:
        return values + rules.prices * pool.misses(pool.limited[designs].sum(axis=1))

    (designs, values), idle = exchanged(pool, starts, rules), 0
    for _ in range(generations):
        before, rivals = scores(designs, values), random.permutation(len(designs))
        takes = (scores(designs[rivals], values[rivals]) < before) & (random.uniform(size=len(designs)) < 0.5)
        parents = np.where(takes[:, None], designs[rivals], designs)
        new, found = exchanged(pool, _shaken(parents, rules, random, pool.rows.shape[1]), rules)
        is_better = scores(new, found) < before
        designs, values = np.where(is_better[:, None], new, designs), np.where(is_better, found, values)
        idle = 0 if scores(designs, values).min() < before.min() - GAIN else idle + 1
        if idle == PATIENCE:
            break
    return designs, scores(designs, values)
