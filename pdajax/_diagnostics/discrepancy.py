"""A kernel Stein discrepancy between particles and the density `exp(−V/λ₂)` that they themselves define.

Let `s = −∇V/λ₂`. For a symmetric matrix `A(θ)` that keeps vectors along the domain and stops them at walls,
integration by parts gives `E[b·g + trace(A·∇g)] = 0` for every field `g`, with the *drift* `b = A·s + div A`.
The discrepancy is the largest mean of that over the particles, for `g` in the unit ball of a kernel `φ(D)`, where
`D` is a squared distance. Its square is the mean over all pairs of

    φ·b·b′ + φ′·(b·u′ + b′·u + m) + φ″·u·u′,        u = A·∇D,   u′ = A′·∇′D,   m = trace(A·∇∇′D·A′)

Each domain gives its `A` and its `D`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pdajax._base.checks import as_scalar
from pdajax._base.compile import compiled
from pdajax._base.trees import PyTree, Scalar, flatten, working_dtype
from pdajax._diagnostics.energy import weighed
from pdajax._diagnostics.ensemble import needed_multipliers, takes_sweeps
from pdajax._geometry.space import Space
from pdajax._objectives.lagrangian import lagrangian
from pdajax._objectives.prepare import objective_of
from pdajax._objectives.statement import Statement
from pdajax._objectives.tiles import on_pairs, sum_tiles, tile_rows


@takes_sweeps
def kernel_gradient_discrepancy(
    problem: Statement, particles: Any, *, bandwidth: Scalar = 1.0, weights: Any = None
) -> Array:
    """How far the particles are from stationary, from their gradients alone. It takes every objective with λ₂ > 0.

    It is the kernel Stein discrepancy for the optimum's score `−∇V/λ₂`: the root of the mean over all pairs, with
    the kernel `(1 + ‖θ − θ′‖²/bandwidth²)^(−½)`. For draws from the optimum it falls as `1/√M`. It is blind to how
    distant wells share the mass. It takes bounded memory, and `O(M²p)` time. `particles` and `weights` are as for
    `energy`.

    Example:
        ```python
        assert pdajax.kernel_gradient_discrepancy(problem, particles) > 0
        ```
    """
    holder, user = particles, "kernel_gradient_discrepancy"
    problem, particles, weights = weighed(problem, holder, weights, user)
    multipliers = needed_multipliers(holder, problem, user)
    as_scalar("lambda2", problem.lambda2, working_dtype(particles))
    return _discrepancy(
        particles, problem, weights, multipliers, as_scalar("bandwidth", bandwidth, working_dtype(particles))
    )


def _stein_kernel(space: Space, bandwidth: Array, one: tuple[Array, Array], other: tuple[Array, Array]) -> Array:
    """For two particles, each with its drift."""
    terms = []
    for domain, a, drift_a, b, drift_b in zip(
        space.domains, *(space.blocks(v[None]) for v in one + other), strict=True
    ):
        square, u_a, u_b, trace = domain._pair(a, b)
        terms.append((square, jnp.sum(drift_a * u_b + drift_b * u_a) + trace, jnp.sum(u_a * u_b)))
    square, first, second = (sum(by_leaf) / bandwidth**2 for by_leaf in zip(*terms, strict=True))
    phi = jax.lax.rsqrt(1 + square)
    return phi * jnp.sum(one[1] * other[1]) - phi**3 / 2 * first + 3 * phi**5 / 4 * second / bandwidth**2


@compiled
def _discrepancy(
    particles: PyTree, problem: Statement, weights: Array | None, multipliers: Any, bandwidth: Array
) -> Array:
    objective = lagrangian(objective_of(problem, particles), multipliers)
    space, theta = objective.space, objective.space.project(flatten(particles))
    score = -objective.field(theta, weights).gradient / problem.lambda2
    drift = space.drift(theta, score)
    kernel, rows = functools.partial(_stein_kernel, space, bandwidth), (theta, drift)

    shares = jnp.full_like(theta[:, 0], 1 / len(theta)) if weights is None else weights

    def term(tile: Any, fresh: Array) -> Array:
        return jnp.where(fresh[None], on_pairs(kernel, rows, tile[0]) * tile[1][None], 0).sum(axis=1)

    sums = sum_tiles(term, (rows, shares), tile_rows(kernel, rows, rows), jnp.zeros_like(shares))
    return jnp.sqrt(jnp.maximum(jnp.sum(shares * sums), 0))
