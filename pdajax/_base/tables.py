"""A result, printed."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from pdajax._base.trees import PyTree

MOST_ROWS = 24


def columns_of(points: PyTree, name: str) -> dict[str, np.ndarray]:
    """A named column for each number in a point."""
    columns = {}
    for path, leaf in jax.tree.leaves_with_path(points):
        is_keyed = bool(path) and isinstance(path[0], jax.tree_util.DictKey | jax.tree_util.GetAttrKey)
        stem = jax.tree_util.keystr(path, simple=True, separator=".") if is_keyed else name + jax.tree_util.keystr(path)
        for index in np.ndindex(leaf.shape[1:]):
            columns[stem + (str(list(index)) if index else "")] = np.asarray(leaf)[:, *index]
    return columns


def _cells(values: np.ndarray) -> list[str]:
    """What is negligible beside the column's range prints as 0."""
    if values.dtype == object:
        return list(map(str, values[:MOST_ROWS]))
    shown = np.where(np.abs(values) > 1e-9 * np.ptp(values), values, 0)
    return [f"{value:.6g}" for value in shown[:MOST_ROWS]]


def table(title: str, columns: Mapping[str, Any], last: tuple[str, Any]) -> str:
    cells = [[name, *_cells(np.asarray(values))] for name, values in (*columns.items(), last)]
    widths = [max(map(len, column)) for column in cells]
    rows = ["  ".join(map(str.rjust, row, widths)) for row in zip(*cells, strict=True)]
    more = len(last[1]) - MOST_ROWS
    return "\n".join([title, *rows, *[f"and {more} more"] * (more > 0)])
