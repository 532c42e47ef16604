"""Bringing the leaves of an older checkpoint up to the present format, one format at a time.

To change what a `State` holds, add a function to `MIGRATIONS`, and a file of the old format to the tests.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

Parts = tuple[str, ...]  # a leaf's path
Leaves = dict[Parts, Any]

STATE_FIELDS = ("step",), ("status",), ("seed",), ("offset",), ("info", "risk")  # which every format's states have


def _states(leaves: Leaves) -> list[Parts]:
    """The path of each solver's state, wherever in the file it is."""
    paths = [parts[:-1] for parts in leaves if parts[-1:] == ("seed",)]
    return [path for path in paths if all(path + name in leaves for name in STATE_FIELDS)]


def _add_records(leaves: Leaves) -> Leaves:
    """Format 2 gives each state a record. In format 1 only gradient descent ignored λ₂, and it alone had no chain."""
    added: Leaves = {}
    for path in _states(leaves):
        one = np.ones_like(leaves[*path, "offset"])  # in the working dtype, and with the axes of a sweep
        record = {
            "entropic": np.full(one.shape, (*path, "chain", "velocity") in leaves),
            "anneal": one,
            "acceptance": one,
            "energies": np.zeros((*one.shape, 4), one.dtype),
        }
        added |= {(*path, "record", name): value for name, value in record.items()}
    return leaves | added


def _add_gaps(leaves: Leaves) -> Leaves:
    """Format 3 gives `ConicDescent`'s state a gap, which is the largest float while it is unknown."""
    masses = {path: leaves.get((*path, "info", "mass")) for path in _states(leaves)}
    gaps = {path: np.full_like(mass, np.finfo(mass.dtype).max) for path, mass in masses.items() if mass is not None}
    return leaves | {(*path, "info", "gap"): gap for path, gap in gaps.items()}


def _drop_ballast(leaves: Leaves) -> Leaves:
    """Format 3 kept the share of the mass that held a singular optimum off its edge. Those particles are now as any."""
    shares = {(*path, "memory", "ballast") for path in _states(leaves)}
    return {parts: leaf for parts, leaf in leaves.items() if parts not in shares}


# From format 1 to 2, and so on.
MIGRATIONS: tuple[Callable[[Leaves], Leaves], ...] = _add_records, _add_gaps, _drop_ballast
FORMAT = len(MIGRATIONS) + 1


def migrated(leaves: Leaves, version: int) -> Leaves:
    for migration in MIGRATIONS[version - 1 :]:
        leaves = migration(leaves)
    return leaves
