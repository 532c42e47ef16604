"""The best masses for particles that stand still: a convex problem, whose gradient is `V`."""

import jax
import jax.numpy as jnp
from jax import Array, lax

RIDGE = 64  # roundings added to the Hessian's diagonal, which is about what factorising it loses
PATH_STEPS, MOST_STEPS = 18, 64  # under a stiff Hessian, a step can do little more than halve a mass
CENTRING = 0.15  # each step aims at this share of the present barrier, so that the last is near rounding
TO_BOUNDARY = 0.99
PANEL = 32  # rows eliminated together, so that most of the work is a matrix product


def solve_positive(matrix: Array, right: Array) -> Array:
    """`matrix⁻¹·right` for a positive definite matrix."""
    return lax.platform_dependent(matrix, right, cpu=_by_elimination, default=_by_cholesky)


def _by_cholesky(matrix: Array, right: Array) -> Array:
    return jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(matrix), True), right)


def _by_elimination(matrix: Array, right: Array) -> Array:
    """Gauss–Jordan. LAPACK's threads spin while they wait for one another: on a busy CPU it ran 50 times slower."""
    size, spare = len(matrix), -len(matrix) % PANEL
    padded = jnp.pad(matrix, (0, spare)) + jnp.diag(jnp.arange(size + spare) >= size)

    def eliminate(index: Array, system: Array) -> Array:
        first = index * PANEL

        def pivot(i: Array, panel: Array) -> Array:
            row = panel[i] / panel[i, first + i]
            return (panel - jnp.outer(panel[:, first + i], row)).at[i].set(row)

        panel = lax.fori_loop(0, PANEL, pivot, lax.dynamic_slice_in_dim(system, first, PANEL))
        system -= lax.dynamic_slice_in_dim(system, first, PANEL, axis=1) @ panel
        return lax.dynamic_update_slice_in_dim(system, panel, first, axis=0)

    system = jnp.concatenate([padded, jnp.pad(right, ((0, spare), (0, 0)))], axis=1)
    return lax.fori_loop(0, len(padded) // PANEL, eliminate, system)[:size, len(padded) :]


def separations(hessian: Array) -> Array:
    """The squared distance between each two particles' effects, in the Hessian's own metric."""
    own = jnp.diag(hessian)
    return own[:, None] + own[None] - 2 * hessian


def _centred(hessian: Array, weights: Array) -> Array:
    """The same form on changes that keep the total mass. It is positive for kernels such as `−‖θ − θ′‖` too."""
    shares = weights / weights.sum()
    mean = hessian @ shares
    return hessian - mean[:, None] - mean[None] + shares @ mean


def _longest(value: Array, change: Array) -> Array:
    """The share of a change, up to all of it, that keeps every value positive."""
    return 1 / jnp.maximum(jnp.max(-change / value) / TO_BOUNDARY, 1)


def newton_masses(weights: Array, value: Array, hessian: Array, allowed: Array, *, free_mass: bool) -> Array:
    """Minimise `V·d + ½·dᵀH·d` over `weights + d ≥ 0`, by a primal–dual interior-point method.

    Only the `allowed` particles may have mass. Unless it is free, its total stays as it is.
    """
    eps, tiny, total = jnp.finfo(value.dtype).eps, jnp.finfo(value.dtype).tiny, weights.sum()
    sizes = jnp.abs(jnp.diag(hessian))
    if not free_mass:
        hessian, value = _centred(hessian, weights), value - weights @ value / total
    hessian += jnp.diag(RIDGE * eps * (sizes + jnp.abs(jnp.diag(hessian))))
    hessian = jnp.where(allowed[:, None] & allowed[None], hessian, 0)
    value, own = jnp.where(allowed, value, 0), jnp.diag(hessian)

    def follow(point: tuple[Array, Array]) -> tuple[Array, Array]:
        """A Newton step on `gradient − level = slack` and `mass·slack = barrier`."""
        mass, slack = point
        barrier = CENTRING * jnp.sum(allowed * mass * slack) / allowed.sum()
        pull = allowed * (barrier / mass - value - hessian @ (mass - weights))
        change, by_level = solve_positive(hessian + jnp.diag(slack / mass), jnp.stack([pull, allowed], axis=1)).T
        if not free_mass:
            change -= by_level * (jnp.sum(allowed * mass) + change.sum() - total) / by_level.sum()
        easing = allowed * (barrier / mass - slack - slack / mass * change)
        share = jnp.minimum(_longest(mass, change), _longest(slack, easing))
        moved = mass + share * change, slack + share * easing
        return jax.tree.map(lambda new, old: jnp.where(jnp.isfinite(change + easing).all(), new, old), moved, point)

    alone = (
        jnp.where(own > 0, jnp.maximum(-value, 0) / own, 0).max() if free_mass else 0
    )  # the most that one would take
    mass = weights + jnp.maximum(jnp.maximum(total, alone), tiny**0.25) / allowed.sum() / 10
    slack = jnp.abs(value) + jnp.abs(value).mean() + own * (mass - weights) + tiny**0.25
    rounding = eps * mass.sum() * jnp.abs(value).max()  # of the energy

    def is_far(carry: tuple[Array, tuple[Array, Array]]) -> Array:
        taken, (mass, slack) = carry
        return (taken < PATH_STEPS) | (taken < MOST_STEPS) & (allowed * mass @ slack > rounding)

    mass, slack = lax.while_loop(
        is_far, lambda carry: (carry[0] + 1, follow(carry[1])), (jnp.asarray(0), (mass, slack))
    )[1]
    # Of a mass and its slack, the barrier alone keeps one from zero.
    mass = jnp.where(allowed & (mass * (own + jnp.abs(value).mean() / mass.sum()) > slack), mass, 0)
    return mass if free_mass else mass * total / mass.sum()
