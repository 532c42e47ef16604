"""`solve` and `resume`."""

from dataclasses import replace
from typing import Any

from jax import Array

from pdajax._base.checks import as_scalar, check_count, check_key, validating
from pdajax._base.limits import STEPS
from pdajax._base.trees import PyTree, Scalar, working_dtype
from pdajax._diagnostics.ensemble import for_each_member, sweep_shape
from pdajax._driver.adopted import adopt
from pdajax._driver.advice import warn_of
from pdajax._driver.loop import Job, Metrics, check_trace, run, traced_metrics
from pdajax._driver.stopping import Lookout
from pdajax._objectives.statement import Statement
from pdajax._solvers.carried import TransformState
from pdajax._solvers.solution import Solution
from pdajax._solvers.solver import marked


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

    Returns:
        The solution. A failed run raises nothing: read its `status`.

    Warns:
        ConvergenceWarning: Outside `jit` and `vmap`, when the status is not `OK`.

    Example:
        ```python
        solution = pdajax.solve(problem, pdajax.MFLD(), particles, num_steps=50, key=jax.random.key(0))
        assert solution.status == pdajax.Status.OK
        ```
    """
    check_key(key)
    job, particles = _job(problem, solver, particles, num_steps, tolerance, gap, padded=True)
    state = job.solver.init(solver, problem, job.problem, particles, key)
    return _finish(job, problem, solver, state, num_steps, metrics, progress, padded=True)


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
    state = job.solver.init(solver, problem, job.problem, particles, key)
    return _finish(replace(job, is_draft=is_draft), problem, solver, state, num_steps, padded=False)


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
    if sweep_shape(state):

        def member(problem: Statement, state: Any, solver: Any, ends: Any) -> Solution:
            return resume(problem, solver, state, num_steps=num_steps, metrics=metrics, progress=progress, **ends)

        return for_each_member(member, problem, state, solver, {"tolerance": tolerance, "gap": gap})
    job, particles = _job(problem, solver, state.particles, num_steps, tolerance, gap, padded=True)
    state = job.solver.resumable(job.problem, particles, state)
    return _finish(job, problem, solver, state, num_steps, metrics, progress, padded=True)


def has_arrived(problem: Statement, solver: Any, state: Any, tolerance: Scalar | None) -> bool:
    """Whether the tolerance stops a run at this state, which its step count can't tell if that was its last anyway."""
    if tolerance is None or not state.step:
        return False
    job = _job(problem, solver, state.particles, 1, tolerance, padded=False)[0]
    return bool(Lookout(job.problem, job.tolerance)(state)[0])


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


def _finish(
    job: Job,
    stated: Statement,
    solver: Any,
    state: Any,
    num_steps: int,
    metrics: Metrics | None = None,
    progress: bool = False,
    *,
    padded: bool,
) -> Solution:
    job = replace(job, solver=job.solver.traced_for(state))
    state = marked(job.solver.enter(job.problem, state), job.is_valid)
    if metrics is not None:
        job = replace(job, metrics=traced_metrics(metrics, state.particles, state.weights))
        if padded == job.may_stop:
            check_trace(job.metrics, state.particles, state.weights, num_steps)
    state, trace = run(job, stated, state, int(num_steps), bool(progress), padded)
    warn_of(state, solver, job.problem, job.gap)
    return Solution(
        particles=state.particles,
        state=job.solver.leave(state),
        status=state.status,
        trace=trace,
        _neuron=stated._predictor(),
    )
