"""The features and the loss of a design's `Moments`. Both work on whitened matrices, one for each draw."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.tree_util import register_dataclass

from pdajax._base.trees import STATIC, PyTree, select
from pdajax._design.model import Model
from pdajax._exchange.differences import Stencil

NAMES = "D", "A", "E", "I", "c", "Ds"
MOST_SQUARINGS = 40  # after which a norm is the largest eigenvalue, to twelve digits


@register_dataclass
@dataclass(frozen=True)
class Information:
    """One run's, with that of any runs already made: its mean over a design is the whole experiment's."""

    model: Model
    whitener: Any
    share: Any = 1.0  # of the new runs
    known: Any = 0.0  # from the others

    @property
    def stencil(self) -> Stencil | None:
        return Stencil(*self.model.walls) if self.model.has_loop else None

    def __call__(self, x: PyTree) -> Array:
        rows = self.model.rows(x) @ self.whitener
        return self.share * (rows.swapaxes(1, 2) @ rows) + self.known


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
        wanted: For each draw, a column for each thing to be estimated: its derivative in the whitened parameters.
        colouring: For each draw, `W⁻¹`.
        chances: Of the draws.
        function: The user's own, or `None`.
        squarings: For "E", whose largest eigenvalue has a kink at the optimum: see `_schatten_norm`.
    """

    name: str = field(metadata=STATIC)
    has_prior: bool = field(metadata=STATIC)
    wanted: Any
    colouring: Any
    chances: Any
    offset: Array  # what whitening takes off `−log det`
    function: Callable[[Array], Array] | None = None
    squarings: Any

    def natural(self, whitened: Any) -> Any:
        """The matrices in the user's parameters."""
        return self.colouring.swapaxes(1, 2) @ whitened @ self.colouring

    def _of_draw(self, whitened: Array, wanted: Array) -> Array:
        root = jax.lax.linalg.cholesky(whitened)
        if self.name == "D":
            return self.offset - _log_det(root)
        errors = solve_triangular(root, wanted, lower=True)
        if self.name == "E":
            return _schatten_norm(errors.T @ errors, self.squarings)
        return _log_det(jnp.linalg.cholesky(errors.T @ errors)) if self.name == "Ds" else jnp.sum(errors**2)

    def __call__(self, whitened: Array) -> Array:
        if self.function is None:
            return self.chances @ jax.vmap(self._of_draw)(whitened, self.wanted)
        is_definite = jnp.isfinite(jnp.linalg.cholesky(jax.lax.stop_gradient(whitened))).all()
        return jnp.where(is_definite, self.chances @ jax.vmap(self.function)(self.natural(whitened)), jnp.nan)
