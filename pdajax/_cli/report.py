"""What a finished run prints and writes."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

import pdajax
from pdajax import plot
from pdajax._cli import folder as files
from pdajax._cli.advice import describe_noise, remedies
from pdajax._cli.certificates import certify
from pdajax._cli.config import Config
from pdajax._cli.dataset import Dataset
from pdajax._status import explain


def _draw(solution: pdajax.Solution, score_name: str, lower_bound: float | None, path: Path) -> None:
    figure, axes = plt.subplots(1, 3, figsize=(11, 3.2), layout="constrained")
    for ax, names in zip(axes, (["risk", "test_risk"], "test_score", "energy"), strict=True):
        plot.trace(solution, names, ax=ax)
    axes[1].set(ylabel=score_name, yscale="linear")
    if lower_bound is not None and lower_bound > 0:
        axes[2].plot([1, len(solution.trace["energy"])], [lower_bound] * 2, "k--", label="bound on any network")
        axes[2].legend()
    figure.savefig(path, dpi=120)
    plt.close(figure)


def _diagnose(config: Config, problem: pdajax.Problem, solution: pdajax.Solution) -> dict[str, float | None]:
    diagnosis = pdajax.diagnose(problem, solution)
    if (share := files.finite(diagnosis.particle_noise / diagnosis.scale)) is not None:
        print("particle noise:", describe_noise(share, config.model.num_particles))
    return {
        name: files.finite(getattr(diagnosis, name)) for name in ("unsettled", "trapped", "particle_noise", "scale")
    }


def report(
    config: Config, dataset: Dataset, problem: pdajax.Problem, solution: pdajax.Solution, folder: Path, winner: Any
) -> None:
    status, steps, trace = pdajax.Status(int(solution.status)), int(solution.state.step), solution.trace
    trace = trace | {"energy": trace["risk"] + float(problem.lambda1) * trace["regularizer"]}
    print(f"test {dataset.score_name}: {trace['test_score'][-1]:.4f}\nstatus: {status.name}", flush=True)
    if status != pdajax.Status.OK:
        print(explain(status, steps, remedies(config, folder)), file=sys.stderr)
    diagnosis = None if status == pdajax.Status.DIVERGED else _diagnose(config, problem, solution)
    print(f"energy: {trace['energy'][-1]:.4g}, the training loss plus the penalty on large weights", flush=True)

    findings = certify(config, dataset, problem, solution)
    figures = {"certificate": None} | {name: finding.figures for name, finding in findings.items()}
    last = {name: files.finite(values[-1]) for name, values in trace.items()}
    outcome = {"task": dataset.task, f"test_{dataset.score_name}": last["test_score"], "status": status.name}
    details = {"steps": steps, **last, "diagnosis": diagnosis, **figures, "sweep_winner": winner}
    files.write_json(folder / files.METRICS, {**outcome, **details})
    lower_bound = (figures["bound"] or {}).get("lower_bound")
    _draw(replace(solution, trace=trace), dataset.score_name, lower_bound, folder / files.CURVES)
    print(*(f"{name}: {finding.words}" for name, finding in findings.items()), f"wrote {folder}", sep="\n")
