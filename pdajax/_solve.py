"""The outer loop."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from pdajax._checks import check_count, check_key, check_same_form
from pdajax._foreign import Foreign
from pdajax._prepare import prepare
from pdajax._problem import Problem
from pdajax._progress import report
from pdajax._sharding import compiled
from pdajax._solution import Solution
from pdajax._solvers.solver import Solver, start
from pdajax._status import is_frozen, warn_of
from pdajax._trees import PyTree

Metrics = Callable[[PyTree], dict[str, Any]]


def solve(
    problem: Problem,
    solver: Any,
    particles: PyTree,
    *,
    num_steps: int,
    key: Array,
    metrics: Metrics | None = None,
    progress: bool = False,
) -> Solution:
    """Run a solver in one compiled loop. It works under `jit` and `vmap`, and follows the particles' sharding.

    Args:
        problem: What to minimise.
        solver: `PDA`, `MFLD`, `EFP`, `GradientDescent`, or your own object with
            `init(problem, particles, *, key) -> state` and `step(problem, state) -> (state, info)`.
        particles: Where to start, stacked on axis 0, as `init_particles` gives them.
        num_steps: The number of outer steps.
        key: A JAX random key, the only source of randomness.
        metrics: A function of the particles that returns a dict, which is added to the trace at each step.
        progress: Show a bar with the risk.

    Returns:
        The solution. A failed run raises nothing: read its `status`.

    Warns:
        ConvergenceWarning: Outside `jit` and `vmap`, when the status is not `OK`.
    """
    check_count("num_steps", num_steps)
    check_key(key)
    problem, particles, driven = _prepared(problem, solver, particles)
    return _finish(problem, driven, solver.init(problem, particles, key=key), num_steps, metrics, progress)


def resume(
    problem: Problem, solver: Any, state: Any, *, num_steps: int, metrics: Metrics | None = None, progress: bool = False
) -> Solution:
    """Take `num_steps` more steps from `solution.state`, exactly as if the run had never stopped.

    The other arguments are those of `solve`. The trace holds the new steps only. A run that ended as
    `DIVERGED` or `HISTORY_FULL` stays frozen.
    """
    check_count("num_steps", num_steps)
    if isinstance(state, Solution) or not hasattr(state, "particles"):
        raise TypeError(
            "resume needs a solver's state, such as solution.state or load(path, like=state); "
            f"got {type(state).__name__}."
        )
    problem, particles, driven = _prepared(problem, solver, state.particles)
    if isinstance(driven, Solver):
        expected = start.eval_shape(particles, problem, driven, jax.ShapeDtypeStruct((2,), jnp.uint32))  # type: ignore[attr-defined]
        check_same_form(state, expected, "The state doesn't fit this problem and solver")
    return _finish(problem, driven, state, num_steps, metrics, progress)


def _prepared(problem: Problem, solver: Any, particles: PyTree) -> tuple[Problem, PyTree, Any]:
    if isinstance(solver, Solver):
        return solver._prepared(problem, particles)
    return *prepare(problem, particles), Foreign.of(solver)


def _finish(problem: Problem, solver: Any, state: Any, num_steps: int, metrics: Any, progress: bool) -> Solution:
    if metrics is not None and not isinstance(metrics, Partial):
        metrics = Partial(metrics)
    solution, steps_done = _run(state, problem, solver, metrics, num_steps=int(num_steps), progress=bool(progress))
    if progress:
        jax.effects_barrier()
    warn_of(solution.status, steps_done)
    return solution


def _row(state: Any, metrics: Metrics | None) -> dict[str, Any]:
    extra = {} if metrics is None else metrics(state.particles)
    if not isinstance(extra, dict):
        raise TypeError(f"metrics must return a dict, got {type(extra).__name__}.")
    if taken := sorted(extra.keys() & state.info.keys()):
        raise ValueError(f"metrics returns {taken[0]!r}, which the trace has already: choose another name.")
    return state.info | extra


@compiled("num_steps", "progress")
def _run(
    state: Any, problem: Problem, solver: Any, metrics: Metrics | None, *, num_steps: int, progress: bool
) -> tuple[Solution, Array]:
    def body(index: Array, carry: tuple[Any, PyTree]) -> tuple[Any, PyTree]:
        state = solver._guarded_step(problem, carry[0])
        if progress:
            report(index + 1, num_steps, state.info["risk"])
        return state, jax.tree.map(lambda rows, row: rows.at[index].set(row), carry[1], _row(state, metrics))

    foreign = isinstance(solver, Foreign)
    state = solver.wrap(problem, state) if foreign else state
    row = jax.eval_shape(_row, state, metrics)
    trace = jax.tree.map(lambda entry: jnp.zeros((num_steps, *entry.shape), entry.dtype), row)
    state, trace = lax.fori_loop(0, num_steps, body, (state, trace))
    status = jnp.where(is_frozen(state.status), state.status, solver._verdict(problem, state))
    final = state.inner if foreign else replace(state, status=status)
    solution = Solution(particles=state.particles, state=final, status=status, trace=trace, _neuron=problem.neuron)
    return solution, state.step
