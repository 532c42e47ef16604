"""The exchange method on the host, run to the last digits for a caller who chooses no particles and no steps."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from pdajax._base.arrays import Array
from pdajax._base.limits import ATOMS
from pdajax._base.progress import patience
from pdajax._base.status import ConvergenceWarning, Status, explain
from pdajax._base.trees import PyTree, flatten, take, unflatten
from pdajax._diagnostics.diagnose import diagnose
from pdajax._driver.advice import at_fault
from pdajax._exchange.choice import iterate_of, one_of
from pdajax._exchange.dense import Dense
from pdajax._exchange.merging import distinct
from pdajax._exchange.program import Iterate
from pdajax._exchange.rounds import NOT_CONVEX, Progress, Round, advanced, first_progress, solved
from pdajax._objectives.lagrangian import Multipliers
from pdajax._objectives.prepare import prepare
from pdajax._solvers.memories import ConicMemory
from pdajax._solvers.solution import Solution
from pdajax._solvers.state import STRETCHES, Record, State

NEAR_ENOUGH = 1e4  # times the goal. A gap that stalls below this is down to the noise in the user's functions


class Run(NamedTuple):
    """Use it `on_host`.

    Attributes:
        goal: From an energy to the gap that is asked of it.
        kind: What makes its program, as `Dense` does.
        rows: Of the trace.
    """

    program: Dense
    like: PyTree
    goal: Callable[[float], float]
    now: Progress
    random: np.random.Generator
    kind: Callable[..., Dense]
    rows: tuple[dict[str, Any], ...] = ()

    @classmethod
    def start(
        cls,
        problem: Any,
        particles: PyTree,
        goal: Callable[[float], float],
        hints: PyTree = None,
        weights: Any = None,
        multipliers: Any = None,
        kind: Callable[..., Dense] = Dense,
    ) -> "Run":
        """Every search looks at the `hints`."""
        problem, particles = jax.device_get(prepare(problem, particles, constrained=True))
        program = kind(np, problem, like := one_of(particles), None if hints is None else flatten(hints))
        weights = np.ones(len(flatten(particles))) if weights is None else weights
        at = iterate_of(program, particles, weights, multipliers)
        return cls(program, like, goal, first_progress(program, at), np.random.default_rng(0), kind)

    @property
    def problem(self) -> Any:
        return self.program.problem

    @property
    def energy(self) -> float:
        return float(self.now.at.energy)

    @property
    def gap(self) -> float:
        return float(self.program.gap(self.now.at, self.now.bound))

    @property
    def support(self) -> tuple[PyTree, Array, Multipliers | None]:
        """The particles, their masses, and any multipliers."""
        points, weights, values = self.now.at[:3]
        multipliers = Multipliers(values, self.program.xp.eye(len(values))) if len(values) else None
        return unflatten(self.program.space.project(points[weights > 0]), self.like), weights[weights > 0], multipliers

    def on(self, problem: Any) -> "Run":
        """From the same particles, for another problem."""
        particles, weights, multipliers = self.support
        hints = None if self.program.hints is None else unflatten(self.program.hints, self.like)
        return self.start(problem, particles, self.goal, hints, weights, multipliers, self.kind)._replace(
            rows=self.rows
        )

    def looking_at(self, particle: PyTree) -> "Run":
        """The next search starts there too."""
        carried = np.concatenate([flatten(take(particle, None)), self.now.carried[:-1]])
        return self._replace(now=self.now._replace(carried=carried))

    def _row(self, now: Progress) -> dict[str, Any]:
        at, squares = now.at, (self.program.space.penalised * now.at.points**2).sum(axis=1)
        row = {"risk": at.energy, "regularizer": at.weights @ squares, "mass": at.weights.sum()}
        row |= {"grad_evals": now.gradients / len(at.weights), "gap": self.program.gap(at, now.bound)}
        return row | {"support": np.int32(np.count_nonzero(at.weights))}

    def _goal_at(self, at: Iterate) -> Any:
        return np.float64(self.goal(float(at.energy)))

    def advanced(self) -> "Run":
        """By one round."""
        now = advanced(self.program, self.now, ATOMS.most, self.random, self._goal_at(self.now.at))
        return self._replace(now=now, rows=(*self.rows, self._row(now)))

    def closed(self) -> "Run":
        """Until the gap is closed, or it is plain that it won't be."""
        rows, goal = list(self.rows), self._goal_at
        with patience("round") as tick:

            def plan(now: Progress) -> Round:
                if now.rounds:
                    rows.append(self._row(now))
                    tick(gap=rows[-1]["gap"])
                return Round(self.program, now)

            start = first_progress(self.program, self.now.at, self.now.carried)
            end = solved(np, plan, start, ATOMS.most, self.random, goal)
        return self._replace(now=end, rows=(*rows, self._row(end))).joined()

    def joined(self) -> "Run":
        """With one point for each atom."""
        goal = self._goal_at(self.now.at)
        allowance = max(goal - self.gap, min(self.gap, NEAR_ENOUGH * goal) / 4)
        end = self.now._replace(at=distinct(self.program, self.now.at, allowance))
        return self._replace(now=end, rows=(*self.rows[:-1], self._row(end)))

    def solution(self) -> Solution:
        """For a problem with no regulariser. It raises if the constraints aren't met, and warns if the gap is open."""
        (particles, weights, multipliers), one = self.support, np.float64(1)
        is_met = self.program.misses(self.now.at) <= NEAR_ENOUGH * self.program.eps * self.now.at.spans
        status = Status.OK if self.gap <= NEAR_ENOUGH * self.goal(self.energy) else Status.NOT_CONVERGED
        state = State(
            particles=jax.device_put(particles),
            dual=None,
            step=jax.device_put(np.int32(len(self.rows))),
            status=jax.device_put(np.int32(status)),
            seed=jax.device_put(np.zeros(2, np.uint32)),
            offset=jax.device_put(0 * one),
            chain=None,
            outputs=None,
            info=jax.device_put(self.rows[-1] | {"gap": min(self.gap, np.finfo(float).max) * one}),
            memory=jax.device_put(ConicMemory(weights, self.now.carried)),
            record=Record(*jax.device_put((np.False_, one, one, np.zeros(STRETCHES)))),
            multipliers=jax.device_put(multipliers),
        )
        if not is_met.all():
            status = Status(int(diagnose(self.problem, state).status))
            blamed = at_fault(state, self.problem) if status == Status.INFEASIBLE else "The constraints are not met."
            raise ValueError(f"{explain(status, int(state.step))} {blamed}".strip())
        if status != Status.OK:
            stalled = f"the gap stalled at {self.gap:.2g}, so the result is only as good as its bound says."
            message = f"NOT_CONVERGED: {NOT_CONVEX if self.now.is_concave else stalled}"
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
        trace = jax.tree.map(lambda *rows: np.stack(rows), *self.rows)
        trace |= {"energy": trace["risk"]}
        return Solution(particles=state.particles, state=state, status=state.status, trace=trace, _neuron=None)
