"""The time to a first answer, and of a step and a status once compiled, as ratios to the last release's.

Each figure comes from a fresh process, with XLA's default flags. The release is taken from the repository's history.
"""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.measure import header, row

RELEASE = "5be05f4"
ROOT = Path(__file__).parents[2]
PROBE = Path(__file__).with_name("first_probe.py")
SOLVERS = "PDA", "MFLD", "AugmentedPDA", "ConicDescent"
PARTS = "tracing", "lowering", "compiling"


def run(package: Path, place: Path, *arguments: str) -> tuple[float, str]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "XLA_"))}
    environment |= {"PYTHONPATH": str(package), "XDG_CACHE_HOME": str(place / "cache")}
    began = time.perf_counter()
    ended = subprocess.run([sys.executable, *arguments], cwd=place, env=environment, check=True, capture_output=True)
    return time.perf_counter() - began, ended.stdout.decode()


def probed(packages: list[Path], place: Path, name: str, rounds: int) -> dict[str, np.ndarray]:
    """The best of each figure, for each package. They take turns, so that a busy moment hits both alike."""
    found = [[json.loads(run(package, place, str(PROBE), name)[1]) for package in packages] for _ in range(rounds)]
    return {key: np.min([[one[key] for one in turn] for turn in found], axis=0) for key in found[0][0]}


def show(name: str, seconds: np.ndarray, *parts: float) -> None:
    row(name, *seconds, seconds[1] / seconds[0], *(parts or ("", "", "")))


def main(quick: bool) -> None:
    rounds = 1 if quick else 2
    with tempfile.TemporaryDirectory() as folder:
        place = Path(folder)
        archive = subprocess.run(["git", "archive", RELEASE, "pdajax"], cwd=ROOT, check=True, capture_output=True)
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(place / "release", filter="data")
        packages = [place / "release", ROOT]
        header("what", f"{RELEASE}, s", "now, s", "ratio", "tracing, s", "lowering, s", "compiling, s")
        firsts = {}
        for name in SOLVERS[:1] if quick else (*SOLVERS, "estimator"):
            found = firsts[name] = probed(packages, place, name, rounds)
            show(f"First {name}", found["first"], *(found[part][1] for part in PARTS))
            if "step" in found:
                show(f"A step of {name}", found["step"])
        if not quick:
            for page in "design.md", "empirical_bayes.md":
                found = probed([ROOT], place, str(ROOT / "docs" / page), rounds)
                seconds = np.r_[firsts["ConicDescent"]["first"][0], found["first"]]
                show(f"{page}, beside a first ConicDescent", seconds, *(found[part][0] for part in PARTS))
            show("The status, at 6,000 × 1,536 × 48", probed(packages, place, "status", 1)["status"])
            command = "-m", "pdajax", "run", "--data", str(ROOT / "tests/data/shops.csv"), "--target", "rent"
            show("`pdajax run`, again", np.array([[run(p, place, *command)[0] for p in packages] for _ in range(2)])[1])
