"""A picture of the priors, and of how they shrink the rows."""

from typing import Any

import numpy as np

from pdajax._base.tables import columns_of
from pdajax._base.trees import PyTree
from pdajax._priors.sample import Sample
from pdajax._priors.smooth import Priors

MOST_DOTS = 5000  # rows that are drawn
POINTS = 400, 120  # along each axis, at which a density is drawn: on a line, and in the plane
LEVELS = 0.003, 0.03, 0.3  # of its highest value, at which it has contours


def _across(ends: tuple[float, float], count: int) -> np.ndarray:
    return np.linspace(*ends, count)


def _on_line(ax: Any, atoms: np.ndarray, weights: np.ndarray, sample: Sample, smooth: Priors | None) -> None:
    ax.vlines(atoms, 0, weights, color="C1")
    ax.plot(atoms, weights, "o", color="C1", markersize=4, label="most likely" + " (far ends)" * sample.is_unimodal)
    ax.set(ylabel="weight of an atom", ylim=(0, 1.45 * max(weights.max(), (smooth and smooth.null_share) or 0)))
    if smooth is None:
        return
    if sample.null is not None:
        ax.plot(sample.null, smooth.null_share, "D", color="C0", markersize=4, label="smooth: the null")
    values, twin = _across(ax.get_xlim(), POINTS[0]), ax.twinx()
    with np.errstate(all="ignore"):
        density = smooth.main.density(values[:, None])
    [curve] = twin.plot(values, density, color="C0", label="smooth: density")
    twin.set(ylabel="density", ylim=(0, 1.45 * density.max() or 1))
    ax.legend(handles=[*ax.get_lines(), curve], fontsize="small", frameon=False, loc="upper right")


def _in_plane(ax: Any, atoms: list[np.ndarray], weights: np.ndarray, own: Any, smooth: Priors | None) -> None:
    if own is not None:
        ax.scatter(own[:, 0], own[:, 1], 3, "0.75", linewidths=0, label="estimates")
    ax.scatter(*atoms, 600 * weights, "C1", linewidths=0, label="most likely")
    grid = np.meshgrid(*(_across(ends, POINTS[1]) for ends in (ax.get_xlim(), ax.get_ylim())))
    if smooth is not None and (density := smooth.main.density(np.reshape(grid, (2, -1)).T)).any():
        ax.contour(*grid, density.reshape(grid[0].shape) / density.max(), LEVELS, colors="C0", linewidths=0.8)
        ax.plot([], [], color="C0", label="smooth: density")
    ax.legend(fontsize="small", markerscale=0.5)


def _shrinkage(ax: Any, own: np.ndarray | None, means: np.ndarray) -> None:
    ax.set(
        title="Shrinkage", xlabel="rank of the row" if own is None else "a row's own estimate", ylabel="posterior mean"
    )
    if own is None:
        ax.plot(np.sort(means), ".", markersize=3)
        return
    own = own.reshape(len(own), -1)[:, 0]
    ax.axline((own[0], own[0]), slope=1, color="0.7", linewidth=1, label="no shrinkage")
    ax.plot(own, means, ".", markersize=4, label="rows")
    ax.legend(fontsize="small", frameon=False)


def draw(atoms: PyTree, weights: np.ndarray, sample: Sample, smooth: Priors | None, means: PyTree, ax: Any) -> Any:
    """Of vectors, the prior shows the first two numbers, and the shrinkage the first."""
    import matplotlib.pyplot as plt

    ax = plt.subplots(1, 2, figsize=(8, 3.4), layout="constrained")[1] if ax is None else ax
    if np.size(ax) != 2:
        raise ValueError("ax must be two axes: one for the prior, and one for the shrinkage.")
    (name, first), *others = columns_of(atoms, "true value").items()
    own = None if sample.family is None else sample.family.peaks(sample.rows).centres
    ax[0].set_title("Prior")
    ax[0].set_xlabel(name, parse_math=False)
    if others:
        _in_plane(ax[0], [first, others[0][1]], weights, own, smooth)
        ax[0].set_ylabel(others[0][0], parse_math=False)
    else:
        _on_line(ax[0], first, weights, sample, smooth)
    if means is not None:
        _shrinkage(ax[1], own, next(iter(columns_of(means, "").values())))
    return ax
