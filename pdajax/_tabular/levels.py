"""The levels of a text column, and telling which one a spelling means."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import pandas as pd

from pdajax._tabular.kinds import NO_VALUE, is_declared_text

Level = str | None  # `None` is the level of the missing cells
Key = Callable[[str], Hashable]  # spellings with one key mean the same

UNKNOWN = -1  # the code of a cell that is none of the levels


def tidy(spelling: str) -> str:
    """Without what can't be seen: spaces at the ends, and which of two ways an accent was saved in."""
    return unicodedata.normalize("NFC", spelling.strip())


def loose(spelling: str) -> str:
    """Also without letter case, the width of letters and spaces, and a last "." or ".0". 1.10 is still not 1.1."""
    words = unicodedata.normalize("NFKC", spelling).casefold().split()
    return re.sub(r"\.0*$", "", " ".join(words))


KEYS: tuple[Key, ...] = (str, tidy, loose)  # from the strictest


def matcher(known: Sequence[Level], keys: Sequence[Key] = KEYS) -> Callable[[str], int]:
    """A function from a spelling to its position in `known`, by the first key under which only one can be meant."""
    positions = defaultdict(list)
    for position, name in enumerate(known):
        if name is not None:
            for key in keys:
                positions[key, key(name)].append(position)

    def match(spelling: str) -> int:
        candidates = (positions.get((key, key(spelling)), []) for key in keys)
        return next((found[0] for found in candidates if len(found) == 1), UNKNOWN)

    return match


def _spellings(cells: pd.Series) -> tuple[np.ndarray, list[str]]:
    """The distinct spellings, and which of them each cell has. A null is spelt as an empty cell."""
    codes, spellings = pd.factorize(cells.astype(str).where(cells.notna(), ""))
    return codes, list(spellings)


def group_spellings(cells: pd.Series) -> dict[Level, Counter[str]]:
    """For each level, which takes the name of its commonest spelling, how often each spelling occurs."""
    key, no_value = (tidy, ("",)) if is_declared_text(cells) else (loose, NO_VALUE)
    codes, spellings = _spellings(cells)
    groups: dict[Level, Counter[str]] = defaultdict(Counter)
    for spelling, count in zip(map(tidy, spellings), np.bincount(codes), strict=True):
        groups[None if spelling in no_value else key(spelling)][spelling] += int(count)
    return {None if shared is None else counts.most_common(1)[0][0]: counts for shared, counts in groups.items()}


def describe_merges(name: Hashable, groups: dict[Level, Counter[str]], to_declare_text: str) -> list[str]:
    merges = [
        f"{spelling!r} as {level!r} in {count} row(s)"
        for level, counts in groups.items()
        for spelling, count in counts.items()
        if level not in (None, spelling)
    ]
    return [f"Column {name!r}: read {abridged(merges)}. To keep them apart, {to_declare_text}."] if merges else []


def abridged(items: Sequence[str], most: int = 12) -> str:
    """A list short enough for a message."""
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


def level_codes(cells: pd.Series, levels: Sequence[Level], keys: Sequence[Key] = KEYS) -> np.ndarray:
    """Each cell's position in `levels`, or `UNKNOWN`. A word such as NA is missing unless it is a level itself."""
    match = matcher(levels, keys)
    missing = levels.index(None) if None in levels else UNKNOWN

    def code(spelling: str) -> int:
        return missing if tidy(spelling) in NO_VALUE and tidy(spelling) not in levels else match(spelling)

    codes, spellings = _spellings(cells)
    return np.array([code(spelling) for spelling in spellings], int)[codes]
