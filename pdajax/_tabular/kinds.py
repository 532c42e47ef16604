"""What a column holds: numbers, dates or text. The command and the estimators share this one judgement."""

from typing import Any, Literal

import numpy as np
import pandas as pd

from pdajax._tabular import dates
from pdajax._tabular.numbers import Quantities, either_mark, is_real, sample_of

Kind = Literal["number", "date", "text"]

NO_VALUE = "", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "?"
# In text, "None" and "-" are often real answers. Among numbers they can only mean that there is none.
NO_NUMBER = frozenset(word.casefold() for word in (*NO_VALUE, "None", "-", "."))

NEARLY_A_NUMBER = r"\W{0,3}\d+(?:[.,'’\s]\d{3})*(?:[.,]\d+)?(?:[eE][-+]?\d+)?\W{0,3}"  # such as (1.5) or <12
CODE = r"\d+(?:st|nd|rd|th|[A-Za-z])"  # such as 4th or 12B

FEW_WORDS = 10  # so many different words may be slips or levels, however short the column
MOST_STRAY_SHARE = 0.1  # with more different words than this for each cell, a column holds codes, such as tickets
FEW_UNITS = 5  # with more different words after its numbers, a column holds addresses or the like


def is_declared_text(cells: pd.Series) -> bool:
    """A column of dtype `category` is text whatever it looks like, and is taken as it is spelt."""
    return isinstance(cells.dtype, pd.CategoricalDtype)


def stated(cells: pd.Series) -> pd.Series:
    """The cells that say something, as text, where a number or a date is due."""
    written = cells.dropna().astype(str).astype(object).str.strip()
    return written[~written.str.casefold().isin(NO_NUMBER)]


def _is_mostly(fits: Any, written: pd.Series) -> bool:
    """Whether the cells that don't fit are slips in a column of those that clearly do."""
    is_few = written[~fits].nunique() <= max(FEW_WORDS, MOST_STRAY_SHARE * len(written))
    return bool(fits.any() and 2 * fits.sum() >= len(written) and is_few)


def _is_nearly_all(fits: Any, written: pd.Series) -> bool:
    """The same, for cells that might also be levels, as "2 rooms" is beside "studio"."""
    has_slips = written.nunique() > FEW_WORDS and np.mean(~fits) <= MOST_STRAY_SHARE
    return bool(fits.any() and (fits.all() or has_slips))


def _are_labels(found: Quantities, written: pd.Series) -> bool:
    """Whether different words after the numbers are parts of names, as in "1 low" and "2 high", and not mixed units."""
    pairs = pd.DataFrame(found._asdict()).dropna().drop_duplicates()
    units = pairs.units.nunique()
    return units > 1 and (units > FEW_UNITS or units == len(pairs) or bool(written.str.fullmatch(CODE).all()))


def kind_of(cells: pd.Series) -> Kind:
    """What the column is meant to hold: what most of the cells that say anything look like."""
    if is_declared_text(cells):
        return "text"
    if is_real(cells):
        return "number"
    sample = sample_of(cells)
    written = stated(sample)
    if written.empty:
        return "text"
    sample = sample.loc[written.index]
    if sample.dtype.kind in "mM" or isinstance(sample.dtype, pd.PeriodDtype):
        return "date"
    found = either_mark(sample)
    is_number = ~np.isnan(found.values)
    if _is_mostly(is_number & (found.units == "") | written.str.fullmatch(NEARLY_A_NUMBER).to_numpy(bool), written):
        return "number"
    is_date = dates.in_any_order(sample)
    is_iso = is_date & written.str.match(dates.YEAR_FIRST).to_numpy(bool)
    if _is_mostly(is_iso, written) or _is_nearly_all(is_date, written):
        return "date"
    return "number" if _is_nearly_all(is_number, written) and not _are_labels(found, written[is_number]) else "text"
