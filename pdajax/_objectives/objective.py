"""What every objective offers.

    objective = energy + λ₂·E log q,        energy = risk + λ₁·E r(θ)

The *first variation* `V(θ)` is the rate at which the energy changes as mass is added at θ. Its gradient is the
force on a particle. Throughout, `theta` is a matrix with one particle to a row, and `weights` are the particles'
masses, with `None` for `1/M` each.
"""

import abc
import copy
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from pdajax._base.trees import PyTree, cast_like, flatten, unflatten, unwrap
from pdajax._geometry.space import Space
from pdajax._objectives.statement import Offers, squared_norm

Potential = Callable[[Array], tuple[Array, Array]]  # points ↦ the value and the tangent gradient at each


class Field(NamedTuple):
    """What one pass over the particles gives."""

    value: Array  # V at each particle
    gradient: Array  # ∇V at each particle, along its domain
    risk: Array
    outputs: Any  # the predictions, or `None` where there are no examples


def mean_over(values: Array, weights: Array | None) -> Array:
    """The integral of one value for each particle."""
    return values.mean() if weights is None else jnp.sum(weights * values)


class Objective(abc.ABC):
    """A prepared problem, for particles shaped as `like`. It lives inside one traced function."""

    def __init__(self, problem: Any, like: PyTree) -> None:
        self.problem, self.like = problem, like
        self.offers: Offers = problem._offers
        self.lambda1, self.lambda2 = problem.lambda1, problem.lambda2
        self.space = Space(problem.domain, like)
        self.free_mass = getattr(problem, "free_mass", False)
        self.has_gaussian_prior = unwrap(problem.regularizer) is squared_norm

    @abc.abstractmethod
    def measure(self, theta: Array, weights: Array | None = None) -> tuple[Array, Any]:
        """The risk and the outputs, with no gradient."""

    @abc.abstractmethod
    def field(self, theta: Array, weights: Array | None = None) -> Field:
        """`V` and `∇V` at the particles themselves."""

    @abc.abstractmethod
    def first_variation(self, theta: Array, weights: Array | None = None, outputs: Any = None) -> Potential:
        """`V`, anywhere, for these particles held still. Their outputs save a pass, if they are known."""

    @abc.abstractmethod
    def second_variation(self, points: Array, outputs: Any) -> Array:
        """How mass added at each of a few points changes `V` at each, near particles with these outputs."""

    @abc.abstractmethod
    def risk_scale(self, theta: Array, outputs: Any, weights: Array | None = None) -> Array:
        """The risk's part of `scale_of`."""

    def draw(self, size: int | None, key: Array) -> "Objective":
        """An unbiased estimate, from one batch of `size` examples. `None` is all of them, or a stream's own size."""
        return self

    def sample(self, size: int, key: Array) -> Any:
        """An estimate from about `size` examples, or all of them, never asking a stream for more than its size."""
        return self.draw(size, key)

    def heated(self, factor: Array) -> Self:
        """With λ₂ multiplied."""
        other = copy.copy(self)
        other.lambda2 = factor * self.lambda2
        return other

    def cancelled(self, points: Array) -> Array:
        """The size of any terms that may have cancelled in `V` at these points, and left their rounding."""
        return jnp.zeros_like(points[:, 0])

    def smoothed_field(self, theta: Array, thermal_move: Array) -> Field:
        """`field`, for a sampler whose moves have this length: without spikes in the force that are narrower."""
        return self.field(theta)

    def is_singular(self, theta: Array) -> Array:
        """Whether a point mass has infinite energy. Weights and bounds then mean nothing."""
        return jnp.bool_(False)

    def shaped(self, theta: Array) -> PyTree:
        """The rows as the user's functions take them."""
        return unflatten(theta, self.like)

    def particles(self, theta: Array) -> PyTree:
        """The rows as the user holds them, in the user's dtypes."""
        return cast_like(self.shaped(theta), self.like)

    def penalties(self, theta: Array) -> Array:
        """`r(θ)` for each row."""
        if self.has_gaussian_prior:
            return jnp.sum(jnp.where(self.space.penalised[None], theta, 0) ** 2, axis=1)
        return jnp.asarray(jax.vmap(self.problem.regularizer)(self.shaped(theta)), theta.dtype)

    def energy(self, theta: Array, weights: Array | None = None) -> Array:
        return self.measure(theta, weights)[0] + self.lambda1 * mean_over(self.penalties(theta), weights)

    def regularized(self, theta: Array, value: Array, gradient: PyTree) -> tuple[Array, Array]:
        """The risk's first variation and its gradient, made into `V` and `∇V`."""
        penalties, back = jax.vjp(self.penalties, theta)
        gradient = flatten(gradient) + self.lambda1 * back(jnp.ones_like(penalties))[0]
        return value + self.lambda1 * penalties, self.space.tangent(theta, gradient)

    def confinement(self, theta: Array) -> Array:
        """μ, the curvature of `λ₁·r`. For a user's `r`, the slope of `∇r` against θ across the particles."""
        if self.has_gaussian_prior:
            return jnp.asarray(2 * self.lambda1)
        centred = self.space.offsets(theta)
        slope = jnp.sum(centred * jax.grad(lambda theta: self.penalties(theta).sum())(theta)) / jnp.sum(centred**2)
        return self.lambda1 * jnp.maximum(jnp.nan_to_num(slope, posinf=0.0), 0)

    @property
    def heat(self) -> Array:
        """What temperature adds to the lowest energy, in a quadratic well: `λ₂/2` for each direction."""
        return self.space.dimension * self.lambda2 / 2
