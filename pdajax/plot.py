"""Figures of a run. Each draws on `ax`, or on a new figure, and returns the axes. They need matplotlib."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from pdajax._base.trees import PyTree, flatten
from pdajax._diagnostics.ensemble import ensemble_of
from pdajax._objectives.particles import masses
from pdajax._solvers.solution import Solution
from pdajax.quadrature import Exact

__all__ = ["decision_boundary", "particles", "sweep", "trace"]

DOT_AREA = 4  # in square points, for a particle of the mean mass


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def trace(solution: Solution, names: str | Sequence[str] = "risk", *, ax: Axes | None = None) -> Axes:
    """Entries of `solution.trace` against the outer step. A sweep gives one line for each member."""
    ax, names = _axes(ax), [names] if isinstance(names, str) else list(names)
    if missing := [name for name in names if name not in solution.trace]:
        raise ValueError(f"The trace has no {missing[0]!r}, only {sorted(solution.trace)}.")
    curves = [np.asarray(solution.trace[name]) for name in names]
    for index, (name, values) in enumerate(zip(names, curves, strict=True)):
        steps = values.shape[np.ndim(solution.status)]
        lines = np.moveaxis(values, np.ndim(solution.status), 0).reshape(steps, -1)
        ax.plot(np.arange(1, steps + 1), lines, color=f"C{index}")[0].set_label(name)
    if all(values.min() > 0 for values in curves) and any(values.max() > 10 * values.min() for values in curves):
        ax.set_yscale("log")
    ax.set_xlabel("outer step")
    ax.legend()
    return ax


def particles(particles: PyTree, exact: Exact | None = None, *, weights: Any = None, ax: Axes | None = None) -> Axes:
    """The particles' first two coordinates, or a histogram of their only one, over the `exact` density.

    A dot's area is proportional to its mass in `weights`. A `Solution` or a state brings its own.
    """
    particles, weights, _ = ensemble_of(particles, weights)
    theta = np.asarray(flatten(particles))
    weights = np.ones(len(theta)) if weights is None else np.asarray(masses(weights, theta))
    ax = _axes(ax)
    ax.set_xlabel("θ₁")
    if theta.shape[1] == 1:
        ax.hist(theta[:, 0], bins=50, weights=weights, density=True, color="C1", alpha=0.6)
        if exact is not None:
            ax.set_xlim(ax.get_xlim())  # the grid reaches far beyond the particles
            ax.plot(exact.grid, exact.density)
        return ax
    areas = DOT_AREA * weights / (weights.mean() or 1)
    ax.scatter(theta[:, 0], theta[:, 1], s=areas, color="C1", linewidths=0, zorder=2)
    limits = {"xlim": ax.get_xlim(), "ylim": ax.get_ylim(), "ylabel": "θ₂"}
    if exact is not None:
        _shade(ax, exact)
    ax.set(**limits)
    return ax


def _shade(ax: Axes, exact: Exact) -> None:
    """The density of the first two coordinates. Where a sphere folds over itself, the denser side shows."""
    points, density = exact.points, exact.density
    if points.shape[-1] > density.ndim:
        order = np.argsort(density, axis=None)
        u, v = points.reshape(density.size, -1)[order, :2].T
        ax.scatter(u, v, c=density.ravel()[order], cmap="Blues", vmin=0, linewidths=0)
        return
    if density.ndim == 3:
        points, density = points[:, :, 0], np.trapezoid(density, points[0, 0, :, 2])
    ax.contourf(points[..., 0], points[..., 1], density, levels=12, cmap="Blues")


def decision_boundary(predict: Callable[[Any], Any], x: Any, y: Any, *, ax: Axes | None = None) -> Axes:
    """Each class's region of the plane, under the examples. `predict`, such as `solution.predict`, gives logits."""
    x = np.asarray(x)
    if x.ndim != 2 or x.shape[1] != 2:
        raise ValueError(f"A decision boundary needs two features, but x has shape {x.shape}.")
    ax, margin = _axes(ax), 0.1 * np.ptp(x, axis=0)
    u, v = np.meshgrid(*np.linspace(x.min(axis=0) - margin, x.max(axis=0) + margin, 150).T)
    z = np.asarray(predict(np.stack([u.ravel(), v.ravel()], axis=1)))
    if z.size == u.size:
        colours: dict[str, Any] = {"cmap": "RdBu_r", "vmin": -1.3, "vmax": 1.3}
        ax.pcolormesh(u, v, np.tanh(z / 2).reshape(u.shape), alpha=0.45, **colours)
        ax.contour(u, v, z.reshape(u.shape), levels=[0], colors="black", linewidths=1)
    else:
        colours = {"cmap": "tab10", "vmin": 0, "vmax": max(z.shape[1], 10) - 1}
        ax.pcolormesh(u, v, z.argmax(axis=1).reshape(u.shape), alpha=0.3, **colours)
    ax.scatter(x[:, 0], x[:, 1], c=np.ravel(y), s=6, linewidths=0, **colours)
    return ax


def sweep(scores: Any, grid: Mapping[str, Sequence[float]], *, ax: Axes | None = None) -> Axes:
    """A heat map of `scores`, whose one or two axes run over the named values of `grid`. A NaN is left blank."""
    scores, shape = np.asarray(scores, float), tuple(len(values) for values in grid.values())
    if scores.shape != shape or scores.ndim not in (1, 2):
        raise ValueError(f"scores must have the grid's one or two axes, {shape}; got {scores.shape}.")
    ax = _axes(ax)
    image = ax.imshow(np.atleast_2d(scores), aspect="auto", cmap="viridis")
    for (row, column), value in np.ndenumerate(np.atleast_2d(scores)):
        dark = value < np.interp(0.6, (0, 1), image.get_clim())
        ax.text(column, row, f"{value:.3g}", ha="center", va="center", color="white" if dark else "black")
    ax.set_yticks([])
    for axis, (name, values) in zip((ax.xaxis, ax.yaxis), reversed(list(grid.items())), strict=False):
        axis.set_ticks(range(len(values)), [f"{value:g}" for value in values])
        axis.set_label_text(name)
    return ax
