"""What every sampler offers: one pure update, and the step that suits a curvature."""

import abc
import dataclasses
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from pdajax._base.checks import as_scalar, check_count
from pdajax._base.limits import NUMBERS
from pdajax._base.random import subkey
from pdajax._base.traced import traced
from pdajax._base.trees import STATIC, Scalar, Schedule, wrap_callables
from pdajax._samplers.target import Chain, Point, Target, Trip


class Pace(NamedTuple):
    """The numbers that stay fixed through one scan."""

    step: Array
    damping: Array  # friction × step: about the share of the velocity that one update forgets


@dataclass(frozen=True, kw_only=True)
class Sampler(abc.ABC):
    num_steps: int = field(default=10, metadata=STATIC)
    step_size: Scalar | Schedule | None = None

    _adjusted: ClassVar[bool] = False  # whether it accepts or rejects its own moves
    _info: ClassVar[Any] = Trip  # what an update reports: a named tuple with a number for each particle

    def __post_init__(self) -> None:
        wrap_callables(self, "step_size")

    @abc.abstractmethod
    def _update(
        self, target: Target, point: Point, velocity: Array, pace: Pace, noise: Array, key: Array
    ) -> tuple[Point, Array, Any]:
        """One update, from standard normal `noise`: the new point and velocity, and its `_info`."""

    @abc.abstractmethod
    def _safe_step(self, target: Target, theta: Array, chain: Chain) -> Array:
        """The step for the curvature and the noise that the chain has measured."""

    @abc.abstractmethod
    def _curvature_for(self, step: Array, size: int) -> Array:
        """The curvature whose safe step this is, for independent particles of `size` numbers."""

    def _pace(self, target: Target, theta: Array, step: Array) -> Pace:
        return Pace(step, jnp.ones_like(step))

    def _checked(self, dtype: Any) -> Self:
        check_count("num_steps", self.num_steps)
        NUMBERS.check("The sampler's num_steps", self.num_steps)
        return dataclasses.replace(self, step_size=as_schedule("step_size", self.step_size, dtype))


def step_keys(key: Array, k: Array | int) -> tuple[Array, Array]:
    """For inner step `k`, a key for its noise and a key for its gradient."""
    return subkey(key, 2 * k), subkey(key, 2 * k + 1)


def as_schedule(name: str, value: Any, dtype: Any, *, allow_zero: bool = False) -> Any:
    """A number, a traced function of the outer step, or `None`."""
    if not callable(value):
        return None if value is None else as_scalar(name, value, dtype, allow_zero=allow_zero)
    as_scalar(f"{name}(1)", value(np.int32(1)), dtype, allow_zero=True)
    return traced(f"schedule `{name}`", value, np.int32(1))


def at_step(value: Any, t: Array, dtype: Any) -> Array:
    """A number, or a schedule's value at outer step `t`."""
    return jnp.asarray(value(t) if callable(value) else value, dtype)


def checked_sampler(sampler: Any, dtype: Any) -> Sampler:
    if not isinstance(sampler, Sampler):
        raise TypeError(f"sampler must be Langevin(...), KineticLangevin(...) or MALA(...), got {sampler!r}.")
    return sampler._checked(dtype)
