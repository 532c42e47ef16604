"""A particle's finite leaves: the changes of one at a time, and the combinations of them all."""

import math

import numpy as np
from jax import Array

from pdajax._base.arrays import namespace, special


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
        xp = namespace(self._values)
        return xp.concatenate([xp.pad(v, ((0, 0), m)) for v, m in zip(self._values, margins, strict=True)])

    def changed(self, theta: Array, change: Array) -> Array:
        """With one change for each particle."""
        xp = namespace((theta, change, self._values))
        columns, table = xp.asarray(self._columns[self.owners]), xp.asarray(self._table())
        return xp.where(columns[change], table[change], theta)

    def hopped(self, theta: Array, normal: Array) -> Array:
        """With a random change, from a standard normal draw for each particle. The way back is as likely."""
        change = (self.changes * special(normal).ndtr(normal)).clip(max=self.changes - 1)
        return self.changed(theta, change.astype(np.int32))

    def combined(self, theta: Array, combination: Array) -> Array:
        """With every leaf set by a digit of each particle's number."""
        xp, counts = namespace((theta, combination, self._values)), np.array(self.counts)
        digits = combination[:, None] // (np.cumprod(counts) // counts)[None] % counts[None]
        chosen = xp.asarray(self._table())[digits + (np.cumsum(counts) - counts)[None]].sum(axis=1)
        return xp.where(self._columns.any(axis=0, keepdims=True), chosen, theta)
