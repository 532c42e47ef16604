"""How many rows stand behind a value. What too few do is kept out of an encoding, which is saved and shared."""

from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd

from pdajax._tabular.cells import Reading, Table
from pdajax._tabular.levels import group_spellings, level_codes
from pdajax._tabular.split import copies

MIN_FREQUENCY = 5  # rows. Fewer point to a person, and say little about a level's effect
FEW_ROWS = 10  # with no more different rows than this, a table lists the few possible answers, and copies no record
TELLING = 4  # columns, which often tell all rows apart, so that a wide table need not be read again


def comparable(cells: pd.Series, how: Reading) -> np.ndarray:
    """Numbers that are equal where the parsed cells mean the same."""
    return level_codes(cells, list(group_spellings(cells))) if how.kind == "text" else cells.to_numpy()


def counted_rows(table: Table, inputs: Mapping[Hashable, Reading], y: np.ndarray) -> np.ndarray:
    """Which rows count towards a frequency: all but the later copies of a record.

    Equal rows are copies of one record if no other row has their numbers. Otherwise chance may explain them, as it
    does in a table of nothing but text.
    """
    values = {name: comparable(table[name], how) for name, how in inputs.items()}
    columns = [*y.reshape(len(y), -1).T, *values.values()]
    if copies(columns[:TELLING]).max() == len(y) - 1 or (rows := pd.Series(copies(columns))).nunique() <= FEW_ROWS:
        return np.ones(len(y), bool)
    numbers = copies([np.zeros(len(y)), *(values[name] for name, how in inputs.items() if how.kind != "text")])
    return ~rows.duplicated().to_numpy() | (rows.groupby(numbers).transform("nunique").to_numpy() > 1)
