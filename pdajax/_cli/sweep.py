"""A grid of settings as one vmapped program, judged on validation rows."""

import itertools
from pathlib import Path
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from tqdm import tqdm

import pdajax
from pdajax import plot
from pdajax._base.status import is_frozen
from pdajax._cli import folder as files
from pdajax._cli.build import keys_of, make_problem, make_solver, with_values
from pdajax._cli.config import Config, given
from pdajax._cli.dataset import Dataset, Part
from pdajax._cli.table import to_csv
from pdajax._driver.loop import TRACE_ENTRIES
from pdajax._objectives.tiles import TILE_ENTRIES
from pdajax._solvers import offset
from pdajax._solvers.augmented import preconditioning
from pdajax._tabular.model import score


def members(config: Config) -> pd.DataFrame:
    grid = given(config.sweep)
    return pd.DataFrame(itertools.product(*grid.values()), columns=list(grid))


def chunk_size(config: Config, dataset: Dataset, count: int) -> int:
    """Equal chunks that fit in `memory_mb`: a member holds some tiles, and some copies of its particles and dual."""
    rows, features = dataset.train.x.shape
    outputs, particles = dataset.targets.num_outputs or 1, config.model.num_particles
    entries = 8 * min(TILE_ENTRIES, rows * particles * outputs)
    entries += 32 * particles * (features + outputs) + 8 * rows * outputs
    entries += 2 * min(rows, offset.ROWS) * offset.DRAWS * outputs  # to measure the offset
    if config.solver.name == "augmented":
        entries += 3 * rows * outputs * min(config.solver.rank or preconditioning.RANK, particles)  # its sketch
    entries += TRACE_ENTRIES * config.num_steps
    chunks = -(-count // max(config.memory_mb * 2**20 // (4 * entries), 1))
    return -(-count // chunks)


def _length(config: Config) -> dict[str, Any]:
    """How long each member runs, as `solve` takes it."""
    return {"num_steps": config.num_steps} | ({"tolerance": config.tolerance} if config.tolerance else {})


def _saved_scores(config: Config, path: Path, stamp: str) -> np.ndarray:
    """Members must be run alike, so an unfinished sweep starts again if the length of a run has changed."""
    if path.exists():
        saved = files.load_stamped(path, stamp)
        if len(saved["scores"]) == len(members(config)) or saved.get("length", _length(config)) == _length(config):
            return saved["scores"]
    return np.zeros((0, 3))


def _scores(config: Config, dataset: Dataset, path: Path, stamp: str) -> np.ndarray:
    """For each member: its validation score, validation risk and status. Each chunk is saved as it ends."""
    parts = dataset.validation_split(config.data.validation_fraction, config.seed)
    fit, held = (Part(dataset.train.x[rows], dataset.train.y[rows]) for rows in parts)

    def run(values: dict[str, Any], fit: Part, held: Part) -> jax.Array:
        member = with_values(config, values)
        problem, particles = make_problem(member, dataset, fit)
        solution = pdajax.solve(problem, make_solver(member), particles, key=keys_of(config)[1], **_length(config))
        return jax.numpy.stack([*score(dataset.targets, problem.neuron, solution.particles, *held), solution.status])

    run_chunk, grid = jax.jit(jax.vmap(run, (0, None, None))), members(config)
    size = chunk_size(config, dataset, len(grid))
    done = _saved_scores(config, path, stamp)
    with tqdm(total=len(grid), initial=len(done), unit="member", desc="sweep") as bar:
        while len(done) < len(grid):
            chunk = grid.iloc[np.minimum(len(done) + np.arange(size), len(grid) - 1)]  # padded, to compile once
            scores = run_chunk({key: chunk[key].to_numpy() for key in chunk}, fit, held)
            done = np.concatenate([done, scores])[: len(grid)]
            with files.unless_in_use():
                files.save_stamped(path, {"scores": done, "length": _length(config)}, stamp)
            bar.update(len(done) - bar.n)
    return done


def _draw(config: Config, scores: np.ndarray, title: str, path: Path) -> None:
    """Over more than two keys, each cell shows the best of the rest."""
    grid = given(config.sweep)
    shown = dict(list(grid.items())[:2])
    cells = np.fmax.reduce(scores.reshape(*(len(values) for values in shown.values()), -1), axis=-1)
    plot.sweep(cells, shown).set_title(title)
    files.write_figure(path, plt.gcf())
    plt.close()


def best_member(config: Config, dataset: Dataset, folder: Path, stamp: str) -> dict[str, float] | None:
    """The values with the best validation score, and of those the lowest risk; `None` if all diverged."""
    scores, risks, statuses = _scores(config, dataset, folder / files.SWEEP_SCORES, stamp).T.round(6)
    scores = np.where(is_frozen(statuses), np.nan, scores)
    name, grid = f"validation_{dataset.score_name}", members(config)
    table = grid.assign(**{name: scores}, validation_risk=risks, status=[pdajax.Status(int(s)).name for s in statuses])
    with files.unless_in_use():
        files.write_text(folder / files.SWEEP_TABLE, to_csv(table))
    _draw(config, scores, name.replace("_", " "), folder / files.SWEEP_MAP)
    ranked = table.dropna().sort_values([name, "validation_risk"], ascending=[False, True])
    return grid.loc[ranked.index[0]].to_dict() if len(ranked) else None
