"""The features and the loss of a design's `Moments`. Both work on whitened matrices, one for each draw."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.tree_util import register_dataclass

from pdajax._base.compile import compiled
from pdajax._base.trees import STATIC, PyTree
from pdajax._design.smoothing import Smoothing, even, moved, soft_largest
from pdajax._exchange.differences import Stencil

NAMES = "D", "A", "E", "I", "c", "Ds"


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
        smoothing: Of "E" and of the worst model, which have a kink at the optimum. It never raises the value.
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
    smoothing: Smoothing | None = None

    @property
    def logarithms(self) -> int:
        """If the value is a logarithm, the number of times that it falls by that of the runs. Else 0."""
        return 1 if self.pooling else self.wanted.shape[2] if self.name in ("D", "Ds") else 0

    @property
    def has_kink(self) -> bool:
        return self.name == "E" or self.pooling == "worst"

    @property
    def is_smooth(self) -> bool:
        return self.function is None and not (self.has_kink and self.smoothing is None)

    def smoothed(self, width: float, whitened: Any) -> "Criterion":
        """If it is smoothed already, its multipliers move to its slopes at this information."""
        if self.smoothing is None:
            draws, _, size = self.wanted.shape
            return replace(self, smoothing=even(width, draws, size, models=draws if self.pooling == "worst" else 1))
        return replace(self, smoothing=moved(width, _slopes_in_smoothing(self, whitened)))

    def _largest(self, matrix: Array, root: Any) -> Array:
        if self.smoothing is None:
            return jnp.linalg.eigvalsh(matrix)[-1]
        return soft_largest(matrix, root, self.smoothing.width)

    def natural(self, whitened: Any) -> Any:
        """The matrices in the user's parameters."""
        return self.colouring.swapaxes(1, 2) @ whitened @ self.colouring

    def _of_draw(self, whitened: Array, wanted: Array, offset: Array, multiplier: Any) -> Array:
        root = jax.lax.linalg.cholesky(whitened)
        if self.name == "D":
            return offset - _log_det(root)
        errors = solve_triangular(root, wanted, lower=True)
        if self.name == "E":
            return self._largest(errors.T @ errors, multiplier)
        return _log_det(jnp.linalg.cholesky(errors.T @ errors)) if self.name == "Ds" else jnp.sum(errors**2)

    def _of_draws(self, whitened: Array) -> Array:
        roots = self.smoothing and self.smoothing.of_draws
        return jax.vmap(self._of_draw)(whitened, self.wanted, self.offsets, roots)

    def log_variances(self, whitened: Array) -> Array:
        """Of each model: minus its log-efficiency, up to a constant. One that doesn't count may be singular."""
        whitened = jnp.where(self.chances[:, None, None] > 0, whitened, jnp.eye(whitened.shape[1])[None])
        values = self._of_draws(whitened)
        return values / self.sizes if self.name in ("D", "Ds") else jnp.log(values)

    def __call__(self, whitened: Array) -> Array:
        if self.pooling == "worst":
            losses = jnp.diag(jnp.exp(self.log_variances(whitened) - self.bests))
            return jnp.log(self._largest(losses, self.smoothing and self.smoothing.of_models))
        if self.pooling:
            return self.chances @ self.log_variances(whitened)
        if self.function is None:
            return self.chances @ self._of_draws(whitened)
        is_definite = jnp.isfinite(jnp.linalg.cholesky(jax.lax.stop_gradient(whitened))).all()
        return jnp.where(is_definite, self.chances @ jax.vmap(self.function)(self.natural(whitened)), jnp.nan)


@compiled
def _slopes_in_smoothing(criterion: Criterion, whitened: Array) -> Smoothing:
    return jax.grad(lambda smoothing: replace(criterion, smoothing=smoothing)(whitened))(criterion.smoothing)
