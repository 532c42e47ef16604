"""What every objective offers.

    objective = energy + λ₂·E log q,        energy = risk + λ₁·E r(θ)

The *first variation* `V(θ)` is the rate at which the energy changes as mass is added at θ. Its gradient is the
force on a particle. Throughout, `theta` is a matrix with one particle to a row, and `weights` are the particles'
masses, with `None` for `1/M` each.
"""

import abc
import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pdajax._base.random import Purpose, fixed_key, normal_like, subkey
from pdajax._base.trees import PyTree, cast_like, flatten, unflatten, unwrap
from pdajax._geometry.space import Space
from pdajax._objectives.statement import Offers, squared_norm

Potential = Callable[[Array], tuple[Array, Array]]  # points ↦ the value and the tangent gradient at each

SHRINKAGE = 0.1  # of the particles' spread: an error that anyone would call plain
OFF_CENTRE = 1e-3  # of the same, by which they are shifted too: some risks feel nothing but their mean
RESOLUTION = 32  # units in the last place of θ. Particles that have all met at one point are told apart no finer
RUNGS = 2.0 ** np.arange(-12, 3)  # multiples of Newton's step on a regulariser, which is exact only for a parabola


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

    def minorant(self, theta: Array, weights: Array | None = None) -> tuple[Potential, Array]:
        """The `V` of a tangent that is known to lie below the energy, and how far below it is at these particles.

        That is NaN if none is known. Wherever the loss is smooth this is the first variation, and 0.
        """
        return self.first_variation(theta, weights), jnp.zeros((), theta.dtype)

    def draw(self, size: int | None, key: Array) -> "Objective":
        """An unbiased estimate, from one batch of `size` examples. `None` is all of them, or a stream's own size."""
        return self

    def in_turn(self, size: int | None, k: Array, key: Array) -> "Objective":
        """Batch `k` of a sequence, which `key` fixes, and which repeats examples as seldom as it can."""
        return self.draw(size, subkey(key, k))

    def sample(self, size: int, key: Array) -> "Objective":
        """An estimate from about `size` examples, or all of them, never asking a stream for more than its size."""
        return self.draw(size, key)

    def halves(self) -> tuple["Objective", "Objective"]:
        """If it offers only one batch: two estimates with independent errors, each of twice that batch's variance."""
        raise NotImplementedError

    def heated(self, factor: Array) -> Self:
        """With λ₂ multiplied."""
        other = copy.copy(self)
        other.lambda2 = factor * self.lambda2
        return other

    def shifted(self, shifts: Array) -> "Objective":
        """If it is additive, with these added to its predictions."""
        raise NotImplementedError

    def envelope(self, outputs: Any) -> tuple[Array, Array] | None:
        """If the risk may have kinks, what `enveloped` needs to make a smooth one that is never above it."""
        return None

    def enveloped(self, dual: Array, softness: Array) -> "Objective":
        return self

    def largest_fall(self, promised: Array) -> Array:
        """The most that the energy can fall, if its tangent promises this."""
        return promised

    def cancelled(self, points: Array) -> Array:
        """The size of any terms that may have cancelled in `V` at these points, and left their rounding."""
        return jnp.zeros_like(points[:, 0])

    def row_misfits(self, theta: Array, weights: Array, count: int, key: Array) -> Potential | None:
        """A function of `count` points, whose minima are where the data suggest looking for those of `V`."""
        return None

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

    def prior_draws(self, normal: Array) -> Array:
        """From standard normal draws: the default regulariser's Gaussian on free columns, and uniform elsewhere."""
        return self.space.scatter(normal, jnp.sqrt(self.lambda2 / (2 * self.lambda1)) if self.space.free.any() else 1)

    @property
    def heat(self) -> Array:
        """What temperature adds to the lowest energy, in a quadratic well: `λ₂/2` for each direction."""
        return self.space.dimension * self.lambda2 / 2

    def _lowest_penalty(self, theta: Array) -> Array:
        """The lowest `r` in sight: at a particle, or down the slope from the lowest of them."""
        if self.has_gaussian_prior:
            return self.penalties(self.space.project(0 * theta[:1]))[0]
        penalties, slope_of = self.penalties(theta), jax.grad(lambda at: self.penalties(at).sum())
        lowest = (jnp.arange(len(theta)) == penalties.argmin()).astype(theta.dtype)[None] @ theta
        slope, curvature = jax.linearize(slope_of, lowest)
        newton = jnp.sum(slope**2) / jnp.sum(slope * curvature(slope))
        by_spread = jnp.sqrt(jnp.mean(self.space.offsets(theta) ** 2) / jnp.sum(slope**2))  # where it doesn't curve
        step = jnp.where(jnp.isfinite(newton) & (newton > 0), newton, by_spread)
        tried = self.penalties(self.space.project(lowest - step * RUNGS[:, None].astype(theta.dtype) * slope))
        return jnp.minimum(penalties.min(), jnp.where(jnp.isfinite(tried), tried, jnp.inf).min())

    def penalty_excess(self, theta: Array, weights: Array | None = None) -> Array:
        """`λ₁·E r` above its lowest value, so that a constant in `r` counts for nothing."""
        lowest = jnp.zeros((), theta.dtype) if self.free_mass else self._lowest_penalty(theta)
        rounding = jnp.finfo(theta.dtype).eps * jnp.abs(lowest)
        return self.lambda1 * jnp.maximum(mean_over(self.penalties(theta) - lowest, weights), rounding)

    def risk_scale(self, theta: Array, outputs: Any, weights: Array | None = None) -> Array:
        """What the risk's curvature charges for drawing the particles a tenth of the way to their centre."""
        offsets, finest = self.space.offsets(theta), RESOLUTION * jnp.finfo(theta.dtype).eps * jnp.abs(theta)
        shift = OFF_CENTRE * offsets.std(axis=0, keepdims=True) + finest.mean(axis=0, keepdims=True)
        inward = self.space.tangent(theta, shift - SHRINKAGE * offsets)
        risks = lax.map(
            lambda times: self._risk_after(theta, times * inward, weights), jnp.arange(3, dtype=theta.dtype)
        )
        curvature, rounding = (risks[0] - risks[1]) + (risks[2] - risks[1]), jnp.finfo(theta.dtype).eps * risks[0]
        by_hops = self._hop_scale(theta, weights) if self.space.choices else 0
        return jnp.nan_to_num(jnp.maximum(jnp.abs(curvature) / 2, jnp.abs(rounding)), posinf=0.0) + by_hops

    def _risk_after(self, theta: Array, move: Array, weights: Array | None) -> Array:
        """On an edge of the loss, to move a whole atom may cost without limit. So half moves twice as far."""
        if not self.offers.edged:
            return self.measure(self.space.project(theta + move), weights)[0]
        pool = jnp.concatenate([theta, self.space.project(theta + 2 * move)])
        return self.measure(pool, None if weights is None else jnp.tile(weights, 2) / 2)[0]

    def _hop_scale(self, theta: Array, weights: Array | None) -> Array:
        """Finite leaves can't shrink. For them it is what random changes of as much variance do to `V`."""
        normal = normal_like(fixed_key(jnp, Purpose.VERDICT), theta[:, :1])[:, 0]
        pool = jnp.concatenate([theta, self.space.choices.hopped(theta, normal)])
        before, after = jnp.split(self.first_variation(theta, weights)(pool)[0], 2)
        return SHRINKAGE**2 * jnp.nan_to_num(jnp.abs(after - before), posinf=0.0).mean()

    def scale(self, theta: Array, outputs: Any, weights: Array | None = None) -> Array:
        """The size of the energy, which errors in the objective are held against.

        It is multiplied as the objective is. A constant in the risk or the regulariser leaves it alone, and so do
        the origin and the units of θ.
        """
        heat = self.heat + self.lambda2 * math.log(self.space.choices.combinations) if self.space.choices else self.heat
        return self.risk_scale(theta, outputs, weights) + self.penalty_excess(theta, weights) + heat
