"""Wall time to come within 2% of the best energy known, with the heat added, on eight tasks and three seeds."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

import pdajax
import tasks
from benchmarks import peers
from benchmarks.measure import geometric_mean, header, row, seconds

MARGIN = 0.02
STEPS = 100  # of `AugmentedPDA()`
BUDGETS = {"MFLD()": 16, "Adam": 20, "noisy descent": 50}  # times the gradients that `AugmentedPDA()` needed
ADAM_RATES = 0.1, 0.03, 0.3


class Case(NamedTuple):
    task: Callable[[], tasks.Task]
    particles: int


CASES = {
    "Circles": Case(tasks.circles, 512),
    "Friedman": Case(tasks.friedman, 512),
    "Breast cancer": Case(tasks.breast_cancer, 512),
    "Teacher": Case(tasks.teacher, 512),
    "Diabetes": Case(tasks.diabetes, 512),
    "Concrete": Case(tasks.concrete, 128),
    "Power plant": Case(tasks.power_plant, 128),
    "Digits": Case(tasks.digits, 128),
}


class Race(NamedTuple):
    steps: int  # to the goal, or else all that it was given
    arrived: bool
    lowest: float


def race(pieces: Iterator[np.ndarray], goal: float, most: int) -> Race:
    """Follow a curve of energies until it reaches the goal, diverges or has taken `most` steps."""
    curve = np.empty(0)
    while len(curve) < most and not (curve <= goal).any() and np.isfinite(curve).all():
        curve = np.append(curve, next(pieces))[:most]
    arrived = bool((curve <= goal).any())
    return Race(int(np.argmax(curve <= goal)) + 1 if arrived else most, arrived, curve.min())


def best_rate(curves: Callable[[float], Iterator[np.ndarray]], rates: Any, goal: float, most: int) -> float:
    """The rate that arrives soonest, or else gets lowest. Once one has arrived, no later one runs longer."""
    results = {}
    for rate in rates:
        results[rate] = race(curves(rate), goal, most)
        most = results[rate].steps
    return min(
        results, key=lambda rate: results[rate].steps if results[rate].arrived else 1e9 + results[rate].lowest * 1e6
    )


@dataclass
class Study:
    """One task. `count` finds how many steps each method needs, and `time` then times them."""

    name: str
    case: Case
    seeds: int
    steps: int

    def __post_init__(self) -> None:
        self.problem, like = self.case.task()
        self.on_device, self.keys = jax.device_put(self.problem), [jax.random.key(s) for s in range(self.seeds)]
        draw = functools.partial(pdajax.init_particles, self.problem, like=like, num_particles=self.case.particles)
        self.starts = [draw(key=jax.random.fold_in(key, 1)) for key in self.keys]
        self.heat = sum(leaf.size for leaf in jax.tree.leaves(like)) * float(self.problem.lambda2) / 2
        self.races: dict[str, list[Race]] = {}

    def solve(self, solver: Any, seed: int, steps: int) -> pdajax.Solution:
        return pdajax.solve(self.problem, solver, self.starts[seed], num_steps=steps, key=self.keys[seed])

    def mfld_curves(self, seed: int) -> Iterator[np.ndarray]:
        solution = self.solve(pdajax.MFLD(), seed, 50)
        while True:
            yield tasks.energy(self.problem, solution)
            solution = pdajax.resume(self.problem, pdajax.MFLD(), solution.state, num_steps=50)

    def peer_curves(self, adam: bool, seed: int, rate: float) -> Iterator[np.ndarray]:
        """Adam has no temperature, so the heat is added to its energy."""
        curves = peers.curves(self.on_device, self.starts[seed], self.keys[seed], rate, adam=adam)
        return (curve + adam * self.heat for curve in curves)

    def over_seeds(self, curves: Callable[[int], Iterator[np.ndarray]], goal: float, most: int) -> list[Race]:
        """Once most seeds have failed to arrive, the rest can't change the median."""
        races: list[Race] = []
        while len(races) < self.seeds and 2 * sum(not r.arrived for r in races) <= self.seeds:
            races.append(race(curves(len(races)), goal, most))
        return races

    def count(self) -> None:
        runs = [self.solve(pdajax.AugmentedPDA(), seed, self.steps) for seed in range(self.seeds)]
        curves = [tasks.energy(self.problem, run) for run in runs]
        self.ends = np.array([curve[-10:].mean() for curve in curves])
        found = pdajax.certify_energy(self.problem, runs[int(self.ends.argmin())], key=self.keys[0])
        self.best = min(float(found.best_energy) + self.heat, self.ends.min())
        # A goal at the level where a run ends is reached only by chance, so it is the next whole per cent above.
        self.margin = max(MARGIN, np.ceil(100 * (self.ends.max() / self.best - 1)) / 100)
        goal = (1 + self.margin) * self.best
        ours = self.races["AugmentedPDA()"] = [race(iter([curve]), goal, self.steps) for curve in curves]
        self.gradients = np.median([run.trace["grad_evals"][r.steps - 1] for run, r in zip(runs, ours, strict=True)])
        most = {name: int(times * self.gradients) for name, times in BUDGETS.items()}
        self.races["MFLD()"] = self.over_seeds(self.mfld_curves, goal, most["MFLD()"] // 11)
        # Descent is stable up to 2/Λ, and MFLD's step of 1/√Λ says about where that is.
        limit = 2 * float(self.solve(pdajax.MFLD(), 0, 30).trace["step_size"][-1]) ** 2
        for name, adam, rates in (
            ("Adam", True, ADAM_RATES),
            ("noisy descent", False, limit * 0.5 ** np.arange(4)),
        ):
            rate = best_rate(
                functools.partial(self.peer_curves, adam, 0), rates, goal, most[name] // (3 if adam else 12)
            )
            self.races[name] = self.over_seeds(
                functools.partial(self.peer_curves, adam, rate=float(rate)), goal, most[name]
            )

    def time(self) -> dict[str, float]:
        """Seconds for each method's median number of steps. A long run is timed on its first part."""
        steps = {name: int(np.median([r.steps for r in races])) for name, races in self.races.items()}
        short = min(steps["MFLD()"], 40)

        def peer(adam: bool) -> Callable[[], Any]:
            carry = peers.begin(self.starts[0], self.keys[0], adam=adam)
            return lambda: peers.chunk(self.on_device, carry, 0.01, adam=adam)

        ours, once, mfld, adam, descent = seconds(
            lambda: self.solve(pdajax.AugmentedPDA(), 0, steps["AugmentedPDA()"]),
            lambda: self.solve(pdajax.MFLD(), 0, 1),
            lambda: self.solve(pdajax.MFLD(), 0, short),
            peer(True),
            peer(False),
            rounds=2,
        )
        self.overhead = once / ours
        return {
            "AugmentedPDA()": ours,
            "MFLD()": once + (mfld - once) * (steps["MFLD()"] - 1) / max(short - 1, 1),
            "Adam": adam * steps["Adam"] / peers.CHUNK,
            "noisy descent": descent * steps["noisy descent"] / peers.CHUNK,
        }

    def cell(self, name: str, value: str) -> str:
        """With how far above the best it stayed, if most seeds never arrived."""
        races = self.races[name]
        if 2 * sum(r.arrived for r in races) > len(races):
            return value
        return f"{value} (+{np.median([r.lowest for r in races]) / self.best - 1:.1%})"


def report(studies: list[Study]) -> None:
    header(
        "task", "best + heat", "ends above it", "goal", "gradients", "seconds", *(f"{name} ÷ that" for name in BUDGETS)
    )
    ratios = []
    for study in studies:
        times = study.time()
        ours = times["AugmentedPDA()"]
        ratios.append([times[name] / ours for name in BUDGETS])
        cells = itertools.starmap(study.cell, zip(BUDGETS, (f"{ratio:.1f}" for ratio in ratios[-1]), strict=True))
        above, own = f"{study.ends.mean() / study.best - 1:.1%}", study.cell("AugmentedPDA()", f"{ours:.2g}")
        row(study.name, f"{study.best:.4g}", above, f"{study.margin:.0%}", int(study.gradients), own, *cells)
    row("Geometric mean", *[""] * 5, *(f"{geometric_mean(column):.1f}" for column in np.transpose(ratios)))


def main(quick: bool) -> None:
    cases = {"Planar": Case(tasks.planar, 64)} if quick else CASES
    studies = [Study(name, case, *((1, 10) if quick else (3, STEPS))) for name, case in cases.items()]
    for study in studies:
        study.count()
    report(studies)
