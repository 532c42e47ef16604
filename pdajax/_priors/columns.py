"""Users' columns as float64 arrays, with errors that name the row."""

from numbers import Real
from typing import Any

import jax
import numpy as np

from pdajax._base.checks import as_arrays, check_finite, check_rows
from pdajax._base.trees import PyTree, flatten


def labels_of(given: Any) -> Any:
    """The index of a pandas column or frame, or of the first among a dict's columns."""
    return next((leaf.index for leaf in jax.tree.leaves(given, _is_list) if hasattr(leaf, "iloc")), None)


def _is_list(node: Any) -> bool:
    return isinstance(node, list)


class Column:
    """Numbers with a row on axis 0, or one value for every row."""

    def __init__(self, name: str, given: Any, *, may_be_infinite: bool = False) -> None:
        self.name, self._labels = name, given.index if hasattr(given, "iloc") else None
        cells = (
            given.to_numpy(object, na_value=None) if self._labels is not None and given.isna().any(axis=None) else given
        )
        try:
            if np.asarray(cells).dtype.kind in "cmM":
                raise TypeError(f"its dtype is {np.asarray(cells).dtype}")
            self.values: np.ndarray = np.ma.filled(np.ma.asarray(cells, float), np.nan)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must be real numbers{self._first_other(cells)}: {error}") from None
        self.require(~np.isnan(self.values), "is missing")
        self.require(may_be_infinite | np.isfinite(self.values), "is infinite")

    def _first_other(self, cells: Any) -> str:
        for row, cell in enumerate(cells if np.iterable(cells) else ()):
            try:
                np.asarray(cell, float)
            except (TypeError, ValueError):
                return f", and is not {self._place(row)}"
        return ""

    def _place(self, row: int) -> str:
        label = row if self._labels is None else self._labels[row : row + 1].tolist()[0]
        return f"in row {row}" + f" (labelled {label!r})" * (label != row)

    def require(self, holds: Any, fault: str) -> None:
        if not np.all(holds):
            place = f" {self._place(int(np.argwhere(~holds)[0, 0]))}" if np.ndim(holds) else ""
            raise ValueError(f"{self.name} {fault}{place}.")

    def rows(self, most_axes: int = 1) -> np.ndarray:
        """For the column that says how many rows there are."""
        if not self.values.size or self.values.ndim > most_axes:
            raise ValueError(
                f"{self.name} must have at least one row, and one entry in each; got shape {self.values.shape}."
            )
        return np.atleast_1d(self.values)

    def beside(self, count: int) -> np.ndarray:
        if self.values.shape not in ((), (count,)):
            raise ValueError(
                f"{self.name} must be one number, or one for each of {count} rows; got shape {self.values.shape}."
            )
        return np.broadcast_to(self.values, count)


def counts_of(name: str, given: Any) -> Column:
    column = Column(name, given)
    column.require(column.values >= 0, "is negative")
    column.require(column.values % 1 == 0, "is not a whole number")
    return column


def positive(name: str, given: Any, *, may_be_infinite: bool = False) -> Column:
    column = Column(name, given, may_be_infinite=may_be_infinite)
    column.require(column.values > 0, "is 0 or less")
    return column


def row_weights(given: Any, count: int) -> np.ndarray:
    column = Column("weights", 1 if given is None else given)
    column.require(column.values >= 0, "is negative")
    if not column.values.any():
        raise ValueError("weights are all 0, which leaves nothing to fit.")
    return column.beside(count)


def any_rows(data: PyTree) -> PyTree:
    """For a user's likelihood. A frame is a dict of its columns of numbers."""
    if hasattr(data, "columns"):
        first_cells = {name: np.asarray(data[name])[:1].tolist() for name in data.columns}
        data = {name: data[name] for name, cells in first_cells.items() if all(isinstance(c, Real) for c in cells)}
    rows = as_arrays("data", data)
    check_rows(data=rows)
    check_finite(data=rows)
    return jax.tree.map(lambda leaf: np.array(leaf, float if leaf.dtype.kind == "f" else None), rows)


def shaped_as(name: str, given: PyTree, like: PyTree) -> np.ndarray:
    """As a flat row for each of those that `like` stacks. One value may stand for every row, and a number for all."""
    given = as_arrays(name, given)
    try:
        each = jax.tree.broadcast(given, like)
        return flatten(jax.tree.map(lambda one, model: np.broadcast_to(one, model.shape).astype(float), each, like))
    except ValueError:
        raise ValueError(f"{name} must be one number, or fit the shape {jax.tree.map(np.shape, like)}.") from None
