"""Three jobs of design beside their fields' tools: AlgDesign and DoseFinding in R, and SciPy in place of PopED.

The twelve designs of whole runs were fixed before any was run, and the last four were held back.
"""

import contextlib
import io
import itertools
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from scipy import optimize

import dose_models
from benchmarks.measure import header, row
from pdajax.design import optimal, target_dose
from pharmacokinetics import STUDIES

STARTS = 50  # of each peer
AVERAGED = 4000  # points of the region, over which AlgDesign takes the mean variance
DOUBLED = 1000  # a grid of no more points is listed twice, so that AlgDesign can repeat a run
FEDEROV = """
suppressMessages(library(AlgDesign)); set.seed(1)
read <- function(name) read.csv(file.path("{folder}", name), stringsAsFactors = TRUE)
grid <- read("grid.csv"); space <- read("space.csv")
spent <- system.time(found <- optFederov(~ {formula}, grid, nTrials = {runs}, criterion = "{criterion}",
    nRepeats = {starts}, maxIteration = 1000, nullify = {nullify}, space = if ("{criterion}" == "I") space))
write.csv(cbind(found$design, seconds = spent[["elapsed"]]), row.names = FALSE)
"""
OPT_DESIGN = """
suppressMessages(library(DoseFinding))
models <- Mods({models}, doses = c({doses}), fullMod = TRUE)
spent <- system.time(found <- optDesign(models, c({weights}), designCrit = "{criterion}", Delta = {effect}))
cat(spent[["elapsed"]], sprintf("%.12g", found$design))
"""


class Job(NamedTuple):
    """On a cube, with perhaps a factor of three levels, and the wall `a + b ≤ 1`. The peer's grid has `levels`."""

    model: str
    ranges: int
    runs: int
    criterion: str
    levels: int
    has_kind: bool = False
    has_wall: bool = False

    @property
    def region(self) -> dict[str, Any]:
        ranges: dict[str, Any] = dict.fromkeys("abcdefgh"[: self.ranges], (-1, 1))
        return ranges | {"kind": ["u", "v", "w"]} if self.has_kind else ranges

    @property
    def formula(self) -> str:
        squares = [f"I({name}^2)" for name in list(self.region)[: self.ranges]] * (self.model == "quadratic")
        return " + ".join([f"({' + '.join(self.region)})" + "^2" * (self.model != "linear"), *squares])

    def allowed(self, points: Any) -> pd.DataFrame:
        frame = pd.DataFrame(points, columns=list(self.region))
        return frame[frame.a + frame.b <= 1] if self.has_wall else frame


JOBS = [
    Job("quadratic", 2, 6, "D", 41),
    Job("quadratic", 2, 9, "I", 41),
    Job("quadratic", 3, 14, "D", 11),
    Job("quadratic", 3, 18, "D", 5, True, True),
    Job("quadratic", 3, 18, "I", 5, True, True),
    Job("quadratic", 5, 26, "I", 5),
    Job("quadratic", 6, 40, "D", 3),
    Job("interactions", 8, 44, "D", 2),
    Job("quadratic", 4, 20, "D", 5),
    Job("quadratic", 4, 30, "I", 5, True),
    Job("linear", 7, 11, "D", 2),
    Job("quadratic", 7, 60, "D", 3),
]


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    began = time.perf_counter()
    return call(), time.perf_counter() - began


def twice(call: Callable[[], Any]) -> tuple[Any, float, float]:
    """With compiling, and without."""
    jax.clear_caches()
    (found, first), (_, again) = timed(call), timed(call)
    return found, first, again


def in_r(script: str) -> str:
    return subprocess.run(["Rscript", "-e", script], capture_output=True, check=True, text=True).stdout


def federov(job: Job) -> pd.DataFrame:
    axes = [np.linspace(-1, 1, job.levels) if isinstance(one, tuple) else one for one in job.region.values()]
    grid, random = job.allowed(itertools.product(*axes)), np.random.default_rng(0)
    space = {
        name: random.uniform(-1, 1, AVERAGED) if isinstance(one, tuple) else random.choice(one, AVERAGED)
        for name, one in job.region.items()
    }
    with tempfile.TemporaryDirectory() as folder:
        job.allowed(space).to_csv(Path(folder, "space.csv"), index=False)
        words = {"folder": folder, "formula": job.formula, "starts": STARTS} | job._asdict()
        for copies, nullify in (1 + (len(grid) <= DOUBLED), 0), (1, 0), (1, 2), (1, 1):
            pd.concat([grid] * copies).to_csv(Path(folder, "grid.csv"), index=False)
            with contextlib.suppress(subprocess.CalledProcessError):  # a singular start is an error
                return pd.read_csv(io.StringIO(in_r(FEDEROV.format(nullify=nullify, **words))))
    raise RuntimeError(f"AlgDesign failed on {job} with every setting.")


def whole_runs(job: Job) -> None:
    def ours() -> Any:
        where = (lambda x: x["a"] + x["b"] <= 1) if job.has_wall else None
        best = optimal(job.model, region=job.region, where=where, criterion=job.criterion)
        return best, best.round(job.runs)

    ((best, runs), first, again), theirs = twice(ours), federov(job)
    name = f"{job.model} in {len(job.region)}" + ", with levels" * job.has_kind + " and a wall" * job.has_wall
    efficiencies = (f"{one:.4f}" for one in (runs.efficiency, best.efficiency(theirs)))
    row(name, job.runs, job.criterion, job.levels, *efficiencies, first, again, theirs.seconds.iloc[0])


def doses(name: str, words: dict[str, Any]) -> None:
    def listed(values: Any) -> str:
        return ", ".join(map(str, values))

    def ours(region: Any) -> Any:
        return optimal(
            dose_models.MODELS,
            parameters=dose_models.PARAMETERS,
            model_weights=dose_models.WEIGHTS,
            region=region,
            **words,
        )

    models = listed(f"{label} = c({listed(values)})" for label, values in dose_models.PARAMETERS.items())
    settings = {"doses": listed(dose_models.DOSES), "weights": listed(dose_models.WEIGHTS.values()), "models": models}
    spent, *theirs = map(float, in_r(OPT_DESIGN.format(criterion=name, effect=dose_models.EFFECT, **settings)).split())
    (found, first, again), free = twice(lambda: ours(dose_models.DOSES)), ours((0, 150))
    difference = np.abs(found.weights @ (found.points[:, None] == dose_models.DOSES) - theirs).max()
    row(name, f"{difference:.0e}", f"{free.efficiency(dose_models.DOSES, theirs):.4f}", first, again, spent)


def population(name: str) -> None:
    """The baseline looks for one schedule."""
    study, random = STUDIES[name], np.random.default_rng(0)

    def search() -> np.ndarray:
        lower, upper = np.log(study.region).T
        starts = np.exp(random.uniform(lower, upper, (STARTS, len(study.region))))
        ends = [
            optimize.minimize(lambda t: -np.linalg.slogdet(study.information(t))[1], one, bounds=study.region)
            for one in starts
        ]
        return min(ends, key=lambda end: end.fun).x

    (found, first, again), (theirs, spent) = twice(lambda: optimal(**study.words)), timed(search)
    information = np.tensordot(found.weights, list(map(study.information, found.points)), 1)
    error = np.abs(found.information - information) / np.sqrt(np.outer(*[np.diag(information)] * 2))
    efficiencies = (f"{one:.4f}" for one in (found.round(1).efficiency, found.efficiency(theirs)))
    row(name, f"{error.max():.0e}", len(found.weights), *efficiencies, first, again, spent)


def main(quick: bool) -> None:
    times = "our first call, s", "a later one, s", "its time, s"
    header("model", "runs", "criterion", "its levels", "our efficiency", "AlgDesign's", *times)
    for job in JOBS[:1] if quick else JOBS:
        whole_runs(job)
    print()
    header("criterion", "largest difference in a weight", "its efficiency, with doses free", *times)
    doses("Dopt", {})
    doses("TD", {"criterion": "c", "of": target_dose(dose_models.EFFECT)})
    print()
    header("model", "difference in the information", "our groups", "our one schedule's efficiency", "its", *times)
    for name in list(STUDIES)[: 1 if quick else None]:
        population(name)
