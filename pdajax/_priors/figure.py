"""A picture of a prior, and of how it shrinks the rows."""

from typing import Any

import numpy as np

from pdajax._base.tables import columns_of
from pdajax._base.trees import PyTree

MOST_DOTS = 5000  # rows that are drawn


def _prior(ax: Any, atoms: PyTree, weights: np.ndarray, own: np.ndarray | None) -> None:
    (name, first), *others = columns_of(atoms, "value").items()
    ax.set_title("Prior")
    ax.set_xlabel(name, parse_math=False)
    if not others:
        ax.vlines(first, 0, weights, color="C1")
        ax.plot(first, weights, "o", color="C1", markersize=4)
        ax.set(ylabel="weight", ylim=(0, None))
        return
    if own is not None:
        ax.scatter(own[:, 0], own[:, 1], 3, "0.75", linewidths=0)
    ax.scatter(first, others[0][1], 600 * weights, "C1", linewidths=0)
    ax.set_ylabel(others[0][0], parse_math=False)


def _shrinkage(ax: Any, own: np.ndarray | None, means: np.ndarray) -> None:
    ax.set(
        title="Shrinkage", xlabel="rank of the row" if own is None else "a row's own estimate", ylabel="posterior mean"
    )
    if own is None:
        ax.plot(np.sort(means), ".", markersize=3)
        return
    own = own.reshape(len(own), -1)[:, 0]
    ax.axline((own[0], own[0]), slope=1, color="0.7", linewidth=1)
    ax.plot(own, means, ".", markersize=4)


def draw(atoms: PyTree, weights: np.ndarray, own: np.ndarray | None, means: PyTree, ax: Any) -> Any:
    """Of vectors, the prior shows the first two numbers, and the shrinkage the first."""
    import matplotlib.pyplot as plt

    ax = plt.subplots(1, 2, figsize=(8, 3.4), layout="constrained")[1] if ax is None else ax
    if np.size(ax) != 2:
        raise ValueError("ax must be two axes: one for the prior, and one for the shrinkage.")
    _prior(ax[0], atoms, weights, own)
    if means is not None:
        _shrinkage(ax[1], own, next(iter(columns_of(means, "").values())))
    return ax
