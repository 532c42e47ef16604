"""Learning from a table how to encode each column, and which to leave out."""

import re
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from pdajax._tabular.cells import FEW_WORDS, Kind, Source, Table, is_declared_text
from pdajax._tabular.encoding import Column, moments, width
from pdajax._tabular.levels import Level, describe_merges, group_spellings

MOST_LEVELS = 100  # each is an input of the network, or for a target an output
MOST_ENTRIES = 10**8  # 400 MB of float32
ID_NAME = r"(?:^|[\W_])(?i:id)$|[a-z]I[dD]$"  # id, shop_id, ShopId, but not "paid"


def _is_numbered_id(name: Hashable, values: pd.Series) -> bool:
    """Whole numbers that never repeat might be years or prices, so the name must say "id" too."""
    return bool(re.search(ID_NAME, str(name)) and values.is_unique and (values % 1 == 0).all())


def _is_free_text(cells: pd.Series) -> bool:
    """Whether values repeat too seldom to learn from: most are new, or even the commonest fill few of the cells."""
    counts = cells.value_counts()
    few = MOST_LEVELS if is_declared_text(cells) else FEW_WORDS
    distinct, total = np.count_nonzero(counts), counts.sum()
    return bool(distinct > few and (2 * distinct > total or 2 * counts.iloc[:MOST_LEVELS].sum() < total))


def _reason_to_leave_out(name: Hashable, kind: Kind, cells: pd.Series, training: Any) -> str | None:
    if kind != "text" and np.isnan(cells.to_numpy()[training]).all():
        return "it has no values to train on"
    if kind == "number" and _is_numbered_id(name, cells):
        return f"its name and its {len(cells)} different values are those of an id"
    if kind == "text" and _is_free_text(cells):
        example = str(cells.dropna().iloc[0])[:40]
        hint = ". Dates are read only in the form 2024-01-31" if re.match(r"\d+[-/. ]\w+[-/. ]\d", example) else ""
        return f"its {cells.nunique()} different values, such as {example!r}, look like ids or free text{hint}"
    return None


def _fit_numbers(name: Hashable, kind: Kind, values: np.ndarray, weights: np.ndarray | None) -> Column:
    present = ~np.isnan(values)
    mean, std = moments(values[present], None if weights is None else weights[present])
    return {"name": name, "mean": mean, "std": std, "dates": kind == "date", "marks_missing": not present.all()}


def _fit_text(name: Hashable, cells: pd.Series, source: Source) -> tuple[Column, list[str]]:
    groups = group_spellings(cells)
    notes = describe_merges(name, groups, source.to_declare_text)
    commonest = sorted((level for level in groups if level is not None), key=lambda level: -groups[level].total())
    if rare := commonest[MOST_LEVELS:]:
        rows = sum(groups[level].total() for level in rare)
        notes.append(f"Column {name!r}: its {len(rare)} rarest levels, in {rows} rows, get no effect of their own.")
    levels: list[Level] = [*sorted(commonest[:MOST_LEVELS]), *([None] if None in groups else [])]
    return {"name": name, "levels": levels}, notes


def fit_columns(
    table: Table,
    kinds: Mapping[Hashable, Kind],
    source: Source,
    training: Any = slice(None),
    weights: np.ndarray | None = None,
) -> tuple[list[Column], list[str]]:
    """The encoding of a parsed table, and notes on what it loses.

    Numbers are scaled by the `training` rows, which may have `weights`.
    """
    columns, notes = [], []
    for name, kind in kinds.items():
        if reason := _reason_to_leave_out(name, kind, table[name], training):
            notes.append(f"Left out column {name!r}: {reason}.")
        elif kind == "text":
            column, losses = _fit_text(name, table[name], source)
            columns.append(column)
            notes += losses
        else:
            columns.append(_fit_numbers(name, kind, table[name].to_numpy()[training], weights))
    if not columns:
        raise ValueError(" ".join(["No column is left to learn from.", *notes]))
    if (entries := len(table[columns[0]["name"]]) * width(columns)) > MOST_ENTRIES:
        raise ValueError(
            f"The table is too large: rows × encoded columns is {entries:,}, and the limit is {MOST_ENTRIES:,}."
        )
    return columns, notes
