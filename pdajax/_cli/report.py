"""What a finished run prints and writes."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

import pdajax
from pdajax import plot
from pdajax._base.status import explain
from pdajax._cli import folder as files
from pdajax._cli.advice import describe_noise, remedies
from pdajax._cli.certificates import certify
from pdajax._cli.config import Config
from pdajax._cli.dataset import Dataset
from pdajax._cli.terminal import say, warn
from pdajax._cli.train import last_figures


def _draw(solution: pdajax.Solution, score_name: str, lower_bound: float | None, path: Path) -> None:
    figure, axes = plt.subplots(1, 3, figsize=(11, 3.2), layout="constrained")
    for ax, names in zip(axes, (["risk", "test_risk"], "test_score", "energy"), strict=True):
        plot.trace(solution, names, ax=ax)
    axes[1].set(ylabel=score_name, yscale="linear")
    if lower_bound is not None and lower_bound > 0:
        axes[2].plot(
            [1, len(solution.trace["energy"])], [lower_bound] * 2, "k--", label="estimated bound on any network"
        )
        axes[2].legend()
    files.write_figure(path, figure)
    plt.close(figure)


def _diagnose(config: Config, problem: pdajax.Problem, solution: pdajax.Solution) -> dict[str, float | None]:
    diagnosis = pdajax.diagnose(problem, solution)
    if (share := files.finite(diagnosis.particle_noise / diagnosis.scale)) is not None:
        say(f"particle noise: {describe_noise(share, config.model.num_particles)}")
    return {
        name: files.finite(getattr(diagnosis, name)) for name in ("unsettled", "trapped", "particle_noise", "scale")
    }


def _majority(dataset: Dataset) -> dict[str, float]:
    """What an accuracy is to be held against."""
    labels, counts = np.unique(dataset.train.y, return_counts=True)
    accuracy = float(np.mean(dataset.test.y == labels[counts.argmax()]))
    label = dataset.classes[max(int(labels[counts.argmax()]), 0)]  # two classes are encoded as −1 and 1
    say(f"majority class: {accuracy:.4f}, the test accuracy of always answering {label[:40]!r}")
    return {"majority_accuracy": accuracy}


def report(
    config: Config, dataset: Dataset, problem: pdajax.Problem, solution: pdajax.Solution, folder: Path, winner: Any
) -> None:
    status, steps, trace = pdajax.Status(int(solution.status)), int(solution.state.step), solution.trace
    trace = trace | {"energy": trace["risk"] + float(problem.lambda1) * trace["regularizer"]}
    last = last_figures(dataset, problem, solution)
    say(f"test {dataset.score_name}: {last['test_score']:.4f}")
    baseline = _majority(dataset) if dataset.classes else {}
    say(f"status: {status.name}")
    if status != pdajax.Status.OK:
        warn(explain(status, steps, remedies(config, folder)))
    diagnosis = None if status == pdajax.Status.DIVERGED else _diagnose(config, problem, solution)
    say(f"energy: {last['energy']:.4g}, the training loss plus the penalty on large weights")

    findings = certify(config, dataset, problem, solution)
    figures = {"certificate": None} | {name: finding.figures for name, finding in findings.items()}
    last = {name: files.finite(value) for name, value in last.items()}
    outcome = {"task": dataset.task, f"test_{dataset.score_name}": last["test_score"], "status": status.name}
    details = {"steps": steps, **last, "diagnosis": diagnosis, **figures, "sweep_winner": winner}
    with files.unless_in_use():
        files.write_json(folder / files.METRICS, {**outcome, **baseline, **details})
    lower_bound = (figures["bound"] or {}).get("lower_bound")
    _draw(replace(solution, trace=trace), dataset.score_name, lower_bound, folder / files.CURVES)
    say(*(f"{name}: {finding.words}" for name, finding in findings.items()), f"wrote {folder}")
