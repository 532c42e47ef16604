"""The smooth priors under which a posterior can be believed.

The most likely prior has a few atoms, so its intervals are too short and its signs too sure. A smooth one mixes wider
`components`, with masses that are drawn towards a reference law by `tempering`.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from pdajax._base.trees import PyTree, flatten, take
from pdajax._priors import fitting, tempering
from pdajax._priors.components import components_for, from_mode
from pdajax._priors.families import Normal
from pdajax._priors.histogram import Histograms
from pdajax._priors.likelihood import Likelihood
from pdajax._priors.normals import Normals
from pdajax._priors.prior import Discrete, Prior
from pdajax._priors.sample import Sample
from pdajax._priors.tempering import Table

NULL_ROWS = 1 / 3  # the rows to this power, for each dimension, are imagined to be null: so its share errs high
REST = 0.2  # of a reference's mass off the null, that is not on its symmetric law
PILOT = 1.0  # the temperature at which that law is fitted
ALIKE = 0.99  # Hellinger's affinity of two laws of rows, as when effects of 0.7 errors are added to one
NEGLIGIBLE = 3e-3  # rows, that a component is expected to hold
UNKNOWN = 1e-6  # of a row's width: the error in an atom's place
TRIED = 1024  # rows, for their usual width; and draws, for the values of a finite domain


class Priors(NamedTuple):
    """
    Attributes:
        main: It gives every figure.
        wide: An interval spans this one's too.
        numbers: For a vector with a null, the main prior of each of its numbers alone. One may be null where the others
            aren't, which the vector's own prior can't tell, so a sign is no surer than these make it.
    """

    main: Prior
    wide: Prior | None = None
    null_share: float | None = None
    numbers: tuple[tuple[Likelihood, Prior], ...] = ()


def most_likely(likelihood: Likelihood, sample: Sample) -> Priors:
    atoms = flatten(likelihood.atoms)
    noises = likelihood.laplace(take(sample.rows, slice(None, None, -(-len(sample.weights) // TRIED))))[1]
    margin = UNKNOWN * np.sqrt(np.median(np.einsum("nii->ni", noises), axis=0))
    if not sample.is_unimodal:
        return Priors(Discrete(atoms, likelihood.masses, margin))
    ranges = from_mode(sample.null, np.where(np.abs(atoms - sample.null) > margin, atoms, sample.null))
    none = Normals(atoms[:0], np.zeros((0, 1, 1)), np.zeros(0))
    return Priors(Histograms.of(none, ranges, np.array([-np.inf, np.inf]), np.inf).weighted(likelihood.masses))


def each_number(likelihood: Likelihood, rows: PyTree) -> list[PyTree]:
    """The rows of the normal family, for each number of a vector."""
    centres, noises = likelihood.laplace(rows)
    return [Normal().rows(*pair) for pair in zip(centres.T, np.sqrt(np.einsum("nii->in", noises)), strict=True)]


def _of_one_number(rows: PyTree, weights: np.ndarray, null: np.ndarray) -> tuple[Likelihood, Prior]:
    atoms, masses, _ = fitting.of_family(family := Normal(), rows, weights).run.support
    likelihood = Likelihood(family.log_likelihood, None, atoms, masses, family)
    return likelihood, smooth_priors(likelihood, Sample(family, rows, weights, null)).main


def _on_values(likelihood: Likelihood, rows: PyTree, weights: np.ndarray, null: np.ndarray | None) -> Priors:
    """For a finite domain, whose every value gets some mass."""
    atoms = flatten(likelihood.atoms)
    spread = likelihood.space.scatter(np.random.default_rng(0).normal(size=(TRIED, atoms.shape[1])), 1)
    values, total = np.unique(np.r_[atoms, spread], axis=0), weights.sum()
    table = Table(softmax(likelihood.logs(values, rows), axis=1), weights)
    masses = (total * tempering.at_temperature(table, np.ones(len(values)), PILOT) + 1 / len(values)) / (total + 1)
    return Priors(
        Discrete(values, masses), None, None if null is None else float(masses @ (values == null).all(axis=1))
    )


def _rounded_to(null: np.ndarray, masses: np.ndarray, table: Table) -> np.ndarray:
    """With the mass of each component whose rows are nearly like the null's moved to that."""
    roots = np.sqrt(table.likelihoods * (table.weights / (table.likelihoods @ masses))[:, None])
    sizes = np.linalg.norm(roots, axis=0)
    is_alike = roots @ null @ roots > ALIKE * sizes * (sizes @ null)
    return ~is_alike * masses + (is_alike @ masses) * null


def smooth_priors(likelihood: Likelihood, sample: Sample) -> Priors:
    (rows, weights), null = sample.summary(), sample.null
    if not likelihood.space.dimension:
        return _on_values(likelihood, rows, weights, null)
    parts, total = components_for(likelihood, rows, weights, null, is_unimodal=sample.is_unimodal), weights.sum()
    table = Table(softmax(parts.laws.table(likelihood, rows), axis=1), weights)

    def towards(symmetric: np.ndarray, rest: np.ndarray, table: Table) -> np.ndarray:
        """The reference is the best mixture of symmetric laws. A local law's price counts its place too."""
        pilot = tempering.at_temperature(table, symmetric, PILOT)
        moved = REST * pilot * (parts.groups != "null")
        reference = pilot - moved + moved.sum() * rest
        return tempering.most_predictive(table, reference, price=1 + likelihood.space.dimension)

    def with_tails(masses: np.ndarray) -> Prior:
        """One more row's worth of mass lies far and wide, so that a new row that is unlike the others is believed."""
        counts = np.where(total * masses > NEGLIGIBLE, total * masses, 0)
        return parts.laws.weighted((counts + parts.on("tails")) / (total + 1))

    plain = towards(parts.on("about centre", "walls"), parts.on("about centre", "local"), table)
    wide = with_tails(tempering.smoothest(table, parts.on("about centre", "local", "walls"), plain))
    if null is None:
        return Priors(with_tails(plain), wide)
    imagined = Table(np.r_[table.likelihoods, [parts.on("null")]], np.r_[weights, len(null) * total**NULL_ROWS])
    sparse = towards(parts.on("null", "about null"), _rounded_to(parts.on("null"), plain, table), imagined)
    columns = zip(each_number(likelihood, rows), null[:, None], strict=True) if len(null) > 1 else ()
    numbers = tuple(_of_one_number(column, weights, value) for column, value in columns)
    return Priors(with_tails(sparse), wide, float(sparse @ parts.on("null")), numbers)
