"""Columns as features of unit size, and targets as a loss wants them. All of it can be saved as JSON."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from pdajax._tabular.cells import Kind, Table
from pdajax._tabular.levels import UNKNOWN, level_codes

# A `name`, with either `levels`, or `mean`, `std` and two flags that are false if absent: `dates` and `marks_missing`.
# Run folders and pickled estimators hold these.
Column = dict[str, Any]

INPUT_NORM = 2.0  # the root mean square length of an encoded row
ROUNDINGS = 16  # a short calculation, such as a sum of shares, is off by fewer units in the last place


def moments(values: np.ndarray, weights: np.ndarray | None = None) -> tuple[float, float]:
    """The mean and the standard deviation, which is 0 if values differ only by rounding, as 0.3 and 0.1 + 0.2 do."""
    precision = np.finfo(np.float32 if values.dtype == np.float32 else float).eps
    values = values.astype(float, copy=False)
    mean, least, most = float(np.average(values, weights=weights)), values.min(), values.max()
    if most - least <= ROUNDINGS * float(precision) * max(-least, most):
        return mean, 0.0
    return mean, float(np.sqrt(np.average((values - mean) ** 2, weights=weights)))


def kinds_of(columns: list[Column]) -> dict[Hashable, Kind]:
    return {c["name"]: "text" if "levels" in c else "date" if c.get("dates") else "number" for c in columns}


def width(columns: list[Column]) -> int:
    return sum(len(c["levels"]) if "levels" in c else 1 + c.get("marks_missing", False) for c in columns)


def _varies(column: Column) -> bool:
    return len(column["levels"]) > 1 if "levels" in column else column["std"] > 0 or column.get("marks_missing", False)


def _features(column: Column, cells: pd.Series) -> np.ndarray:
    """One row for each of the column's features."""
    if "levels" in column:
        one_hot = np.arange(len(column["levels"]))[:, None] == level_codes(cells, column["levels"])[None]
        return one_hot & _varies(column)
    values = cells.to_numpy(dtype=float)
    missing = np.isnan(values)
    standardised = np.where(missing, 0, (values - column["mean"]) / (column["std"] or np.inf)).astype(np.float32)
    return np.stack([standardised, missing]) if column.get("marks_missing") else standardised[None]


def encode(columns: list[Column], table: Table) -> np.ndarray:
    """A parsed table as standardised numbers and one-hot text.

    What training can say nothing about is 0: a missing number, an unknown level, and a column that was constant.
    """
    features = np.concatenate([_features(column, table[column["name"]]) for column in columns], dtype=np.float32)
    features *= np.float32(INPUT_NORM / max(sum(map(_varies, columns)), 1) ** 0.5)
    return np.ascontiguousarray(features.T)


def describe_unfamiliar(columns: list[Column], table: Table) -> list[str]:
    """A note for each column of a parsed table with cells of a sort that training never met."""
    notes = []
    for column in columns:
        cells = table[column["name"]]
        if "levels" in column:
            strange = cells[level_codes(cells, column["levels"]) == UNKNOWN]
            outcome = "is not among the levels from training, so it has no effect"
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
    """A regression's mean and scale, or the number of classes, which are given by their indices."""

    num_classes: int = 0
    mean: float = 0.0
    std: float = 1.0

    @classmethod
    def of_regression(cls, y: np.ndarray, weights: np.ndarray | None = None) -> Self:
        mean, std = moments(y, weights)
        return cls(mean=mean, std=std)

    @property
    def num_outputs(self) -> int | None:
        return self.num_classes if self.num_classes > 2 else None

    def encode(self, y: np.ndarray) -> np.ndarray:
        if not self.num_classes:
            return ((y - self.mean) / (self.std or 1)).astype(np.float32)
        return (y if self.num_outputs else 2 * y - 1).astype(np.float32)

    def decode(self, z: Any) -> np.ndarray:
        """Values in the user's units, or the probability of each class."""
        z = np.asarray(z, dtype=float)
        if not self.num_classes:
            return self.mean + self.std * z
        return softmax(z, axis=1) if self.num_outputs else expit(np.stack([-z, z], axis=1))
