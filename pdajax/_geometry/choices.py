"""A particle's finite leaves: the changes of one at a time, and the combinations of them all."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr


class Choices:
    """A *change* sets one leaf to one value. They are numbered leaf after leaf.

    Attributes:
        counts: How many values each finite leaf has.
        owners: The leaf that each change is of.
    """

    def __init__(self, values: list[Array], columns: list[np.ndarray]) -> None:
        """Each leaf has a row for each of its `values`, and a mask of its `columns`."""
        self.counts, self._values, self._columns = [len(rows) for rows in values], values, np.array(columns)
        self.owners = np.repeat(np.arange(len(values)), self.counts) if values else np.zeros(0, int)
        self.changes, self.combinations = sum(self.counts), math.prod(self.counts)

    def __len__(self) -> int:
        return len(self.counts)

    def _table(self) -> Array:
        """A whole particle for each change, with 0 outside its leaf."""
        margins = [(int(mask.argmax()), int(mask[::-1].argmax())) for mask in self._columns]
        return jnp.concatenate([jnp.pad(v, ((0, 0), m)) for v, m in zip(self._values, margins, strict=True)])

    def changed(self, theta: Array, change: Array) -> Array:
        """With one change for each particle."""
        return jnp.where(jnp.asarray(self._columns)[jnp.asarray(self.owners)[change]], self._table()[change], theta)

    def hopped(self, theta: Array, normal: Array) -> Array:
        """With a random change, from a standard normal draw for each particle. The way back is as likely."""
        return self.changed(theta, jnp.minimum(self.changes * ndtr(normal), self.changes - 1).astype(jnp.int32))

    def combined(self, theta: Array, combination: Array) -> Array:
        """With every leaf set by a digit of each particle's number."""
        counts = np.array(self.counts)
        digits = combination[:, None] // (np.cumprod(counts) // counts)[None] % counts[None]
        chosen = self._table()[digits + (np.cumsum(counts) - counts)[None]].sum(axis=1)
        return jnp.where(self._columns.any(axis=0, keepdims=True), chosen, theta)
