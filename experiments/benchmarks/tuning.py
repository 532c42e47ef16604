"""For the part `adam`: each task's best energy, and the settings with which each peer comes near it soonest."""

import functools
import itertools
import json
from typing import Any

import numpy as np

from benchmarks import peers
from benchmarks.adam import HELD_BACK, MARGIN, SEEDS, STEPS, TASKS, TOLERANCE, TUNED, Race
from benchmarks.measure import header, row, seconds
from benchmarks.peers import Setting

RATES, BATCH_SIZES = (1.0, 0.3, 0.1, 0.03, 0.01), (128, 256, 512, 2048)
LENGTHS = np.round(32 * 2 ** np.arange(0, 12, 0.5)).astype(int)
USUAL_LONG, LONG = 3_000_000, {"MNIST": 750_000}  # rows in a long run
LONGER = 4  # times, that the best of the long runs is then taken


def step_costs(race: Race) -> dict[int, float]:
    """Seconds, for each batch size."""
    sizes = sorted({min(size, race.count or size) for size in BATCH_SIZES})
    calls = [functools.partial(race.peer, "Adam", Setting(0.01, size, 50)) for size in sizes]
    return dict(zip(sizes, seconds(*calls, rounds=2) / 50, strict=True))


def long_runs(race: Race, peer: str, sizes: list[int], rows: int) -> dict[Setting, float]:
    settings = [Setting(rate, size, rows // size) for rate, size in itertools.product(RATES, sizes)]
    ends = {setting: race.energy(race.peer(peer, setting)) for setting in settings}
    best = min(ends, key=ends.__getitem__)
    longer = best._replace(steps=LONGER * best.steps)
    return ends | {longer: race.energy(race.peer(peer, longer))}


def soonest(race: Race, peer: str, ends: dict[Setting, float], costs: dict[int, float], goal: float) -> dict[str, Any]:
    """The quickest setting with which most seeds arrive; or else the longest run."""

    def arrives(setting: Setting) -> bool:
        hits = (race.energy(race.peer(peer, setting, seed)) <= goal for seed in range(SEEDS))
        return next(hits) and any(hits)

    def cost(setting: Setting) -> float:
        return setting.steps * costs[setting.batch_size]

    found = None
    for long in sorted((setting for setting in ends if ends[setting] <= goal), key=ends.__getitem__):
        found = found or long
        shorter = [s for steps in LENGTHS[::-1] if cost(s := long._replace(steps=int(steps))) < cost(found)]
        found = [found, *itertools.takewhile(arrives, shorter)][-1]
    return {"arrives": found is not None, "setting": found or list(ends)[-1]}


def tune(name: str, race: Race) -> dict[str, Any]:
    costs = step_costs(race)
    ends = {peer: long_runs(race, peer, list(costs), LONG.get(name, USUAL_LONG)) for peer in peers.PEERS}
    ours = race.energy(race.ours(STEPS, tolerance=TOLERANCE / 10).particles)
    lowest = [min(energies.values()) for energies in ends.values()]
    best = min(ours, *lowest, json.loads(TUNED.read_text()).get(name, {}).get("best", np.inf))
    found = {peer: soonest(race, peer, ends[peer], costs, (1 + MARGIN) * best) for peer in ends}
    row(name, f"{best:.4g}", *(f"{end / best - 1:.1%}" for end in (ours, *lowest)), *found.values())
    return {"best": best, **found}


def main(quick: bool) -> None:
    header("task", "best energy", "ours above it", *(f"{peer} above it" for peer in peers.PEERS), *peers.PEERS)
    chosen = {"Tumours": TASKS["Tumours"]} if quick else TASKS | HELD_BACK
    tuned = {name: tune(name, Race(task)) for name, task in chosen.items()}
    if not quick:
        TUNED.write_text(json.dumps(tuned, indent=1) + "\n")
