"""The part of a search that chooses finite leaves, which have no gradient."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pdajax._base.arrays import Array, fori_loop, namespace
from pdajax._base.random import normal_like, subkey
from pdajax._exchange.program import Values
from pdajax._geometry.space import Space

MOST_LISTED = 1024  # combinations for each start. So 128 starts list every row of a table of 100,000
DRAWN = 32  # combinations for each start, if there are too many to list
MOST_CHANGES = 64  # that one start tries at a time. They cost about what its descent does


def _lowest_of(xp: Any, potential: Values, candidates: Callable[[Any], Array], turns: int) -> Array:
    """For each row, the lowest of the `candidates` that it gets in so many turns."""

    def consider(turn: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        points = candidates(turn)
        values = potential(points)
        is_lower = values < best[1]
        return xp.where(is_lower[:, None], points, best[0]), xp.where(is_lower, values, best[1])

    first = candidates(np.int32(0))
    return fori_loop(xp, turns, consider, (first, xp.full_like(first[:, 0], np.inf)))[0]


def listed(space: Space, potential: Values, starts: Array, key: Array) -> Array:
    """The combinations are dealt out among the starts, and each takes the lowest of its own."""
    xp, choices, count = namespace(starts), space.choices, len(starts)
    each = -(-choices.combinations // count)

    def dealt(turn: Array) -> Array:
        return choices.combined(starts, xp.arange(count) * choices.combinations // count + turn)

    def drawn(turn: Array) -> Array:
        return xp.where(space.discrete[None], space.scatter(normal_like(subkey(key, turn), starts), 1), starts)

    return _lowest_of(xp, potential, *((dealt, each) if each <= MOST_LISTED else (drawn, DRAWN)))


def rechosen(space: Space, potential: Values, points: Array, key: Array) -> Array:
    """Each point takes its best change of one leaf, as many times as there are leaves."""
    xp, choices = namespace(points), space.choices

    def once(index: Array, points: Array) -> Array:
        def every(turn: Array) -> Array:
            return choices.changed(points, xp.full(len(points), turn))

        def some(turn: Array) -> Array:
            normal = normal_like(subkey(subkey(key, index), turn), points[:, :1])[:, 0]
            return xp.where(turn == 0, points, choices.hopped(points, normal))

        return _lowest_of(
            xp, potential, *((every, choices.changes) if choices.changes <= MOST_CHANGES else (some, MOST_CHANGES))
        )

    return fori_loop(xp, len(choices), once, points)
