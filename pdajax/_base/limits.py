"""Every limit on a size. Each is checked before the memory is taken. `docs/limits.md` states them, in this order."""

import math
from pathlib import Path
from typing import NamedTuple


class Limit(NamedTuple):
    most: int
    counted: str

    def check(self, what: str, *sides: int, advice: str = "") -> None:
        """Raise if the product of the `sides` is too much."""
        if (size := math.prod(map(int, sides))) > self.most:
            found = f"{size:,}" if size < 10**18 else "over 10^18"
            raise ValueError(
                f"{what} is too large: {found} {self.counted}, where the limit is {self.most:,}. {advice}".strip()
            )


NUMBERS = Limit(250_000_000, "numbers")  # in an array that a count asks for: 1 GB of float32
STEPS = Limit(2_000_000_000, "steps")  # they are counted in 32 bits
GRID_POINTS = Limit(10_000_000, "points")  # of quadrature, which keeps a dozen float64 for each
NEWTON_OUTPUTS = Limit(5_000, "examples × outputs")  # of quadrature, which holds a square matrix of this side

ATOMS = Limit(2_048, "atoms")  # of a design or a prior. A step's cost grows as their square
INFORMATION = Limit(20_000, "draws × parameters²")  # of a design, which keeps so many numbers for thousands of points
RUNS = Limit(1_000_000_000, "runs")
LISTED_RUNS = Limit(2_000, "runs")  # of a design with blocks or no repeats, each of which is exchanged in turn
BLOCKS = Limit(100, "blocks")  # each is a column of the information
SAMPLES = Limit(32, "samples")  # from one subject. Each is a dimension of the search

FILE_BYTES = Limit(200_000_000, "bytes")  # parsing takes several times a file's size in memory
CELLS = Limit(100_000_000, "cells")  # of a table, as it is given and once it is encoded
COLUMNS = Limit(100_000, "columns")  # each is judged by itself, in a millisecond or two
OUTPUTS = Limit(1_000, "classes or targets")
PREDICTIONS = Limit(20_000_000, "rows × outputs")  # a solver keeps some dozens of arrays of that shape
NEURONS = Limit(100_000, "particles")  # of a table's network. Its step holds many rows for each

CONFIG_BYTES = Limit(1_000_000, "bytes")
MEMBERS = Limit(10_000, "members")  # of a config's sweep


def check_shape(table: str, rows: int, columns: int) -> None:
    COLUMNS.check(table, columns)
    CELLS.check(table, rows, max(columns, 1))


def read_bytes(path: Path, limit: Limit) -> bytes:
    """All of a file, read once, as a pipe must be. A pipe has no size to check beforehand."""
    limit.check(str(path), path.stat().st_size)
    with path.open("rb") as file:
        content = file.read(limit.most + 1)
    limit.check(f"What was read of {path}", len(content))
    return content
