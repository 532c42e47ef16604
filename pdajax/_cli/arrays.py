"""Reading an `.npz` as a table."""

import contextlib
import io
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from pdajax._base.limits import FILE_BYTES, check_shape
from pdajax._io.archives import DAMAGE, check_sums, read_array, shape_of


@contextlib.contextmanager
def _opened(path: Path, content: bytes) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            yield archive
    except DAMAGE as error:
        raise ValueError(f"{path} can't be read as an .npz of numbers and strings: {error}") from None


def _check_shapes(path: Path, content: bytes) -> None:
    with _opened(path, content) as archive:
        unpacked = sum(entry.file_size for entry in archive.infolist())
    FILE_BYTES.check(f"{path}, unpacked,", unpacked)
    with _opened(path, content) as archive:
        check_sums(archive)
        shapes = {name.removesuffix(".npy"): shape_of(archive, name) for name in archive.namelist()}
    if len(lengths := {shape[:1] for shape in shapes.values()}) != 1 or () in lengths:
        raise ValueError(f"The arrays in {path} must have one length, but have shapes {shapes}.")
    check_shape(str(path), lengths.pop()[0], sum(math.prod(shape[1:]) for shape in shapes.values()))


def read_arrays(path: Path, content: bytes) -> pd.DataFrame:
    """A vector is a column, and a matrix `x` is the columns `x[0]`, `x[1]`, …"""
    _check_shapes(path, content)
    with _opened(path, content) as archive:
        arrays = {name.removesuffix(".npy"): read_array(archive, name) for name in archive.namelist()}
    columns: dict[str, np.ndarray] = {}
    for name, array in arrays.items():
        cells = array if array.dtype.kind in "fiu" else array.astype(str)
        matrix = cells.reshape(len(array), math.prod(array.shape[1:]))
        columns |= {name if matrix.shape[1] == 1 else f"{name}[{j}]": column for j, column in enumerate(matrix.T)}
    table = pd.DataFrame(columns)
    return table.set_axis(table.index + 1)
