"""What every objective offers.

    objective = energy + λ₂·E log q,        energy = risk + λ₁·E r(θ)

The *first variation* `V(θ)` is the rate at which the energy changes as mass is added at θ. Its gradient is the
force on a particle. Throughout, `theta` is a matrix with one particle to a row, and `weights` are the particles'
masses, with `None` for `1/M` each.
"""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdajax._problem import squared_norm
from pdajax._space import Space
from pdajax._trees import PyTree, cast_like, flatten, unflatten, unwrap

Potential = Callable[[Array], tuple[Array, Array]]  # points ↦ the value and the tangent gradient at each

SHRINKAGE = 0.1  # of the particles' spread: an error that anyone would call plain
OFF_CENTRE = 1e-3  # of their mean: so that particles which have all met at one point still move, by more than rounding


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

    finite: ClassVar[bool] = True  # false for a stream, which only `draw` and `sample` can compute with
    has_first_variation: ClassVar[bool] = True  # false if only its gradient is known, and weights mean nothing
    convex = True  # whether the risk is known to be convex in the distribution

    def __init__(self, problem: Any, like: PyTree) -> None:
        self.problem, self.like = problem, like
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
    def first_variation(self, theta: Array, weights: Array | None = None) -> Potential:
        """`V`, anywhere, for these particles held still."""

    @abc.abstractmethod
    def second_variation(self, points: Array, outputs: Any) -> Array:
        """How mass added at each of a few points changes `V` at each, near particles with these outputs."""

    def draw(self, size: int | None, key: Array) -> "Objective":
        """An unbiased estimate, from one batch of `size` examples. `None` is all of them, or a stream's own size."""
        return self

    def sample(self, size: int, key: Array) -> "Objective":
        """An estimate from about `size` examples, or all of them, never asking a stream for more than its size."""
        return self.draw(size, key)

    def felt_field(self, theta: Array, thermal_move: Array) -> Field:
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
            return jnp.sum(jnp.where(self.space.periodic[None], 0, theta) ** 2, axis=1)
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
        centred = theta - theta.mean(axis=0, keepdims=True)
        slope = jnp.sum(centred * jax.grad(lambda theta: self.penalties(theta).sum())(theta)) / jnp.sum(centred**2)
        return self.lambda1 * jnp.maximum(jnp.nan_to_num(slope, posinf=0.0), 0)

    def prior_draws(self, normal: Array) -> Array:
        """From standard normal draws: the default regulariser's Gaussian on free columns, and uniform elsewhere."""
        return self.space.scatter(normal, jnp.sqrt(self.lambda2 / (2 * self.lambda1)) if self.space.free.any() else 1)

    @property
    def heat(self) -> Array:
        """What temperature adds to the lowest energy, in a quadratic well: `λ₂/2` for each direction."""
        return self.space.dimension * self.lambda2 / 2

    def penalty_excess(self, theta: Array, weights: Array | None = None) -> Array:
        """`λ₁·E r` above the lowest value of `λ₁·r` in sight, so that a constant in `r` counts for nothing."""
        penalties = self.penalties(theta)
        lowest = jnp.fmin(penalties.min(), self.penalties(self.space.project(0 * theta[:1]))[0])
        lowest = jnp.zeros_like(lowest) if self.free_mass else jnp.where(jnp.isfinite(lowest), lowest, penalties.min())
        rounding = jnp.finfo(theta.dtype).eps * jnp.abs(lowest)
        return self.lambda1 * jnp.maximum(mean_over(penalties - lowest, weights), rounding)

    def stiffness(self, theta: Array, weights: Array | None = None) -> Array:
        """What the risk's curvature charges for drawing the particles a tenth of the way to their mean."""
        inward = self.space.tangent(theta, (1 - OFF_CENTRE) * theta.mean(axis=0, keepdims=True) - theta)
        shares = jnp.array([0, SHRINKAGE, 2 * SHRINKAGE], theta.dtype)
        risks = lax.map(lambda share: self.measure(self.space.project(theta + share * inward), weights)[0], shares)
        bend, rounding = (risks[0] - risks[1]) + (risks[2] - risks[1]), jnp.finfo(theta.dtype).eps * risks[0]
        return jnp.nan_to_num(jnp.maximum(jnp.abs(bend) / 2, jnp.abs(rounding)), posinf=0.0)

    def scale(self, theta: Array, outputs: Any, weights: Array | None = None) -> Array:
        """The size of the energy, which errors in the objective are held against.

        A constant in the risk or the regulariser leaves it alone, and it is multiplied as the objective is.
        """
        return self.stiffness(theta, weights) + self.penalty_excess(theta, weights) + self.heat
