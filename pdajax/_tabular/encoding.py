"""Columns as features of unit size, and targets as a loss wants them. All of it can be saved as JSON."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from pdajax._base.limits import CELLS, OUTPUTS, PREDICTIONS
from pdajax._tabular.cells import Reading, Table
from pdajax._tabular.levels import KEYS, UNKNOWN, level_codes, tidy

# A `name`, with either `levels`, or `mean` and `std`. Run folders and pickled estimators hold these. A `Reading`'s
# `unit` and `date_pattern` may be absent, and so may the flags: `dates`; `marks_missing`; `infrequent`, for one more
# input, that all other levels share; and `as_spelt`, if one of those differs from a named level only as "a" from "A".
Column = dict[str, Any]

INPUT_NORM = 2.0  # the root mean square length of an encoded row
ROUNDINGS = 4  # a short calculation, such as a sum of shares, spreads over no more units in the last place
FARTHEST = 1e30  # standard deviations from the mean. Products of larger inputs might overflow float32


def moments(values: np.ndarray, weights: np.ndarray | None = None) -> tuple[float, float]:
    """The mean and the standard deviation, which is 0 if values differ only by rounding, as 0.3 and 0.1 + 0.2 do."""
    largest = np.abs(values).max()
    unit = np.ldexp(0.5, np.frexp(float(largest))[1])  # a power of 2 rounds nothing, and in it no square overflows
    scaled = values.astype(float) / unit
    mean = np.average(scaled, weights=weights)
    is_constant = np.ptp(scaled) <= ROUNDINGS * np.finfo(values.dtype).eps
    std = 0 if is_constant else np.sqrt(np.average((scaled - mean) ** 2, weights=weights))
    return float(mean * unit), float(std * unit)


def _standardised(values: np.ndarray, mean: Any, std: Any) -> np.ndarray:
    """In halves, whose difference can't overflow."""
    with np.errstate(over="ignore"):
        return (values / 2 - np.divide(mean, 2)) / std * 2


def _refuse_far(name: Hashable, cells: pd.Series, standardised: np.ndarray) -> None:
    if (far := np.abs(standardised) > FARTHEST).any():
        raise ValueError(
            f"Column {name!r}, row {cells.index[far.argmax()]}: {cells.iloc[far.argmax()]:g} is over {FARTHEST:g} "
            "standard deviations from the values in training, which is too far to compute with."
        )


def _reading(column: Column) -> Reading:
    if "levels" in column:
        return Reading("text")
    return Reading("date" if column.get("dates") else "number", column.get("unit", ""), column.get("date_pattern"))


def readings_of(columns: list[Column]) -> dict[Hashable, Reading]:
    return {column["name"]: _reading(column) for column in columns}


def _num_levels(column: Column) -> int:
    return len(column["levels"]) + column.get("infrequent", False)


def _codes(column: Column, cells: pd.Series) -> np.ndarray:
    return level_codes(cells, column["levels"], (tidy,) if column.get("as_spelt") else KEYS)


def width(columns: list[Column]) -> int:
    return sum(_num_levels(c) if "levels" in c else 1 + c.get("marks_missing", False) for c in columns)


def check_encoded_size(columns: list[Column], num_rows: int) -> None:
    advice = "Each level of a text column takes a cell in every row."
    CELLS.check("The encoded table", num_rows, width(columns), advice=advice)


def _varies(column: Column) -> bool:
    return _num_levels(column) > 1 if "levels" in column else column["std"] > 0 or column.get("marks_missing", False)


def _features(column: Column, cells: pd.Series) -> np.ndarray:
    """One row for each of the column's features."""
    if "levels" in column:
        codes = np.array([*range(len(column["levels"])), UNKNOWN])[: _num_levels(column)]
        return (codes[:, None] == _codes(column, cells)[None]) & _varies(column)
    values = cells.to_numpy(dtype=float)
    missing = np.isnan(values)
    standardised = np.where(missing, 0, _standardised(values, column["mean"], column["std"] or np.inf))
    _refuse_far(column["name"], cells, standardised)
    standardised = standardised.astype(np.float32)
    return np.stack([standardised, missing]) if column.get("marks_missing") else standardised[None]


def encode(columns: list[Column], table: Table) -> np.ndarray:
    """A parsed table as standardised numbers and one-hot text.

    What training can say nothing about is 0: a missing number, a column that was constant, and an unknown level
    where none was infrequent.
    """
    check_encoded_size(columns, len(table[columns[0]["name"]]))
    features = np.concatenate([_features(column, table[column["name"]]) for column in columns], dtype=np.float32)
    features *= np.float32(INPUT_NORM / max(sum(map(_varies, columns)), 1) ** 0.5)
    return np.ascontiguousarray(features.T)


def encoded_blocks(columns: list[Column], table: Table) -> Iterator[np.ndarray]:
    """`encode`, a run of rows at a time, so that there may be any number of them."""
    count, size = len(table[columns[0]["name"]]), max(CELLS.most // 10 // width(columns), 1)
    for start in range(0, count, size):
        yield encode(columns, {name: cells.iloc[start : start + size] for name, cells in table.items()})


def describe_unfamiliar(columns: list[Column], table: Table) -> list[str]:
    """A note for each column of a parsed table with cells of a sort that training never met, or pooled."""
    notes = []
    for column in columns:
        cells = table[column["name"]]
        if "levels" in column:
            strange = cells[_codes(column, cells) == UNKNOWN]
            effect = "counts as infrequent" if column.get("infrequent") else "has no effect"
            outcome = f"is not among the levels from training, so it {effect}"
        else:
            strange = cells[:0] if column.get("marks_missing") else cells[cells.isna()]
            outcome = "was never met in training, so it is taken as the mean"
        if len(strange):
            value = "a missing value" if pd.isna(strange.iloc[0]) else repr(str(strange.iloc[0]))
            place = f"Column {column['name']!r}, row {strange.index[0]}"
            notes.append(f"{place}: {value} {outcome} ({len(strange)} such row(s) in all).")
    return notes


@dataclass(frozen=True, kw_only=True)
class Targets:
    """A regression's mean and scale, which are lists for several targets; or the number of classes, given by index.

    Attributes:
        gain: Multiplies the neurons' scale. `K` outputs share the neurons, so each needs `√K` times the room.
    """

    num_classes: int = 0
    mean: Any = 0.0
    std: Any = 1.0
    gain: float = 1.0

    @classmethod
    def of_classes(cls, count: int, num_rows: int) -> Self:
        return cls(num_classes=count, gain=_gain(count, num_rows) if count > 2 else 1.0)

    @classmethod
    def of_regression(cls, y: np.ndarray, weights: np.ndarray | None = None) -> Self:
        if y.ndim == 1:
            mean, std = moments(y, weights)
            return cls(mean=mean, std=std)
        gain = _gain(y.shape[1], len(y))
        means, stds = zip(*(moments(column, weights) for column in y.T), strict=True)
        return cls(mean=list(means), std=list(stds), gain=gain)

    @property
    def num_outputs(self) -> int | None:
        """`None` for a scalar."""
        return self.num_classes if self.num_classes > 2 else len(self.mean) if np.ndim(self.mean) else None

    def encode(self, y: np.ndarray) -> np.ndarray:
        if not self.num_classes:
            standardised = _standardised(y, self.mean, np.where(np.equal(self.std, 0), 1, self.std))
            return standardised.clip(-FARTHEST, FARTHEST).astype(np.float32)  # only a test row can be so far out
        return (y if self.num_outputs else 2 * y - 1).astype(np.float32)

    def decode(self, z: Any) -> np.ndarray:
        """Values in the user's units, or the probability of each class."""
        z = np.asarray(z, dtype=float)
        if not self.num_classes:
            return np.add(self.mean, np.multiply(self.std, z))
        return softmax(z, axis=1) if self.num_outputs else expit(np.stack([-z, z], axis=1))


def _gain(num_outputs: int, num_rows: int) -> float:
    OUTPUTS.check("The target", num_outputs)
    PREDICTIONS.check("The table", num_rows, num_outputs, advice="Train on a sample of the rows.")
    return num_outputs**0.5
