"""What a CSV's first lines show: its separator, its header and its decimal mark."""

import contextlib
import csv
import io
import itertools
import re
import statistics
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TextIO

import pandas as pd

from pdajax._base.limits import COLUMNS, check_shape
from pdajax._cli.config import Data
from pdajax._tabular.levels import loose
from pdajax._tabular.numbers import settled_mark

SEPARATORS = "\t;,|"  # where several fit, the first: names and numbers hold commas more often than semicolons or tabs
SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[\t;,|]*\n')  # which tells Excel the separator
FIRST_ROWS, FIRST_CHARACTERS = 100, 10**6  # enough to see how many cells a row usually has, and how numbers are written
LONGEST_CELL = 2**30  # in effect no limit, where the csv module would stop at 131,072 characters
SPLIT_NUMBER = re.compile(r"[-+]?\d+,(?:\d+|\d{3}\.\d+)")  # two cells that may be one number, with a comma unquoted
BARE_NUMBER = r"\s*[-+]?[\d.,]+\s*"


class Text(NamedTuple):
    path: Path
    content: bytes
    encoding: str

    @contextlib.contextmanager
    def opened(self, lines_above: int) -> Iterator[TextIO]:
        try:
            file = io.TextIOWrapper(io.BytesIO(self.content), self.encoding)
            for _ in itertools.islice(file, lines_above):
                pass
            yield file
        except (UnicodeError, LookupError):
            raise ValueError(
                f"{self.path} can't be read as {self.encoding} text. Name its encoding, as in --encoding cp1252 or "
                "--encoding utf-16, or save it as a UTF-8 CSV."
            ) from None


@dataclass(frozen=True, kw_only=True)
class Layout:
    sep: str
    decimal: str | None  # if the first rows settle it
    names: list[str]  # one for each cell of a row, and empty for a column that has none
    title_lines: int  # that were passed over in looking for the header
    lines_above: int  # before the first row of data
    first_row: int  # its number in a spreadsheet


def split_rows(lines: Iterable[str], sep: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=sep, skipinitialspace=True)


def is_empty(cells: list[str]) -> bool:
    return not "".join(cells).strip()


def _first_rows(lines: list[str], sep: str) -> list[list[str]]:
    return list(itertools.islice(split_rows(lines, sep), FIRST_ROWS))


def _separator(given: str | None, lines: list[str]) -> str:
    """The one that splits the header, and the most rows into as many cells or one more."""

    def fit(sep: str) -> int:
        header, *rows = _first_rows(lines, sep)
        return sum(0 <= len(row) - len(header) <= 1 for row in rows) if len(header) > 1 else -1

    sep = max(SEPARATORS, key=fit) if given is None else "\t" if given in ("tab", "\\t") else given
    if len(sep) != 1 or sep in '"\r\n':
        raise ValueError(f"--sep must be one character, or 'tab'; got {given!r}.")
    return sep


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _may_head(rows: list[list[str]], place: int) -> bool:
    """A single name might also be a word of a title, which is narrower than the rows, or a cell of one of many rows."""
    header, filled = rows[place], _filled(rows[place])
    below = [count for count in map(_filled, rows[place + 1 :]) if count]
    is_narrow = 2 * filled <= statistics.median(below or [0])
    return not is_narrow and not any(len(row) == len(header) and _filled(row) >= filled for row in rows[:place])


def _title_lines(lines: list[str], given_sep: str | None, wanted: Collection[str]) -> int:
    """How many lines stand above the first row with the most of the `wanted` names. An error will name any others."""
    names, found = set(map(loose, wanted)), []
    for sep in SEPARATORS if given_sep is None else _separator(given_sep, lines):
        rows, start = _first_rows(lines, sep), 0
        for place, cells in enumerate(rows):
            count = len(names.intersection(map(loose, cells)))
            if count > 1 or (count and _may_head(rows, place)):
                found.append((-count, _filled(cells) == 1, start))  # a wrong separator leaves a line in one piece
                if count == len(names):
                    break
            start += 1 + "".join(cells).count("\n")
    return min(found)[-1] if found else 0


def _are_row_names(rows: list[list[str]], sep: str, is_quoted: bool) -> bool:
    """R quotes its row names. Bare ones are words or a count, and nothing else may explain the extra cell."""
    firsts = [row[0] for row in rows]
    is_count = any(firsts == [str(first + i) for i in range(len(rows))] for first in (0, 1))
    are_words = not any(re.fullmatch(BARE_NUMBER, cell) for cell in firsts)
    pairs = zip(*([sep.join(pair) for pair in itertools.pairwise(row)] for row in rows), strict=False)
    has_split_number = any(all(map(SPLIT_NUMBER.fullmatch, column)) for column in pairs)
    return is_quoted or ((is_count or are_words) and not has_split_number)


def _names(header: list[str], rows: list[list[str]], may_be_row_names: bool) -> list[str]:
    """The header, widened for rows that all end in a separator, or all begin with a row name, as R writes them."""
    extra = statistics.mode(map(len, rows)) - len(header) if rows else 0
    if all(is_empty(row[len(header) :]) for row in rows):
        return header + [""] * extra
    has_row_names = may_be_row_names and extra == 1 and len(header) > 1 and len({row[0] for row in rows}) == len(rows)
    return ["", *header] if has_row_names else header


def _first_lines(text: Text, data: Data) -> tuple[list[str], int, str | None]:
    """Those from the first with any text on, how many stand above it, and the separator if Excel's line gives one."""
    with text.opened(data.skip_rows) as file:
        written = ((count, line) for count, line in enumerate(file, data.skip_rows) if line.strip())
        lines_above, first = next(written, (0, ""))
        if told := SEPARATOR_LINE.fullmatch(first):
            lines_above, first = next(written, (0, ""))
        if not first:
            raise ValueError(f"{text.path} is empty{', below the lines of --skip-rows' if data.skip_rows else ''}.")
        lines = [first, *file.readlines(FIRST_CHARACTERS)]
    unquoted = [line for line in (first, lines[-1]) if '"' not in line]  # only these two can be of any length
    COLUMNS.check(str(text.path), max((line.count(sep) for line in unquoted for sep in SEPARATORS), default=0))
    return lines, lines_above, told[1] if told else None


def _first_decimal(names: list[str], rows: list[list[str]], data: Data) -> str | None:
    """From the cells that are plainly numbers. It lets pandas parse the rest at full speed."""
    unread = {loose(name) for name in [*(data.text or ()), *(data.drop or ())]}
    read = [loose(name) not in unread for name in names]
    cells = pd.Series([cell for row in rows for cell in itertools.compress(row, read)], dtype=object)
    return settled_mark([cells[cells.str.fullmatch(BARE_NUMBER)]])


def find_layout(text: Text, data: Data, wanted: Collection[str], *, is_checked_later: bool) -> Layout:
    """With no header, the columns are named 1, 2, 3, … A reading that `is_checked_later` need give no proof."""
    csv.field_size_limit(LONGEST_CELL)
    lines, lines_above, told = _first_lines(text, data)
    title_lines = _title_lines(lines, data.sep or told, wanted) if data.header else 0
    lines, lines_above = lines[title_lines:], lines_above + title_lines
    sep = _separator(data.sep or told, lines)
    header, *rows = _first_rows(lines, sep)
    first_row = lines_above + 1 + data.header - (told is not None)
    if data.header:
        header_lines, rows = 1 + "".join(header).count("\n"), [row for row in rows if not is_empty(row)]
        is_quoted = all(line.startswith('"') for line in lines[header_lines : header_lines + 1])
        names = _names(
            [name.strip() for name in header], rows, is_checked_later or _are_row_names(rows, sep, is_quoted)
        )
        lines_above += header_lines
    else:
        names, rows = [str(j + 1) for j in range(len(header))], [header, *rows]
    check_shape(str(text.path), max(map(text.content.count, (b"\n", b"\r"))) - lines_above, len(names))
    decimal = _first_decimal(names, rows, data)
    return Layout(
        sep=sep, decimal=decimal, names=names, title_lines=title_lines, lines_above=lines_above, first_row=first_row
    )
