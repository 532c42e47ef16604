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
from pdajax._samplers.curvature import measure_noise, probe
from pdajax._samplers.target import Chain, Target
from pdajax._trees import STATIC, Scalar, Schedule, wrap_callables

Carry = TypeVar("Carry")
Evaluation = tuple[Array, Array]

PREDRAWN_ENTRIES = 2**20


class Moved(NamedTuple):
    theta: Array
    chain: Any
    step_size: Array
    grad_evals: Array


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

    def _run(
        self, target: Target, theta: Array, chain: Chain, t: Array, key: Array, fresh: Any = False
    ) -> Moved:
        """Take `num_steps` steps. Only the choice of step size sums over particles, before the scan.

        A `fresh` velocity has had no half kick yet, so the first, merged, kick is cut to half.
        """
        for_first, for_moves = jax.random.split(key)
        first = target.evaluate(theta, for_first)
        probes = jnp.int32(0)
        if self.step_size is None:
            chain, probes = probe(target, theta, first[1], chain, for_first)
            if target.heat_budget is not None:
                chain, probes = measure_noise(target, theta, first[1], chain, for_first), probes + 1
            step = self._safe_step(target, chain)
        else:
            step = at_step(self.step_size, t, theta.dtype)
        velocity = chain.velocity if fresh is False else chain.velocity + fresh * step / 2 * first[1]
        theta, velocity, evals = self._move(target, theta, velocity, first, step, for_moves)
        return Moved(theta, chain._replace(velocity=velocity), step, probes + evals)

    def _repeat(
        self, target: Target, theta: Array, chain: Chain, t: Array, key: Array, count: Any, fresh: bool
    ) -> Moved:
        """`_run`, `count` times over, choosing the step anew each time."""

        def once(index: Array, last: Moved) -> Moved:
            moved = self._run(
                target, last.theta, last.chain, t, jax.random.fold_in(key, index), fresh & (index == 0)
            )
            return moved._replace(grad_evals=last.grad_evals + moved.grad_evals)

        return lax.fori_loop(0, count, once, Moved(theta, chain, jnp.zeros((), theta.dtype), jnp.int32(0)))

    def _scan(
        self, update: Callable[[Carry, Array, Array, Array], Carry], start: Carry, theta: Array, key: Array
    ) -> Carry:
        """Scan `update(carry, k, ζ, key)` over the steps `k`, with standard normal `ζ` shaped as `theta`.

        A small draw costs mostly overhead, so small ones are made together. The values are the same.
        """

        def draw(key: Array) -> Array:
            return jax.random.normal(key, theta.shape, theta.dtype)

        for_noise, for_update = jax.random.split(key, (2, self.num_steps))
        together = self.num_steps * theta.size <= PREDRAWN_ENTRIES

        def body(carry: Carry, inputs: tuple[Array, Array, Array]) -> tuple[Carry, None]:
            k, noise, key = inputs
            return update(carry, k, noise if together else draw(noise), key), None

        noise = jax.vmap(draw)(for_noise) if together else for_noise
        return lax.scan(body, start, (jnp.arange(self.num_steps), noise, for_update))[0]


def gradient_at(target: Target, theta: Array, k: Array, first: Evaluation, key: Array) -> Array:
    """`∇U` at step `k`. Step 0 has it already."""
    return lax.cond(k == 0, lambda: first[1], lambda: target.evaluate(theta, key)[1])


def checked_sampler(sampler: Any, dtype: Any) -> Sampler:
    if not isinstance(sampler, Sampler):
        raise TypeError(f"sampler must be Langevin(...), KineticLangevin(...) or MALA(...), got {sampler!r}.")
    return sampler._checked(dtype)
