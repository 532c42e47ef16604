"""The rows to train and test on, from a built-in data set or a user's file."""

import hashlib
import textwrap
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

from pdajax._cli.config import BUILT_IN, Config, Data
from pdajax._cli.table import as_numbers, as_text, holds_numbers, read_table, require_columns
from pdajax._tabular.encoding import MOST_LEVELS, Targets, encode, fit_columns

LEAST_ROWS = 8
FEW_VALUES = 15  # whole numbers with at most this many values, each seen five times on average, are classes


class Rows(NamedTuple):
    x: np.ndarray
    y: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Dataset:
    train: Rows
    test: Rows
    columns: list[dict[str, Any]]
    target: str
    classes: list[str]
    targets: Targets
    notes: list[str]

    @property
    def task(self) -> str:
        return "classification" if self.classes else "regression"

    @property
    def score_name(self) -> str:
        return "accuracy" if self.classes else "r2"

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(b"".join(array.tobytes() for array in (*self.train, *self.test))).hexdigest()


def _table(data: Data) -> tuple[pd.DataFrame, str, list[str]]:
    if (data.name is None) == (data.file is None):
        raise ValueError("Name the data once: data.name for a built-in set, or data.file (--data) for your own.")
    if data.name is not None:
        x, y = BUILT_IN[data.name]()
        return pd.DataFrame(x).add_prefix("x").assign(target=y), data.target or "target", []
    if data.target is None:
        raise ValueError("Name the column to predict, with --target or data.target.")
    table, notes = read_table(data)
    return table, data.target, notes


def _labels(column: pd.Series, data: Data) -> tuple[np.ndarray, list[str]]:
    """Values for a regression; or else class indices, and each class as the file first spells it."""
    numeric = holds_numbers(column, data.decimal) and column.name not in (data.text or [])
    if numeric or data.task == "regression":
        values = as_numbers(column, data.decimal, "If the labels are text, pass --text.").to_numpy()
        count = len(np.unique(values))
        few = count <= 2 or (count <= min(FEW_VALUES, len(values) / 5) and bool(np.all(values % 1 == 0)))
        if count > 1 and (data.task == "regression" or (data.task is None and not few)):
            return values, []
    spellings = as_text(column).to_numpy(dtype=object)
    _, first, indices = np.unique(values if numeric else spellings, return_index=True, return_inverse=True)
    if not 2 <= len(first) <= MOST_LEVELS:
        raise ValueError(
            f"The target {column.name!r} has {len(first)} distinct value(s), "
            f"but classification takes 2 to {MOST_LEVELS}."
        )
    return indices, list(spellings[first])


def split(y: np.ndarray, fraction: float, seed: int, *, classes: bool) -> list[np.ndarray]:
    """The rows kept and the rows held out, stratified where every class has enough rows for it."""
    counts = np.unique(y, return_counts=True)[1]
    stratify = classes and counts.min() >= 2 and min(fraction, 1 - fraction) * len(y) >= len(counts)
    return train_test_split(np.arange(len(y)), test_size=fraction, random_state=seed, stratify=y if stratify else None)


def _describe_levels(name: str, levels: list[str]) -> str:
    """Show them, as a misspelt level is a new one."""
    return f"Column {name!r} is text, one-hot encoded in {len(levels)} levels: {textwrap.shorten(str(levels), 200)}"


def load_dataset(config: Config) -> Dataset:
    data = config.data
    table, target, notes = _table(data)
    drop, text = data.drop or [], data.text or []
    require_columns(table, [target, *drop, *text])
    names = [name for name in table.columns if name != target and name not in drop]
    if not names or len(table) < LEAST_ROWS:
        raise ValueError(
            f"Training needs at least {LEAST_ROWS} rows and a column besides the target; "
            f"there are {len(table)} and {len(names)}."
        )
    y, classes = _labels(table[target], data)

    def typed(column: pd.Series) -> pd.Series:
        if column.name in text or not holds_numbers(column, data.decimal):
            return as_text(column)
        return as_numbers(column, data.decimal, "If the column is text, pass --text.")

    features = pd.DataFrame({name: typed(table[name]) for name in names})
    train, test = split(y, data.test_fraction, config.seed, classes=bool(classes))
    columns = fit_columns(features, train)
    notes += [_describe_levels(column["name"], column["levels"]) for column in columns if "levels" in column]
    targets = Targets(num_classes=len(classes)) if classes else Targets.of_regression(y[train])
    x, y = encode(columns, features), targets.encode(y)
    return Dataset(
        train=Rows(x[train], y[train]),
        test=Rows(x[test], y[test]),
        columns=columns,
        target=target,
        classes=classes,
        targets=targets,
        notes=notes,
    )
