"""Reading the arrays of an `.npz`, whose headers may be damaged or may ask for any amount of memory."""

import lzma
import math
import tokenize
import zipfile
import zlib

import numpy as np

# What zipfile, its decompressors and NumPy raise for a damaged archive, depending on the byte that was hit.
DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, tokenize.TokenError),
    *(KeyError, ValueError, TypeError, AttributeError, SyntaxError, EOFError, RuntimeError, OSError),
)


def shape_of(archive: zipfile.ZipFile, name: str) -> tuple[int, ...]:
    """An entry's shape, from its header alone."""
    with archive.open(name) as entry:
        is_first = np.lib.format.read_magic(entry) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(entry)
        if not dtype.hasobject and entry.tell() + math.prod(shape) * dtype.itemsize != archive.getinfo(name).file_size:
            raise zipfile.BadZipFile(f"{name} is not as long as its header says")
    return shape


def check_sums(archive: zipfile.ZipFile) -> None:
    """A checksum is checked only at its entry's end, which a damaged header may never lead to."""
    if damaged := archive.testzip():
        raise zipfile.BadZipFile(f"{damaged} fails its checksum")


def read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    shape_of(archive, name)
    with archive.open(name) as entry:
        return np.lib.format.read_array(entry, allow_pickle=False)
