"""The time to come within 2% of the best energy, against Adam on minibatches, with its settings tuned at no charge.

The peers' settings, and the best energies so far, are those that the part `tuning` found.
"""

import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import pdajax
import tasks
from benchmarks import peers
from benchmarks.measure import geometric_mean, header, once, row, seconds

MARGIN, PARTICLES, SEEDS = 0.02, 128, 3
STEPS = 200  # the most of ours, as in the estimators
TOLERANCE = 0.01  # the README's
TUNED = Path(__file__).with_name("tuned.json")
TASKS = {
    "Tumours": tasks.tumours,
    "Concrete": tasks.concrete,
    "MNIST": tasks.mnist,
    "Power plant": tasks.power_plant,
    "Friedman": tasks.large_friedman,
    "XOR stream": tasks.xor_stream,
    "Computer activity": tasks.computer_activity,
    "Proteins": tasks.proteins,
    "Committee": tasks.committee,
}
HELD_BACK = {"Robot arm": tasks.robot_arm, "Satellite": tasks.satellite}

_energy = jax.jit(peers.energy)


class Race:
    """One task. Every method sets out from the same particles, and its energy is read off the clock."""

    def __init__(self, task: Callable[[], tasks.Task]) -> None:
        problem, like = task()
        self.problem, self.shuffled, self.rows = jax.device_put(
            (problem, peers.shuffled(problem), peers.all_rows(problem))
        )
        self.count = None if isinstance(problem.data, pdajax.Stream) else len(self.rows[1])
        self.keys = [jax.random.split(jax.random.key(seed)) for seed in range(SEEDS)]
        self.starts = [pdajax.init_particles(problem, like=like, num_particles=PARTICLES, key=k[0]) for k in self.keys]

    def energy(self, particles: Any) -> float:
        return float(np.nan_to_num(_energy(self.shuffled, particles, self.rows), nan=np.inf))

    def peer(self, name: str, setting: peers.Setting, seed: int = 0) -> Any:
        return peers.PEERS[name](self.shuffled, self.starts[seed], *setting)

    def ours(self, steps: int, seed: int = 0, tolerance: float | None = None) -> pdajax.Solution:
        solver, key = pdajax.AugmentedPDA(), self.keys[seed][1]
        return pdajax.solve(self.problem, solver, self.starts[seed], num_steps=steps, key=key, tolerance=tolerance)

    def curve(self, seed: int) -> Iterator[float]:
        solver = pdajax.AugmentedPDA()
        state = solver.init(self.problem, self.starts[seed], key=self.keys[seed][1])
        for _ in range(STEPS):
            state = solver.step(self.problem, state)[0]
            yield self.energy(state.particles)

    def steps_to(self, goal: float, seed: int) -> float:
        return next((step for step, energy in enumerate(self.curve(seed), 1) if energy <= goal), np.inf)


def compare(name: str, race: Race, tuned: dict[str, Any]) -> np.ndarray:
    """Each peer's time over ours. A method that never arrives is marked, and counts with its longest run."""
    steps = np.median([race.steps_to((1 + MARGIN) * tuned["best"], seed) for seed in range(SEEDS)])
    calls = [functools.partial(race.peer, peer, peers.Setting(*tuned[peer]["setting"])) for peer in peers.PEERS]
    calls.insert(0, functools.partial(race.ours, int(min(steps, STEPS))))
    jax.clear_caches()
    first, (own, *theirs) = [once(call) for call in calls[:2]], seconds(*calls, rounds=2)
    ratios, stopped = np.array(theirs) / own, race.ours(STEPS, tolerance=TOLERANCE)
    cells = [f"{'over ' * (not tuned[peer]['arrives'])}{r:.2g}" for peer, r in zip(peers.PEERS, ratios, strict=True)]
    end = f"{race.energy(stopped.particles) / tuned['best'] - 1:.1%}"
    time = f"{'over ' * bool(steps > STEPS)}{own:.2g}"
    row(
        name,
        race.count or "∞",
        time,
        *cells,
        f"{first[0]:.2g}",
        f"{first[1] / first[0]:.2g}",
        int(stopped.state.step),
        end,
    )
    return ratios


def report(names: list[str]) -> None:
    tuned, ratios = json.loads(TUNED.read_text()), (f"{peer} ÷ ours" for peer in peers.PEERS)
    header("task", "rows", "ours, s", *ratios, "with compiling, s", "Adam ÷ that", "stops at step", "above the best by")
    found = [compare(name, Race((TASKS | HELD_BACK)[name]), tuned[name]) for name in names]
    row("Geometric mean", "", "", *(f"{geometric_mean(column):.2g}" for column in np.transpose(found)), *[""] * 4)


def main(quick: bool) -> None:
    report(["Tumours"] if quick else list(TASKS | HELD_BACK))
