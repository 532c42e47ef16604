"""The features and the loss of a design's `Moments`. Both work on whitened matrices, one for each draw."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.tree_util import register_dataclass

from pdajax._base.trees import STATIC, PyTree, select
from pdajax._exchange.differences import Stencil

NAMES = "D", "A", "E", "I", "c", "Ds"
MOST_SQUARINGS = 40  # after which a norm is the largest eigenvalue, to twelve digits


@register_dataclass
@dataclass(frozen=True)
class Information:
    """One run's, with that of any runs already made: its mean over a design is the whole experiment's."""

    model: Any
    whitener: Any
    share: Any = 1.0  # of the new runs
    known: Any = 0.0  # from the others
    where: Any = None  # if it is given, a point that it is false of has an information of NaN

    @property
    def stencil(self) -> Stencil | None:
        return Stencil(*self.model.walls) if self.model.has_loop else None

    def __call__(self, x: PyTree) -> Array:
        rows = self.model.rows(x) @ self.whitener
        information = self.share * (rows.swapaxes(1, 2) @ rows) + self.known
        return information if self.where is None else information + jnp.where(self.where(x), 0, jnp.nan)


def _log_det(root: Array) -> Array:
    return 2 * jnp.log(jnp.diagonal(root)).sum()


def _schatten_norm(matrix: Array, squarings: Array) -> Array:
    """`(tr Cᵠ)^(1/q)` for `q = 2^squarings`. It is smooth, and within `p^(1/q)` of the largest of `p` eigenvalues."""

    def squared(carry: tuple[Array, Array], index: Array) -> tuple[tuple[Array, Array], None]:
        unit, log_norm = carry
        square = unit @ unit.T
        new = square / jnp.trace(square), log_norm + jnp.log(jnp.trace(square)) * 0.5 ** (index + 1.0)
        return select(index < squarings, new, carry), None

    start = matrix / jnp.trace(matrix), jnp.log(jnp.trace(matrix))
    return jnp.exp(jax.lax.scan(squared, start, jnp.arange(MOST_SQUARINGS))[0][1])


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Criterion:
    """The mean over the draws of a convex function of the matrix. It is NaN unless that is positive definite.

    Attributes:
        pooling: For several models, whether their log-efficiencies are "weighted", or the "worst" is taken.
        wanted: For each draw, a column for each thing to be estimated: its derivative in the whitened parameters.
        colouring: For each draw, `W⁻¹`.
        chances: Of the draws.
        offsets: What whitening takes off each `−log det`.
        sizes: How many things each model estimates.
        bests: For the worst of several, the least `log_variances` of each.
        function: The user's own, or `None`.
        squarings: For "E" and the worst model, which have a kink at the optimum. It is smoothed over `2^−squarings`.
    """

    name: str = field(metadata=STATIC)
    has_prior: bool = field(metadata=STATIC)
    pooling: str | None = field(metadata=STATIC)
    wanted: Any
    colouring: Any
    chances: Any
    offsets: Any
    sizes: Any
    bests: Any
    function: Callable[[Array], Array] | None = None
    squarings: Any

    @property
    def logarithms(self) -> int:
        """If the value is a logarithm, the number of times that it falls by that of the runs. Else 0."""
        return 1 if self.pooling else self.wanted.shape[2] if self.name in ("D", "Ds") else 0

    @property
    def has_kink(self) -> bool:
        return self.name == "E" or self.pooling == "worst"

    def below_smoothed(self, bound: float) -> float:
        """From a bound on the smoothed criterion, one on itself. The soft maximum is never above the worst."""
        excess = self.wanted.shape[2] ** (0.5 ** float(self.squarings)) if self.name == "E" else 1.0
        return bound - math.log(excess) if self.pooling else bound / excess

    def natural(self, whitened: Any) -> Any:
        """The matrices in the user's parameters."""
        return self.colouring.swapaxes(1, 2) @ whitened @ self.colouring

    def _of_draw(self, whitened: Array, wanted: Array, offset: Array) -> Array:
        root = jax.lax.linalg.cholesky(whitened)
        if self.name == "D":
            return offset - _log_det(root)
        errors = solve_triangular(root, wanted, lower=True)
        if self.name == "E":
            return _schatten_norm(errors.T @ errors, self.squarings)
        return _log_det(jnp.linalg.cholesky(errors.T @ errors)) if self.name == "Ds" else jnp.sum(errors**2)

    def log_variances(self, whitened: Array) -> Array:
        """Of each model: minus its log-efficiency, up to a constant. One that doesn't count may be singular."""
        whitened = jnp.where(self.chances[:, None, None] > 0, whitened, jnp.eye(whitened.shape[1])[None])
        values = jax.vmap(self._of_draw)(whitened, self.wanted, self.offsets)
        return values / self.sizes if self.name in ("D", "Ds") else jnp.log(values)

    def __call__(self, whitened: Array) -> Array:
        if self.pooling == "worst":
            losses, width = self.log_variances(whitened) - self.bests, 0.5 ** self.squarings.astype(whitened.dtype)
            return width * jax.nn.logsumexp(losses / width, b=self.chances)
        if self.pooling:
            return self.chances @ self.log_variances(whitened)
        if self.function is None:
            return self.chances @ jax.vmap(self._of_draw)(whitened, self.wanted, self.offsets)
        is_definite = jnp.isfinite(jnp.linalg.cholesky(jax.lax.stop_gradient(whitened))).all()
        return jnp.where(is_definite, self.chances @ jax.vmap(self.function)(self.natural(whitened)), jnp.nan)
