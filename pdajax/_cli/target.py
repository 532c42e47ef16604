"""The column to predict: whether it holds quantities or classes, and which classes."""

import numpy as np
import pandas as pd

from pdajax._base.limits import OUTPUTS
from pdajax._tabular.cells import Source
from pdajax._tabular.kinds import FEW_WORDS
from pdajax._tabular.levels import KEYS, UNKNOWN, describe_merges, group_spellings, level_codes
from pdajax._tabular.numbers import quantities

FEW_VALUES = 15  # whole numbers with at most this many values are classes, such as grades,
ROWS_TO_A_CLASS = 5  # if each is seen this often on average


def is_quantity(values: pd.Series, task: str | None) -> bool:
    """Whether a target of numbers is for a regression."""
    present = values.dropna()
    count = present.nunique()
    if task == "regression" and count == 1:
        raise ValueError(f"The target {values.name!r} is constant, {present.iloc[0]:g}, so there is nothing to learn.")
    if task is not None:
        return task == "regression"
    is_few = count <= min(FEW_VALUES, len(present) / ROWS_TO_A_CLASS) and bool((present % 1 == 0).all())
    return count > 2 and not is_few


def _value(label: str) -> float | str:
    """The number that a label spells, or else the label."""
    try:
        return float(label.replace(",", "."))
    except ValueError:
        return label


def find_classes(
    labels: pd.Series, source: Source, task: str | None, *, are_numbers: bool
) -> tuple[list[str], list[str]]:
    """The classes in order, each as it is most often spelt, and notes on the other spellings."""
    groups = group_spellings(labels)
    classes = sorted(label for label in groups if label is not None)
    if are_numbers:
        values = quantities(pd.Series(classes, dtype=object), source.decimal).values
        classes = [classes[k] for k in np.argsort(values, kind="stable") if not np.isnan(values[k])]
    if len(classes) < 2:
        found = f"constant, {classes[0][:40]!r}" if classes else "missing from every row"
        raise ValueError(f"The target {labels.name!r} is {found}, so there is nothing to learn.")
    OUTPUTS.check(f"The target {labels.name!r}", len(classes))
    if task is None and len(classes) > max(FEW_WORDS, labels.count() / 2):
        raise ValueError(
            f"The target {labels.name!r} is not numbers, and its {len(classes)} values, such as {classes[0][:40]!r}, "
            "repeat too seldom to be classes. If they are classes, pass --task classification."
        )
    return classes, describe_merges(labels.name, groups, source.advice.to_declare_text)


def class_indices(labels: pd.Series, classes: list[str]) -> np.ndarray:
    """NaN for a row with no class. Labels match by value as a last resort, as run folders of format 1 had them."""
    codes = level_codes(labels, classes, (*KEYS, _value))
    return np.where(codes == UNKNOWN, np.nan, codes)
