"""What a domain answers. It must give four methods. The rest have the answers of flat space, or refuse."""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from pdajax._base.checks import require
from pdajax._geometry.rules import Axis, line

Transport = Callable[[Array], Array]  # carries a tangent vector from the start of a move to its end


class Uncovered(TypeError):
    """A domain that gives no boxes."""


class Balls(NamedTuple):
    """A neighbourhood of each row of `points`, of any radius, whose volume inside the domain is known exactly."""

    points: Array
    squared_distance: Callable[[Array], Array]  # from differences, whose last axis is the columns
    log_volume: Callable[[Array], Array]  # from each ball's radius


class Pair(NamedTuple):
    """For two points a squared distance `D` apart, and the matrix `A` of `Domain._drift`."""

    square: Array  # D
    away: Array  # A·∇D
    back: Array  # A′·∇′D
    trace: Array | int  # of A·∇∇′D·A′


class Domain(abc.ABC):
    """A frozen dataclass. Its methods take one leaf of every particle, flattened to a matrix."""

    _bounded: ClassVar[bool] = True
    _penalised: ClassVar[bool] = True  # whether the default regulariser counts its numbers
    _discrete: ClassVar[bool] = False  # whether it is a list of `_values`

    @abc.abstractmethod
    def _project(self, theta: Array) -> Array:
        """A point of the domain that is near, and is θ itself if that is in it."""

    @abc.abstractmethod
    def _move(self, theta: Array, shift: Array) -> tuple[Array, Transport]:
        """Travel freely by a tangent `shift`. This is reversible and keeps volume, as samplers need."""

    @abc.abstractmethod
    def _uniform(self, normal: Array) -> Array:
        """Uniform draws, from standard normal ones."""

    @abc.abstractmethod
    def _check(self, shape: tuple[int, ...]) -> None:
        """Raise unless it can hold a leaf of this shape."""

    def _fitted(self, xp: Any, shape: tuple[int, ...], dtype: Any) -> Self:
        """With its numbers as rows that broadcast against such a matrix."""
        return type(self)(
            **{k: xp.broadcast_to(xp.asarray(v, dtype), shape).reshape(1, -1) for k, v in vars(self).items()}
        )

    def _shape(self, size: int) -> tuple[int, ...]:
        """That of the leaf that its own numbers suggest. If it has none, a vector of `size`."""
        return np.broadcast_shapes(*map(np.shape, vars(self).values())) if vars(self) else (size,)

    def _dimension(self, size: int) -> int:
        """In how many directions a leaf of `size` numbers can move."""
        return size

    def _tangent(self, theta: Array, vector: Array) -> Array:
        return vector

    def _downhill(self, theta: Array, gradient: Array) -> Array:
        """From a tangent gradient, that of the function after `_project`. Its signs say which walls are pressed."""
        return gradient

    def _values(self) -> Array:
        """If it is discrete, a row for each."""
        raise NotImplementedError

    def _inside(self, theta: Array) -> Array:
        """As `_project`, but with no jump, so that a descent's move is the difference between its ends."""
        return self._project(theta)

    def _retracted(self, theta: Array) -> Array:
        """For a point of the domain, itself. Its derivative leaves out directions that lead off it, but for walls."""
        return self._inside(theta) if self._dimension(theta.shape[1]) < theta.shape[1] else theta

    def _following(self, theta: Array) -> tuple[Array, Array]:
        """The same points, with a derivative in the domain's own numbers that carries them along with it.

        Also the log of the factor by which that stretches the volume at each, up to a constant. Its value is 0.
        """
        return theta, jnp.zeros_like(theta[:, 0])

    def _period(self) -> Array | float:
        """Of each number, or 0 if it doesn't wrap around."""
        return 0.0

    def _gathered(self, theta: Array) -> Array:
        """The same points, in coordinates whose plain mean and variance are theirs."""
        return theta

    def _walls(self) -> tuple[Any, Any] | None:
        """The least and the most that each number may be, if particles can press against those."""
        return None

    def _extent(self, size: int) -> Array | float:
        """About the standard deviation of one number, when the leaf is uniform in the domain."""
        return size**-0.5

    def _longest_move(self, size: int) -> float:
        """In one number, that `_move` will seldom refuse."""
        return math.inf

    def _outflow(self, theta: Array, gradient: Array) -> tuple[Array, Array] | None:
        """`div f` and `f·gradient`, for flows `f` that carry the particles apart inside the domain, one to a column.

        In a tight cluster `div f` is 1. With no flows, the status can't see that particles are too cold.
        """
        return None

    def _balls(self, theta: Array) -> Balls:
        """For an estimate of the entropy, in units of the particles' spread."""
        raise TypeError(f"The entropy can't be estimated on a {type(self).__name__}.")

    def _drift(self, theta: Array, score: Array) -> Array:
        """`A·score + div A`, for a symmetric matrix `A(θ)` that keeps vectors along the domain, and stops at walls."""
        raise TypeError(f"There is no kernel discrepancy on a {type(self).__name__}.")

    def _pair(self, a: Array, b: Array) -> Pair:
        return Pair(jnp.sum((a - b) ** 2), 2 * (a - b), 2 * (b - a), -2 * a.size)

    def _axes(self, size: int, radius: float, count: int) -> list[Axis]:
        """Rules of about `count` points, whose product covers the domain."""
        raise TypeError(f"There is no quadrature on a {type(self).__name__}.")

    def _cover(self, size: int) -> tuple[Any, Any]:
        """The lower and the upper corners of boxes, one to a row, that `_charted` maps onto the domain."""
        raise Uncovered(f"There is no proof on a {type(self).__name__}.")

    def _charted(self, coordinates: Array) -> tuple[Array, Array | float]:
        """The point, and the log of the domain's volume for a unit of a box's."""
        return coordinates, 0.0

    def _placed(self, coordinates: list[np.ndarray]) -> list[np.ndarray]:
        """The leaf's numbers, from a coordinate on each of its `_axes`."""
        return coordinates


class Free(Domain):
    """Everywhere. Users write `None`."""

    _bounded: ClassVar[bool] = False

    def _project(self, theta: Array) -> Array:
        return theta

    def _move(self, theta: Array, shift: Array) -> tuple[Array, Transport]:
        return theta + shift, unchanged

    def _uniform(self, normal: Array) -> Array:
        return normal

    def _check(self, shape: tuple[int, ...]) -> None:
        """Any shape will do."""

    def _balls(self, theta: Array) -> Balls:
        size, spread = theta.shape[1], positive(theta.std(axis=0, keepdims=True))
        return Balls(
            (theta - column_means(theta)) / spread,
            lambda gap: jnp.sum(gap**2, axis=-1),
            lambda radius: log_ball(size) + size * jnp.log(radius) + jnp.log(spread).sum(),
        )

    def _drift(self, theta: Array, score: Array) -> Array:
        return score

    def _axes(self, size: int, radius: float, count: int) -> list[Axis]:
        return [line(radius, count)] * size

    def _cover(self, size: int) -> tuple[Any, Any]:
        return np.full((1, size), -np.inf), np.full((1, size), np.inf)


def unchanged(vector: Array) -> Array:
    return vector


def column_means(values: Array) -> Array:
    return values.mean(axis=0, keepdims=True)


def positive(spread: Array) -> Array:
    return spread.clip(min=jnp.finfo(spread.dtype).tiny)


def log_ball(size: int) -> float:
    """The volume of the unit ball."""
    return size / 2 * math.log(math.pi) - math.lgamma(size / 2 + 1)


def check_numbers(name: str, value: Any, shape: tuple[int, ...]) -> None:
    """They are finite, and broadcast to a leaf of this shape."""
    if np.ndim(value) > len(shape) or any(
        a not in (1, b) for a, b in zip(np.shape(value)[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"{name} has shape {np.shape(value)}, which doesn't fit a leaf of shape {shape}.")
    require(lambda v: abs(v) < np.inf, value, message=lambda *_: f"{name} must be finite, got {value}.")
