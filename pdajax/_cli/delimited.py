"""Reading a CSV. pandas parses it, once its rows are known to be whole: it would pad or join broken ones silently."""

import contextlib
import csv
import itertools
import statistics
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import pandas as pd

from pdajax._cli.config import Data
from pdajax._tabular.cells import NO_VALUE, decimal_mark

SEPARATORS = "\t;,|"  # where a header has several, the first: names hold commas more often than semicolons or tabs
FIRST_ROWS = 100  # enough to see how many cells a row usually has, and how numbers are written
LONGEST_CELL = 2**30  # in effect no limit, where the csv module would stop at 131,072 characters
LAYOUT_HINT = (
    "For lines above the header pass --skip-rows, for a file with no header --no-header, and for another separator "
    "--sep."
)


@dataclass(frozen=True, kw_only=True)
class Layout:
    sep: str
    decimal: str | None
    names: list[str]  # one for each cell of a row, and empty for a column that has none
    lines_above: int  # before the first row of data


@contextlib.contextmanager
def _opened(path: Path, encoding: str, lines_above: int) -> Iterator[TextIO]:
    try:
        with path.open(encoding=encoding) as file:
            for _ in itertools.islice(file, lines_above):
                pass
            yield file
    except (UnicodeError, LookupError):
        raise ValueError(
            f"{path} can't be read as {encoding} text. Name its encoding, as in --encoding cp1252 or "
            "--encoding utf-16, or save it as a UTF-8 CSV."
        ) from None


def _separator(given: str | None, header: str) -> str:
    if given is None:
        sniffer = csv.Sniffer()
        sniffer.preferred = list(SEPARATORS)
        try:
            return sniffer.sniff(header, SEPARATORS).delimiter
        except csv.Error:  # a single column, whose cells the rarest separator leaves whole
            return SEPARATORS[0]
    sep = "\t" if given in ("tab", "\\t") else given
    if len(sep) != 1:
        raise ValueError(f"--sep must be one character, or 'tab'; got {given!r}.")
    return sep


def _rows(lines: Iterable[str], sep: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=sep, skipinitialspace=True)


def _is_empty(cells: list[str]) -> bool:
    return not "".join(cells).strip()


def _names(header: list[str], rows: list[list[str]]) -> list[str]:
    """The header, widened for rows that all end in a separator, or all begin with a row name, as R writes them."""
    extra = statistics.mode(map(len, rows)) - len(header) if rows else 0
    if all(_is_empty(row[len(header) :]) for row in rows):
        return header + [""] * extra
    has_row_names = extra == 1 and len(header) > 1 and len({row[0] for row in rows}) == len(rows)
    return ["", *header] if has_row_names else header


def find_layout(path: Path, data: Data) -> Layout:
    """From the file's first lines. With no header, the columns are named 1, 2, 3, …"""
    csv.field_size_limit(LONGEST_CELL)
    with _opened(path, data.encoding, data.skip_rows) as file:
        written = ((count, line) for count, line in enumerate(file, data.skip_rows) if line.strip())
        lines_above, first_line = next(written, (0, ""))
        if not first_line:
            raise ValueError(f"{path} is empty{', below the lines of --skip-rows' if data.skip_rows else ''}.")
        sep = _separator(data.sep, first_line)
        header, *rows = itertools.islice(_rows(itertools.chain([first_line], file), sep), FIRST_ROWS)
    if data.header:
        names = _names([name.strip() for name in header], [row for row in rows if not _is_empty(row)])
        lines_above += 1 + "".join(header).count("\n")
    else:
        names, rows = [str(j + 1) for j in range(len(header))], [header, *rows]
    decimal = data.decimal or decimal_mark(pd.Series([cell for row in rows for cell in row], dtype=object))
    return Layout(sep=sep, decimal=decimal, names=names, lines_above=lines_above)


def _unusual_rows(file: TextIO, layout: Layout) -> Iterator[tuple[int, list[str]]]:
    """The number and the cells of each row, but for plain full ones: splitting those would double the time to read."""
    sep, usual_count, blanks = layout.sep, len(layout.names) - 1, layout.sep + " \t\n\xa0"
    for number, line in enumerate(file, layout.lines_above + 1):
        if line.count(sep) != usual_count or '"' in line or not line.lstrip(blanks):
            yield number, next(_rows(itertools.chain([line], file), sep))  # which takes all the lines of the row


def _has_swallowed_rows(cells: list[str], layout: Layout) -> bool:
    """Whether a row spans lines that would each be a whole row, had a quote not joined them."""
    lines = [line for line in layout.sep.join(cells).split("\n") if line.strip()]
    return len(lines) > 1 and all(line.count(layout.sep) == len(layout.names) - 1 for line in lines)


def _fault(cells: list[str], layout: Layout, least_cells: int) -> str | None:
    advice = 'Remove it, or write it as "" inside a quoted cell.'
    if _has_swallowed_rows(cells, layout):
        return f'a stray quote (") joins the next lines to this row. {advice}'
    if len(cells) > len(layout.names) or (len(cells) < least_cells and not _is_empty(cells)):
        count = f"it has {len(cells)} cell(s) with {layout.sep!r} between them, not {len(layout.names)}"
        if "\n" in "".join(cells):
            return f'{count}, and runs over several lines. Look for a stray quote ("). {advice}'
        return f"{count}. Give it one for each column, and quote any that holds a {layout.sep!r}. {LAYOUT_HINT}"
    return None


def _check_rows(path: Path, data: Data, layout: Layout, least_cells: int) -> list[int]:
    """Raise for a broken row, and return the numbers of the empty ones."""
    empty = []
    with _opened(path, data.encoding, layout.lines_above) as file:
        for number, cells in _unusual_rows(file, layout):
            if fault := _fault(cells, layout, least_cells):
                raise ValueError(f"{path}, row {number}: {fault}")
            if _is_empty(cells):
                empty.append(number)
    return empty


def read_cells(
    path: Path, data: Data, layout: Layout, *, used: Collection[int], as_written: Collection[int]
) -> tuple[pd.DataFrame, int]:
    """The columns by position, with rows numbered as in a spreadsheet, and how many empty rows were left out.

    A row may stop short only after the last `used` column. The columns `as_written` stay text, even where it is 007.
    """
    empty = _check_rows(path, data, layout, max(used, default=0) + 1)
    positions = range(len(layout.names))
    with _opened(path, data.encoding, layout.lines_above) as file:
        try:
            cells = pd.read_csv(
                file,
                sep=layout.sep,
                decimal=layout.decimal or ".",
                header=None,
                names=positions,
                index_col=False,
                dtype=dict.fromkeys(as_written, object),
                na_values={j: [""] if j in as_written else NO_VALUE for j in positions},
                keep_default_na=False,
                skip_blank_lines=False,
                skipinitialspace=True,
                low_memory=False,  # or each chunk of rows is typed and checked by itself
            )
        except pd.errors.ParserError as error:
            raise ValueError(f'{path} is not a table ({str(error).strip()}). Look for a stray quote (").') from None
    cells.index += layout.lines_above + 1
    return cells.drop(index=empty) if empty else cells, len(empty)
