"""The rows to train and test on, from a built-in data set or a user's file."""

import functools
import hashlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

from pdajax._cli.config import Config, Data
from pdajax._cli.table import Wanted, read_table
from pdajax._cli.target import class_indices, find_classes, is_quantity
from pdajax._tabular.cells import Source, Table, kind_of, parse
from pdajax._tabular.columns import fit_columns
from pdajax._tabular.encoding import Column, Targets, encode, kinds_of
from pdajax._tabular.levels import abridged, level_codes, loose

LEAST_ROWS = 8  # so that the default split tests on two, the fewest that give an R²


class Rows(NamedTuple):
    x: np.ndarray
    y: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Encoding:
    """What turns a table into the network's inputs, and its outputs into the user's units or labels."""

    columns: list[Column]
    target: str
    classes: list[str]
    targets: Targets


@dataclass(frozen=True, kw_only=True)
class Dataset(Encoding):
    train: Rows
    test: Rows
    decimal: str | None  # the file's mark, if it is known
    notes: list[str]

    @property
    def task(self) -> str:
        return "classification" if self.classes else "regression"

    @property
    def score_name(self) -> str:
        return "accuracy" if self.classes else "r2"

    @functools.cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for array in (*self.train, *self.test):
            digest.update(array.tobytes())
        return digest.hexdigest()


def split(y: np.ndarray, fraction: float, seed: int, *, classes: bool) -> list[np.ndarray]:
    """The rows kept and the rows held out, stratified where every class has enough rows for it."""
    stratify = False
    if classes:
        counts = np.unique(y, return_counts=True)[1]
        stratify = counts.min() >= 2 and min(fraction, 1 - fraction) * len(y) >= len(counts)
    return train_test_split(np.arange(len(y)), test_size=fraction, random_state=seed, stratify=y if stratify else None)


def wanted_for(columns: list[Column], *also_as_written: str) -> Wanted:
    """What to read for a saved encoding."""
    return Wanted(
        parsed=[column["name"] for column in columns if "levels" not in column],
        as_written=[*also_as_written, *(column["name"] for column in columns if "levels" in column)],
    )


def describe_filled(columns: list[Column], table: Table) -> list[str]:
    gaps = {column["name"]: table[column["name"]].isna().sum() for column in columns if "levels" not in column}
    counts = [f"{count} in {name!r}" for name, count in gaps.items() if count]
    return [f"Filled missing numbers with the mean of the training rows: {abridged(counts)}."] if counts else []


def _describe_levels(column: Column, cells: pd.Series) -> str:
    """Show them, as a misspelt level is a new one."""
    name, levels = column["name"], column["levels"]
    shown = [repr(level[:40]) for level in levels if level is not None]
    if None in levels:
        shown.insert(0, f"missing in {np.sum(level_codes(cells, levels) == levels.index(None))} row(s)")
    return f"Column {name!r} is text, one-hot encoded in {len(levels)} levels: {abridged(shown)}."


def _describe(encoding: Encoding, table: Table) -> list[str]:
    columns = encoding.columns
    notes = describe_filled(columns, table)
    notes += [f"Column {column['name']!r} holds dates, read as numbers." for column in columns if column.get("dates")]
    notes += [_describe_levels(column, table[column["name"]]) for column in columns if "levels" in column]
    classes = abridged([repr(label[:40]) for label in encoding.classes])
    return notes + ([f"The classes of {encoding.target!r} are {classes}."] if classes else [])


class _Labelled(NamedTuple):
    """The rows that have a target, and their split."""

    table: Table
    y: np.ndarray
    train: np.ndarray
    test: np.ndarray
    notes: list[str]


def _labelled(config: Config, table: Table, cells: pd.Series, classes: list[str]) -> _Labelled:
    """`table` is parsed, and `cells` is the target as it was read."""
    y = class_indices(cells, classes) if classes else table[cells.name].to_numpy(dtype=float)
    known, notes = ~np.isnan(y), []
    if not known.all():
        first = cells.index[np.argmin(known)]
        notes.append(f"Skipped {np.sum(~known)} row(s) whose {cells.name!r} is missing, the first being row {first}.")
        table, y = {name: column[known] for name, column in table.items()}, y[known]
    if len(y) < LEAST_ROWS:
        raise ValueError(f"Training needs at least {LEAST_ROWS} rows with a target; there are {len(y)}.")
    train, test = split(y, config.data.test_fraction, config.seed, classes=bool(classes))
    return _Labelled(table, y, train, test, notes)


def _encoded(encoding: Encoding, rows: _Labelled, source: Source, notes: list[str]) -> Dataset:
    x, y = encode(encoding.columns, rows.table), encoding.targets.encode(rows.y)
    return Dataset(
        **vars(encoding),
        train=Rows(x[rows.train], y[rows.train]),
        test=Rows(x[rows.test], y[rows.test]),
        decimal=source.decimal,
        notes=notes + rows.notes + _describe(encoding, rows.table),
    )


def _target_name(data: Data) -> str:
    if (data.name is None) == (data.file is None):
        raise ValueError("Name the data once: data.name for a built-in set, or data.file (--data) for your own.")
    if data.file is not None and data.target is None:
        raise ValueError("Name the column to predict, with --target or data.target.")
    return data.target or "target"


def load_dataset(config: Config) -> Dataset:
    """Judge each column, and learn its encoding from the training rows."""
    data = config.data
    target, declared = _target_name(data), data.text or []
    cells, source, notes = read_table(data, Wanted(as_written=[target, *declared], rest_but=data.drop or []))
    dropped = {loose(name) for name in data.drop or []}
    cells = cells.drop(columns=[name for name in declared if name != target and loose(name) in dropped])
    cells = cells.astype({name: "category" for name in declared if name in cells})

    kinds = {name: kind_of(column, source.decimal) for name, column in cells.items()}
    are_numbers = kinds.pop(target) == "number" or data.task == "regression"
    table = parse(cells, kinds | {target: "number" if are_numbers else "text"}, source, may_declare=True)
    is_regression = are_numbers and is_quantity(table[target], data.task)
    classes, merges = ([], []) if is_regression else find_classes(cells[target], source, are_numbers=are_numbers)

    rows = _labelled(config, table, cells[target], classes)
    columns, losses = fit_columns(rows.table, kinds, source, rows.train)
    targets = Targets(num_classes=len(classes)) if classes else Targets.of_regression(rows.y[rows.train])
    encoding = Encoding(columns=columns, target=target, classes=classes, targets=targets)
    return _encoded(encoding, rows, source, notes + merges + losses)


def reload_dataset(config: Config, encoding: Encoding) -> Dataset:
    """The rows under a run's saved encoding. Nothing is judged afresh, as another release may judge otherwise."""
    cells, source, notes = read_table(config.data, wanted_for(encoding.columns, encoding.target))
    kinds = kinds_of(encoding.columns)
    kinds[encoding.target] = "text" if encoding.classes else "number"
    table = parse(cells, kinds, source, may_declare=False)
    return _encoded(encoding, _labelled(config, table, cells[encoding.target], encoding.classes), source, notes)
