"""Where a prior's atoms may be, from the rows' peaks."""

from collections.abc import Callable

import numpy as np

from pdajax._base.limits import ATOMS
from pdajax._geometry.box import Box
from pdajax._priors.families import Peaks

REACH = 2.0  # widths, within which a row needs no atom of its own. Two peaks that are nearer make one hump
FAR_APART = "So many rows lie far apart, for their errors, that few can be shrunk."
BATCH = 256  # peaks, whose likelihoods are held at once
MOST_SCANNED = 4096  # in several dimensions


def cover(peaks: Peaks, support: Box | None) -> np.ndarray:
    """The narrowest peak, then the narrowest that it doesn't reach, and so on: about one for each atom.

    They are kept off the walls, where some rows are impossible.
    """
    centres, widths = (values.reshape(len(values), -1) for values in peaks[:2])
    left, chosen = np.argsort(np.log(widths).sum(axis=1), kind="stable"), []
    while len(left):
        chosen.append(left[0])
        ATOMS.check("The prior", len(chosen), advice=FAR_APART)
        left = left[np.mean(((centres[left] - centres[left[0]]) / widths[left]) ** 2, axis=1) > REACH**2]
    points, margin = peaks.centres[chosen], peaks.widths[chosen] / 4
    return points if support is None else points.clip(support.lower + margin, support.upper - margin)


def scanned(peaks: Peaks, domain: Box) -> np.ndarray:
    """On a line, a lattice of half a width or finer, to a width round each peak: beyond that a likelihood is convex."""
    centres, widths, _ = peaks
    if centres.ndim > 1:
        return centres[:: -(-len(centres) // MOST_SCANNED)]
    spacings = 2 ** np.floor(np.log2(widths / 2))
    cells = np.unique(np.round(centres / spacings) + 1j * spacings)
    return np.unique(((cells.real + np.arange(-4, 5)[:, None]) * cells.imag).clip(domain.lower, domain.upper))


def likely(log_likelihoods: Callable[[np.ndarray], np.ndarray], peaks: np.ndarray) -> list[int]:
    """As `cover`, for any likelihood: enough of the peaks that each row has one that is nearly as good as its best."""
    pieces = np.array_split(peaks, -(-len(peaks) // BATCH))
    best = np.fmax.reduce([np.fmax.reduce(log_likelihoods(piece), axis=0) for piece in pieces])
    is_left, chosen = np.isfinite(best), []
    for first, piece in zip(np.cumsum([0, *map(len, pieces)]), pieces, strict=False):
        for index, is_reached in enumerate(log_likelihoods(piece) >= best - REACH**2 * peaks.shape[1] / 2, first):
            if (is_reached & is_left).any():
                chosen.append(index)
                is_left &= ~is_reached
    ATOMS.check("The prior", len(chosen) // 2, advice=FAR_APART)
    return chosen
