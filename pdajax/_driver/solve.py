"""`solve` and `resume`."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from pdajax._base.checks import as_scalar, check_count, check_key, validating
from pdajax._base.compile import is_tracing
from pdajax._base.derivatives import detached, refusing
from pdajax._base.limits import STEPS
from pdajax._base.status import Status, is_frozen
from pdajax._base.trees import PyTree, Scalar, working_dtype
from pdajax._derivatives.optimum import differentiable, with_room_for_response
from pdajax._diagnostics.ensemble import for_each_member, sweep_shape
from pdajax._driver.adopted import adopt
from pdajax._driver.advice import warn_of
from pdajax._driver.loop import Job, Metrics, Request, Trace, check_trace, run, traced_metrics
from pdajax._driver.stopping import Lookout
from pdajax._objectives.statement import Statement
from pdajax._solvers.carried import TransformState
from pdajax._solvers.solution import Solution
from pdajax._solvers.solver import marked
from pdajax._solvers.state import State

NO_PATH = "ConicDescent's steps search and weigh, and have no derivative: leave derivative out, for the optimum's."


class _Options(NamedTuple):
    num_steps: int
    metrics: Metrics | None = None
    progress: bool = False
    padded: bool = False
    derivative: str = "optimum"
    callback: Callable[[Solution], Any] | None = None
    every: int = 1


def solve(
    problem: Statement,
    solver: Any,
    particles: PyTree,
    *,
    num_steps: int,
    key: Array,
    metrics: Metrics | None = None,
    progress: bool = False,
    tolerance: Scalar | None = None,
    gap: Scalar | None = None,
    derivative: str = "optimum",
    callback: Callable[[Solution], Any] | None = None,
    every: int = 1,
) -> Solution:
    """Run a solver in a compiled loop. It works under `jit`, `vmap` and `grad`, and follows the particles' sharding.

    Args:
        problem: What to minimise: a `Problem`, a `Mixture`, `Moments`, an `Interaction` or a `Functional`.
        solver: One of ours, or your own object with `init(problem, particles, *, key) -> state` and
            `step(problem, state) -> (state, info)`.
        particles: Where to start, stacked on axis 0, as `init_particles` gives them.
        num_steps: The number of outer steps; with a `tolerance`, the most.
        key: A JAX random key, the only source of randomness.
        metrics: A function of the particles that returns a dict, which is added to the trace at each step. If it
            needs a second argument, named `weights`, it gets their masses.
        progress: Show a bar with the risk.
        tolerance: Stop once going on would gain less than this share of the `scale` that `diagnose` gives. The
            trace keeps its length, its later rows repeat the last, and `state.step` says where the run stopped.
        gap: For `ConicDescent`, in place of a `tolerance`: stop once the trace's `gap`, in the energy's own units, is
            below this, and any constraints are met to rounding. The status is `OK` only if it does.
        derivative: What `grad` and `jvp` give. `"optimum"` is the derivative of the optimum itself, in every float of
            the problem: read it through `expect`, `predict` or `energy`. `"path"` follows the solver's steps.
        callback: Outside `jit`, a function that is given the run so far, as a `Solution`, and stops it by returning
            `True`. That run has not been judged, so it is `NOT_CONVERGED`.
        every: The steps from one call of it to the next.

    Returns:
        The solution. A failed run raises nothing: read its `status`.

    Warns:
        ConvergenceWarning: Outside `jit` and `vmap`, when the status is not `OK`, unless the callback stopped the run.

    Raises:
        Interrupted: On Ctrl-C. It holds the run so far.

    Example:
        ```python
        solution = pdajax.solve(problem, pdajax.MFLD(), particles, num_steps=50, key=jax.random.key(0))
        assert solution.status == pdajax.Status.OK
        ```
    """
    check_key(key)
    options = _checked(_Options(num_steps, metrics, progress, True, derivative, callback, every))
    job, particles = _job(problem, solver, particles, num_steps, tolerance, gap, padded=True)
    return _finish(job, problem, solver, functools.partial(_started, problem, solver, key), particles, options)


def solve_briefly(
    problem: Statement,
    solver: Any,
    particles: PyTree,
    *,
    num_steps: int,
    key: Array,
    tolerance: Scalar | None,
    is_draft: bool = False,
) -> Solution:
    """`solve`, outside `jit`, with a trace that ends where the run does. So a `num_steps` not reached costs nothing."""
    job, particles = _job(problem, solver, particles, num_steps, tolerance, padded=False)
    start = functools.partial(_started, problem, solver, key)
    return _finish(replace(job, is_draft=is_draft), problem, solver, start, particles, _Options(num_steps))


def resume(
    problem: Statement,
    solver: Any,
    state: Any,
    *,
    num_steps: int,
    metrics: Metrics | None = None,
    progress: bool = False,
    tolerance: Scalar | None = None,
    gap: Scalar | None = None,
    derivative: str = "optimum",
    callback: Callable[[Solution], Any] | None = None,
    every: int = 1,
) -> Solution:
    """Take `num_steps` more steps from `solution.state`, exactly as if the run had never stopped.

    The other arguments are those of `solve`. The trace holds the new steps only. A run that ended as
    `DIVERGED`, `HISTORY_FULL` or `INVALID` stays frozen. A state that has lost its `dual`, as a pickled estimator's
    has, gets the loss's slopes at its own predictions.

    A sweep's state resumes every member. The two λ, and the solver's numbers, may then have the sweep's shape.

    Example:
        ```python
        first = pdajax.solve(problem, pdajax.MFLD(), particles, num_steps=50, key=jax.random.key(0))
        assert pdajax.resume(problem, pdajax.MFLD(), first.state, num_steps=10).state.step == 60
        ```
    """
    if isinstance(state, Solution | TransformState) or not hasattr(state, "particles"):
        raise TypeError(
            "resume needs a solver's state, such as solution.state or load(path, like=state); "
            f"got {type(state).__name__}."
        )
    options = _checked(_Options(num_steps, metrics, progress, True, derivative, callback, every))
    if sweep_shape(state):

        def member(problem: Statement, state: Any, solver: Any, ends: Any) -> Solution:
            rest: Any = {name: value for name, value in options._asdict().items() if name != "padded"}
            return resume(problem, solver, state, **rest, **ends)

        return for_each_member(member, problem, state, solver, {"tolerance": tolerance, "gap": gap})
    job, particles = _job(problem, solver, state.particles, num_steps, tolerance, gap, padded=True)
    return _finish(job, problem, solver, _resumed, (particles, state), options)


def has_arrived(problem: Statement, solver: Any, state: Any, tolerance: Scalar | None) -> bool:
    """Whether the tolerance stops a run at this state, which its step count can't tell if that was its last anyway."""
    if tolerance is None or not state.step:
        return False
    job = _job(problem, solver, state.particles, 1, tolerance, padded=False)[0]
    return bool(Lookout(job.problem, job.tolerance)(state)[0])


def _checked(options: _Options) -> _Options:
    if options.derivative not in ("optimum", "path"):
        raise ValueError(f'derivative must be "optimum" or "path", got {options.derivative!r}.')
    if options.callback is not None and not callable(options.callback):
        raise TypeError(f"callback must be a function of a Solution, got {options.callback!r}.")
    check_count("every", options.every)
    return options


def _job(
    problem: Statement, solver: Any, particles: PyTree, num_steps: int, tolerance: Any, gap: Any = None, *, padded: bool
) -> tuple[Job, PyTree]:
    check_count("num_steps", num_steps)
    STEPS.check("num_steps", num_steps)
    if gap is not None and tolerance is not None:
        raise ValueError("A tolerance would stop the run before its gap is closed: pass one of the two.")
    with validating() as is_valid:
        problem, particles, adopted = adopt(problem, solver, particles)
        if tolerance is not None:
            tolerance = as_scalar("tolerance", tolerance, working_dtype(particles))
        if gap is not None:
            gap = as_scalar("gap", gap, working_dtype(particles))
            adopted = adopted.aiming(problem, gap)
    job = Job(problem, adopted, None, tolerance, is_valid(), gap)
    if padded == job.may_stop:
        check_trace(None, particles, None, num_steps)
    return job, particles


def _started(stated: Statement, solver: Any, key: Array, job: Job, particles: PyTree) -> Any:
    return job.solver.init(solver, stated, job.problem, particles, key)


def _resumed(job: Job, given: tuple[PyTree, Any]) -> Any:
    return job.solver.resumable(job.problem, *given)


def _entered(job: Job, state: Any, options: _Options) -> tuple[Job, State]:
    """With the user's solver and metrics traced, which takes a state."""
    job = replace(job, solver=job.solver.traced_for(state))
    state = marked(job.solver.enter(job.problem, state), job.is_valid)
    if options.metrics is not None:
        job = replace(job, metrics=traced_metrics(options.metrics, state.particles, state.weights))
        if options.padded == job.may_stop:
            check_trace(job.metrics, state.particles, state.weights, options.num_steps)
    return job, state


def _finish(
    job: Job, stated: Statement, solver: Any, begin: Callable[[Job, Any], Any], start: Any, options: _Options
) -> Solution:
    """`begin(job, start)` gives the first state. For the optimum's derivative, the run itself is given none."""
    asked, ours, follows_path = job, getattr(job.solver, "solver", None), options.derivative == "path"
    if follows_path and getattr(ours, "_weighs", False):
        job, start = refusing(NO_PATH, (job, start))
    unless_on_path = (lambda tree: tree) if follows_path else detached
    entered = _entered(unless_on_path(job), begin(*unless_on_path((job, start))), options)
    job, state = unless_on_path(entered)

    def solution_of(state: State, trace: Trace, status: Any) -> Solution:
        inner, neuron = job.solver.leave(state), stated._predictor()
        solution = Solution(particles=state.particles, state=inner, status=status, trace=trace, _neuron=neuron)
        return solution if follows_path else with_room_for_response(solution, job.problem, ours)

    def so_far(state: State, trace: Trace) -> Solution:
        status = state.status if is_frozen(int(state.status)) else np.int32(Status.NOT_CONVERGED)
        return solution_of(state, *jax.device_put((trace, status)))

    steps, show = int(options.num_steps), bool(options.progress)
    request = Request(steps, show, options.padded, options.callback, options.every, so_far)
    state, trace, is_by_callback = run(job, job.problem if is_tracing(asked) else stated, state, request)
    if not is_by_callback or is_frozen(int(state.status)):
        warn_of(state, solver, job.problem, job.gap)
    solution = solution_of(state, trace, state.status)
    if follows_path:
        return solution
    return differentiable(solution, asked.problem, detached(ours), (asked, start, entered))
