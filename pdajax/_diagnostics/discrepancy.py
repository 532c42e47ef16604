"""A kernel Stein discrepancy between particles and the density `exp(−V/λ₂)` that they themselves define.

Let `s = −∇V/λ₂`. For a symmetric matrix `A(θ)` that keeps vectors along the domain and stops them at walls,
integration by parts gives `E[b·g + trace(A·∇g)] = 0` for every field `g`, with the *drift* `b = A·s + div A`.
The discrepancy is the largest mean of that over the particles, for `g` in the unit ball of a kernel `φ(D)`, where
`D` is a squared distance. Its square is the mean over all pairs of

    φ·b·b′ + φ′·(b·u′ + b′·u + m) + φ″·u·u′,        u = A·∇D,   u′ = A′·∇′D,   m = trace(A·∇∇′D·A′)

| Leaf   | A                            | D                                  |
| free   | I                            | ‖θ − θ′‖²                          |
| torus  | I                            | the same, between points of circles |
| sphere | I − θθᵀ                      | ‖θ − θ′‖²                          |
| box    | a parabola, 0 at either wall | ‖θ − θ′‖²                          |
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pdajax._checks import as_scalar
from pdajax._compile import compiled
from pdajax._objectives.prepare import objective_of, prepare
from pdajax._objectives.tiles import on_pairs, sum_tiles, tile_rows
from pdajax._problem import AnyProblem
from pdajax._space import Space
from pdajax._trees import PyTree, Scalar, flatten, working_dtype
from pdajax.domains import Box, Sphere, Torus


def kernel_gradient_discrepancy(problem: AnyProblem, particles: PyTree, *, bandwidth: Scalar = 1.0) -> Array:
    """How far the particles are from stationary, from their gradients alone. It takes every objective with λ₂ > 0.

    It is the kernel Stein discrepancy for the optimum's score `−∇V/λ₂`: the root of the mean over all pairs, with
    the kernel `(1 + ‖θ − θ′‖²/bandwidth²)^(−½)`. For draws from the optimum it falls as `1/√M`. It is blind to how
    distant wells share the mass. It takes bounded memory, and `O(M²p)` time.

    Example:
        ```python
        assert pdajax.kernel_gradient_discrepancy(problem, particles) > 0
        ```
    """
    problem, particles = prepare(problem, particles)
    as_scalar("lambda2", problem.lambda2, working_dtype(particles))
    return _discrepancy(particles, problem, as_scalar("bandwidth", bandwidth, working_dtype(particles)))


def _parabola(box: Box, theta: Array) -> Array:
    return 4 * (theta - box.lower) * (box.upper - theta) / (box.upper - box.lower) ** 2


def _drift(domain: Any, theta: Array, score: Array) -> Array:
    """`b`, on one leaf."""
    match domain:
        case Sphere():
            return score - (theta.shape[1] - 1) * theta
        case Box(lower=lower, upper=upper):
            return _parabola(domain, theta) * score + 4 * (lower + upper - 2 * theta) / (upper - lower) ** 2
    return score


def _geometry(domain: Any, a: Array, b: Array) -> tuple[Array, Array, Array, Array | int]:
    """`D`, `u`, `u′` and `m`, for one leaf of two particles, each as a matrix of one row."""
    gap = a - b
    match domain:
        case Torus(period=period):
            radius = period / (2 * math.pi)
            chord, u = 2 * radius * jnp.sin(gap / (2 * radius)), 2 * radius * jnp.sin(gap / radius)
            return jnp.sum(chord**2), u, -u, -2 * jnp.cos(gap / radius).sum()
        case Sphere():
            cos = jnp.sum(a * b)
            return jnp.sum(gap**2), 2 * (cos * a - b), 2 * (cos * b - a), -2 * (a.size - 2 + cos**2)
        case Box():
            at_a, at_b = _parabola(domain, a), _parabola(domain, b)
            return jnp.sum(gap**2), 2 * at_a * gap, -2 * at_b * gap, -2 * jnp.sum(at_a * at_b)
    return jnp.sum(gap**2), 2 * gap, -2 * gap, -2 * a.size


def _stein_kernel(space: Space, bandwidth: Array, one: tuple[Array, Array], other: tuple[Array, Array]) -> Array:
    """For two particles, each with its drift."""
    terms = []
    for domain, a, drift_a, b, drift_b in zip(
        space.domains, *(space.blocks(v[None]) for v in one + other), strict=True
    ):
        square, u_a, u_b, trace = _geometry(domain, a, b)
        terms.append((square, jnp.sum(drift_a * u_b + drift_b * u_a) + trace, jnp.sum(u_a * u_b)))
    square, first, second = (sum(by_leaf) / bandwidth**2 for by_leaf in zip(*terms, strict=True))
    phi = jax.lax.rsqrt(1 + square)
    return phi * jnp.sum(one[1] * other[1]) - phi**3 / 2 * first + 3 * phi**5 / 4 * second / bandwidth**2


@compiled
def _discrepancy(particles: PyTree, problem: AnyProblem, bandwidth: Array) -> Array:
    objective = objective_of(problem, particles)
    space, theta = objective.space, objective.space.project(flatten(particles))
    score = -objective.field(theta).gradient / problem.lambda2
    drift = jnp.concatenate(list(map(_drift, space.domains, space.blocks(theta), space.blocks(score))), axis=1)
    kernel, rows = functools.partial(_stein_kernel, space, bandwidth), (theta, drift)

    def term(tile: tuple[Array, Array], fresh: Array) -> Array:
        return jnp.where(fresh[None], on_pairs(kernel, rows, tile), 0).sum(axis=1)

    sums = sum_tiles(term, rows, tile_rows(kernel, rows, rows), jnp.zeros_like(theta[:, 0]))
    return jnp.sqrt(jnp.maximum(sums.sum(), 0)) / len(theta)
