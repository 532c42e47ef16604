"""Exact answers on a grid, for particles of at most three numbers. Computed in float64, whatever JAX's setting."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdajax._checks import as_arrays, as_scalar, check_count
from pdajax._network import TILE_ENTRIES, activations, map_tiles, sum_tiles
from pdajax._prepare import prepare, prepare_inputs
from pdajax._problem import Problem, is_stream, prior_scale
from pdajax._risk import bend, penalties, risk, slopes
from pdajax._trees import PyTree, flatten, length, unflatten

__all__ = ["Exact", "pda", "solve"]

POINTS = {1: (401, 25601), 2: (101, 1601), 3: (41, 161)}  # on each axis: to begin with, and at most
MOST_OUTPUTS = 5000  # Newton's method holds a square matrix of this side
EDGE_MASS = 1e-9  # allowed on the grid's boundary
COARSE_ERROR = 1e-3  # allowed in the mass on every other point. For a smooth density the error is far smaller.


@dataclass(frozen=True, kw_only=True)
class Exact:
    """A density on a grid, and its exact figures, as float64 NumPy arrays.

    From `pda`, all but `grid` and `density` have a first axis for `t = 0, …, num_steps`.

    Attributes:
        objective: `risk + λ₁·regularizer + λ₂·negative_entropy`.
        risk: The mean loss.
        regularizer: `E r(θ)`.
        negative_entropy: `E log q`.
        predictions: `E h(θ, xᵢ)` for each example.
        dual: `g`.
        grid: The points on each axis.
        density: `q`, with one axis for each number in a particle, in the order of `jax.tree.leaves`.
    """

    objective: np.ndarray
    risk: np.ndarray
    regularizer: np.ndarray
    negative_entropy: np.ndarray
    predictions: np.ndarray
    dual: np.ndarray
    grid: np.ndarray
    density: np.ndarray


def solve(problem: Problem, *, like: PyTree, radius: float | None = None, num_points: int | None = None) -> Exact:
    """The optimum, by Newton's method on the dual.

    Args:
        problem: A problem on finite data, with both λ positive.
        like: One particle.
        radius: The grid spans `[−radius, radius]` on each axis. `None` widens it until it holds the mass.
        num_points: The points on each axis. `None` adds points until they resolve the density.

    Raises:
        ValueError: The grid doesn't hold the mass or resolve the density.
    """
    return _on_a_good_grid(_newton, problem, like, radius, num_points)


def pda(
    problem: Problem, *, like: PyTree, num_steps: int, radius: float | None = None, num_points: int | None = None
) -> Exact:
    """The iterates of PDA with `offset=0` and exact inner solves, from the prior. Other arguments as in `solve`."""
    check_count("num_steps", num_steps)
    return _on_a_good_grid(functools.partial(_iterates, num_steps=num_steps), problem, like, radius, num_points)


def _points(grid: Array, like: PyTree) -> Array:
    axes = jnp.meshgrid(*[grid] * flatten(like).shape[1], indexing="ij")
    return jnp.stack([axis.ravel() for axis in axes], axis=1)


def _features(problem: Problem, theta: Array, like: PyTree) -> Array:
    return activations(problem.neuron, unflatten(theta, like), problem.data[0]).reshape(len(theta), -1)


def _integrate(function: Callable[[Array, Array], Array], theta: Array, mass: Array, shape: tuple[int, ...]) -> Array:
    """The sum of `function(points, their mass)`, a tile of points at a time."""
    most = max(TILE_ENTRIES // shape[0], 1)
    return sum_tiles(lambda rows, fresh: function(rows[0], fresh * rows[1]), (theta, mass), most, jnp.zeros(shape))


@jax.jit
def _gibbs(problem: Problem, like: PyTree, grid: Array, dual: Array, c: Array | float) -> dict[str, Array]:
    """The Gibbs distribution of `dual`, its figures, and two measures of the grid's faults."""
    theta = _points(grid, like)
    size, penalty = theta.shape[1], penalties(problem, theta, like)
    fit = map_tiles(
        lambda tile: _features(problem, tile, like) @ dual.ravel(), theta, max(TILE_ENTRIES // dual.size, 1)
    )
    log_mass = jax.nn.log_softmax(-c / problem.lambda2 * (fit / len(dual) + problem.lambda1 * penalty))
    mass, log_cell = jnp.exp(log_mass), size * jnp.log(grid[1] - grid[0])
    z = _integrate(lambda tile, w: w @ _features(problem, tile, like), theta, mass, (dual.size,)).reshape(dual.shape)
    mean_loss, regularizer = risk(problem, z, problem.data[1]), mass @ penalty
    negative_entropy = jnp.where(mass > 0, mass * log_mass, 0).sum() - log_cell
    cube = mass.reshape((len(grid),) * size)
    halves = [2 * jnp.moveaxis(cube, axis, 0)[::2].sum() for axis in range(size)]
    return {
        "objective": mean_loss + problem.lambda1 * regularizer + problem.lambda2 * negative_entropy,
        "risk": mean_loss,
        "regularizer": regularizer,
        "negative_entropy": negative_entropy,
        "predictions": z,
        "dual": dual,
        "density": cube / jnp.exp(log_cell),
        "edge": 1 - cube[(slice(1, -1),) * size].sum(),
        "coarse": jnp.maximum(jnp.abs(jnp.stack(halves) - 1).max(), COARSE_ERROR * mass.max() / 0.25**size),
        "residual": slopes(problem, z, problem.data[1]) - dual,
    }


@jax.jit
def _newton_step(problem: Problem, like: PyTree, grid: Array, q: dict[str, Array]) -> Array:
    """`(I + ℓ″·Cov(h)/(nλ₂))⁻¹ (ℓ′(z) − g)`."""
    z, shape = q["predictions"], (q["dual"].size,) * 2

    def moments(tile: Array, mass: Array) -> Array:
        deviation = _features(problem, tile, like) - z.reshape(1, -1)
        return deviation.T @ (mass[:, None] * deviation)

    covariance = _integrate(moments, _points(grid, like), q["density"].ravel() / q["density"].sum(), shape)
    bent = jax.vmap(bend(problem, z, problem.data[1]))(covariance.reshape(-1, *z.shape)).reshape(shape).T
    return jnp.linalg.solve(jnp.eye(z.size) + bent / (len(z) * problem.lambda2), q["residual"].ravel()).reshape(z.shape)


def _newton(problem: Problem, like: PyTree, grid: Array, zero: Array) -> dict[str, Any]:
    q = _gibbs(problem, like, grid, zero, 1.0)
    first = error = np.linalg.norm(q["residual"])
    for _ in range(200):
        step = _newton_step(problem, like, grid, q)
        trials = (_gibbs(problem, like, grid, q["dual"] + 0.5**k * step, 1.0) for k in range(30))
        better = next((trial for trial in trials if np.linalg.norm(trial["residual"]) < error), None)
        if better is None:
            break
        q, error = better, np.linalg.norm(better["residual"])
        if error <= 1e-11 * first:
            break
    return q | {"stalled": not error <= 1e-8 * first + 1e-12}


def _iterates(problem: Problem, like: PyTree, grid: Array, zero: Array, num_steps: int) -> dict[str, Any]:
    q, rows = _gibbs(problem, like, grid, zero, 1.0), []
    for t in range(1, num_steps + 1):
        rows.append(q | {"density": None})
        q = _gibbs(problem, like, grid, q["dual"] + 2 / (t + 1) * q["residual"], t / (t + 2))
    return jax.tree.map(lambda *values: np.stack(values), *rows, q | {"density": None}) | {"density": q["density"]}


def _prepared(problem: Problem, like: PyTree) -> tuple[Problem, PyTree, Array]:
    if is_stream(problem):
        raise ValueError("Quadrature needs finite data, not a Stream.")
    like = jax.tree.map(lambda leaf: np.zeros((1, *leaf.shape)), as_arrays("like", like))
    problem, like = prepare(problem, like, gibbs=True)
    if (size := flatten(like).shape[1]) not in POINTS:
        raise ValueError(f"Quadrature is for particles of at most 3 numbers, but like has {size}.")
    x, output = prepare_inputs(problem.neuron, like, problem.data[0])
    zero = jnp.zeros((length(x), *output))
    if zero.size > MOST_OUTPUTS:
        raise ValueError(f"Quadrature is for at most {MOST_OUTPUTS} examples × outputs, but there are {zero.size}.")
    return problem, like, zero


def _on_a_good_grid(
    compute: Any, problem: Problem, like: PyTree, radius: float | None, num_points: int | None
) -> Exact:
    with jax.enable_x64(True):
        problem, like, zero = _prepared(problem, like)
        points, most = POINTS[flatten(like).shape[1]]
        if num_points is not None:
            check_count("num_points", num_points)
            points = most = max(num_points, 3)
        reach = float(8 * prior_scale(problem) if radius is None else as_scalar("radius", radius, np.float64))
        for _ in range(24):
            grid = np.linspace(-reach, reach, points)
            q = compute(problem, like, grid, zero)
            if not np.max(q["edge"]) <= EDGE_MASS:
                fault, reach = (
                    f"doesn't hold the mass: {np.max(q['edge']):.1e} of it is on the edge. Raise radius",
                    1.4 * reach,
                )
                if radius is not None:
                    break
            elif not np.max(q["coarse"]) <= COARSE_ERROR or q.get("stalled"):
                fault, points = (
                    "doesn't resolve the density. Raise num_points or lambda2, or lower radius",
                    2 * points - 1,
                )
                if points > most:
                    break
            else:
                return Exact(grid=grid, **{n: np.asarray(q[n])[()] for n in Exact.__annotations__ if n != "grid"})
    raise ValueError(f"A grid of {len(grid)} points on [{grid[0]:.3g}, {grid[-1]:.3g}] {fault}.")
