"""The mean of `JᵀJ` over a region, for the criterion "I", with an estimate of its error.

It is a product of rules. Between walls each has panels, found along lines through the most informative points: so a
response that changes in a millionth of the region is resolved. A region that `where` has cut gets Sobol's points.
"""

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np
from numpy.polynomial.legendre import leggauss

from pdajax._base.arrays import Array
from pdajax._design.region import even_draws
from pdajax._design.walls import Cut
from pdajax._geometry.box import Box
from pdajax._geometry.space import Space

Slopes = Callable[[np.ndarray], np.ndarray]  # from rows of numbers to J, shaped points × draws × responses × parameters

MOST_POINTS, CHUNK = 2**18, 2**13
NODES = 8, 3  # in a panel: the most and the fewest. The error comes from a rule with one more
FAMILY_NODES = 1024  # the most on an axis of another domain
ERROR = 1e-11  # of a line's integral, that a panel may have
GRADES = 4.0 ** -np.arange(1, 21)  # of the width: the first edges' distances from the walls, 0 and the anchors
EVEN_PANELS, MOST_HALVINGS, MOST_PANELS = 32, 12, 2048


def _gauss(edges: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights, with a row for each pair of `edges`."""
    (nodes, weights), half = leggauss(count), np.diff(edges) / 2
    return edges[:, :1] + half * (1 + nodes), half * weights


def _panels(slopes: Slopes, anchors: np.ndarray, column: int, lower: Array, upper: Array) -> np.ndarray:
    """As few as give the integrals that many small ones do."""

    def integrals(edges: np.ndarray, count: int = NODES[0]) -> np.ndarray:
        (nodes, weights), lines = _gauss(edges, count), np.unique(np.where(own, 0, anchors), axis=0)
        points = np.where(own, nodes.reshape(-1, 1, 1), lines).reshape(-1, len(own))
        squares = (slopes(points) ** 2).sum(axis=2).reshape(*nodes.shape, len(lines), -1).sum(axis=2)
        return np.einsum("pn,pnv->pv", weights, squares)

    own, centres = np.arange(anchors.shape[1]) == column, np.r_[lower, upper, 0, anchors[0, column]]
    graded = centres[:, None] + (upper - lower) * np.r_[GRADES, -GRADES]
    ends = np.unique(np.r_[graded.ravel(), np.linspace(lower, upper, EVEN_PANELS + 1)].clip(lower, upper))
    for halvings in itertools.count():
        fine, other = (integrals(np.c_[ends[:-1], ends[1:]], NODES[0] + more) for more in (0, 1))
        is_rough = (np.abs(fine - other) > ERROR * fine.sum(axis=0)).any(axis=1)
        if not is_rough.any() or halvings == MOST_HALVINGS or len(ends) > MOST_PANELS:
            break
        ends = np.union1d(ends, (ends[:-1] + ends[1:])[is_rough] / 2)
    sums, runs = np.cumsum(np.r_[0 * fine[:1], fine], axis=0), np.array([[0, len(ends) - 1]])
    kept: list[np.ndarray] = []
    while len(runs):
        errors = np.abs(integrals(ends[runs]) - (sums[runs[:, 1]] - sums[runs[:, 0]]))
        is_kept = (errors <= ERROR * sums[-1]).all(axis=1) | (np.diff(runs)[:, 0] == 1)
        kept, (first, last) = [*kept, *ends[runs[is_kept]]], runs[~is_kept].T
        runs = np.r_[np.c_[first, (first + last) // 2], np.c_[(first + last) // 2, last]]
    return np.array(kept)


def _product(space: Space, panels: dict[int, np.ndarray], count: int, others: int) -> tuple[np.ndarray, np.ndarray]:
    """The points and the shares of a rule with `count` nodes in a panel, and about `others` on any other axis."""
    leaves = []
    for domain, size, first in zip(space.domains, space.sizes, np.cumsum([0, *space.sizes]), strict=False):
        is_box = first in panels
        axes = [_gauss(panels[first + k], count) for k in range(size)] if is_box else domain._axes(size, 1, others)
        coordinates = [grid.ravel() for grid in np.meshgrid(*(np.ravel(axis[0]) for axis in axes), indexing="ij")]
        shares = functools.reduce(np.multiply.outer, [np.ravel(axis[1]) for axis in axes]).ravel()
        leaves.append((np.stack(domain._placed(coordinates), axis=1), shares / shares.sum()))
    picks = np.indices([len(shares) for _, shares in leaves]).reshape(len(leaves), -1)
    parts = [(points[pick], shares[pick]) for (points, shares), pick in zip(leaves, picks, strict=True)]
    return np.concatenate([points for points, _ in parts], axis=1), np.prod([shares for _, shares in parts], axis=0)


def _rules(slopes: Slopes, space: Space, anchors: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """A rule and a finer one; or, where those would be too large, two sets of random points."""
    is_box, (lower, upper) = np.repeat([isinstance(one, Box) for one in space.domains], space.sizes), space.walls()
    panels = {k: _panels(slopes, anchors, k, lower[0, k], upper[0, k]) for k in np.flatnonzero(is_box).tolist()}
    cells, rest = math.prod(map(len, panels.values())) * space.choices.combinations, space.dimension - len(panels)
    for count in range(NODES[0], NODES[1] - 1, -1):
        room = MOST_POINTS / (cells * (count + 1) ** len(panels))
        others = min(int(room ** (1 / rest)), FAMILY_NODES) // 2 * 2 if rest else 0
        if room >= 1 and (not rest or others >= 2 * count):
            return [_product(space, panels, count, others - 2), _product(space, panels, count + 1, others)]
    draws = space.scatter(np.random.default_rng(0).normal(size=(MOST_POINTS, len(space.free))), 1)
    return [(part, np.full(len(part), 1 / len(part))) for part in (draws[: MOST_POINTS // 16], draws)]


def _cut_rules(space: Cut, probes: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Two sets of even draws; or the allowed points themselves, if they are few."""
    if not space.dimension and space.choices.combinations <= MOST_POINTS:
        every = _product(space, {}, 0, 0)[0]
        draws = [every[space.allows(every)]] * 2
    else:
        draws = [even_draws(space, probes, count, seed) for seed, count in enumerate((MOST_POINTS // 4, MOST_POINTS))]
    return [(part, np.full(len(part), 1 / len(part))) for part in draws]


def mean_products(slopes: Slopes, space: Space, anchors: Array, probes: Array) -> tuple[np.ndarray, float]:
    """A root of the mean for each draw, and the share by which any variance that it gives may be out."""

    def mean(points: np.ndarray, shares: np.ndarray) -> np.ndarray:
        pieces = (slice(first, first + CHUNK) for first in range(0, len(points), CHUNK))
        roots = (np.sqrt(shares[rows, None, None, None]) * slopes(points[rows]) for rows in pieces)
        stacks = (np.moveaxis(root, 1, 0).reshape(root.shape[1], -1, root.shape[3]) for root in roots)
        return np.sum([stack.swapaxes(1, 2) @ stack for stack in stacks], axis=0)

    rough, fine = itertools.starmap(
        mean, _cut_rules(space, probes) if isinstance(space, Cut) else _rules(slopes, space, anchors)
    )
    sizes, axes = np.linalg.eigh(fine)
    inverse = axes / np.sqrt(np.maximum(sizes, ERROR * sizes[:, -1:]))[:, None]
    error = np.abs(np.linalg.eigvalsh(inverse.swapaxes(1, 2) @ (rough - fine) @ inverse)).max()
    return axes * np.sqrt(np.maximum(sizes, 0))[:, None], float(error)
