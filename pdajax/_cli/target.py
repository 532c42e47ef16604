"""The column to predict: whether it holds quantities or classes, and which classes."""

import numpy as np
import pandas as pd

from pdajax._tabular.cells import Source, numbers
from pdajax._tabular.columns import MOST_LEVELS
from pdajax._tabular.levels import KEYS, UNKNOWN, describe_merges, group_spellings, level_codes

FEW_VALUES = 15  # whole numbers with at most this many values are classes, such as grades,
ROWS_TO_A_CLASS = 5  # if each is seen this often on average


def is_quantity(values: pd.Series, task: str | None) -> bool:
    """Whether a target of numbers is for a regression. A constant isn't, and `find_classes` refuses it."""
    present = values.dropna()
    count = present.nunique()
    if task is not None:
        return task == "regression" and count > 1
    is_few = count <= min(FEW_VALUES, len(present) / ROWS_TO_A_CLASS) and bool((present % 1 == 0).all())
    return count > 2 and not is_few


def _value(label: str) -> float | str:
    """The number that a label spells, or else the label."""
    try:
        return float(label.replace(",", "."))
    except ValueError:
        return label


def find_classes(labels: pd.Series, source: Source, *, are_numbers: bool) -> tuple[list[str], list[str]]:
    """The classes in order, each as it is most often spelt, and notes on the other spellings."""
    groups = group_spellings(labels)
    classes = sorted(label for label in groups if label is not None)
    if are_numbers:
        values = numbers(pd.Series(classes, dtype=object), source.decimal)
        classes = [classes[k] for k in np.argsort(values, kind="stable") if not np.isnan(values[k])]
    if not 2 <= len(classes) <= MOST_LEVELS:
        raise ValueError(
            f"The target {labels.name!r} has {len(classes)} distinct value(s), "
            f"but classification takes 2 to {MOST_LEVELS}."
        )
    return classes, describe_merges(labels.name, groups, source.to_declare_text)


def class_indices(labels: pd.Series, classes: list[str]) -> np.ndarray:
    """NaN for a row with no class. Labels match by value as a last resort, as run folders of format 1 had them."""
    codes = level_codes(labels, classes, (*KEYS, _value))
    return np.where(codes == UNKNOWN, np.nan, codes)
