"""Finding the rows that only sum up others, as a spreadsheet's last row often does."""

import functools
import itertools
import math
from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd

from pdajax._tabular.cells import Reading
from pdajax._tabular.numbers import either_mark, is_real, quantities

TOTAL = r"(?:grand |sub-?)?(?:totals?|totale|totaal|sum|summe|suma|somme|gesamt|insgesamt|итого|合計|合计|总计)"
NAMED = rf"(?i)\W*(?:{TOTAL}|average|mean|mittelwert|moyenne)\W*"
SUBTOTAL = rf"(?i)\W*(?:.+ )?{TOTAL}\W*"  # such as "Bern Total"
SUM_ERROR, MEAN_ERROR = 0.01, 0.05  # as shares. A sheet sums its numbers before it rounds them for show
FILLED = 0.9  # of a column's cells, for an empty one to stand out
FOOT = 3  # rows, such as a total, a mean and a note


def _labelled(words: list[pd.Series], pattern: str) -> np.ndarray:
    """The numbers of the rows that have such a word."""
    distinct = [pd.Series(column.unique(), dtype=object).astype(str) for column in words]
    found = [
        column.index[column.isin(seen[seen.str.fullmatch(pattern)])]
        for column, seen in zip(words, distinct, strict=True)
    ]
    return np.concatenate([[], *found])


def _compare(numbers: list[np.ndarray], row: int, others: np.ndarray | slice) -> tuple[bool, bool]:
    """Whether one of the row's numbers is tellingly the others' sum, and whether each is their sum or their mean."""
    has_sum, all_match = False, True
    for column in numbers:
        value, terms = column[row], column[others].astype(float)
        if np.isfinite(value) and len(terms := terms[np.isfinite(terms)]):
            is_sum = math.isclose(value, terms.sum(), rel_tol=SUM_ERROR)
            has_sum |= bool(is_sum and abs(value) > (1 + SUM_ERROR) * np.abs(terms).max())
            all_match &= bool(is_sum or math.isclose(value, terms.mean(), rel_tol=MEAN_ERROR))
    return has_sum, all_match


@np.errstate(over="ignore", invalid="ignore")
def summary_rows(cells: pd.DataFrame, readings: Mapping[Hashable, Reading], decimal: str | None) -> np.ndarray:
    """Which rows are totals.

    The first row, or one of the last, is if it shows two of three signs: a name such as "Total" that no row between
    has; the sum of a column; and nothing else but sums, means and gaps. A row between needs all three, for the rows
    since the last such name.
    """
    read = either_mark if decimal is None else functools.partial(quantities, decimal=decimal)
    values = {name: read(cells[name]).values for name, how in readings.items() if how.kind == "number"}
    words = [
        column[np.isnan(values[name])] if name in values else column
        for name, column in cells.items()
        if not is_real(column)
    ]
    named, subtotal = (cells.index.isin(_labelled(words, pattern)) for pattern in (NAMED, SUBTOTAL))
    numbers, count = list(values.values()), len(cells)
    found, ends = np.zeros(count, bool), list(dict.fromkeys([*range(count)[::-1][:FOOT], 0]))
    for before, row in itertools.pairwise([-1, *np.flatnonzero(subtotal).tolist()]):
        starts = {before + 1, max(before + 1, 1)}  # the first row may be the total of them all
        found[row] = any(all(_compare(numbers, row, slice(start, row))) for start in starts)
    is_level = (named & ~found)[1:-FOOT].any()  # as "average" is, between "poor" and "good"
    is_filled = cells.notna().mean().to_numpy() >= FILLED * (1 - FOOT / count)
    for row in ends:
        others = ~found
        others[[row, *(end for end in ends if named[end] and not is_level)]] = False
        has_sum, all_match = _compare(numbers, row, others)
        has_gap = (cells.iloc[row].isna().to_numpy() & is_filled).any()
        found[row] |= sum([named[row] and not is_level, has_sum, all_match or has_gap]) >= 2
    return found
