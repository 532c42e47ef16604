"""A design of whole runs, and its information once the blocks' effects are allowed for."""

from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import null_space

from pdajax._base.arrays import Array, namespace
from pdajax._base.trees import flatten, unflatten
from pdajax._design.conditioning import responses
from pdajax._design.experiment import Experiment
from pdajax._design.model import binomial, poisson

CONFOUNDED = 1e-6  # the share of a constant that the model may leave unfitted, and still be said to hold it


class Sheet(NamedTuple):
    theta: np.ndarray
    counts: np.ndarray
    blocks: np.ndarray

    @property
    def shares(self) -> np.ndarray:
        return self.counts / self.counts.sum()

    def gathered(self) -> "Sheet":
        """With one row for each point of a block."""
        rows, owners = np.unique(np.c_[self.blocks, self.theta][self.counts > 0], axis=0, return_inverse=True)
        counts = np.bincount(owners, self.counts[self.counts > 0]).astype(self.counts.dtype)
        return Sheet(rows[:, 1:], counts, rows[:, 0].astype(int))


def without_blocks(information: Array, size: int) -> tuple[Array, Array]:
    """What is left for the first `size` columns, as Schur's complement `TᵀMT`; and `T`."""
    xp = namespace(information)
    kept = xp.broadcast_to(xp.eye(size), (len(information), size, size))
    if information.shape[-1] == size:
        return information, kept
    fitted = xp.linalg.solve(information[:, size:, size:], information[:, size:, :size])
    return information[:, :size, :size] - information[:, :size, size:] @ fitted, xp.concatenate([kept, -fitted], axis=1)


class Blocked:
    """An experiment whose runs come in blocks of these sizes. Each adds a fixed effect, on the scale of the link.

    If the model holds a constant, the effects are contrasts that sum to 0 over the runs.
    """

    def __init__(self, experiment: Experiment, sizes: np.ndarray | None) -> None:
        self.experiment, self.features = experiment, experiment.problem.features
        self.size, self.contrasts = self.features.whitener.shape[1], np.zeros((1, 0))
        if sizes is None:
            return
        rows, effects = self._rows_and_effects(flatten(experiment.probes))
        if rows.shape[2] > 1 or experiment.problem.loss.pooling:
            raise ValueError("blocks need a single model with one response to a run, and no error= or random=.")
        unfitted = effects[:, 0, 0] - rows[:, 0, 0] @ np.linalg.lstsq(rows[:, 0, 0], effects[:, 0, 0])[0]
        has_constant = np.linalg.norm(unfitted) < CONFOUNDED * np.linalg.norm(effects[:, 0])
        contrasts = null_space(sizes[None]) if has_constant else np.eye(len(sizes))
        self.contrasts = contrasts * np.sqrt(len(sizes) / np.mean(effects**2))

    def _rows_and_effects(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        model: Any = self.features.model
        found, family = responses(model, unflatten(theta, self.experiment.like)), getattr(model, "family", None)
        rows = np.sqrt(self.features.share) * found.rows @ self.features.whitener
        if family in (binomial, poisson):
            return rows, np.sqrt(found.mean * (1 - found.mean if family is binomial else 1))[..., None]
        sizes = [np.abs(part[:, :, :1]).sum(axis=3, keepdims=True) for part in (found.rows, found.slopes)]
        return rows, np.divide(sizes[0], sizes[1], out=np.ones_like(sizes[0]), where=sizes[1] > 0)

    def rows(self, theta: np.ndarray, blocks: np.ndarray) -> np.ndarray:
        """Whitened, with the blocks' columns last. `blocks` broadcasts against the points."""
        rows, effects = self._rows_and_effects(theta)
        shape = *np.broadcast_shapes(blocks.shape, (len(theta),)), *rows.shape[1:]
        columns = (
            effects * self.contrasts[blocks][..., None, None, :] if self.contrasts.size else np.zeros((*shape[:-1], 0))
        )
        return np.concatenate([np.broadcast_to(rows, shape), columns], axis=-1)

    def padded(self, information: np.ndarray, diagonal: float = 0.0) -> np.ndarray:
        spare = self.contrasts.shape[1]
        padded = np.pad(information, ((0, 0), (0, spare), (0, spare)))
        return padded + diagonal * np.diag(np.arange(self.size + spare) >= self.size)

    def with_blocks(self, rows: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """The mean information of these runs and of any already made, on the parameters and the blocks."""
        stacked = np.moveaxis(np.sqrt(shares)[:, None, None, None] * rows, 1, 0).reshape(
            rows.shape[1], -1, rows.shape[3]
        )
        return stacked.mT @ stacked + self.padded(self.features.known)

    def information(self, sheet: Sheet) -> np.ndarray:
        return without_blocks(self.with_blocks(self.rows(sheet.theta, sheet.blocks), sheet.shares), self.size)[0]

    def value(self, sheet: Sheet) -> float:
        information = self.information(sheet)
        return self.experiment.value(information) if np.isfinite(information).all() else np.inf
