"""Reading the wanted columns of a user's table, and writing a table."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from pdajax._base.limits import FILE_BYTES, read_bytes
from pdajax._cli.arrays import read_arrays
from pdajax._cli.config import BUILT_IN, Data
from pdajax._cli.delimited import LAYOUT_HINT, read_cells
from pdajax._cli.layout import Text, find_layout
from pdajax._tabular.cells import Advice, Source, without
from pdajax._tabular.levels import UNKNOWN, abridged, matcher
from pdajax._tabular.numbers import is_real

ADVICE = Advice(
    to_mend="Correct or empty such cells, name a code for no value with --missing, or the decimal mark with --decimal.",
    to_declare_text="name it with --text",
    to_name_decimal="Name the decimal mark, with --decimal . or --decimal ,",
    to_name_date_order="Name the order, with --date-order dmy, mdy or ymd.",
)


@dataclass(frozen=True, kw_only=True)
class Wanted:
    """What to read. The columns that are named must be there, and come back under the names given here."""

    parsed: Sequence[str] = ()
    as_written: Sequence[str] = ()
    rest_but: Sequence[str] | None = None  # if given, all the other columns too, but for these
    every_row: bool = False  # even one whose cells are all empty
    is_checked_later: bool = False  # against a run's fingerprint
    decimal_is_for: str | None = None  # a separator. A file with another came from elsewhere, and shows its own mark

    @property
    def names(self) -> list[str]:
        """All that the header must have."""
        return [*self.as_written, *self.parsed, *(self.rest_but or ())]


class Read(NamedTuple):
    cells: pd.DataFrame
    source: Source
    sep: str | None
    notes: list[str]  # on whatever was left out


def _select(header: list[str], wanted: Wanted, hint: str = "") -> dict[int, str]:
    """The name for each wanted position in the header."""
    match = matcher([name or None for name in header])
    named = [*wanted.as_written, *wanted.parsed]
    counts = Counter(filter(None, header))
    if twice := [name for name, count in counts.items() if count > 1]:
        raise ValueError(f"There are two columns named {twice[0]!r}: rename one. {hint}")
    if absent := [repr(name) for name in wanted.names if match(name) == UNKNOWN]:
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


def _read_csv(text: Text, data: Data, wanted: Wanted, source: Source) -> Read:
    layout, name = find_layout(text, data, wanted.names, is_checked_later=wanted.is_checked_later), text.path.name
    given = data.decimal if wanted.decimal_is_for in (None, layout.sep) else None
    layout = replace(layout, decimal=given or layout.decimal)
    chosen = _select(layout.names, wanted, LAYOUT_HINT)
    as_written = {j for j, column in chosen.items() if column in wanted.as_written}
    cells, empty_rows = read_cells(text, layout, used=chosen, as_written=as_written, every_row=wanted.every_row)
    notes = [f"Skipped {layout.title_lines} line(s) above the header of {name}."] if layout.title_lines else []
    notes += [f"Skipped {empty_rows} empty row(s) of {name}."] if empty_rows else []
    nameless = [j for j, column in enumerate(layout.names) if not column and cells[j].notna().any()]
    notes += [f"Ignored column {j + 1} of {name}, which has no name." for j in nameless]
    source = replace(source, decimal=layout.decimal, points_are_usual=layout.sep == ",")
    return Read(_take(cells, chosen), source, layout.sep, notes)


def _read(data: Data, wanted: Wanted) -> Read:
    source = Source(advice=ADVICE, decimal=data.decimal, points_are_usual=True, date_order=data.date_order)
    if data.name is not None:
        x, y = BUILT_IN[data.name]()
        cells = pd.DataFrame(x).add_prefix("x").assign(target=y)
    elif (path := Path(str(data.file))).suffix.lower() == ".npz":
        cells = read_arrays(path, read_bytes(path, FILE_BYTES))
    else:
        return _read_csv(Text(path, read_bytes(path, FILE_BYTES), data.encoding), data, wanted, source)
    return Read(_take(cells, _select(list(cells), wanted)), source, None, [])


def read_table(data: Data, wanted: Wanted) -> Read:
    """The wanted columns of a file or a built-in set."""
    found = _read(data, wanted)
    if len(found.cells) == 0:
        raise ValueError(f"{data.file} has no rows under its header.")
    if not data.missing:
        return found
    emptied = {name: without(cells, data.missing) for name, cells in found.cells.items()}
    return found._replace(cells=pd.DataFrame(emptied))


def _guarded(cell: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    risky = isinstance(cell, str) and re.match(r"[=+\-@\t\r]", cell) and not re.fullmatch(r"[-+]?\d+\.?\d*", cell)
    return f"'{cell}" if risky else cell


def to_csv(table: pd.DataFrame) -> str:
    guarded = table.apply(lambda cells: cells if is_real(cells) else cells.map(_guarded))
    return guarded.rename(columns=_guarded).to_csv(index=False, lineterminator="\n")
