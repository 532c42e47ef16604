"""Telling the user how a table was read."""

import numpy as np
import pandas as pd

from pdajax._tabular.cells import Source, Table
from pdajax._tabular.encoding import Column
from pdajax._tabular.levels import abridged, level_codes


def describe_filled(columns: list[Column], table: Table, rows: np.ndarray | slice = slice(None)) -> list[str]:
    gaps = {c["name"]: np.isnan(table[c["name"]].to_numpy()[rows]).sum() for c in columns if "levels" not in c}
    counts = [f"{count} in {name!r}" for name, count in gaps.items() if count]
    return [f"Filled missing numbers with the mean of the training rows: {abridged(counts)}."] if counts else []


def _describe_levels(column: Column, cells: pd.Series) -> str:
    """Show them, as a misspelt level is a new one."""
    name, levels = column["name"], column["levels"]
    shown = [repr(level[:40]) for level in levels if level is not None]
    if None in levels:
        shown.insert(0, f"missing in {np.sum(level_codes(cells, levels) == levels.index(None))} row(s)")
    if column.get("infrequent"):
        shown.append("the infrequent ones")
    return f"Column {name!r} is text, one-hot encoded in {len(shown)} levels: {abridged(shown)}."


def _describe_dates(column: Column) -> str:
    written = f" written as {column['date_pattern']}" if "date_pattern" in column else ""
    return f"Column {column['name']!r} holds dates{written}, read as numbers."


def describe_reading(columns: list[Column], table: Table, source: Source, rows: np.ndarray) -> list[str]:
    """Of these rows of a parsed table."""
    notes = ["Read the commas in numbers as decimal marks."] if source.decimal == "," else []
    notes += describe_filled(columns, table, rows)
    notes += [_describe_dates(column) for column in columns if column.get("dates")]
    notes += [
        f"Column {column['name']!r} holds numbers in {column['unit']!r}." for column in columns if "unit" in column
    ]
    return notes + [_describe_levels(c, table[c["name"]].iloc[rows]) for c in columns if "levels" in c]
