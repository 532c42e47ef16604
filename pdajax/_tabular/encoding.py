"""Columns as features of unit size, and targets as a loss wants them. All of it can be saved as JSON."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

MOST_LEVELS = 100
MOST_ENTRIES = 10**8
INPUT_NORM = 2.0  # the root mean square length of an encoded row


def refuse_rows(column: pd.Series, bad: Any, fault: str) -> None:
    """Raise for the first bad row. `fault` may show its `{value}`."""
    if np.any(bad):
        at = int(np.argmax(bad))
        raise ValueError(
            f"Column {column.name!r}, row {column.index[at]}: {fault.format(value=repr(str(column.iloc[at])))}"
        )


def _numbers(column: pd.Series) -> np.ndarray:
    values = column.to_numpy(dtype=float, na_value=np.nan)
    refuse_rows(column, ~np.isfinite(values), "the value is missing (NaN) or infinite.")
    return values


def _texts(column: pd.Series) -> np.ndarray:
    refuse_rows(column, column.isna(), "the value is missing.")
    return column.astype(str).to_numpy(dtype=object)


def refuse_doubtful_text(table: pd.DataFrame) -> None:
    """A data frame's dates, and its numbers with a stray word, would otherwise be silently one-hot encoded."""
    for name, column in table.items():
        if column.dtype.kind in "mM":
            raise ValueError(f"Column {name!r} holds dates or times: turn it into numbers, or drop it.")
        if not pd.api.types.is_numeric_dtype(column) and column.dtype != "category":
            words = np.isnan(pd.to_numeric(_texts(column), errors="coerce"))
            if words.mean() <= 0.5:
                advice = "Correct it, or if the column is text, make its dtype 'category'."
                refuse_rows(column, words, "{value} is not a number, as the rest are. " + advice)


def _spread(values: np.ndarray) -> float:
    """The standard deviation, and exactly 0 for a constant."""
    return float(values.std()) if np.ptp(values) > 0 else 0.0


def fit_columns(table: pd.DataFrame, training: Any = slice(None)) -> list[dict[str, Any]]:
    """For each column, its levels, or its mean and standard deviation on the `training` rows."""
    columns: list[dict[str, Any]] = []
    for name, column in table.items():
        if pd.api.types.is_numeric_dtype(column):
            values = _numbers(column)[training]
            columns.append({"name": name, "mean": float(values.mean()), "std": _spread(values)})
            continue
        levels = sorted(set(_texts(column)))
        if len(levels) > MOST_LEVELS:
            raise ValueError(
                f"Column {name!r} is text with {len(levels)} levels, such as {levels[0]!r}, and the limit is "
                f"{MOST_LEVELS}. If it is a name, an id or a date, drop it (--drop)."
            )
        columns.append({"name": name, "levels": levels})
    if (entries := len(table) * width(columns)) > MOST_ENTRIES:
        raise ValueError(
            f"The table is too large: rows × encoded columns is {entries:,}, and the limit is {MOST_ENTRIES:,}."
        )
    return columns


def width(columns: list[dict[str, Any]]) -> int:
    return sum(len(column["levels"]) if "levels" in column else 1 for column in columns)


def encode(columns: list[dict[str, Any]], table: pd.DataFrame) -> np.ndarray:
    """Standardised numbers and one-hot text. A column that was constant in training is all zeros."""
    blocks, varying = [], 0
    for column in columns:
        values = table[column["name"]]
        if "levels" in column:
            count = len(column["levels"])
            codes = pd.Index(column["levels"]).get_indexer(_texts(values))
            refuse_rows(values, codes < 0, "{value} is a level that training never saw.")
            blocks.append(np.eye(count, dtype=np.float32)[codes] * (count > 1))
            varying += count > 1
        else:
            blocks.append(((_numbers(values) - column["mean"]) / (column["std"] or np.inf))[:, None])
            varying += column["std"] > 0
    return np.concatenate(blocks, axis=1, dtype=np.float32) * np.float32(INPUT_NORM / max(varying, 1) ** 0.5)


@dataclass(frozen=True, kw_only=True)
class Targets:
    """A regression's mean and scale, or the number of classes, which are given by their indices."""

    num_classes: int = 0
    mean: float = 0.0
    std: float = 1.0

    @classmethod
    def of_regression(cls, y: np.ndarray) -> Self:
        return cls(mean=float(y.mean()), std=_spread(y))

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
