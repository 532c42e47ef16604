"""A convex risk on a grid's points, in the form that Newton's method needs: with a dual of modest length."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdajax._base.limits import NEWTON_OUTPUTS
from pdajax._base.trees import PyTree
from pdajax._objectives.prepare import objective_of
from pdajax._objectives.statement import Statement
from pdajax._objectives.tiles import TILE_ENTRIES, sum_tiles

MOST_ENTRIES = 2**26  # in a kernel's factor: half a gigabyte
KERNEL_ERROR = 1e-9  # that the factor may leave, as a share of λ₂
ROUNDING = 1e-12  # as a share of the kernel's largest value


class OnExamples(NamedTuple):
    """An objective that has a dual of its own."""

    problem: Statement
    like: PyTree
    points: Array

    @property
    def objective(self) -> Any:
        return objective_of(self.problem, self.like)

    def first_dual(self, z: Array) -> Array:
        return self.objective.outer.first_dual(z)

    def potential(self, dual: Array) -> Array:
        return self.objective.potential(dual)(self.points)[0]

    def measure(self, mass: Array) -> tuple[Array, Array]:
        return self.objective.measure(self.points, mass)

    def slopes(self, z: Array) -> Array:
        return self.objective.outer.slopes(z)

    def stiffness(self, mass: Array, z: Array, dual: Array) -> Array:
        """`ℓ″·Cov(h)/n`, which is `−λ₂` times the derivative of the slopes in the dual.

        A mixture's features are relative to a log density: `z` on the slopes' side, and `−dual` on the dual's.
        """
        objective, n = self.objective, z.size

        def moments(tile: tuple[Array, Array], fresh: Array) -> tuple[Array, Array, Array]:
            share = fresh * tile[1]
            left = objective.changes(tile[0], z).reshape(-1, n)
            right = jax.vmap(objective.outer.weighted)(objective.changes(tile[0], -dual)).reshape(-1, n)
            return left.T @ (share[:, None] * right), share @ left, share @ right

        zero = jnp.zeros((n, n)), jnp.zeros(n), jnp.zeros(n)
        products, left, right = sum_tiles(moments, (self.points, mass), max(TILE_ENTRIES // n, 1), zero)
        covariance = (products - jnp.outer(left, right)).reshape(*z.shape, n)
        return jax.vmap(objective.outer.curvature(z), -1, -1)(covariance).reshape(n, n) / len(z)


class OnPairs(NamedTuple):
    """An `Interaction`, as `½‖E φ(θ)‖² + E linear(θ)`. Its outputs are `E φ`, and so are its slopes."""

    problem: Statement
    like: PyTree
    points: Array
    features: Any  # φ, with a column for each point
    linear: Any

    @property
    def objective(self) -> Any:
        return objective_of(self.problem, self.like)

    def first_dual(self, z: Array) -> Array:
        return z

    def potential(self, dual: Array) -> Array:
        return dual @ self.features + self.linear + self.problem.lambda1 * self.objective.penalties(self.points)

    def measure(self, mass: Array) -> tuple[Array, Array]:
        z = self.features @ mass
        return z @ z / 2 + mass @ self.linear, z

    def slopes(self, z: Array) -> Array:
        return z

    def stiffness(self, mass: Array, z: Array, dual: Array) -> Array:
        deviations = (self.features - z[:, None]) * jnp.sqrt(mass)[None]
        return deviations @ deviations.T


Risk = OnExamples | OnPairs


@jax.jit
def _kernel(problem: Statement, like: PyTree, points: Array, others: Array) -> Array:
    return jax.vmap(problem._objective(like).kernel)(points, jnp.broadcast_to(others, points.shape))


@jax.jit
def _external(problem: Statement, like: PyTree, points: Array) -> Array:
    return problem._objective(like).external(points)[0]


def on_pairs(problem: Statement, like: PyTree, points: Array) -> OnPairs:
    """Factor the kernel, by Cholesky's method with the largest pivot first.

    The risk is convex exactly when `k(a, b) − k(a, c) − k(c, b) + k(c, c)` is positive semi-definite, for any one
    point `c`. So that is `φ(a)·φ(b)`, and a smooth kernel needs far fewer features than there are points.
    """

    def column(index: Any) -> np.ndarray:
        return np.asarray(_kernel(problem, like, points, points[index][None]))

    diagonal, centre = np.asarray(_kernel(problem, like, points, points)), len(points) // 2
    if not np.isfinite(diagonal).all():
        raise ValueError("Quadrature needs a kernel that is finite where two particles meet.")
    shift = column(centre) - diagonal[centre] / 2
    left = diagonal - 2 * shift
    allowed = max(KERNEL_ERROR * problem.lambda2, ROUNDING * np.abs([diagonal, shift]).max())
    features, rank = np.zeros((min(NEWTON_OUTPUTS.most, MOST_ENTRIES // len(points)), len(points))), 0
    while left[pivot := left.argmax()] > allowed:
        if rank == len(features):
            raise ValueError(
                f"The kernel varies too finely for quadrature on {len(points)} points: lower num_points or radius."
            )
        unexplained = column(pivot) - shift - shift[pivot] - features[:rank, pivot] @ features[:rank]
        features[rank] = unexplained / np.sqrt(left[pivot])
        left, rank = left - features[rank] ** 2, rank + 1
    if not left.min() > -len(points) * allowed:  # each feature may add its rounding
        raise ValueError("The Interaction has convex=True, but its risk is not convex in the distribution.")
    return OnPairs(
        problem, like, points, jnp.asarray(features[: max(rank, 1)]), shift + _external(problem, like, points)
    )
