"""The field's check on a design: how fast the criterion falls as runs are added at a point. None should be above 0."""

from typing import Any, NamedTuple

import numpy as np

from pdajax._base.tables import columns_of
from pdajax._base.trees import PyTree, flatten
from pdajax._design.experiment import Experiment
from pdajax._design.factors import Coordinate
from pdajax._driver.exactly import Run

PLACES = 200  # on each curve, spaced evenly. As many again crowd round the design's point
MOST_CURVES = 32  # in a panel: those through the heaviest points


class Panel(NamedTuple):
    """One factor varies, and the others stay at each of the design's points in turn."""

    name: str
    places: np.ndarray
    heights: np.ndarray
    is_discrete: bool
    levels: tuple[Any, ...] = ()


def panels(run: Run, experiment: Experiment, support: np.ndarray, weights: np.ndarray) -> list[Panel]:
    """A curve has a gap where no run is allowed."""
    columns, space = experiment.factors.columns(experiment.like), experiment.whole_space
    centres, spread = support[np.argsort(-weights)[:MOST_CURVES]], flatten(experiment.probes)
    potential = run.program.minorant(run.now.at)[0]
    level, is_discrete, found = run.now.at.weights @ potential(run.now.at.points), space.discrete, []
    for column, (name, levels) in enumerate(columns):
        least, most = spread[:, column].min(), spread[:, column].max()
        offsets = np.sinh(np.linspace(-8, 8, PLACES + 1)) / np.sinh(8) * (most - least)
        places = np.c_[np.tile(np.linspace(least, most, PLACES), (len(centres), 1)), centres[:, column, None] + offsets]
        points = centres[:, None].repeat(places.shape[1], axis=1)
        points[:, :, column] = np.sort(places.clip(least, most))
        heights = level - potential(at := space.project(points.reshape(-1, len(columns))))
        found.append(
            Panel(name, at[:, column].reshape(places.shape), heights.reshape(places.shape), is_discrete[column], levels)
        )
    return found


def draw(found: list[Panel], support: PyTree, weights: np.ndarray, ax: Any) -> Any:
    import matplotlib.pyplot as plt

    if ax is None:
        ax = plt.subplots(1, len(found), figsize=(2.5 + 3 * len(found), 3.4), sharey=True, layout="constrained")[1]
    if np.size(ax) != len(found):
        raise ValueError(f"The design has {len(found)} factors, so ax must be as many axes.")
    for one, panel in zip(np.ravel(ax), found, strict=True):
        places = Coordinate(panel.name, panel.levels).coded(columns_of(support, "x")[str(panel.name)])
        if panel.levels:
            one.set_xticks(range(len(panel.levels)), map(str, panel.levels), parse_math=False)
        one.axhline(0, color="0.7", linewidth=1)
        one.plot(panel.places.T, panel.heights.T, "." if panel.is_discrete else "-", color="C0", linewidth=1)
        one.scatter(places, 0 * places, 20 + 200 * weights, "C1", zorder=3, label="the design's points, by share")
        one.set_xlabel(panel.name, parse_math=False)
    np.ravel(ax)[0].set_ylabel("sensitivity: the gain from runs there")
    np.ravel(ax)[0].legend(fontsize="small")
    return ax
