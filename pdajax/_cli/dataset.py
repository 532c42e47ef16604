"""The rows to train and test on, from a built-in data set or a user's file."""

import functools
import hashlib
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from pdajax._cli.config import Config, Data
from pdajax._cli.notes import describe_reading
from pdajax._cli.table import Read, Wanted, read_table
from pdajax._cli.target import class_indices, find_classes, is_quantity
from pdajax._cli.totals import summary_rows
from pdajax._tabular.cells import Reading, Source, Table, judge, parse
from pdajax._tabular.columns import fit_columns, usable
from pdajax._tabular.encoding import Column, Targets, check_encoded_size, encode, readings_of
from pdajax._tabular.frequency import comparable, counted_rows
from pdajax._tabular.levels import abridged, loose
from pdajax._tabular.split import copies, encoded_copies, hold_out, shuffled

LEAST_ROWS = 8  # so that the default split tests on two, the fewest that give an R²


class Split(NamedTuple):
    """Positions among the table's rows that aren't empty, from 0."""

    train: np.ndarray
    test: np.ndarray
    num_rows: int  # of those rows, used or not


class Part(NamedTuple):
    x: np.ndarray
    y: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Encoding:
    """What turns a table into the network's inputs, and its outputs into the user's units or labels."""

    columns: list[Column]
    target: str
    classes: list[str]
    targets: Targets
    target_unit: str


@dataclass(frozen=True, kw_only=True)
class Dataset(Encoding):
    train: Part
    test: Part
    split: Split | None  # `None` for a run of release 0.1, which split its rows one by one
    sep: str | None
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

    def validation_split(self, fraction: float, seed: int) -> list[np.ndarray]:
        """The training rows that a sweep's members fit, and those that judge them."""
        classes = self.train.y if self.classes else None
        if self.split is None:
            return shuffled(len(self.train.y), fraction, seed, classes)
        return hold_out(encoded_copies(*self.train), fraction, seed, classes)


def wanted_for(columns: list[Column], *also_as_written: str) -> Wanted:
    """What to read for a saved encoding."""
    return Wanted(
        parsed=[column["name"] for column in columns if "levels" not in column],
        as_written=[*also_as_written, *(column["name"] for column in columns if "levels" in column)],
    )


def _target_name(data: Data) -> str:
    if (data.name is None) == (data.file is None):
        raise ValueError("Name the data once: data.name for a built-in set, or data.file (--data) for your own.")
    if data.file is not None and data.target is None:
        raise ValueError("Name the column to predict, with --target or data.target.")
    return data.target or "target"


def _read_all(data: Data, target: str) -> Read:
    declared, dropped = data.text or [], {loose(name) for name in data.drop or []}
    found = read_table(data, Wanted(as_written=[target, *declared], rest_but=data.drop or []))
    cells = found.cells.drop(columns=[name for name in declared if name != target and loose(name) in dropped])
    return found._replace(cells=cells.astype({name: "category" for name in declared if name in cells}))


def _judged(cells: pd.DataFrame, source: Source, data: Data, target: str) -> dict[Hashable, Reading]:
    readings = {name: judge(column, source) for name, column in cells.items()}
    if readings[target].kind != "number":
        readings[target] = judge(cells[target], source, "number" if data.task == "regression" else "text")
    return readings


def _without_totals(found: Read, data: Data, target: str) -> tuple[Read, dict[Hashable, Reading]]:
    """And how to read each column, with the decimal mark that they show."""
    cells, notes, readings = found.cells, [], _judged(found.cells, found.source, data, target)
    if (totals := summary_rows(cells, readings, found.source.decimal)).any():
        notes = [f"Left out totals of other rows, in row {abridged([str(row) for row in cells.index[totals]])}."]
        cells = cells[~totals]
        readings = _judged(cells, found.source, data, target)
    return Read(cells, found.source.with_decimal(cells, readings), found.sep, found.notes + notes), readings


def _target_values(table: Table, cells: pd.Series, classes: list[str]) -> np.ndarray:
    """`table` is parsed, and `cells` is the target as it was read. A row with no target gets NaN."""
    return class_indices(cells, classes) if classes else table[cells.name].to_numpy(dtype=float)


def _rows_with_a_target(y: np.ndarray, cells: pd.Series) -> tuple[np.ndarray, list[str]]:
    rows, missing = np.flatnonzero(~np.isnan(y)), cells.index[np.isnan(y)]
    if len(rows) < LEAST_ROWS:
        raise ValueError(f"Training needs at least {LEAST_ROWS} rows with a target; there are {len(rows)}.")
    if missing.empty:
        return rows, []
    return rows, [f"Skipped {len(missing)} row(s) whose {cells.name!r} is missing, the first being row {missing[0]}."]


def _rows_of(table: Table, names: Iterable[Hashable], rows: np.ndarray) -> Table:
    return {name: table[name].iloc[rows] for name in names}


def _lone_classes(table: Table, readings: dict[Hashable, Reading], y: np.ndarray, min_frequency: int) -> np.ndarray:
    """Which rows have a class of their own, but for a few copies. It can't be both learnt and tested."""
    rows = np.flatnonzero(~np.isnan(y))
    labels = y[rows].astype(int)
    if not (is_rare := np.bincount(labels) < min_frequency).any():
        return np.zeros(len(y), bool)
    inputs = usable(table, readings, rows)
    records = np.bincount(labels, counted_rows(_rows_of(table, inputs, rows), inputs, y[rows]))
    return np.isin(y, np.flatnonzero(is_rare & (records == 1)))


def _without_lone_classes(
    classes: list[str], y: np.ndarray, is_lone: np.ndarray, cells: pd.Series
) -> tuple[list[str], np.ndarray, list[str]]:
    """The other classes, each row's index among them, and a note. A lone label is one row's cell, so it is not kept."""
    if not is_lone.any():
        return classes, y, []
    lone = (
        f"{is_lone.sum()} row(s) whose {cells.name!r} no other row has, the first being row {cells.index[is_lone][0]}"
    )
    kept = np.unique(y[~is_lone & ~np.isnan(y)])
    if len(kept) < 2:
        raise ValueError(
            f"Without the {lone}, fewer than two classes are left. To keep them, set data.min_frequency = 1."
        )
    indices = np.where(np.isin(y, kept), np.searchsorted(kept, y), np.nan)
    return [classes[int(k)] for k in kept], indices, [f"Skipped {lone}."]


def _held_out(
    config: Config, table: Table, inputs: dict[Hashable, Reading], y: np.ndarray, rows: np.ndarray, *, classes: bool
) -> list[np.ndarray]:
    """Rows are copies if they differ only in columns that are left out, and the training rows say which those are."""
    used = usable(table, inputs, rows)
    while True:
        groups = copies([y[rows], *(comparable(table[name].iloc[rows], how) for name, how in used.items())])
        parts = hold_out(groups, config.data.test_fraction, config.seed, y[rows] if classes else None)
        if (still_used := usable(table, used, rows[parts[0]])) == used:
            return [rows[part] for part in parts]
        used = still_used


def _encoded(
    encoding: Encoding, found: Read, table: Table, y: np.ndarray, parts: list[np.ndarray], split: Split | None
) -> Dataset:
    """`parts` are the training rows and the test rows of the parsed `table`."""

    def rows(part: np.ndarray) -> Part:
        taken = _rows_of(table, (column["name"] for column in encoding.columns), part)
        return Part(encode(encoding.columns, taken), encoding.targets.encode(y[part]))

    check_encoded_size(encoding.columns, sum(map(len, parts)))
    classes = abridged([repr(label[:40]) for label in encoding.classes])
    notes = found.notes + describe_reading(encoding.columns, table, found.source, np.concatenate(parts))
    notes += [f"The classes of {encoding.target!r} are {classes}."] if classes else []
    notes += [f"The target {encoding.target!r} is in {encoding.target_unit!r}."] if encoding.target_unit else []
    train, test = map(rows, parts)
    decimal = found.source.decimal
    return Dataset(**vars(encoding), train=train, test=test, split=split, sep=found.sep, decimal=decimal, notes=notes)


def load_dataset(config: Config) -> Dataset:
    """Judge each column, and learn its encoding from the training rows."""
    data, target = config.data, _target_name(config.data)
    whole = _read_all(data, target)
    found, readings = _without_totals(whole, data, target)
    table, labels = parse(found.cells, readings, found.source, training=True), found.cells[target]
    how = readings.pop(target)
    are_numbers = how.kind == "number"
    is_regression = are_numbers and is_quantity(table[target], data.task)
    classes, merges = (
        ([], []) if is_regression else find_classes(labels, found.source, data.task, are_numbers=are_numbers)
    )

    y = _target_values(table, labels, classes)
    rows, skipped = _rows_with_a_target(y, labels)
    if classes:
        classes, y, lone = _without_lone_classes(
            classes, y, _lone_classes(table, readings, y, data.min_frequency), labels
        )
        rows, skipped = _rows_with_a_target(y, labels)[0], skipped + lone
    train, test = _held_out(config, table, readings, y, rows, classes=bool(classes))
    columns, losses = fit_columns(
        _rows_of(table, readings, train), readings, y[train], found.source, data.min_frequency
    )
    targets = Targets.of_classes(len(classes), len(train)) if classes else Targets.of_regression(y[train])
    encoding = Encoding(
        columns=columns, target=target, classes=classes, targets=targets, target_unit=how.unit * is_regression
    )
    positions = whole.cells.index.get_indexer(found.cells.index)
    found = found._replace(notes=found.notes + merges + losses + skipped)
    return _encoded(
        encoding, found, table, y, [train, test], Split(positions[train], positions[test], len(whole.cells))
    )


def reload_dataset(config: Config, encoding: Encoding, split: Split | None) -> Dataset | None:
    """The rows under a run's saved encoding and split; or `None` if the table has another number of rows.

    Nothing is judged afresh, as another release may judge otherwise. The run's fingerprint checks the result.
    """
    wanted = replace(wanted_for(encoding.columns, encoding.target), is_checked_later=True)
    found = read_table(config.data, wanted)
    if split is not None and split.num_rows != len(found.cells):
        return None
    cells = found.cells if split is None else found.cells.iloc[np.concatenate([split.train, split.test])]
    readings = readings_of(encoding.columns)
    readings[encoding.target] = Reading("text") if encoding.classes else Reading("number", encoding.target_unit)
    decimal = found.source.with_decimal(cells, readings).decimal or "."  # as release 0.1 took it, if no cell said
    found = found._replace(source=replace(found.source, decimal=decimal))
    table = parse(cells, readings, found.source, training=False)
    y = _target_values(table, cells[encoding.target], encoding.classes)
    if split is not None:
        return _encoded(encoding, found, table, y, np.split(np.arange(len(y)), [len(split.train)]), split)
    rows, _ = _rows_with_a_target(y, cells[encoding.target])
    parts = shuffled(len(rows), config.data.test_fraction, config.seed, y[rows] if encoding.classes else None)
    return _encoded(encoding, found, table, y, [rows[part] for part in parts], None)
