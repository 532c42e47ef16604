"""What a pickled estimator leaves out, and what those of earlier releases need."""

from dataclasses import replace

import numpy as np
import pandas as pd

from pdajax._solvers.solution import Solution
from pdajax._solvers.state import State, bare_state
from pdajax._tabular.dates import days
from pdajax._tabular.encoding import Column
from pdajax._tabular.kinds import kind_of

TICKS_IN_A_DAY = np.array([1, 864e2, 864e5, 864e8, 864e11])  # days, s, ms, µs and ns


def without_rows(solution: Solution) -> Solution:
    """With nothing that is kept for each training row: a prediction less its dual is the row's target.

    What a user's own solver keeps can't be told apart, so only its particles stay.
    """
    state = solution.state if isinstance(solution.state, State) else bare_state(solution.particles)
    return replace(solution, state=state.without_rows(), _response=None)


def with_dates_as_counts(table: pd.DataFrame, columns: list[Column]) -> pd.DataFrame:
    """Release 0.1 took polars' dates for plain counts of some tick, which it didn't record. Their size tells which."""
    table = table.copy(deep=False)
    for column in columns:
        cells = table[column["name"]]
        if "mean" in column and not column.get("dates") and kind_of(cells) == "date":
            values = days(cells)
            ratios = (abs(column["mean"]) + column["std"] + 1) / (TICKS_IN_A_DAY * (np.nanmean(np.abs(values)) + 1))
            table[column["name"]] = values * TICKS_IN_A_DAY[np.abs(np.log(ratios)).argmin()]
    return table
