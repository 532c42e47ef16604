"""Training a stretch at a time, with a checkpoint after each."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from jax.tree_util import Partial
from tqdm import tqdm

import pdajax
from pdajax._base.status import is_frozen
from pdajax._base.trees import PyTree, take
from pdajax._cli import folder as files
from pdajax._cli.build import keys_of
from pdajax._cli.config import Config
from pdajax._cli.dataset import Dataset
from pdajax._driver.solve import has_arrived
from pdajax._tabular.encoding import Targets
from pdajax._tabular.model import score

LONGEST_STRETCH = 10_000  # steps. A stretch's trace has a row for each, even if the run stops at the first
WATCHED = 4096  # test rows, that are scored after every step. More would take longer than a step on batches


def _test_metrics(targets: Targets) -> Any:
    def metrics(neuron: Any, x: Any, y: Any, particles: PyTree) -> dict[str, Any]:
        return dict(zip(("test_score", "test_risk"), score(targets, neuron, particles, x, y), strict=True))

    return metrics


def _extended(before: pdajax.Solution, more: pdajax.Solution) -> pdajax.Solution:
    """`more`, with one row of trace for each step since the run began."""
    taken = int(more.state.step) - int(before.state.step)
    rows = max(taken, not before.trace)  # a run that failed at its first step has the figures of its start
    trace: dict[str, Any] = {name: np.asarray(values)[:rows] for name, values in more.trace.items()}
    if before.trace:  # which lacks any entry that is newer than the release that saved it
        trace = {name: np.concatenate([values, trace[name]]) for name, values in before.trace.items()}
    return replace(more, trace=trace)


def last_figures(dataset: Dataset, problem: pdajax.Problem, solution: pdajax.Solution) -> dict[str, Any]:
    """The trace's last row, with what it knows only of a sample worked out on all the rows."""
    last = {name: values[-1] for name, values in solution.trace.items()}
    scored = functools.partial(score, dataset.targets, problem.neuron, solution.particles)
    if len(dataset.test.y) > WATCHED:
        last["test_score"], last["test_risk"] = scored(*dataset.test)
    if solution.state.is_warming_up:
        last["risk"] = scored(*dataset.train)[1]
    return last | {"energy": last["risk"] + float(problem.lambda1) * last["regularizer"]}


def starting_point(
    config: Config, problem: pdajax.Problem, solver: Any, particles: PyTree, folder: Path, stamp: str
) -> pdajax.Solution:
    """The folder's checkpoint, or else a run of no steps."""
    state = solver.init(problem, particles, key=keys_of(config)[1])
    solution = pdajax.Solution(particles=particles, state=state, status=state.status, trace={}, _neuron=problem.neuron)
    path = folder / files.CHECKPOINT
    return files.load_stamped(path, stamp, like=solution) if path.exists() else solution


def _save_network(solution: pdajax.Solution, folder: Path, stamp: str, *, finished: bool) -> None:
    """All that `predict` needs of a solution, and nothing that is kept for each row."""
    network = {"particles": solution.particles, "status": solution.status, "step": solution.state.step}
    files.save_stamped(folder / files.NETWORK, network | {"finished": finished}, stamp)


def train(
    config: Config,
    dataset: Dataset,
    problem: pdajax.Problem,
    solver: Any,
    solution: pdajax.Solution,
    folder: Path,
    stamp: str,
) -> pdajax.Solution:
    """Go on from a solution. The result's trace covers the whole run."""
    is_saved = True
    watched = take(dataset.test, slice(None, None, -(-len(dataset.test.y) // WATCHED)))
    metrics = Partial(_test_metrics(dataset.targets), problem.neuron, *watched)
    with tqdm(total=config.num_steps, initial=int(solution.state.step), unit="step") as bar:
        while (done := int(solution.state.step)) < config.num_steps and not is_frozen(solution.status):
            if has_arrived(problem, solver, solution.state, config.tolerance):
                break
            asked = min(config.num_steps - done, config.checkpoint_every, LONGEST_STRETCH)
            more = pdajax.resume(
                problem, solver, solution.state, num_steps=asked, tolerance=config.tolerance, metrics=metrics
            )
            solution, taken = _extended(solution, more), int(more.state.step) - done
            is_saved = False
            with files.unless_in_use():
                files.save_stamped(folder / files.CHECKPOINT, solution, stamp)
                is_saved = True
                _save_network(solution, folder, stamp, finished=False)
            bar.set_postfix(risk=f"{solution.trace['risk'][-1]:.4g}", refresh=False)
            bar.update(taken)
            if taken < asked:
                break
    if not is_saved:
        with files.unless_in_use():
            files.save_stamped(folder / files.CHECKPOINT, solution, stamp)
    _save_network(solution, folder, stamp, finished=True)
    return solution
