"""How often the status is right: every solver on the zoo's problems, judged all along each run."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

import pdajax
import tasks
from benchmarks.measure import header, row
from zoo import first, second, third, truth
from zoo.parts import Case, cases

FAR, NEAR = 0.2, 0.01  # of the scale, above the optimum
STOPS = np.array([1, 3, 10, 30, 100, 200])  # the outer steps after which a run is judged, at 10 gradients a step


class Entrant(NamedTuple):
    solver: Any
    stops: np.ndarray = STOPS
    entropic: bool = True
    independent: bool = False  # whether it samples particles from a dual, and so has particle noise


class Run(NamedTuple):
    """Its `gap` above the optimum, and the `noise` that may be set aside, are shares of the scale."""

    case: str
    solver: str
    steps: int
    status: pdajax.Status
    gap: float
    noise: float

    @property
    def is_ok(self) -> bool:
        return self.status == pdajax.Status.OK

    @property
    def is_far(self) -> bool:
        return not self.gap - self.noise <= FAR

    @property
    def is_near(self) -> bool:
        return self.gap <= NEAR


def entrants(case: Case) -> dict[str, Entrant]:
    """Every solver that takes this problem."""
    found = {
        "MFLD": Entrant(pdajax.MFLD(batch_size=case.batch_size)),
        "GradientDescent": Entrant(pdajax.GradientDescent(step_size=0.1), 10 * STOPS, entropic=False),
    }
    if not isinstance(case.problem, pdajax.Functional):
        found["ConicDescent"] = Entrant(pdajax.ConicDescent(), np.array([1, 2, 5, 15]), entropic=False)
    if isinstance(case.problem, pdajax.Problem | pdajax.Mixture):
        found["AugmentedPDA"] = Entrant(pdajax.AugmentedPDA(batch_size=case.batch_size))
        found["PDA"] = Entrant(pdajax.PDA(batch_size=case.batch_size), 5 * STOPS, independent=True)
        found["EFP"] = Entrant(pdajax.EFP(), 2 * STOPS, independent=True)
    return found


def solutions(case: Case, entrant: Entrant) -> Iterator[tuple[Any, pdajax.Solution]]:
    """One run, at each stop until it diverges, with the problem that it solves."""
    problem = case.problem if entrant.entropic else dataclasses.replace(case.problem, lambda2=0.0)
    state = entrant.solver.init(problem, case.start, key=jax.random.key(0))
    for steps in np.diff(entrant.stops, prepend=0):
        solution = pdajax.resume(problem, entrant.solver, state, num_steps=int(steps))
        yield problem, solution
        if solution.status == pdajax.Status.DIVERGED:
            return
        state = solution.state


def gap(case: Case, best: truth.Optimum, entrant: Entrant, solution: pdajax.Solution) -> float:
    reached = truth.value(case, solution.particles, solution.weights, entropic=entrant.entropic)
    return reached - (best.objective if entrant.entropic else best.energy)


def runs(case: Case, quick: bool) -> Iterator[Run]:
    best = truth.optimum(case)
    for name, entrant in list(entrants(case).items())[: 1 if quick else None]:
        for problem, solution in solutions(case, entrant):
            scale = float(pdajax.diagnose(problem, solution).scale)
            shares = gap(case, best, entrant, solution) / scale, entrant.independent * best.noise / scale
            yield Run(case.name, name, int(solution.state.step), pdajax.Status(int(solution.status)), *shares)


def report(results: list[Run]) -> None:
    by_solver = collections.defaultdict(list)
    for run in results:
        by_solver[run.solver].append(run)
    header("solver", "runs", "over 20% above", "of those, OK", "within 1%", "of those, not OK")
    for name, group in (by_solver | {"all": results}).items():
        far, near = [run.is_ok for run in group if run.is_far], [run.is_ok for run in group if run.is_near]
        row(name, len(group), len(far), far.count(True), len(near), near.count(False))
    print()
    for run in results:
        if run.is_far if run.is_ok else run.is_near:
            print(f"- {run.case}: {run.solver} is {run.status.name} after {run.steps} steps, {run.gap:.1%} above")


def slow_descent(quick: bool) -> None:
    """The zoo's problems are small. A real network's last stretch is much harder to see."""
    problem, like = tasks.friedman()
    start = pdajax.init_particles(problem, like=like, num_particles=128, key=jax.random.key(1))
    stops = np.array([1, 2] if quick else [5, 10, 15, 20, 30, 50, 400])
    stages = [solution for _, solution in solutions(Case("Friedman", problem, start), Entrant(pdajax.MFLD(), stops))]
    header("steps of MFLD()", "energy over the last", "status")
    for steps, stage in zip(stops, stages, strict=True):
        ratio = tasks.energy(problem, stage)[-1] / tasks.energy(problem, stages[-1])[-1]
        row(steps, ratio, pdajax.Status(int(stage.status)).name)


def main(quick: bool) -> None:
    for part in (first,) if quick else (first, second, third):
        problems = cases(part)[: 1 if quick else None]
        print(f"\n### {part.__name__}: {len(problems)} problems\n")
        report([run for case in problems for run in runs(case, quick)])
    print("\n### Friedman\n")
    slow_descent(quick)
