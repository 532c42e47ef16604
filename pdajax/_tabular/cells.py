"""From a table's cells to numbers. A cell that can't be read, or could be read in two ways, is an error."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from pdajax._tabular import dates
from pdajax._tabular.kinds import Kind, kind_of, stated
from pdajax._tabular.numbers import either_mark, has_plain_decimals, is_real, quantities, sample_of, settled_mark

Table = Mapping[Hashable, pd.Series]  # columns by name, each indexed by the row numbers that its user knows

MOST_FAULTS = 12  # columns, in one message


class Advice(NamedTuple):
    """What the table's user can do. That differs between a file and a data frame."""

    to_mend: str
    to_declare_text: str
    to_name_decimal: str
    to_name_date_order: str


@dataclass(frozen=True, kw_only=True)
class Source:
    """What is known of how a table was written.

    Attributes:
        decimal: Its decimal mark. While that isn't known, 1.050 and 1,050 might each be either of two numbers.
        points_are_usual: Whether it comes from where decimal commas are rare, as a comma-separated file does.
        date_order: One of `dates.ORDERS`, if the user gave it.
    """

    advice: Advice
    decimal: str | None = None
    points_are_usual: bool = False
    date_order: str | None = None

    def with_decimal(self, table: Table, readings: Mapping[Hashable, "Reading"]) -> Self:
        """With the decimal mark that the table's columns of numbers show, if they show one."""
        written = [table[name] for name, how in readings.items() if how.kind == "number" and not is_real(table[name])]
        decimal = self.decimal or settled_mark(written)
        return replace(
            self, decimal=decimal or ("." if self.points_are_usual and has_plain_decimals(written) else None)
        )


class Reading(NamedTuple):
    """How a column is read."""

    kind: Kind
    unit: str = ""  # beside each number
    date_pattern: str | None = None  # such as d/m/y, for dates that might be in another order


def judge(cells: pd.Series, source: Source, kind: Kind | None = None) -> Reading:
    """How to read a column that is to be trained on. Its `kind` may be known."""
    kind = kind or kind_of(cells)
    if kind == "number" and not is_real(cells):
        values, units = either_mark(sample_of(cells))
        return Reading(kind, next(iter(pd.Series(units[~np.isnan(values)], dtype=object).mode()), ""))
    if kind == "date" and (found := dates.patterns(cells)):
        mark = found[0][1]
        return Reading(kind, date_pattern=mark.join(source.date_order or "") or (found[0] if len(found) == 1 else None))
    return Reading(kind)


def without(cells: pd.Series, codes: Sequence[str]) -> pd.Series:
    """With the cells emptied that are one of the `codes` for a missing value: as text, as a number or as a date."""
    wanted = pd.Series(codes, dtype=object).str.strip()
    numbers, moments = either_mark(wanted).values, dates.days(wanted)
    found = np.zeros(len(cells), bool)
    for mark in ".,":
        found |= np.isin(quantities(cells, mark).values, numbers[~np.isnan(numbers)])
    if not is_real(cells):
        found |= cells.astype(str).str.strip().isin(wanted).to_numpy()
        for order in dates.ORDERS if np.isfinite(moments).any() else ():
            found |= np.isin(np.floor(dates.days(cells, order)), np.floor(moments[np.isfinite(moments)]))
    return cells.mask(found) if found.any() else cells


def _strays(cells: pd.Series, unread: np.ndarray) -> pd.Series:
    suspects = unread & cells.notna().to_numpy()
    return stated(cells[suspects]) if suspects.any() else cells[:0]


def _first_of(strays: pd.Series, fault: str) -> str:
    more = f" ({len(strays)} such cells in all)" if len(strays) > 1 else ""
    return f"Column {strays.name!r}, row {strays.index[0]}: {strays.iloc[0][:60]!r} {fault}{more}."


class _Parsed(NamedTuple):
    values: np.ndarray
    fault: str = ""
    advice: str = ""


def _numbers(cells: pd.Series, unit: str, source: Source, *, training: bool) -> _Parsed:
    """At `predict` the unit may be left out. But a spreadsheet that drops the % from 48.8% writes 0.488."""
    values, units = quantities(cells, source.decimal)
    if len(strays := _strays(cells, ~np.isfinite(values))):
        if source.decimal is None and np.isfinite(either_mark(strays[:1]).values[0]):
            fault = "is not a finite number until it is known whether its mark is for decimals or for thousands"
            return _Parsed(values, _first_of(strays, fault), source.advice.to_name_decimal)
        return _Parsed(values, _first_of(strays, "is not a finite number"), source.advice.to_mend)
    may_be_bare = not unit or not (training or unit in "%‰")
    if not (may_be_bare and is_real(cells)):
        fits = (units == unit) | (may_be_bare & (units == ""))
        if len(strays := _strays(cells, ~fits)):
            others = "the column's other numbers are" if training else "in training its numbers were"
            fault = f"mixes units: {others} " + (f"in {unit!r}" if unit else "bare")
            return _Parsed(values, _first_of(strays, fault), "Give a column's numbers one unit.")
    return _Parsed(values)


def _dates(cells: pd.Series, usual_pattern: str | None, source: Source) -> _Parsed:
    """The column's own cells settle the order, or else those that it had in training."""
    found = dates.patterns(cells)
    pattern = found[0] if len(found) == 1 else usual_pattern if usual_pattern in found else None
    order = source.date_order or dates.order_of(pattern)
    values = dates.days(cells, order)
    if not len(strays := _strays(cells, np.isnan(values))):
        return _Parsed(values)
    if order is None and dates.in_any_order(strays[:1])[0]:
        fault = "might be in more than one order of day, month and year, and no other cell settles which"
        return _Parsed(values, _first_of(strays[:1], fault), source.advice.to_name_date_order)
    like = f"in the order {order}" if order else "such as 2024-01-31"
    return _Parsed(values, _first_of(strays, f"is not a date {like}"), source.advice.to_mend)


def parse(table: Table, readings: Mapping[Hashable, Reading], source: Source, *, training: bool) -> Table:
    """The columns in `readings`: text as it is, and numbers and dates as floats, with NaN where one is missing.

    One error lists the columns with a stray cell. In `training`, it offers to take a column as text.
    """
    parsed, faults = {}, []
    for name, how in readings.items():
        parsed[name] = cells = table[name]
        if how.kind == "number":
            found = _numbers(cells, how.unit, source, training=training)
        elif how.kind == "date":
            found = _dates(cells, how.date_pattern, source)
        else:
            continue
        parsed[name] = pd.Series(found.values, cells.index, name=name, copy=False)
        faults += [found] if found.fault else []
    if faults:
        more = [f"{len(faults) - MOST_FAULTS} more columns have faults."] if len(faults) > MOST_FAULTS else []
        advice = [*dict.fromkeys(found.advice for found in faults)]
        advice += [f"If a column is text, {source.advice.to_declare_text}."] if training else []
        raise ValueError(" ".join([*(found.fault for found in faults[:MOST_FAULTS]), *more, *advice]))
    return parsed
