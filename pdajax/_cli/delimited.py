"""Reading a CSV. pandas parses it, once its rows are known to be whole: it would pad or join broken ones silently."""

import itertools
from collections.abc import Collection, Iterator
from typing import TextIO

import pandas as pd

from pdajax._cli.layout import Layout, Text, is_empty, split_rows
from pdajax._tabular.kinds import NO_VALUE

LAYOUT_HINT = (
    "For lines above the header pass --skip-rows, for a file with no header --no-header, and for another separator "
    "--sep."
)
NO_MARK = "\x1f"  # as the decimal mark, while that isn't known: numbers that have one then stay text


def _unusual_rows(file: TextIO, layout: Layout) -> Iterator[tuple[int, list[str]]]:
    """The number and the cells of each row, but for plain full ones: splitting those would double the time to read."""
    sep, usual_count, blanks = layout.sep, len(layout.names) - 1, layout.sep + " \t\n\xa0"
    for number, line in enumerate(file, layout.first_row):
        if line.count(sep) != usual_count or '"' in line or not line.lstrip(blanks):
            yield number, next(split_rows(itertools.chain([line], file), sep))  # which takes all the lines of the row


def _has_swallowed_rows(cells: list[str], layout: Layout) -> bool:
    """Whether a row spans lines that would each be a whole row, had a quote not joined them."""
    lines = [line for line in layout.sep.join(cells).split("\n") if line.strip()]
    return len(lines) > 1 and all(line.count(layout.sep) == len(layout.names) - 1 for line in lines)


def _fault(cells: list[str], layout: Layout, least_cells: int) -> str | None:
    advice = 'Remove it, or write it as "" inside a quoted cell.'
    if _has_swallowed_rows(cells, layout):
        return f'a stray quote (") joins the next lines to this row. {advice}'
    if len(cells) > len(layout.names) or (len(cells) < least_cells and not is_empty(cells)):
        count = f"it has {len(cells)} cell(s) with {layout.sep!r} between them, not {len(layout.names)}"
        if "\n" in "".join(cells):
            return f'{count}, and runs over several lines. Look for a stray quote ("). {advice}'
        names = f" If each row begins with its name, begin the header with a {layout.sep!r}." * (
            len(cells) == len(layout.names) + 1
        )
        return f"{count}. Give it one for each column, and quote any that holds a {layout.sep!r}.{names} {LAYOUT_HINT}"
    return None


def _check_rows(text: Text, layout: Layout, least_cells: int) -> tuple[list[int], list[int]]:
    """Raise for a broken row. Returns the numbers of the blank lines, and of the other rows whose cells are empty."""
    blank: list[int] = []
    empty: list[int] = []
    with text.opened(layout.lines_above) as file:
        for number, cells in _unusual_rows(file, layout):
            if fault := _fault(cells, layout, least_cells):
                raise ValueError(f"{text.path}, row {number}: {fault}")
            if is_empty(cells):
                (empty if len(cells) >= len(layout.names) or len(cells) > 1 else blank).append(number)
    return blank, empty


def _gaps(blank: list[int], layout: Layout, last_row: int) -> list[int]:
    """The blank lines that are no rows. Under a single name, one is an empty cell unless only blank lines follow."""
    return blank if len(layout.names) > 1 else [row for after, row in enumerate(blank[::-1]) if row + after == last_row]


def read_cells(
    text: Text, layout: Layout, *, used: Collection[int], as_written: Collection[int], every_row: bool
) -> tuple[pd.DataFrame, int]:
    """The columns by position, with rows numbered as in a spreadsheet, and how many empty rows were left out.

    A row may stop short only after the last `used` column. The columns `as_written` stay text, even where it is 007.
    With `every_row`, a row of empty cells is kept.
    """
    blank, empty = _check_rows(text, layout, max(used, default=0) + 1)
    positions = range(len(layout.names))
    with text.opened(layout.lines_above) as file:
        try:
            cells = pd.read_csv(
                file,
                sep=layout.sep,
                decimal=layout.decimal or NO_MARK,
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
            raise ValueError(
                f'{text.path} is not a table ({str(error).strip()}). Look for a stray quote (").'
            ) from None
    cells.index += layout.first_row
    skipped = _gaps(blank, layout, layout.first_row + len(cells) - 1) if every_row else blank + empty
    return cells.drop(index=skipped) if skipped else cells, len(skipped)
