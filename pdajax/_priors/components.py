"""The laws that a smooth prior mixes: normal ones of many widths, about the centre, the null and the atoms."""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from pdajax._base.trees import PyTree, flatten, take
from pdajax._priors.histogram import Histograms
from pdajax._priors.likelihood import Likelihood
from pdajax._priors.normals import Normals

FEWEST_ROWS, MOST_ATOMS = 2.5, 128  # for an atom to have laws of its own. The others' rows are left to the wide ones
DOUBLINGS = 8  # from the error in an atom's place to any width that its rows could hide
HIDDEN = 1.0  # of log-likelihood for each dimension, that widening an atom may cost
TAILS = 4.0 ** np.arange(20)  # widths, over the prior's own. With masses that fall as they grow, they are like Cauchy's
NO_RANGES = np.zeros((0, 2))


class Components(NamedTuple):
    """Each belongs to a named group, within which it has a mass."""

    laws: Normals | Histograms
    groups: np.ndarray
    masses: np.ndarray

    def on(self, *groups: str) -> np.ndarray:
        """Masses that give as much to each of these groups, if it has any members."""
        each = [self.masses * (self.groups == name) for name in groups]
        return np.mean([masses / masses.sum() for masses in each if masses.any()], axis=0)


class _Rows(NamedTuple):
    """
    Attributes:
        shape: A usual row's covariance. Every width is a multiple of its deviations.
        widths: Each row's, so measured.
        chances: Of each atom, for each row.
        logs: Each row's log-likelihood under those atoms.
    """

    rows: PyTree
    weights: np.ndarray
    shape: np.ndarray
    widths: np.ndarray
    chances: np.ndarray
    logs: np.ndarray

    def lengths(self, offsets: np.ndarray) -> np.ndarray:
        return np.linalg.norm(offsets @ np.linalg.inv(np.linalg.cholesky(self.shape)).T, axis=-1)


def _median(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.quantile(values, 0.5, axis=0, weights=weights, method="inverted_cdf")


def _measured(likelihood: Likelihood, rows: PyTree, weights: np.ndarray) -> _Rows:
    noises, logs = likelihood.laplace(rows)[1], likelihood.at_atoms(rows) + np.log(likelihood.masses)
    deviations = np.sqrt(np.einsum("nii->ni", noises))
    correlations, usual = noises / deviations[:, None] / deviations[..., None], _median(deviations, weights)
    shape = np.average(correlations, 0, weights) * np.outer(usual, usual)
    widths = np.sqrt(np.einsum("ij,nji->n", np.linalg.inv(shape), noises) / len(shape))
    return _Rows(rows, weights, shape, widths, softmax(logs, axis=1), logsumexp(logs, axis=1))


def _normals(means: np.ndarray, widths: np.ndarray, shape: np.ndarray, masses: np.ndarray | float = 1.0) -> Normals:
    means = np.broadcast_to(means, (len(widths), len(shape)))
    return Normals(means, widths[:, None, None] ** 2 * shape, masses * np.ones(len(widths)))


def _joined(*groups: Normals) -> Normals:
    return Normals(*(np.concatenate(part) for part in zip(*(vars(group).values() for group in groups), strict=True)))


def _walls(likelihood: Likelihood) -> np.ndarray:
    """The two ends of the domain, if it is a stretch of a line or a circle; or else none."""
    space = likelihood.space
    if len(space.free) > 1:
        return np.zeros(0)
    period = np.ravel(space.domains[0]._period())
    return np.r_[0, period] if period else np.ravel(space.walls())


def _integrable(likelihood: Likelihood, laws: Normals, widest: float, ranges: np.ndarray) -> Normals | Histograms:
    """With even laws on the ranges, in the form that this likelihood is best integrated against."""
    if not len(walls := _walls(likelihood)) or (likelihood.is_normal and not len(ranges)):
        return laws
    return Histograms.of(laws, ranges, walls, widest)


def _with_midpoints(rows: _Rows, atoms: np.ndarray, widths: np.ndarray, masses: np.ndarray) -> list[np.ndarray]:
    """Atoms that stand for a continuous law lie some errors apart, and its mass lies between them too."""
    apart = rows.lengths(atoms[:, None] - atoms)
    # Two are neighbours if no third is nearer to their midpoint than they are (Gabriel's graph).
    is_pair = (apart[:, None] ** 2 + apart[None] ** 2).min(axis=2) >= apart**2 * (1 - 1e-9)
    first, second = np.nonzero(np.triu(is_pair, 1))
    first, second = take((first, second), np.argsort(apart[first, second])[: len(atoms)])
    return [np.r_[part, (part[first] + part[second]) / 2] for part in (atoms, widths, masses)]


def _about_atoms(likelihood: Likelihood, rows: _Rows, widest: float) -> Normals:
    """Each atom is made as wide as its rows can hide, and then ever wider. The masses are the atoms', shared out."""
    counts = rows.weights @ rows.chances
    kept = np.argsort(-counts)[: np.clip((counts >= FEWEST_ROWS).sum(), 1, MOST_ATOMS)]
    atoms, masses, chances = flatten(likelihood.atoms)[kept], likelihood.masses[kept], rows.chances[:, kept]
    tried = np.outer((rows.weights / rows.widths**2 @ chances) ** -0.5, 2.0 ** np.arange(DOUBLINGS))
    trials = _normals(atoms.repeat(DOUBLINGS, axis=0), tried.ravel(), rows.shape)
    logs = _integrable(likelihood, trials, np.inf, NO_RANGES).table(likelihood, rows.rows)
    widened = masses[:, None] * np.exp(logs - rows.logs[:, None]).reshape(-1, *tried.shape)
    costs = -np.tensordot(rows.weights, np.log(1 - chances[..., None] + widened), 1)
    narrowest = np.where(costs <= HIDDEN * atoms.shape[1], tried, tried[:, :1]).max(axis=1)
    atoms, narrowest, masses = _with_midpoints(rows, atoms, narrowest, masses)

    levels = np.round(np.log2(narrowest))[:, None] + np.arange(DOUBLINGS)
    is_kept = (2**levels <= widest) | (levels == levels[:, :1])
    owners, widths = np.nonzero(is_kept)[0], 2 ** levels[is_kept]
    # Laws of one width that lie within half of it are one, about the heaviest of their atoms.
    places = np.round(2 * atoms[owners] / np.sqrt(np.diag(rows.shape)) / widths[:, None])
    _, firsts, groups = np.unique(np.c_[places, widths], axis=0, return_index=True, return_inverse=True)
    shares = np.bincount(groups.ravel(), (masses / is_kept.sum(axis=1))[owners])
    return _normals(atoms[owners[firsts]], widths[firsts], rows.shape, shares)


def _ladder(rows: _Rows, widest: float) -> np.ndarray:
    """Widths whose squares double, from the least that all the rows together could tell from none."""
    least = min(rows.widths.min() / rows.weights.sum() ** 0.25, 1)
    widths = np.sqrt(2) ** np.arange(np.floor(2 * np.log2(least)), 2 * np.log2(widest) + 1)
    information = np.array([rows.weights @ (width**2 / (width**2 + rows.widths**2)) ** 2 for width in widths])
    return widths[min(np.count_nonzero(information < 1), len(widths) - 2) :]


def _about(centre: np.ndarray, likelihood: Likelihood, rows: _Rows, ladder: np.ndarray) -> Normals:
    """Of every width. Vectors have them in the shape of the noise, and in that of the atoms."""
    offsets, shapes = flatten(likelihood.atoms) - centre, [rows.shape]
    if len(centre) > 1 and (size := likelihood.masses @ rows.lengths(offsets) ** 2 / len(centre)):
        shapes.append(likelihood.masses * offsets.T @ offsets / size + rows.shape / 100)  # which keeps it regular
    return _joined(*(_normals(centre, ladder, shape) for shape in shapes))


def from_mode(mode: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The ranges between them."""
    return np.sort(np.c_[ends, np.broadcast_to(mode, len(ends))])


def components_for(
    likelihood: Likelihood, given: PyTree, weights: np.ndarray, null: np.ndarray | None, *, is_unimodal: bool
) -> Components:
    """A unimodal prior has even laws from the null, in place of those about its atoms."""
    rows, atoms, walls = _measured(likelihood, given, weights), flatten(likelihood.atoms), _walls(likelihood)
    centre = null if null is not None and is_unimodal else _median(rows.chances @ atoms, weights)
    widest = 2 * max(rows.lengths(atoms - centre).max(), 1, 0 if null is None else rows.lengths(null - centre).item())
    ladder, spread = _ladder(rows, widest), 1 + _median(rows.lengths(atoms - centre), likelihood.masses)
    unit, ranges = np.sqrt(rows.shape[0, 0]), NO_RANGES
    groups = {
        "about centre": _about(centre, likelihood, rows, ladder),
        "tails": _normals(centre, spread * TAILS, rows.shape, 1 / TAILS),
    }
    if len(walls := walls[np.abs(walls - centre[0]) < 2 * unit * widest]):
        groups["walls"] = _normals(walls[:, None], 0 * walls, rows.shape)
    if null is not None:
        groups |= {
            "null": _normals(null, np.zeros(1), rows.shape),
            "about null": _about(null, likelihood, rows, ladder),
        }
    if is_unimodal:
        ends = np.r_[centre + unit * np.r_[ladder, -ladder], atoms[np.abs(atoms - centre) > unit * ladder[0]]]
        ranges = from_mode(centre, ends)
    else:
        groups["local"] = _about_atoms(likelihood, rows, widest)
    laws, sizes = _joined(*groups.values()), [len(group.masses) for group in groups.values()]
    names, masses = np.repeat([*groups, "local"], [*sizes, len(ranges)]), np.r_[laws.masses, np.ones(len(ranges))]
    return Components(_integrable(likelihood, laws, 2 * unit * widest, ranges), names, masses)
