"""`ConicDescent`, run to the last digits for a caller who chooses no particles and no steps. It works outside `jit`."""

import itertools
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from pdajax._base.limits import ATOMS
from pdajax._base.progress import patience
from pdajax._base.status import ConvergenceWarning, Status, explain, is_frozen
from pdajax._base.trees import PyTree, flatten, length, take
from pdajax._diagnostics.diagnose import diagnose
from pdajax._driver.advice import at_fault
from pdajax._driver.closing import is_closed
from pdajax._objectives.prepare import prepare
from pdajax._solvers.conic import Aimed, ConicDescent
from pdajax._solvers.solution import Solution
from pdajax._solvers.state import State

MOST_STEPS = 400
STALLED = 12  # steps in which neither the gap nor the energy has got lower by much
CROWDED = 4  # the same, with no particle to spare, after which there are twice as many
NEAR_ENOUGH = 1e4  # times the goal. A gap that stalls below this is down to the noise in the user's functions


class Run(NamedTuple):
    """
    Attributes:
        scanned: Particles at which every search looks.
        goal: From an energy to the gap that is asked of it.
        searches: How many in a row must find the gap closed.
    """

    problem: Any
    scanned: PyTree
    goal: Callable[[float], float]
    searches: int = 1
    state: Any = None
    rows: tuple[dict[str, Any], ...] = ()

    def _solver(self, energy: float) -> Aimed:
        return Aimed(goal=np.float64(self.goal(energy)), scanned=self.scanned)

    @property
    def energy(self) -> float:
        return float(self.state.energy(self.problem))

    @property
    def gap(self) -> float:
        return float(self.rows[-1]["gap"])

    def from_particles(self, particles: PyTree, weights: Any = None, multipliers: Any = None) -> "Run":
        """A run that has a state keeps its steps, its multipliers and its ballast."""
        state = ConicDescent().init(self.problem, particles, key=jax.random.key(0))
        if weights is not None:
            state = replace(state, memory=state.memory._replace(weights=jax.device_put(weights)))
        state = state if multipliers is None else replace(state, multipliers=multipliers)
        if (old := self.state) is not None:
            memory = state.memory._replace(ballast=old.memory.ballast)
            state = replace(state, step=old.step, multipliers=old.multipliers, memory=memory)
        return self._replace(state=state)

    def _doubled(self) -> "Run":
        particles, weights = jax.device_get((self.state.particles, self.state.weights))
        return self.from_particles(take(particles, np.tile(np.arange(len(weights)), 2)), np.r_[weights, 0 * weights])

    def looking_at(self, particle: PyTree) -> "Run":
        """The next search starts there too."""
        carried = self.state.memory.carried.at[0].set(flatten(take(particle, None))[0])
        return self._replace(state=replace(self.state, memory=self.state.memory._replace(carried=carried)))

    def closed(self) -> "Run":
        """Step until the gap is closed, or it is plain that it won't be."""
        run, lowest, idle, confirmed = self, (np.inf, np.inf), 0, 0
        with patience("step") as tick:
            for _ in range(MOST_STEPS):
                solver, before = run._solver(run.energy), run.energy
                state, row = solver.step(run.problem, run.state)
                run = run._replace(state=state, rows=(*run.rows, jax.device_get(row)))
                tick(gap=run.gap)
                goal = min(run.goal(before), run.goal(run.energy))
                confirmed = confirmed + 1 if run.gap <= goal and run._is_feasible() else 0
                idle = 0 if run.gap < lowest[0] / 2 or run.energy < lowest[1] - goal or confirmed else idle + 1
                lowest = min(lowest[0], run.gap), min(lowest[1], run.energy)
                is_full = row["support"] == (count := length(state.particles)) and 2 * count <= ATOMS.most
                if confirmed >= run.searches or is_frozen(int(state.status)) or idle >= STALLED:
                    break
                if is_full and not confirmed and (idle >= CROWDED or _is_slow(run.rows)):
                    run, idle = run._doubled(), 0
        return run

    def _is_feasible(self) -> bool:
        if not self.problem.constraints:
            return True
        problem = prepare(self.problem, self.state.particles, constrained=True)[0]
        return bool(is_closed(self.state, problem, np.float64(np.inf)))

    def solution(self) -> Solution:
        """It raises if the constraints can't be met, and warns if the gap is far from closed."""
        state: State = self.state
        if is_frozen(int(state.status)) or not self._is_feasible():
            status = Status(int(diagnose(self.problem, state).status))
            blamed = at_fault(state, self.problem) if status == Status.INFEASIBLE else ""
            raise ValueError(f"{explain(status, int(state.step))} {blamed}".strip())
        status = Status.OK if self.gap <= NEAR_ENOUGH * self.goal(self.energy) else Status.NOT_CONVERGED
        if status != Status.OK:
            message = (
                f"NOT_CONVERGED: the gap stalled at {self.gap:.2g}, so the result is only as good as its bound says."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
        trace = jax.tree.map(lambda *rows: np.stack(rows), *self.rows)
        return Solution(
            particles=state.particles,
            state=state,
            status=jax.device_put(np.int32(status)),
            trace=trace | {"energy": trace["risk"] + self.problem.lambda1 * trace["regularizer"]},
            _neuron=self.problem._predictor(),
        )


def _is_slow(rows: tuple[dict[str, Any], ...]) -> bool:
    """Whether the last few steps all had one support, and together gained less than a digit."""
    recent = rows[-CROWDED - 1 :]
    is_steady = all(a["support"] == b["support"] for a, b in itertools.pairwise(recent))
    return len(recent) > CROWDED and is_steady and recent[-1]["gap"] > recent[0]["gap"] / 10
