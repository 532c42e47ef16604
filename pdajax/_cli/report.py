"""What a finished run prints and writes."""

import sys
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

import pdajax
from pdajax import plot
from pdajax._cli import folder as files
from pdajax._cli.build import keys_of
from pdajax._cli.config import Config
from pdajax._cli.dataset import Dataset
from pdajax._status import explain


def _certificate(config: Config, problem: pdajax.Problem, solution: pdajax.Solution) -> tuple[Any, str]:
    """Its figures, if it was drawn up, and a line for the user."""
    if not config.certify:
        return None, "none, as certify = false"
    if solution.status == pdajax.Status.DIVERGED:
        return None, "none, as the run diverged"
    try:
        found = pdajax.certify(problem, solution, key=keys_of(config)[2])
    except ValueError as error:
        return None, f"none. {error}"
    figures = {"gap": files.finite(found.gap), "stderr": files.finite(found.stderr), "mixed": bool(found.mixed)}
    if not found.mixed:
        return figures, "none, as its chains have not mixed. A larger lambda2 helps them."
    return figures, f"duality gap {float(found.gap):.2g} ± {float(found.stderr):.1g}, and the chains mixed"


def _draw(solution: pdajax.Solution, score_name: str, path: Path) -> None:
    figure, axes = plt.subplots(1, 3, figsize=(11, 3.2), layout="constrained")
    for ax, names in zip(axes, (["risk", "test_risk"], "test_score", "regularizer"), strict=True):
        plot.trace(solution, names, ax=ax)
    axes[1].set(ylabel=score_name, yscale="linear")
    figure.savefig(path, dpi=120)
    plt.close(figure)


def report(
    config: Config, dataset: Dataset, problem: pdajax.Problem, solution: pdajax.Solution, folder: Path, winner: Any
) -> None:
    status, steps = pdajax.Status(int(solution.status)), int(solution.state.step)
    last = {name: files.finite(values[-1]) for name, values in solution.trace.items()}
    print(f"test {dataset.score_name}: {solution.trace['test_score'][-1]:.4f}\nstatus: {status.name}", flush=True)
    if status != pdajax.Status.OK:
        print(explain(status, steps), file=sys.stderr)
    _draw(solution, dataset.score_name, folder / files.CURVES)
    certificate, verdict = _certificate(config, problem, solution)
    metrics = {
        "task": dataset.task,
        f"test_{dataset.score_name}": last["test_score"],
        "status": status.name,
        "steps": steps,
    }
    files.write_json(folder / files.METRICS, metrics | last | {"certificate": certificate, "sweep_winner": winner})
    print(f"certificate: {verdict}\nwrote {folder}")
