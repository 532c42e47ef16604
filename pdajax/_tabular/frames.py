"""What an estimator is given as `X`, as a pandas frame of the same cells."""

from collections.abc import Hashable
from typing import Any

import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd


def in_numpy_floats(array: Any) -> Any:
    """bfloat16 and its kin as float32, which holds them exactly. NumPy doesn't count them as numbers."""
    dtype = getattr(array, "dtype", None)
    is_foreign = isinstance(dtype, np.dtype) and dtype.isbuiltin == 2 and jnp.issubdtype(dtype, jnp.number)
    return np.asarray(array).astype(np.float32) if is_foreign else array


def _cells(column: Any) -> Any:
    if column.dtype in (nw.Categorical, nw.Enum):
        return pd.Categorical(column.to_list())
    is_plain = column.dtype.is_float() or column.dtype.is_integer() or column.dtype in (nw.Datetime, nw.Duration)
    return column.to_numpy() if is_plain else pd.Series(column.to_list(), dtype=object).array


def as_pandas(X: Any) -> Any:
    """Any library's data frame as pandas', with its categories and dates. An array stays one."""
    if isinstance(X, pd.DataFrame):
        arrow = [j for j, dtype in enumerate(X.dtypes) if isinstance(dtype, pd.ArrowDtype)]
        X = X.copy(deep=False)
        for j in arrow:
            X.isetitem(j, pd.Series(_cells(nw.from_native(X.iloc[:, j], series_only=True)), X.index))
        return X
    frame = nw.from_native(X, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError("X is a lazy frame: collect it first.")
    if isinstance(frame, nw.DataFrame):
        return pd.DataFrame({column.name: _cells(column) for column in frame.iter_columns()})
    return in_numpy_floats(X)


def holds_containers(cells: pd.Series) -> bool:
    return cells.dtype == object and not all(issubclass(kind, Hashable) for kind in set(map(type, cells)))
