"""An `Interaction`, whose first variation is `V(θ) = E k(θ, θ′) + U(θ) + λ₁·r(θ)`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import register_dataclass

from pdajax._base.checks import require
from pdajax._base.compile import compiled
from pdajax._base.trees import STATIC, PyTree, Scalar, flatten, unflatten, working_dtype
from pdajax._objectives.forms import one_row, scalar_function
from pdajax._objectives.objective import Field, Objective, Potential, mean_over
from pdajax._objectives.scale import cost_of_shrinking
from pdajax._objectives.statement import Offers, Statement, squared_norm
from pdajax._objectives.tiles import Pairwise, map_points, on_pairs, sum_tiles, tile_rows

WEAK = 0.1  # of a thermal force, λ₂ over a thermal move. At 0.5, near misses on a line still stall the run
FEW = 64  # particles: enough for the size of the risk, at a cost that no step would notice


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Interaction(Statement):
    """Particles that act on one another in pairs. The risk is `½·E k(θ, θ′) + E U(θ)`, for independent θ and θ′.

    Pairs that coincide count, unless `k` is infinite there. The other attributes are those of `Problem`.

    Attributes:
        kernel: `k(θ, θ′)` for two particles. Returns a scalar, and is symmetric.
        potential: `U(θ)` for one particle, if there is one.
        convex: Your word that the risk is convex in the distribution, as it is for a positive definite kernel.
            A lower bound rests on it.

    Example:
        ```python
        gas = pdajax.Interaction(kernel=lambda a, b: -jnp.log(abs(a - b)), potential=lambda a: a**2 / 4, lambda2=1e-3)
        ```
    """

    kernel: Callable[[PyTree, PyTree], Array]
    potential: Callable[[PyTree], Array] | None = None
    convex: bool = field(default=False, metadata=STATIC)
    lambda1: Scalar = 0
    lambda2: Scalar
    regularizer: Callable[[PyTree], Scalar] = squared_norm
    domain: PyTree = None
    constraints: Any = ()

    _functions: ClassVar[tuple[str, ...]] = "kernel", "potential"

    @property
    def _offers(self) -> Offers:
        return Offers(convex=self.convex, kernel=True)

    def _checked(self, particles: PyTree) -> dict[str, Any]:
        one = one_row(particles, working_dtype(particles))
        kernel = scalar_function("kernel", self.kernel, one, one)
        potential = None if self.potential is None else scalar_function("potential", self.potential, one)
        return {"kernel": kernel, "potential": potential}

    def _objective(self, like: PyTree) -> Objective:
        return Interacting(self, like)

    def _check_masses(self, particles: PyTree, user: str) -> None:
        """A point mass has infinite energy under a kernel with a pole."""
        message = (
            f"{user} gives particles masses, so it needs a kernel that is finite where two of them meet, and this "
            "one is not. MFLD and GradientDescent take it as it is; or smooth it."
        )
        require(lambda is_singular: ~is_singular, _is_singular(particles, self), message=lambda *_: message)


@compiled
def _is_singular(particles: PyTree, problem: Interaction) -> Array:
    return Interacting(problem, particles).is_singular(flatten(particles))


class Interacting(Objective):
    def kernel(self, a: Array, b: Array) -> Array:
        """`k` for two rows."""

        def one(row: Array) -> PyTree:
            return jax.tree.map(lambda leaf: leaf[0], unflatten(row[None], self.like))

        return jnp.asarray(self.problem.kernel(one(a), one(b)), a.dtype)

    def _pair(self, a: Array, b: Array) -> tuple[Array, Array]:
        """`k` and its gradient in `a`. Where the two coincide, whichever of them is not finite counts as 0."""
        apart, evaluate = jnp.any(a != b), jax.value_and_grad(self.kernel)
        smooth = apart | jnp.isfinite(evaluate(*lax.stop_gradient((a, a)))[1]).all()

        def guarded(tree: PyTree) -> PyTree:
            """The same values, but no derivative passes through a kink, where it would be NaN."""
            return jax.tree.map(lambda v: jnp.where(smooth, v, lax.stop_gradient(v)), tree)

        return jax.tree.map(lambda v: jnp.where(apart | jnp.isfinite(v), v, 0), guarded(evaluate(*guarded((a, b)))))

    def is_singular(self, theta: Array) -> Array:
        return ~jnp.isfinite(jax.vmap(self.kernel)(theta, theta)).all()

    def smoothed_field(self, theta: Array, thermal_move: Array) -> Field:
        """Heat carries particles right through a weak pole, and the force at a near miss has no bound.

        No step would be small enough for that. So a pair's force fades where the two are nearer than a thermal move
        and it is not `WEAK`. It fades evenly on all sides, so the mean force hardly changes.
        """
        weak_gradient = len(theta) * WEAK * self.lambda2 / thermal_move

        def faded(a: Array, b: Array) -> tuple[Array, Array]:
            value, gradient = self._pair(a, b)
            share = jnp.maximum(jnp.sum((a - b) ** 2) / thermal_move**2, weak_gradient**2 / jnp.sum(gradient**2))
            return value, lax.stop_gradient(jnp.fmin(share, 1)) * gradient

        anywhere = self.space.project(jnp.ones((1, theta.shape[1]), theta.dtype))  # so a sweep takes only one branch
        return lax.cond(self.is_singular(anywhere), lambda: self._field(faded, theta, None), lambda: self.field(theta))

    def _pull(self, pair: Pairwise, points: Array, theta: Array, weights: Array | None) -> tuple[Array, Array]:
        """`E k(point, θ′)` and its gradient, for each point."""
        masses = jnp.full_like(theta[:, 0], 1 / len(theta)) if weights is None else weights

        def term(tile: tuple[Array, Array], fresh: Array) -> tuple[Array, Array]:
            values, gradients = on_pairs(pair, points, tile[0])
            mass = jnp.where(fresh, tile[1], 0)
            return values @ mass, jnp.sum(gradients * mass[None, :, None], axis=1)

        zero = jnp.zeros_like(points[:, 0]), jnp.zeros_like(points)
        return sum_tiles(term, (theta, masses), tile_rows(pair, points, theta), zero)

    def external(self, points: Array) -> tuple[Array, Array]:
        """`U` and its gradient. A potential often sums over a sample, so it too goes a tile at a time."""
        if self.problem.potential is None:
            return jnp.zeros_like(points[:, 0]), jnp.zeros_like(points)

        def at(particle: PyTree) -> Array:
            return jnp.asarray(self.problem.potential(particle), points.dtype)

        value, gradient = map_points(jax.value_and_grad(at), self.shaped(points))
        return value, flatten(gradient)

    def field(self, theta: Array, weights: Array | None = None) -> Field:
        return self._field(self._pair, theta, weights)

    def _field(self, pair: Pairwise, theta: Array, weights: Array | None) -> Field:
        (pull, by_pull), (external, by_external) = self._pull(pair, theta, theta, weights), self.external(theta)
        value, gradient = self.regularized(theta, pull + external, by_pull + by_external)
        return Field(value, gradient, mean_over(pull / 2 + external, weights), None)

    def measure(self, theta: Array, weights: Array | None = None) -> tuple[Array, None]:
        return self.field(theta, weights).risk, None

    def first_variation(self, theta: Array, weights: Array | None = None, outputs: Any = None) -> Potential:
        def potential(points: Array) -> tuple[Array, Array]:
            pull, by_pull = self._pull(self._pair, points, theta, weights)
            external, by_external = self.external(points)
            return self.regularized(points, pull + external, by_pull + by_external)

        return potential

    def second_variation(self, points: Array, outputs: Any) -> Array:
        return on_pairs(self._pair, points, points)[0]

    def cancelled(self, points: Array) -> Array:
        """A kernel and a potential that both grow may cancel."""
        return self.external(points)[0] + self.lambda1 * self.penalties(points)

    def risk_scale(self, theta: Array, outputs: Any, weights: Array | None = None) -> Array:
        if weights is None:
            theta = theta[:: -(-len(theta) // FEW)]
        return cost_of_shrinking(self, theta, weights)
