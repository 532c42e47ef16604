"""Training a stretch at a time, with a checkpoint after each."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial
from tqdm import tqdm

import pdajax
from pdajax._cli import folder as files
from pdajax._cli.build import keys_of
from pdajax._cli.config import Config
from pdajax._cli.dataset import Dataset
from pdajax._status import is_frozen
from pdajax._tabular.encoding import Targets
from pdajax._tabular.model import score
from pdajax._trees import PyTree


def _test_metrics(targets: Targets) -> Any:
    def metrics(neuron: Any, x: Any, y: Any, particles: PyTree) -> dict[str, Any]:
        return dict(zip(("test_score", "test_risk"), score(targets, neuron, particles, x, y), strict=True))

    return metrics


def train(
    config: Config, dataset: Dataset, problem: pdajax.Problem, solver: Any, particles: PyTree, path: Path, stamp: str
) -> pdajax.Solution:
    """Go on from the checkpoint at `path`, if there is one. The solution's trace covers the whole run."""
    state = solver.init(problem, particles, key=keys_of(config)[1])
    solution = pdajax.Solution(particles=particles, state=state, status=state.status, trace={}, _neuron=problem.neuron)
    if path.exists():
        solution = files.load_stamped(path, stamp, like=solution)
    metrics = Partial(_test_metrics(dataset.targets), problem.neuron, *dataset.test)
    with tqdm(total=config.num_steps, initial=int(solution.state.step), unit="step") as bar:
        while (left := config.num_steps - int(solution.state.step)) > 0 and not is_frozen(solution.status):
            more = pdajax.resume(
                problem, solver, solution.state, num_steps=min(left, config.checkpoint_every), metrics=metrics
            )
            trace = jax.tree.map(lambda *parts: np.concatenate(parts), *filter(None, [solution.trace, more.trace]))
            solution = replace(more, trace=trace)
            files.save_stamped(path, solution, stamp)
            bar.set_postfix(risk=f"{trace['risk'][-1]:.4g}", refresh=False)
            bar.update(int(solution.state.step) - bar.n)
    return solution
