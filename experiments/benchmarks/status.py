"""What each solver reaches at small λ₂, and whether its status tells the truth."""

import collections

import jax
import numpy as np

import pdajax
import tasks
from benchmarks.measure import header, row

LOWEST = {"circles": 0.2552, "friedman": 0.0074}  # the lowest known; the `accuracy` part comes within 0.4%
TEN = pdajax.KineticLangevin(num_steps=10)
RUNS = {
    "PDA, offset=0, 300 × 10": (pdajax.PDA(offset=0, sampler=TEN), 300),
    "PDA, offset=None, 300 × 10": (pdajax.PDA(sampler=TEN), 300),
    "PDA(), 4,400 steps": (pdajax.PDA(), 4400),  # 10,000 gradients
    "EFP(), 1,500 steps": (pdajax.EFP(), 1500),
    "MFLD(), 300 steps": (pdajax.MFLD(), 300),
}


def main(quick: bool) -> None:
    header("task", "run", "energy over the lowest, 5 seeds", "statuses")
    for name, lowest in LOWEST.items():
        task = getattr(tasks, name)()
        for label, (solver, steps) in RUNS.items():
            solutions = [tasks.run(task, solver, 2 if quick else steps, jax.random.key(seed)) for seed in range(5)]
            ratios = np.array([tasks.energy(task[0], solution)[-1] for solution in solutions]) / lowest
            statuses = collections.Counter(pdajax.Status(int(solution.status)).name for solution in solutions)
            row(
                name,
                label,
                ", ".join(f"{r:.3f}" if r < 10 else f"{r:.0f}" for r in np.sort(ratios)),
                ", ".join(f"{n} {s}" for s, n in statuses.items()),
            )
            if quick:
                return
