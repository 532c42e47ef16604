"""Reading an `.npz` as a table."""

import lzma
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

# What zipfile, its decompressors and NumPy raise for a damaged archive, depending on the byte that was hit.
DAMAGE = zipfile.BadZipFile, zlib.error, lzma.LZMAError, ValueError, EOFError, RuntimeError, OSError


def _arrays(path: Path, check_size: Callable[[int], None]) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as packed:
            check_size(sum(entry.file_size for entry in packed.infolist()))
            if damaged := packed.testzip():  # NumPy would believe a damaged header before it reached the checksum
                raise zipfile.BadZipFile(f"{damaged} is damaged.")
        with np.load(path, allow_pickle=False) as archive:
            return {name: np.asarray(archive[name]) for name in archive.files}
    except DAMAGE as error:
        raise ValueError(f"{path} can't be read as an .npz of numbers and strings: {error}") from None


def read_arrays(path: Path, check_size: Callable[[int], None]) -> pd.DataFrame:
    """A vector is a column, and a matrix `x` is the columns `x[0]`, `x[1]`, … `check_size` sees the unpacked size."""
    arrays = _arrays(path, check_size)
    columns: dict[str, np.ndarray] = {}
    for name, array in arrays.items():
        if array.ndim == 0 or len(array) != len(next(iter(arrays.values()))):
            shapes = {name: array.shape for name, array in arrays.items()}
            raise ValueError(f"The arrays in {path} must have one length, but have shapes {shapes}.")
        cells = array if array.dtype.kind in "fiu" else array.astype(str)
        matrix = cells.reshape(len(array), int(np.prod(array.shape[1:])))
        columns |= {name if matrix.shape[1] == 1 else f"{name}[{j}]": column for j, column in enumerate(matrix.T)}
    table = pd.DataFrame(columns)
    return table.set_axis(table.index + 1)
