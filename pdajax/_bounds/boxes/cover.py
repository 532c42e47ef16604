"""Boxes that cover a space, and halving them."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from pdajax._geometry.space import Space

OUTWARD = 3  # times its distance from the origin, is the piece that is cut from an endless side
ENDLESS = (
    1e24  # lengths, that such a side counts for at the origin. Further out it counts for less, so each has its turn
)


class Boxes(NamedTuple):
    """A row of corners for each. A side may have no length, or no end."""

    lower: np.ndarray
    upper: np.ndarray

    @property
    def is_finite(self) -> np.ndarray:
        return np.isfinite(self.lower).all(axis=1) & np.isfinite(self.upper).all(axis=1)

    def halved(self, lengths: np.ndarray) -> tuple["Boxes", np.ndarray]:
        """Across the longest side, in these units: the first halves and then the second. And which could be cut."""
        lower, upper, rows = *self, np.arange(len(self.lower))
        with np.errstate(all="ignore"):
            end = np.where(np.isfinite(lower), lower, upper)
            piece = np.where(np.isfinite(end), OUTWARD * np.abs(end) + lengths, np.inf)
            beyond = np.where(np.isfinite(lower), end + piece, np.where(np.isfinite(upper), end - piece, 0))
            is_endless = ~np.isfinite(upper - lower)
            cuts = np.where(is_endless, beyond, lower / 2 + upper / 2)
            sides = np.where(
                is_endless, ENDLESS / (1 + np.nan_to_num(np.abs(end) / lengths, posinf=0.0)), (upper - lower) / lengths
            )
            sides = np.where((lower < cuts) & (cuts < upper), sides, 0)
        side, (below, above) = sides.argmax(axis=1), (upper.copy(), lower.copy())
        is_cut = sides[rows, side] > 0
        below[rows, side] = above[rows, side] = cuts[rows, side]
        return Boxes(np.r_[lower[is_cut], above[is_cut]], np.r_[below[is_cut], upper[is_cut]]), is_cut


def _by_leaf(space: Space) -> list[np.ndarray]:
    return [np.asarray(domain._cover(size), float) for domain, size in zip(space.domains, space.sizes, strict=True)]


def cover_size(space: Space) -> int:
    return int(np.prod([corners.shape[1] for corners in _by_leaf(space)], dtype=object))


def cover(space: Space) -> Boxes:
    """`Space.charted` maps them onto the space."""
    leaves = _by_leaf(space)
    picks = np.array([*itertools.product(*(range(corners.shape[1]) for corners in leaves))])
    return Boxes(*np.concatenate([corners[:, pick] for corners, pick in zip(leaves, picks.T, strict=True)], axis=2))


def rows_of(boxes: Boxes, chosen: Any) -> Boxes:
    return Boxes(boxes.lower[chosen], boxes.upper[chosen])


def joined(one: Boxes, other: Boxes) -> Boxes:
    return Boxes(np.r_[one.lower, other.lower], np.r_[one.upper, other.upper])
