"""Learning from the training rows how to encode each column, and which to leave out."""

import math
import re
import sys
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from pdajax._tabular.cells import Reading, Source, Table
from pdajax._tabular.encoding import Column, moments
from pdajax._tabular.frequency import counted_rows
from pdajax._tabular.kinds import FEW_WORDS, Kind, is_declared_text
from pdajax._tabular.levels import UNKNOWN, Level, describe_merges, group_spellings, matcher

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


def usable(table: Table, readings: Mapping[Hashable, Reading], rows: np.ndarray | slice) -> dict[Hashable, Reading]:
    """The columns that these rows give no reason to leave out."""
    return {
        name: how for name, how in readings.items() if not reason_to_leave_out(name, how.kind, table[name].iloc[rows])
    }


def _scaling(values: np.ndarray, weights: Any, counted: np.ndarray, min_frequency: int) -> tuple[float, float]:
    """The mean and the standard deviation, unless too few values differ from the commonest: the two would give those.

    The centre is then the commonest value, or 0 if that is infrequent too, and the scale is a power of 2.
    """
    mean, std = moments(values, weights)
    distinct, counts = np.unique(values[counted], return_counts=True)
    if counts.sum() - counts.max() >= min_frequency:
        return mean, std
    centre = float(distinct[counts.argmax()]) if counts.max() >= min_frequency else 0.0
    half_distance = math.hypot(mean / 2 - centre / 2, std / 2)  # the root mean square, in halves, which can't overflow
    return centre, std and math.ldexp(1, min(math.frexp(half_distance)[1], sys.float_info.max_exp - 1))


def _fit_numbers(
    name: Hashable, how: Reading, values: np.ndarray, weights: Any, counted: np.ndarray, min_frequency: int
) -> tuple[list[Column], list[str]]:
    present = ~np.isnan(values)
    if how.unit and counted[present].sum() < min_frequency:  # which may be a person's words, as in "12 Elm Street"
        return [], [f"Left out column {name!r}: fewer than {min_frequency} rows have a number in {how.unit!r}."]
    weights = None if weights is None else weights[present]
    mean, std = _scaling(values[present], weights, counted[present], min_frequency)
    column = {"name": name, "mean": mean, "std": std, "dates": how.kind == "date", "marks_missing": not present.all()}
    column |= {key: value for key, value in (("unit", how.unit), ("date_pattern", how.date_pattern)) if value}
    is_rounding = std == 0 and np.ptp(values[present]) > 0
    return [column], [f"Column {name!r} varies only in its last digit, so it is taken as constant."] * bool(is_rounding)


def _fit_text(
    name: Hashable, cells: pd.Series, source: Source, counted: np.ndarray, min_frequency: int
) -> tuple[list[Column], list[str]]:
    """As scikit-learn's `OneHotEncoder` does with `min_frequency` and `max_categories`."""
    notes = describe_merges(name, group_spellings(cells), source.advice.to_declare_text)
    groups = group_spellings(cells[counted])
    commonest = sorted((level for level in groups if level is not None), key=lambda level: -groups[level].total())
    frequent = [level for level in commonest[:MOST_LEVELS] if groups[level].total() >= min_frequency]
    levels: list[Level] = [*sorted(frequent), *([None] if None in groups else [])]
    column: Column = {"name": name, "levels": levels}
    if rare := commonest[len(frequent) :]:
        column["infrequent"] = True
        match = matcher(levels)
        if any(match(level) != UNKNOWN for level in rare):
            column["as_spelt"] = True
        notes.append(
            f"Column {name!r}: pooled {len(rare)} infrequent level(s). One of its own takes {min_frequency} training "
            f"rows (min_frequency), and there are at most {MOST_LEVELS}."
        )
    return [column], notes


def fit_columns(
    table: Table,
    readings: Mapping[Hashable, Reading],
    y: np.ndarray,
    source: Source,
    min_frequency: int,
    weights: np.ndarray | None = None,
) -> tuple[list[Column], list[str]]:
    """The encoding of the parsed training rows, which may have `weights`; and notes on what it loses."""
    reasons = {name: reason_to_leave_out(name, how.kind, table[name]) for name, how in readings.items()}
    notes = [f"Left out column {name!r}: {reason}." for name, reason in reasons.items() if reason]
    inputs = {name: how for name, how in readings.items() if not reasons[name]}
    columns, counted = [], counted_rows(table, inputs, y)
    for name, how in inputs.items():
        if how.kind == "text":
            fitted, losses = _fit_text(name, table[name], source, counted, min_frequency)
        else:
            fitted, losses = _fit_numbers(name, how, table[name].to_numpy(), weights, counted, min_frequency)
        columns += fitted
        notes += losses
    if not columns:
        raise ValueError(" ".join(["No column is left to learn from.", *notes]))
    return columns, notes
