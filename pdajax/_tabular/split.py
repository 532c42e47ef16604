"""Holding rows out. A row's copies go with it, or a score would reward learning it by heart."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)  # odd, so that multiplying by it loses no bits


def copies(columns: Iterable[np.ndarray]) -> np.ndarray:
    """A number for each row, from 0 in order of appearance, which rows share if they are equal in every column."""
    digest = np.zeros(1, np.uint64)
    for column in columns:
        values = np.where(np.isnan(column), np.inf, column + 0.0)  # NaN and 0 each have two spellings in bits
        digest = digest * HASH_FACTOR + pd.util.hash_array(values, categorize=False)
    return pd.factorize(digest)[0]


def encoded_copies(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return copies([*x.T, *y.reshape(len(y), -1).T])


def _parted(groups: np.ndarray, smaller_side: float) -> np.ndarray:
    """A group that would fill half of one side can't go to either without making it lopsided, so its rows go singly."""
    sizes = np.bincount(groups)[groups]
    return pd.factorize(np.where((sizes > 2) & (2 * sizes >= smaller_side), -1 - np.arange(len(groups)), groups))[0]


def shuffled(count: int, fraction: float, seed: int, classes: np.ndarray | None) -> list[np.ndarray]:
    """Those kept and those held out of `count` things, stratified where every class has enough for that."""
    if classes is not None:
        counts = np.unique(classes, return_counts=True)[1]
        classes = classes if counts.min() >= 2 and min(fraction, 1 - fraction) * count >= len(counts) else None
    return train_test_split(np.arange(count), test_size=fraction, random_state=seed, stratify=classes)


def hold_out(groups: np.ndarray, fraction: float, seed: int, classes: np.ndarray | None = None) -> list[np.ndarray]:
    """The rows kept and the rows held out. Each of the `groups` stays whole, and each class keeps a row."""
    groups = _parted(groups, min(fraction, 1 - fraction) * len(groups))
    _, firsts, sizes = np.unique(groups, return_index=True, return_counts=True)
    labels = np.zeros(len(firsts)) if classes is None else classes[firsts]
    fraction_of_groups = min(fraction, 1 - 1.5 / len(firsts))  # scikit-learn refuses to keep none
    kept, held = shuffled(len(firsts), fraction_of_groups, seed, None if classes is None else labels)
    order = np.concatenate([held, kept])
    may_go = order[pd.Series(labels[order]).duplicated(keep="last")]
    if not len(may_go):
        raise ValueError("No row can be held out for a score, as no class has two different rows.")
    held = may_go[: 1 + np.abs(np.cumsum(sizes[may_go]) - np.ceil(fraction * len(groups))).argmin()]
    rows = np.argsort(np.argsort(order)[groups], kind="stable")
    is_held = np.isin(groups[rows], held)
    return [rows[~is_held], rows[is_held]]
