"""Numbers as people write them: `−0.14`, `1.234,5`, `$97.63`, `59 kg`. pandas parses the digits, once they are bare."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

CURRENCY = "$¢-¥฿₠-⃀"
# Any word may follow a number as its unit. Only these may lead one, or "Room 12" and "SKU 4711" would be numbers.
CURRENCY_NAMES = r"AUD|BRL|CAD|CHF|CNY|CZK|DKK|EUR|GBP|HKD|HUF|INR|JPY|KRW|MXN|NOK|NZD|PLN|SEK|USD|ZAR|(?:Fr|kr|Rs)\.?"
WORD = rf"(?:[^\W\d_]|[%‰°/.·{CURRENCY}])++[23]?"  # such as km/h or m2
QUANTITY = re.compile(
    rf"(?P<sign>[-+]?)(?P<before>[A-Z]{{0,3}}[{CURRENCY}]|{CURRENCY_NAMES}|)\s*+"
    r"(?P<digits>[-+]?[.,]?\d++(?:[.,'\s]\d++)*+[.,]?+(?:[eE][-+]?\d++)?)"
    rf"(?P<after>\s*+(?![./]){WORD}(?: {WORD})?|)"
)
JUDGED_CELLS = 10_000  # a sample that tells what a column holds as well as millions would
LONGEST = 100  # characters: anything longer is prose
TYPOGRAPHY = str.maketrans("−–’", "--'")
SWAP_MARKS = str.maketrans(",.", ".,")
THOUSANDS_MARK = re.compile(r"[,'\s]")
IN_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(?:[,'\s]\d{3})+(?:\.\d*)?")  # such as 1,200.5


class Quantities(NamedTuple):
    values: np.ndarray  # NaN for a cell that isn't a number. float32 stays so, as it tells how they were rounded
    units: np.ndarray  # empty for a cell that has none


def is_real(cells: pd.Series) -> bool:
    return cells.dtype.kind in "biuf"


def sample_of(cells: pd.Series) -> pd.Series:
    """Some of the cells that aren't missing."""
    present = cells.dropna().reset_index(drop=True)
    return present if len(present) <= JUDGED_CELLS else present.sample(JUDGED_CELLS, random_state=0)


def _floats(cells: Iterable[object]) -> np.ndarray:
    return pd.to_numeric(pd.Series(cells, dtype=object), errors="coerce").to_numpy(float, na_value=np.nan, copy=True)


def _undressed(cell: object, decimal: str) -> tuple[object, str]:
    """The digits as pandas takes them, and the unit, in the singular."""
    if not isinstance(cell, str):
        return cell, ""
    if len(cell) > LONGEST or not (parts := QUANTITY.fullmatch(cell.strip().translate(TYPOGRAPHY))):
        return None, ""
    digits = parts["sign"] + (parts["digits"].translate(SWAP_MARKS) if decimal == "," else parts["digits"])
    unit = f"{parts['before']} {parts['after'].strip()}".strip()
    digits = THOUSANDS_MARK.sub("", digits) if IN_THOUSANDS.fullmatch(digits) else digits
    return digits, unit.removesuffix("s") if len(unit) > 2 and "/" not in unit else unit


def _with_mark(cells: pd.Series, decimal: str) -> Quantities:
    codes, distinct = pd.factorize(cells.to_numpy(object))
    distinct = np.append(distinct, np.nan)  # which the code of a missing cell, −1, finds
    swapped = (cell.translate(SWAP_MARKS) if isinstance(cell, str) else cell for cell in distinct)
    values, units = _floats(distinct if decimal == "." else list(swapped)), np.full_like(distinct, "")
    unread = np.isnan(values)
    digits, units[unread] = zip(*(_undressed(cell, decimal) for cell in distinct[unread]), strict=True)
    values[unread] = _floats(digits)
    return Quantities(values[codes], units[codes])


def quantities(cells: pd.Series, decimal: str | None) -> Quantities:
    """With no `decimal` mark, only the cells that are the same number under both."""
    if is_real(cells):
        values = cells.to_numpy(np.float32 if cells.dtype == np.float32 else float, na_value=np.nan)
        return Quantities(values, np.broadcast_to(np.array("", object), len(cells)))
    if decimal is not None:
        return _with_mark(cells, decimal)
    point, comma = (_with_mark(cells, mark) for mark in ".,")
    return point._replace(values=np.where(point.values == comma.values, point.values, np.nan))


def either_mark(cells: pd.Series) -> Quantities:
    """The cells that are numbers under one decimal mark or the other."""
    values, units = quantities(cells, ".")
    if not is_real(cells) and (unread := np.isnan(values)).any():
        values[unread] = quantities(cells[unread], ",").values
    return Quantities(values, units)


def _lead(cells: pd.Series) -> int:
    """How many more cells need a decimal point than a decimal comma."""
    point, comma = (np.isnan(quantities(cells, mark).values) for mark in ".,")
    return int(np.sum(comma & ~point)) - int(np.sum(point & ~comma))


def settled_mark(columns: Sequence[pd.Series]) -> str | None:
    """The decimal mark that more cells need in order to be numbers. 1,5 needs one, but 1,500 and 1.500 don't."""
    lead = sum(_lead(sample_of(cells)) for cells in columns) or sum(map(_lead, columns))
    return None if lead == 0 else "." if lead > 0 else ","


def has_plain_decimals(columns: Iterable[pd.Series]) -> bool:
    """Whether cells such as 1.234 look as a program writes decimals, and no cell has a comma.

    A program pads all of a column's numbers with zeros, or none. So 1.050 beside 950 has a mark of thousands.
    """
    found = False
    for cells in columns:
        written = pd.Series([cell for cell in cells.unique() if isinstance(cell, str)], dtype=object)
        is_whole = written.str.fullmatch(r"[^\d.,]*\d+[^\d.,]*")
        if written.str.contains(r"\d,\d").any() or (written.str.contains(r"\.\d\d0").any() and is_whole.any()):
            return False
        found |= bool(written.str.contains(r"\d\.\d").any())
    return found
