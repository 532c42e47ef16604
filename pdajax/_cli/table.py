"""Reading a user's table, and writing one."""

import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pdajax._cli.config import Data
from pdajax._tabular.encoding import refuse_rows

MOST_BYTES = 200 * 10**6
DRESSED_NUMBER = r"\W{0,3}\d[\d.,'’\s]*(?:[eE][-+]?\d+)?\W{0,3}"  # such as 1,5 or $1,200 or 12%
MISSING_WORDS = "NA", "N/A", "#N/A", "NAN", "NULL", "NONE", "?", "-"
LAYOUT_HINT = "For another separator pass --sep, and for lines above the header --skip-rows."


def _check_size(path: Path, size: int) -> None:
    if size > MOST_BYTES:
        raise ValueError(f"{path} is too large: {size / 1e6:,.0f} MB, where the limit is {MOST_BYTES / 1e6:.0f} MB.")


def _read_csv(path: Path, data: Data) -> pd.DataFrame:
    """Every cell as text, with rows numbered as a spreadsheet numbers them."""
    sep = "\t" if data.sep in ("tab", "\\t") else data.sep
    if len(sep) != 1:
        raise ValueError(f"--sep must be one character, or 'tab'; got {sep!r}.")
    try:
        cells = pd.read_csv(
            path, sep=sep, encoding=data.encoding, skiprows=data.skip_rows, header=None, dtype=str,
            na_filter=False, skip_blank_lines=False, skipinitialspace=True, compression=None,
        )  # fmt: skip
    except (UnicodeError, LookupError):
        raise ValueError(
            f"{path} can't be read as {data.encoding} text. Name its encoding, as in --encoding cp1252 or "
            "--encoding utf-16, or save it as a UTF-8 CSV."
        ) from None
    except pd.errors.EmptyDataError:
        raise ValueError(f"{path} is empty, or has an empty line above its header: pass --skip-rows.") from None
    except pd.errors.ParserError as error:
        raise ValueError(
            f"{path} is not a table with {sep!r} between its columns ({str(error).strip()}). {LAYOUT_HINT}"
        ) from None
    cells = cells.fillna("").apply(lambda column: column.str.strip())
    cells.index += data.skip_rows + 1
    return cells.iloc[1:].set_axis(list(cells.iloc[0]), axis=1)


def _read_npz(path: Path) -> pd.DataFrame:
    """A vector is a column, and a matrix `x` is the columns `x[0]`, `x[1]`, …"""
    try:
        with zipfile.ZipFile(path) as packed:
            size = sum([entry.file_size for entry in packed.infolist()])
        _check_size(path, size)
        with np.load(path, allow_pickle=False) as archive:
            arrays = {name: np.asarray(archive[name]) for name in archive.files}
    except (zipfile.BadZipFile, ValueError, EOFError) as error:
        raise ValueError(f"{path} can't be read as an .npz of numbers and strings: {error}") from None
    columns: dict[str, np.ndarray] = {}
    for name, array in arrays.items():
        if array.ndim == 0 or len(array) != len(next(iter(arrays.values()))):
            shapes = {name: array.shape for name, array in arrays.items()}
            raise ValueError(f"The arrays in {path} must have one length, but have shapes {shapes}.")
        matrix = (array if array.dtype.kind in "fiu" else array.astype(str)).reshape(
            len(array), int(np.prod(array.shape[1:]))
        )
        columns |= {name if matrix.shape[1] == 1 else f"{name}[{j}]": column for j, column in enumerate(matrix.T)}
    table = pd.DataFrame(columns)
    return table.set_axis(table.index + 1)


def read_table(data: Data) -> tuple[pd.DataFrame, list[str]]:
    """The named columns of `data.file`, and notes on whatever was left out."""
    path, notes = Path(str(data.file)), []
    _check_size(path, path.stat().st_size)
    table = _read_npz(path) if path.suffix.lower() == ".npz" else _read_csv(path, data)
    filled = (table != "").to_numpy(dtype=bool)
    if empty := np.sum(~filled.any(axis=1)):
        notes.append(f"Skipped {empty} empty row(s) of {path.name}.")
    named = np.array([name != "" for name in table.columns], bool)
    notes += [
        f"Ignored column {j + 1} of {path.name}, which has no name."
        for j in np.flatnonzero(~named & filled.any(axis=0))
    ]
    table = table.loc[filled.any(axis=1), named]
    if table.columns.has_duplicates:
        raise ValueError(
            f"{path} has two columns named {table.columns[table.columns.duplicated()][0]!r}: rename one. {LAYOUT_HINT}"
        )
    if len(table) == 0:
        raise ValueError(f"{path} has no rows under its header.")
    return table, notes


def require_columns(table: pd.DataFrame, names: list[str]) -> None:
    for name in names:
        if name not in table.columns:
            found = ", ".join(repr(column[:60]) for column in table.columns[:12]) + (
                ", …" if table.shape[1] > 12 else ""
            )
            raise ValueError(f"There is no column {name!r}: the header has {found or 'no names'}. {LAYOUT_HINT}")


def parse_numbers(column: pd.Series, decimal: str) -> pd.Series:
    """The cells as floats, and NaN for those that aren't numbers."""
    if decimal == "," and not pd.api.types.is_numeric_dtype(column):
        column = column.str.translate({ord(","): ".", ord("."): ","})
    return pd.to_numeric(column, errors="coerce").astype(float)


def holds_numbers(column: pd.Series, decimal: str) -> bool:
    """Whether the column is meant as numbers: at least half of the cells that say anything look like one."""
    plain = parse_numbers(column, decimal).notna()
    others = column[~plain].astype(str)
    others = others[(others != "") & ~others.str.upper().isin(MISSING_WORDS)]
    looks = plain.sum() + others.str.fullmatch(DRESSED_NUMBER).sum()
    return bool(looks > 0 and 2 * looks >= plain.sum() + len(others))


def _refuse_missing(column: pd.Series) -> None:
    advice = "Fill it in, or remove the row or the column (--drop)."
    refuse_rows(column, column.isna() | (column == ""), f"the value is missing. {advice}")


def as_text(column: pd.Series) -> pd.Series:
    _refuse_missing(column)
    return column.astype(str).str.normalize("NFC")  # an accent can be saved in two ways


def as_numbers(column: pd.Series, decimal: str, otherwise: str = "") -> pd.Series:
    if not pd.api.types.is_numeric_dtype(column):
        _refuse_missing(column)
    values = parse_numbers(column, decimal)
    advice = (
        "Fill in a missing value, remove units and thousands separators, or pass --decimal for another decimal mark."
    )
    refuse_rows(column, ~np.isfinite(values), f"{{value}} is not a finite number. {advice} {otherwise}")
    return values


def _guarded(cell: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    risky = isinstance(cell, str) and re.match(r"[=+\-@\t\r]", cell) and not re.fullmatch(r"[-+]?\d+\.?\d*", cell)
    return f"'{cell}" if risky else cell


def to_csv(table: pd.DataFrame) -> str:
    return table.map(_guarded).rename(columns=_guarded).to_csv(index=False, lineterminator="\n")
