"""What a sampler is given, how it travels through that, and what it remembers between calls."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from pdajax._base.random import normal_beside
from pdajax._base.trees import Scalar, row_dots, safe_sqrt
from pdajax._geometry.domain import Transport
from pdajax._geometry.space import Space


class Point(NamedTuple):
    """Particles, one to a row, with the potential there."""

    theta: Array
    value: Array  # U of each particle; or, if they are coupled, one number: their energy
    gradient: Array  # ∇U of each particle
    extra: Any = None  # whatever else the target found there


class Target(NamedTuple):
    """The density `exp(−U/τ)`.

    Attributes:
        evaluate: `(θ, key, the extra of the point before) ↦ Point`.
        space: Where the particles live.
        temperature: τ.
        confinement: μ, the curvature of the regulariser.
        coupled: Whether one particle's gradient depends on the others.
        subsampled: Whether `evaluate` is an estimate, which depends on its key.
        budget: How much energy, for each particle, inexact steps may add.
        friction: The friction that suits it, over √μ. At 2 the slowest oscillation would just be damped.
        extra: The extra to start from.
        adapt: `(extra, damping) ↦ extra` after each update, for a target that changes as it is sampled.
        halves: `θ ↦` the gradients on the two halves of a subsample, if no key gives another.
    """

    evaluate: Callable[[Array, Array, Any], Point]
    space: Space
    temperature: Array
    confinement: Array
    coupled: bool = False
    subsampled: bool = False
    budget: Scalar = 0.0
    friction: float = 3.0
    extra: Any = None
    adapt: Callable[[Any, Array], Any] = lambda extra, _: extra
    halves: Callable[[Array], list[Array]] | None = None


class Trip(NamedTuple):
    """What a move shows of the potential, for each particle. Trips add up."""

    length: Array  # ‖Δθ‖²
    change: Array  # ‖ΔG‖², with G the gradient


def travel(target: Target, start: Point, shift: Array, key: Array) -> tuple[Point, Transport, Trip]:
    """Move by `shift`. The transport carries a vector, such as the velocity, along with the particles."""
    theta, transport = target.space.move(start.theta, shift)
    end = target.evaluate(theta, key, start.extra)
    change = end.gradient - transport(start.gradient)
    return end, transport, Trip(row_dots(shift, shift), row_dots(change, change))


class Chain(NamedTuple):
    velocity: Array
    direction: Array  # the stiffest direction found so far
    curvature: Array  # Λ, or 0 before it is first measured
    noise: Array  # the variance of a subsampled gradient, over the target's budget

    @property
    def per_particle(self) -> tuple[str, ...]:
        return "velocity", "direction"


def start_chain(space: Space, theta: Array, temperature: Scalar, key: Array) -> Chain:
    noise, zero = space.tangent(theta, normal_beside(key, theta)), jnp.zeros((), theta.dtype)
    return Chain(safe_sqrt(temperature) * noise, noise, zero, zero)
