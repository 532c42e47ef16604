"""What a column holds: numbers, dates or text. The command and the estimators share this one judgement."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

Kind = Literal["number", "date", "text"]
Table = Mapping[Hashable, pd.Series]  # columns by name, each indexed by the row numbers that its user knows

NO_VALUE = "", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "?"
# In text, "None" and "-" are often real answers. Among numbers they can only mean that there is none.
NO_NUMBER = frozenset(word.casefold() for word in (*NO_VALUE, "None", "-", "."))

DRESSED_NUMBER = r"\W{0,3}\d+(?:[.,'’\s]\d{3})*(?:[.,]\d+)?(?:[eE][-+]?\d+)?\W{0,3}"  # such as 1,5 or $1,200 or 12%
THOUSANDS_MARK = r"[,'’\s]"
IN_THOUSANDS = rf"[-+]?[1-9]\d{{0,2}}(?:{THOUSANDS_MARK}\d{{3}})+(?:\.\d*)?"  # such as 1,200.5
YEAR_FIRST = r"\d{4}[-/]\d\d?[-/]\d"  # the one order that can't be misread: 01/02/2024 is two different days

JUDGED_CELLS = 10_000  # a sample that tells a column's kind as well as millions would
FEW_WORDS = 10  # so many different words may be slips or levels, however short the column
MOST_STRAY_SHARE = 0.1  # with more different words than this for each cell, a column holds codes, such as tickets


@dataclass(frozen=True, kw_only=True)
class Source:
    """How a table spells its numbers, and what its user can do about a column that was misjudged."""

    decimal: str | None = None  # while it isn't known, 1.2 is a number, but 1,200 might be either of two
    to_mend_numbers: str
    to_declare_text: str


def is_declared_text(cells: pd.Series) -> bool:
    """A column of dtype `category` is text whatever it looks like, and is taken as it is spelt."""
    return isinstance(cells.dtype, pd.CategoricalDtype)


def _is_real(cells: pd.Series) -> bool:
    return cells.dtype.kind in "biuf"


def _floats(objects: pd.Series) -> np.ndarray:
    return pd.to_numeric(objects, errors="coerce").to_numpy(dtype=float, na_value=np.nan, copy=True)


def numbers(cells: pd.Series, decimal: str | None = None) -> np.ndarray:
    """Floats, and NaN for a cell that isn't a number. float32 stays so, as it tells how coarsely they were rounded."""
    if _is_real(cells):
        return cells.to_numpy(dtype=np.float32 if cells.dtype == np.float32 else float, na_value=np.nan)
    objects = cells.astype(object)
    if decimal == ",":
        objects = cells.astype(str).str.translate(str.maketrans(",.", ".,"))
    values = _floats(objects)
    unread = np.isnan(values)
    written = objects[unread].astype(str).str.strip()  # of no-break spaces too, which pandas doesn't skip
    if decimal is not None:
        ungrouped = written.str.replace(THOUSANDS_MARK, "", regex=True)
        written = written.mask(written.str.fullmatch(IN_THOUSANDS, na=False), ungrouped)
    values[unread] = _floats(written)
    return values


def decimal_mark(written: pd.Series) -> str | None:
    """The mark without which some cells wouldn't be numbers, if there is just one. 1,5 tells it, but 1,500 doesn't."""
    with_point, with_comma = (~np.isnan(numbers(written, mark)) for mark in ".,")
    needs_point, needs_comma = (with_point & ~with_comma).any(), (with_comma & ~with_point).any()
    return None if needs_point == needs_comma else "." if needs_point else ","


def _days(cells: pd.Series) -> np.ndarray:
    """Dates as days since 1970, durations in days, and NaN for a cell that is neither."""
    day = np.timedelta64(1, "D")
    if cells.dtype.kind == "m":
        return cells.to_numpy() / day
    if isinstance(cells.dtype, pd.PeriodDtype):
        cells = cells.dt.start_time
    if cells.dtype.kind != "M":
        written = cells.astype(str).str.strip()
        cells = written.where(written.str.match(YEAR_FIRST, na=False))
    moments = pd.to_datetime(cells, format="ISO8601", errors="coerce", utc=True).dt.tz_localize(None)
    return (moments.to_numpy() - np.datetime64("1970-01-01")) / day


def _stated(cells: pd.Series) -> pd.Series:
    """The cells that say something, as text, where a number or a date is due."""
    written = cells.dropna().astype(str).str.strip()
    return written[~written.str.casefold().isin(NO_NUMBER)]


def _is_mostly(fits: Any, written: pd.Series) -> bool:
    """Whether the cells that don't fit are slips in a column of those that do."""
    is_few = written[~fits].nunique() <= max(FEW_WORDS, MOST_STRAY_SHARE * len(written))
    return bool(fits.any() and 2 * fits.sum() >= len(written) and is_few)


def kind_of(cells: pd.Series, decimal: str | None = None) -> Kind:
    """What the column is meant to hold: what at least half of the cells that say anything look like."""
    if is_declared_text(cells):
        return "text"
    if _is_real(cells):
        return "number"
    present = cells.dropna().reset_index(drop=True)
    sample = present.sample(min(len(present), JUDGED_CELLS), random_state=0)
    written = _stated(sample)
    sample = sample.loc[written.index]
    if _is_mostly(~np.isnan(numbers(sample, decimal)) | written.str.fullmatch(DRESSED_NUMBER).to_numpy(bool), written):
        return "number"
    return "date" if _is_mostly(~np.isnan(_days(sample)), written) else "text"


def _describe_strays(name: Hashable, strays: pd.Series, kind: Kind) -> str:
    expected = "a finite number" if kind == "number" else "a date such as 2024-01-31"
    more = f", nor are {len(strays) - 1} more of its cells" if len(strays) > 1 else ""
    return f"Column {name!r}, row {strays.index[0]}: {strays.iloc[0]!r} is not {expected}{more}."


def parse(table: Table, kinds: Mapping[Hashable, Kind], source: Source, *, may_declare: bool) -> Table:
    """The columns in `kinds`: text as it is, and numbers and dates as floats, with NaN where one is missing.

    One error lists every column with a stray cell. It offers to take a column as text if the user `may_declare` so.
    """
    parsed, faults = {}, []
    for name, kind in kinds.items():
        parsed[name] = cells = table[name]
        if kind != "text":
            values = numbers(cells, source.decimal) if kind == "number" else _days(cells)
            parsed[name] = pd.Series(values, cells.index, name=name, copy=False)
            suspects = ~np.isfinite(values) & cells.notna().to_numpy()
            if suspects.any() and len(strays := _stated(cells[suspects])):
                faults.append(_describe_strays(name, strays, kind))
    if faults:
        otherwise = [f"If a column is text, {source.to_declare_text}."] if may_declare else []
        raise ValueError(" ".join([*faults, source.to_mend_numbers, *otherwise]))
    return parsed
