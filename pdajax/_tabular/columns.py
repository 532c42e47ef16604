"""Learning from the training rows how to encode each column, and which to leave out."""

import re
from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd

from pdajax._tabular.cells import Reading, Source, Table
from pdajax._tabular.encoding import Column, moments
from pdajax._tabular.kinds import FEW_WORDS, Kind, is_declared_text
from pdajax._tabular.levels import Level, describe_merges, group_spellings

MOST_LEVELS = 100  # each is an input of the network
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


def reason_to_leave_out(name: Hashable, kind: Kind, cells: pd.Series) -> str | None:
    if kind != "text" and np.isnan(cells.to_numpy()).all():
        return "it has no values to train on"
    if kind == "number" and _is_numbered_id(name, cells):
        return f"its name and its {len(cells)} different values are those of an id"
    if kind == "text" and _is_free_text(cells):
        example = str(cells.dropna().iloc[0])[:40]
        return f"its {cells.nunique()} different values, such as {example!r}, look like ids or free text"
    return None


def _fit_numbers(
    name: Hashable, how: Reading, values: np.ndarray, weights: np.ndarray | None
) -> tuple[Column, list[str]]:
    present = ~np.isnan(values)
    mean, std = moments(values[present], None if weights is None else weights[present])
    column = {"name": name, "mean": mean, "std": std, "dates": how.kind == "date", "marks_missing": not present.all()}
    column |= {key: value for key, value in (("unit", how.unit), ("date_pattern", how.date_pattern)) if value}
    is_rounding = std == 0 and np.ptp(values[present]) > 0
    return column, [f"Column {name!r} varies only in its last digit, so it is taken as constant."] * bool(is_rounding)


def _fit_text(name: Hashable, cells: pd.Series, source: Source) -> tuple[Column, list[str]]:
    groups = group_spellings(cells)
    notes = describe_merges(name, groups, source.advice.to_declare_text)
    commonest = sorted((level for level in groups if level is not None), key=lambda level: -groups[level].total())
    if rare := commonest[MOST_LEVELS:]:
        rows = sum(groups[level].total() for level in rare)
        notes.append(f"Column {name!r}: its {len(rare)} rarest levels, in {rows} rows, get no effect of their own.")
    levels: list[Level] = [*sorted(commonest[:MOST_LEVELS]), *([None] if None in groups else [])]
    return {"name": name, "levels": levels}, notes


def fit_columns(
    table: Table,
    readings: Mapping[Hashable, Reading],
    source: Source,
    rows: np.ndarray | slice = slice(None),
    weights: np.ndarray | None = None,
) -> tuple[list[Column], list[str]]:
    """The encoding of a parsed table, from these `rows` alone, which may have `weights`; and notes on what it loses."""
    columns, notes = [], []
    for name, how in readings.items():
        cells = table[name].iloc[rows]
        if reason := reason_to_leave_out(name, how.kind, cells):
            notes.append(f"Left out column {name!r}: {reason}.")
            continue
        if how.kind == "text":
            column, losses = _fit_text(name, cells, source)
        else:
            column, losses = _fit_numbers(name, how, cells.to_numpy(), weights)
        columns.append(column)
        notes += losses
    if not columns:
        raise ValueError(" ".join(["No column is left to learn from.", *notes]))
    return columns, notes
