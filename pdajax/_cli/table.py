"""Reading the wanted columns of a user's table, and writing a table."""

import functools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from pdajax._cli.arrays import read_arrays
from pdajax._cli.config import BUILT_IN, Data
from pdajax._cli.delimited import LAYOUT_HINT, find_layout, read_cells
from pdajax._tabular.cells import Source
from pdajax._tabular.levels import UNKNOWN, abridged, matcher

MOST_BYTES = 200 * 10**6  # parsing takes several times a file's size in memory


@dataclass(frozen=True, kw_only=True)
class Wanted:
    """Which columns to read. Those that are named must be there, and come back under the names given here."""

    parsed: Sequence[str] = ()
    as_written: Sequence[str] = ()
    rest_but: Sequence[str] | None = None  # if given, all the other columns too, but for these


def _source(decimal: str | None) -> Source:
    return Source(
        decimal=decimal,
        to_mend_numbers="Correct or empty such cells, remove any units, or name the decimal mark with --decimal.",
        to_declare_text="name it with --text",
    )


def _check_size(path: Path, size: int) -> None:
    if size > MOST_BYTES:
        raise ValueError(f"{path} is too large: {size / 1e6:,.0f} MB, where the limit is {MOST_BYTES / 1e6:.0f} MB.")


def _select(header: list[str], wanted: Wanted, hint: str = "") -> dict[int, str]:
    """The name for each wanted position in the header."""
    match = matcher([name or None for name in header])
    named = [*wanted.as_written, *wanted.parsed]
    counts = Counter(filter(None, header))
    if twice := [name for name, count in counts.items() if count > 1]:
        raise ValueError(f"There are two columns named {twice[0]!r}: rename one. {hint}")
    if absent := [repr(name) for name in [*named, *(wanted.rest_but or ())] if match(name) == UNKNOWN]:
        found = abridged([repr(name[:60]) for name in counts]) or "no names"
        raise ValueError(f"There is no column {abridged(absent)}: the header has {found}. {hint}")
    chosen: dict[int, str] = {}
    for name in named:
        if chosen.setdefault(match(name), name) != name:
            raise ValueError(f"{chosen[match(name)]!r} and {name!r} both match one column, {header[match(name)]!r}.")
    if wanted.rest_but is not None:
        dropped = set(map(match, wanted.rest_but))
        chosen = {j: name for j, name in enumerate(header) if name and j not in dropped} | chosen
    return dict(sorted(chosen.items()))


def _take(cells: pd.DataFrame, chosen: dict[int, str]) -> pd.DataFrame:
    return cells.iloc[:, list(chosen)].set_axis(list(chosen.values()), axis=1)


def _read_csv(path: Path, data: Data, wanted: Wanted) -> tuple[pd.DataFrame, Source, list[str]]:
    layout = find_layout(path, data)
    chosen = _select(layout.names, wanted, LAYOUT_HINT)
    as_written = [j for j, name in chosen.items() if name in wanted.as_written]
    cells, empty_rows = read_cells(path, data, layout, used=chosen, as_written=as_written)
    notes = [f"Skipped {empty_rows} empty row(s) of {path.name}."] if empty_rows else []
    nameless = [j for j, name in enumerate(layout.names) if not name and cells[j].notna().any()]
    notes += [f"Ignored column {j + 1} of {path.name}, which has no name." for j in nameless]
    if layout.decimal == "," and data.decimal is None:
        notes.append(f"Read the commas in the numbers of {path.name} as decimal marks.")
    return _take(cells, chosen), _source(layout.decimal), notes


def read_table(data: Data, wanted: Wanted) -> tuple[pd.DataFrame, Source, list[str]]:
    """The wanted columns of a file or a built-in set, how they spell numbers, and notes on whatever was left out."""
    if data.name is not None:
        x, y = BUILT_IN[data.name]()
        cells = pd.DataFrame(x).add_prefix("x").assign(target=y)
        return _take(cells, _select(list(cells), wanted)), _source(data.decimal), []
    path = Path(str(data.file))
    _check_size(path, path.stat().st_size)
    if path.suffix.lower() == ".npz":
        cells = read_arrays(path, functools.partial(_check_size, path))
        table, source, notes = _take(cells, _select(list(cells), wanted)), _source(data.decimal), list[str]()
    else:
        table, source, notes = _read_csv(path, data, wanted)
    if len(table) == 0:
        raise ValueError(f"{path} has no rows under its header.")
    return table, source, notes


def _guarded(cell: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    risky = isinstance(cell, str) and re.match(r"[=+\-@\t\r]", cell) and not re.fullmatch(r"[-+]?\d+\.?\d*", cell)
    return f"'{cell}" if risky else cell


def to_csv(table: pd.DataFrame) -> str:
    return table.map(_guarded).rename(columns=_guarded).to_csv(index=False, lineterminator="\n")
