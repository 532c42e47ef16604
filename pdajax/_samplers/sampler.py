"""What the samplers share: choosing the step, and scanning over it."""

import abc
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdajax._checks import as_schedule, check_count
from pdajax._random import normal_like, subkey
from pdajax._samplers.curvature import measure_noise, probe
from pdajax._samplers.target import Chain, Target
from pdajax._trees import STATIC, Scalar, Schedule, wrap_callables

Carry = TypeVar("Carry")
Evaluation = tuple[Array, Array]

STEPS_PER_PROBE = 8  # a shorter scan doesn't measure the curvature at every outer step...
SETTLING = 100  # ...once this many have passed, and the potential changes slowly


class Moved(NamedTuple):
    theta: Array
    chain: Any
    step_size: Array
    grad_evals: Array
    first: Any = None  # U and ∇U where the particles began


def at_step(value: Any, t: Array, dtype: Any) -> Array:
    """A number, or a schedule's value at outer step `t`."""
    return jnp.asarray(value(t) if callable(value) else value, dtype)


@dataclass(frozen=True, kw_only=True)
class Sampler(abc.ABC):
    num_steps: int = field(default=10, metadata=STATIC)
    step_size: Scalar | Schedule | None = None

    def __post_init__(self) -> None:
        wrap_callables(self, "step_size")

    @abc.abstractmethod
    def _safe_step(self, target: Target, chain: Chain) -> Array: ...

    @abc.abstractmethod
    def _move(
        self, target: Target, theta: Array, velocity: Array, first: Evaluation, step: Array, key: Array
    ) -> tuple[Array, Array, int]:
        """The new positions and velocities, and the gradients spent, `first` among them."""

    def _checked(self, dtype: Any) -> Self:
        check_count("num_steps", self.num_steps)
        return dataclasses.replace(self, step_size=as_schedule("step_size", self.step_size, dtype))

    def _run(self, target: Target, theta: Array, chain: Chain, t: Array, key: Array, fresh: Any = False) -> Moved:
        """Take `num_steps` steps. Only the choice of step size sums over particles, before the scan.

        A `fresh` velocity has had no half kick yet, so the first, merged, kick is cut to half.
        """
        for_first = step_keys(key, 0)[1]
        first = target.evaluate(theta, for_first)
        probes = jnp.int32(0)
        if self.step_size is None:
            period = max(STEPS_PER_PROBE // self.num_steps, 1)
            due = (t <= SETTLING) | (t % period == 0)
            chain, probes = probe(target, theta, first[1], chain, for_first, due)
            if target.heat_budget is not None:
                chain, probes = measure_noise(target, theta, first[1], chain, for_first), probes + 1
            step = self._safe_step(target, chain)
        else:
            step = at_step(self.step_size, t, theta.dtype)
        velocity = chain.velocity if fresh is False else chain.velocity + fresh * step / 2 * first[1]
        theta, velocity, evals = self._move(target, theta, velocity, first, step, key)
        return Moved(theta, chain._replace(velocity=velocity), step, probes + evals, first)

    def _repeat(
        self, target: Target, theta: Array, chain: Chain, t: Array, key: Array, count: Any, fresh: bool
    ) -> Moved:
        """`_run`, `count` times over, choosing the step anew each time."""

        def once(index: Array, last: Moved) -> Moved:
            moved = self._run(target, last.theta, last.chain, t, jax.random.fold_in(key, index), fresh & (index == 0))
            return moved._replace(grad_evals=last.grad_evals + moved.grad_evals, first=None)

        return lax.fori_loop(0, count, once, Moved(theta, chain, jnp.zeros((), theta.dtype), jnp.int32(0)))

    def _scan(
        self, update: Callable[[Carry, Array, Array, Array], Carry], start: Carry, theta: Array, key: Array
    ) -> Carry:
        """Scan `update(carry, k, ζ, key)` over the steps `k`, with standard normal `ζ` shaped as `theta`."""

        def body(carry: Carry, inputs: tuple[Array, Array, Array]) -> tuple[Carry, None]:
            k, for_noise, for_update = inputs
            return update(carry, k, normal_like(for_noise, theta), for_update), None

        steps = jnp.arange(self.num_steps)
        return lax.scan(body, start, (steps, *step_keys(key, steps)))[0]


def step_keys(key: Array, k: Array | int) -> tuple[Array, Array]:
    """For inner step `k`, a key for its noise and a key for its gradient."""
    return subkey(key, 2 * k), subkey(key, 2 * k + 1)


def gradient_at(target: Target, theta: Array, k: Array, first: Evaluation, key: Array) -> Array:
    """`∇U` at step `k`. Step 0 has it already."""
    return lax.cond(k == 0, lambda: first[1], lambda: target.evaluate(theta, key)[1])


def checked_sampler(sampler: Any, dtype: Any) -> Sampler:
    if not isinstance(sampler, Sampler):
        raise TypeError(f"sampler must be Langevin(...), KineticLangevin(...) or MALA(...), got {sampler!r}.")
    return sampler._checked(dtype)
