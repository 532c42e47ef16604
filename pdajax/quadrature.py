"""Exact answers on a grid, for particles that move in at most three dimensions. They are computed in float64."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pdajax._base.checks import as_arrays, as_scalar, check_count
from pdajax._base.compile import float64_on_cpu
from pdajax._base.limits import GRID_POINTS, NEWTON_OUTPUTS, NUMBERS
from pdajax._base.trees import PyTree
from pdajax._bounds.quadrature.gibbs import Figures, gibbs, optimum, prior
from pdajax._bounds.quadrature.grid import Grid, make_grid
from pdajax._bounds.quadrature.risks import OnExamples, Risk, on_pairs
from pdajax._geometry.space import Space
from pdajax._objectives.prepare import offers_of, prepare
from pdajax._objectives.statement import Statement

__all__ = ["Exact", "pda", "solve"]

FIRST_POINTS = {1: 401, 2: 101, 3: 41}  # on each axis, by dimension
FIRST_POINTS_FOR_PAIRS = {1: 401, 2: 33, 3: 17}  # few enough in all that any kernel can be factored
MOST_POINTS = {1: 25601, 2: 1601, 3: 161}
FIRST_RADIUS = 8  # in the prior's standard deviations, or in units of 1 where there is no prior
WIDENING = 1.4
MOST_GRIDS = 24
EDGE_MASS = 1e-9  # allowed on the grid's boundary
COARSE_ERROR = 1e-3  # allowed in the mass on every other point. For a smooth density the error is far smaller.
LARGEST_SHARE = 0.25  # of the mass that one point may hold, for each dimension
NO_OPTIMUM = "Newton's method found no optimum: it needs a convex loss with no kink, such as Huber's"


@dataclass(frozen=True, kw_only=True)
class Exact:
    """A density on a grid, and its exact figures, as float64 NumPy arrays.

    From `pda`, the figures down to `dual` have a first axis for `t = 0, …, num_steps`.

    Attributes:
        objective: `risk + λ₁·regularizer + λ₂·negative_entropy`.
        risk: The energy without the regulariser, such as the mean loss.
        regularizer: `E r(θ)`.
        negative_entropy: `E log q`.
        predictions: What `predict` gives for each example. An `Interaction` has none.
        dual: `g`. An `Interaction` has none.
        grid: The points on the first axis. Without a domain, every axis has the same.
        density: `q`, with one axis for each number in a particle, in the order of `jax.tree.leaves`. A leaf on a
            sphere has one axis fewer: its polar angle, if it has one, and then its azimuth. So has one on a simplex:
            each number's share of what those before it left. A finite leaf has one axis, for its values.
        points: The particle at each entry of `density`, with its numbers side by side on a last axis.
        mass: The probability that each of `points` stands for. An expectation is `np.sum(mass * f(points))`.
    """

    objective: np.ndarray
    risk: np.ndarray
    regularizer: np.ndarray
    negative_entropy: np.ndarray
    predictions: np.ndarray
    dual: np.ndarray
    grid: np.ndarray
    density: np.ndarray
    points: Any = None
    mass: Any = None


def solve(
    problem: Statement,
    *,
    like: PyTree,
    radius: float | None = None,
    num_points: int | None = None,
) -> Exact:
    """The optimum, by Newton's method on the dual.

    Args:
        problem: A `Problem` on finite data, a `Mixture`, `Moments`, or an `Interaction` with `convex=True` and a
            finite kernel. λ₂ must be positive. So must λ₁, unless a domain or an `Interaction`'s potential confines θ.
        like: One particle.
        radius: The grid spans `[−radius, radius]` for each number that has no domain. `None` widens it until it
            holds the mass.
        num_points: The points on each axis, or one fewer in a domain. `None` adds points until they resolve the
            density.

    Raises:
        ValueError: The grid doesn't hold the mass or resolve the density, or a prediction ends on a kink of the loss.

    Example:
        ```python
        exact = pdajax.quadrature.solve(problem, like=jnp.zeros(2))
        mean = (exact.mass[..., None] * exact.points).sum(axis=(0, 1))
        ```
    """
    return _on_a_good_grid(_optimum, problem, like, radius, num_points)


def pda(
    problem: Statement,
    *,
    like: PyTree,
    num_steps: int,
    radius: float | None = None,
    num_points: int | None = None,
) -> Exact:
    """The iterates of PDA with `offset=0` and exact inner solves, from the prior. Other arguments as in `solve`."""
    check_count("num_steps", num_steps)
    if offers_of(problem).kernel:
        raise TypeError("PDA needs a dual, which an Interaction lacks. For its optimum, use quadrature.solve.")
    return _on_a_good_grid(functools.partial(_iterates, num_steps=num_steps), problem, like, radius, num_points)


def _with_faults(q: Figures, grid: Grid) -> Figures:
    """Add the mass on the grid's edge, and a measure of how poorly the grid resolves the density."""
    cube = np.asarray(q["mass"]).reshape([len(axis.nodes) for axis in grid.axes])
    marginals = [np.moveaxis(cube, k, 0).reshape(len(axis.nodes), -1).sum(axis=1) for k, axis in enumerate(grid.axes)]
    edge = sum(marginal[~axis.inside].sum() for marginal, axis in zip(marginals, grid.axes, strict=True))
    errors = [abs(marginal @ axis.coarse - 1) for marginal, axis in zip(marginals, grid.axes, strict=True)]
    spike = cube.max() / LARGEST_SHARE**grid.dimension  # two equal neighbours would pass the coarse rule
    return q | {"mass": cube, "edge": edge, "coarse": np.max([*errors, COARSE_ERROR * spike])}


def _optimum(risk: Risk, grid: Grid) -> Figures:
    return _with_faults(optimum(risk, jnp.asarray(grid.volumes)), grid)


def _iterates(risk: Risk, grid: Grid, num_steps: int) -> Figures:
    volumes, rows = jnp.asarray(grid.volumes), []
    q = _with_faults(prior(risk, volumes), grid)
    NUMBERS.check("num_steps × the figures of an iterate", num_steps, 3 * q["dual"].size)
    for t in range(1, num_steps + 1):
        rows.append(q | {"mass": None})
        q = _with_faults(gibbs(risk, volumes, q["dual"] + 2 / (t + 1) * (q["slopes"] - q["dual"]), t / (t + 2)), grid)
    return jax.tree.map(lambda *values: np.stack(values), *rows, q | {"mass": None}) | {"mass": q["mass"]}


def _prepared(problem: Statement, like: PyTree) -> tuple[Any, PyTree, Space]:
    offers = offers_of(problem)
    if not (offers.dual or offers.kernel):
        raise TypeError(
            "Quadrature needs the risk of points with unequal masses, and needs it to be convex; a Functional "
            "gives neither. State the objective as a Problem, a Mixture, Moments or an Interaction."
        )
    if not offers.convex:
        raise ValueError("Quadrature needs convex=True, or the density it finds may be only a local optimum.")
    if not offers.finite:
        raise ValueError("Quadrature needs finite data, not a Stream.")
    if getattr(problem, "free_mass", False):
        raise ValueError("Quadrature finds a probability density, so it can't take free_mass.")
    like = jax.tree.map(lambda leaf: np.zeros((1, *leaf.shape)), as_arrays("like", like))
    problem, like = prepare(problem, like, gibbs=offers.dual)
    as_scalar("lambda2", problem.lambda2, np.float64)
    space = Space(problem.domain, like)
    if space.dimension > max(MOST_POINTS):
        raise ValueError(f"Quadrature is for at most 3 dimensions, but these particles move in {space.dimension}.")
    NEWTON_OUTPUTS.check("For quadrature, the problem", *(problem._dual_shape(like) or ()))
    return problem, like, space


def _exact(q: Figures, grid: Grid) -> Exact:
    names = "objective", "risk", "regularizer", "negative_entropy", "predictions", "dual", "mass"
    shape = q["mass"].shape
    return Exact(
        grid=grid.axes[0].nodes,
        density=q["mass"] / grid.volumes.reshape(shape),
        points=grid.points.reshape(*shape, -1),
        **{name: np.asarray(q[name])[()] for name in names},
    )


def _on_a_good_grid(compute: Callable[[Risk, Grid], Figures], *arguments: Any) -> Exact:
    with float64_on_cpu():
        return _refined(compute, *jax.tree.map(lambda a: np.asarray(a) if isinstance(a, jax.Array) else a, arguments))


def _refined(
    compute: Callable[[Risk, Grid], Figures], stated: Statement, like: PyTree, radius: Any, num_points: int | None
) -> Exact:
    problem, like, space = _prepared(stated, like)
    pairs = not problem._offers.dual
    dimension = max(space.dimension, 1)
    count, most = (FIRST_POINTS_FOR_PAIRS if pairs else FIRST_POINTS)[dimension], MOST_POINTS[dimension]
    if num_points is not None:
        check_count("num_points", num_points)
        GRID_POINTS.check(f"The grid of num_points in {space.dimension} dimension(s)", *[num_points] * space.dimension)
        count = most = max(num_points, 3)
    scale = (problem.lambda2 / (2 * problem.lambda1)) ** 0.5 if problem.lambda1 > 0 else 1
    reach = float(FIRST_RADIUS * scale if radius is None else as_scalar("radius", radius, np.float64))
    for _ in range(MOST_GRIDS):
        GRID_POINTS.check("The grid", space.choices.combinations, *[count] * space.dimension)
        grid = make_grid(space, reach, count)
        q = compute((on_pairs if pairs else OnExamples)(problem, like, jnp.asarray(grid.points)), grid)
        tried = f"A grid of {count} points on " + (f"[{-reach:.3g}, {reach:.3g}]" if space.free.any() else "each axis")
        if not np.max(q["edge"]) <= EDGE_MASS:
            fault = f"doesn't hold the mass: {np.max(q['edge']):.1e} of it is on the edge. Raise radius"
            reach *= WIDENING
            if radius is not None:
                break
        elif not np.max(q["coarse"]) <= COARSE_ERROR:
            fault = "doesn't resolve the density. Raise num_points or lambda2" + ", or lower radius" * any(space.free)
            fault += f". {NO_OPTIMUM}" if q.get("stalled") else ""
            count = 2 * count - 1
            if count > most:
                break
        elif q.get("stalled"):  # even after cooling. A finer grid would pose nearly the same problem
            fault = f"resolves the density, but {NO_OPTIMUM}"
            break
        else:
            return _exact(q | ({"predictions": None, "dual": None} if pairs else {}), grid)
    raise ValueError(f"{tried} {fault}.")
