"""The outer loop: one `fori_loop` over any solver's `step`.

Under `jit`, `vmap` or `grad` it is one loop of `num_steps`. Otherwise the same body runs in short blocks, whose
length is an argument: so Ctrl-C is heard, the bar needs no callback, and no other `num_steps` or `tolerance` compiles.
"""

import contextlib
import functools
import inspect
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial, register_dataclass

from pdajax._base.compile import compiled, is_tracing
from pdajax._base.limits import NUMBERS
from pdajax._base.status import Status, is_frozen
from pdajax._base.traced import traced
from pdajax._base.trees import STATIC, PyTree, only_if
from pdajax._diagnostics.held import with_masses
from pdajax._diagnostics.snapshot import verdict
from pdajax._driver import progress
from pdajax._driver.closing import is_closed
from pdajax._driver.stopping import ends_stretch, is_level, is_settled, steps_left_in_stretch, watch
from pdajax._objectives.forms import result_form
from pdajax._objectives.prepare import objective_of
from pdajax._objectives.statement import Statement
from pdajax._solvers.solution import equal_masses
from pdajax._solvers.state import State

Metrics = Callable[..., dict[str, Any]]
Trace = dict[str, Any]

NO = np.False_
BLOCK_SECONDS = 0.25  # long beside the cost of a call, and short to wait for
BLOCK_STEPS, BLOCK_ENTRIES = 1024, 2**22  # the most rows, and numbers, in one block's trace
TRACE_ENTRIES = 6  # in a row, before the user's metrics: the most that our solvers have, but for MALA's seventh


@register_dataclass
@dataclass(frozen=True)
class Job:
    """What stays the same through a run."""

    problem: Statement
    solver: Any
    metrics: Metrics | None = None  # from `traced_metrics`
    tolerance: Array | None = None
    is_valid: Any = None
    gap: Array | None = None
    is_draft: bool = field(default=False, metadata=STATIC)  # then a level energy stops it, and it gets no verdict

    @property
    def may_stop(self) -> bool:
        return self.tolerance is not None or self.gap is not None

    @property
    def stepping(self) -> "Job":
        """All that a step depends on."""
        return Job(self.problem, self.solver, self.metrics)


def _needs_weights(metrics: Metrics) -> bool:
    try:
        wanted = inspect.signature(metrics).parameters.get("weights")
    except ValueError:  # a builtin, such as `dict`
        return False
    return wanted is not None and wanted.default is wanted.empty


def _metrics(metrics: Metrics, particles: PyTree, weights: Array | None) -> dict[str, Any]:
    with with_masses(particles, weights):
        if not _needs_weights(metrics):
            return metrics(particles)
        return metrics(particles, weights=equal_masses(particles, 0) if weights is None else weights)


def traced_metrics(metrics: Metrics, particles: PyTree, weights: Array | None) -> Metrics:
    """A function of the particles and their masses."""
    metrics = metrics if isinstance(metrics, Partial) else Partial(metrics)
    return traced("function `metrics`", Partial(_metrics, metrics), particles, weights)


def check_trace(metrics: Metrics | None, particles: PyTree, weights: Array | None, num_steps: int) -> None:
    """For a trace that is made at full length, however soon the run ends."""
    extra = metrics and result_form(metrics, particles, weights)
    row = TRACE_ENTRIES + sum(entry.size for entry in jax.tree.leaves(extra))
    NUMBERS.check("The trace", num_steps, row, advice="It has a row for each of num_steps: resume a shorter run.")


@functools.partial(jax.jit, inline=True)  # so that finding the form of its row traces it no second time
def _step(job: Job, state: State) -> tuple[State, Trace]:
    """One step, and its row of the trace. A user's own `energy`, `temperature` or `gap` takes the place of ours."""
    state, info = job.solver.step(job.problem, state)
    extra = {} if job.metrics is None else job.metrics(state.particles, state.weights)
    if not isinstance(extra, dict):
        raise TypeError(f"metrics must return a dict, got {type(extra).__name__}.")
    if taken := sorted(extra.keys() & info.keys() - {"gap"}):
        raise ValueError(f"metrics returns {taken[0]!r}, which the trace has already: choose another name.")
    derived = {"energy": info["risk"] + job.problem.lambda1 * info["regularizer"]}
    if job.solver.anneals:
        derived["temperature"] = job.problem.lambda2 * state.record.anneal
    return watch(job.problem, state), derived | info | extra


@compiled
def look(state: State, problem: Statement, tolerance: Array, is_last: Array, is_draft: Array) -> tuple[Array, Array]:
    """Whether the run has met its tolerance, and its status. That is worked out only if it may stop here."""
    state, problem, tolerance = lax.stop_gradient((state, problem, tolerance))
    is_live = ~is_frozen(state.status)
    is_due = is_live & (tolerance > 0) & ends_stretch(state)
    level = only_if(is_due, lambda _: is_level(objective_of(problem, state.particles), state, tolerance), False)

    def judged(_: Any) -> tuple[Array, Array]:
        diagnosis = verdict(state, problem)
        return level & is_settled(diagnosis, tolerance), diagnosis.status

    return only_if((level | (is_live & is_last)) & ~is_draft, judged, (level, state.status))


def _last_status(state: State, job: Job) -> Array:
    """A run with a gap is `OK` if it has closed it, and only then."""
    zero = np.zeros((), state.offset.dtype)
    if job.gap is None:
        return look(state, job.problem, zero, ~NO, NO)[1]
    closed = is_closed(state, job.problem, job.gap)
    if not is_tracing(closed) and closed:  # then the status isn't even compiled
        return state.status
    status = look(state, job.problem, zero, ~closed, NO)[1]
    return jnp.where(
        closed | is_frozen(status) | (status == Status.INFEASIBLE), status, jnp.int32(Status.NOT_CONVERGED)
    )


def _blank(job: Job, state: State, rows: int | None) -> Trace:
    """A trace of so many rows, or of as many as suit a block."""
    form = _step.eval_shape(job.stepping, state)[1]
    rows = rows or min(max(BLOCK_ENTRIES // sum(entry.size for entry in jax.tree.leaves(form)), 1), BLOCK_STEPS)
    return jax.tree.map(lambda entry: jnp.zeros((rows, *entry.shape), entry.dtype), form)


def _written(trace: Trace, index: Array, row: Trace) -> Trace:
    return jax.tree.map(lambda rows, new: lax.dynamic_update_index_in_dim(rows, new, index, 0), trace, row)


@compiled
def _whole(state: State, job: Job, *, num_steps: int, show: bool) -> tuple[State, Trace]:
    check_trace(job.metrics, state.particles, state.weights, num_steps)

    @functools.partial(jax.checkpoint, prevent_cse=False)  # a gradient then keeps one state a step, not every update
    def step(carry: tuple[State, Trace, Array]) -> tuple[State, Trace, Array]:
        state, row = _step(job.stepping, carry[0])
        has_arrived = job.tolerance is not None and look(state, job.problem, job.tolerance, NO, NO)[0]
        return state, row, jnp.asarray(has_arrived if job.gap is None else is_closed(state, job.problem, job.gap))

    def body(index: Array, carry: Any) -> Any:
        """A run that has arrived repeats its last row."""
        state, row, has_arrived = only_if(~carry[0][2], step, carry[0]) if job.may_stop else step(carry[0])
        if show:
            progress.report(index + 1, num_steps, state.info["risk"])
        return (state, row, has_arrived), _written(carry[1], index, row)

    trace = _blank(job, state, num_steps)
    start = state, jax.tree.map(lambda rows: rows[0], trace), jnp.bool_(False)
    (state, _, _), trace = lax.fori_loop(0, num_steps, body, (start, trace))
    return replace(state, status=_last_status(state, job)), trace


@compiled
def _block(state: State, job: Job, count: Array) -> tuple[State, Trace]:
    def body(index: Array, carry: tuple[State, Trace]) -> tuple[State, Trace]:
        state, row = _step(job, carry[0])
        return state, _written(carry[1], index, row)

    return lax.fori_loop(0, count, body, (state, _blank(job, state, None)))


def _joined(pieces: list[Trace], num_steps: int, padded: bool) -> Trace:
    done = sum(len(piece["risk"]) for piece in pieces)
    padded &= num_steps * sum(rows[0].size for rows in jax.tree.leaves(pieces[0])) <= NUMBERS.most  # if it froze

    def join(*parts: np.ndarray) -> Array:
        padding = np.broadcast_to(parts[-1][-1], (padded * (num_steps - done), *parts[-1].shape[1:]))
        return jax.device_put(np.concatenate([*parts, padding]))

    return jax.tree.map(join, *pieces)


def _in_blocks(
    job: Job, stated: Statement, state: State, num_steps: int, show: bool, padded: bool
) -> tuple[State, Trace] | None:
    """Or `None`, if it turns out that the caller is being traced."""
    tolerance = np.asarray(job.tolerance or 0, state.offset.dtype)
    ahead = job.solver.on_host(stated, job.problem, state.particles)
    pieces, done, count, first = [], 0, 1, int(state.step)
    with progress.bar(num_steps, show) as update:
        while True:
            began = time.perf_counter()
            with (
                contextlib.nullcontext()
                if done or job.gap is not None
                else look.meanwhile(state, job.problem, tolerance, NO, NO)
            ):
                stepping = replace(job.stepping, solver=ahead(state)) if ahead else job.stepping
                state, trace = _block(state, stepping, np.int32(count))
            if is_tracing((state, trace)):
                return None
            try:
                trace = jax.device_get(trace)
            finally:
                jax.block_until_ready(state)  # after Ctrl-C too: a process that exits in mid-block crashes
            affordable = math.ceil(count * BLOCK_SECONDS / (time.perf_counter() - began))
            pieces.append(jax.tree.map(lambda rows, count=count: rows[:count], trace))
            update(done := done + count, trace["risk"][count - 1])
            is_last = np.bool_(done == num_steps or is_frozen(int(state.status)))
            if job.gap is not None:
                if is_last or is_closed(state, job.problem, job.gap):
                    return replace(state, status=_last_status(state, job)), _joined(pieces, num_steps, padded)
                continue
            if tolerance or is_last:
                seen = look(state, job.problem, tolerance, is_last, np.bool_(job.is_draft))
                has_arrived, status = jax.block_until_ready(seen)
                if is_last or has_arrived:
                    return replace(state, status=status), _joined(pieces, num_steps, padded)
            count = 1 if ahead else min(affordable, len(trace["risk"]), num_steps - done)
            count = min(count, steps_left_in_stretch(first + done)) if tolerance else count


def run(job: Job, stated: Statement, state: State, num_steps: int, show: bool, padded: bool) -> tuple[State, Trace]:
    """Take the steps, and give the last state its status. A `padded` trace has a row for the steps not taken too."""
    at_once = is_tracing((job, state)) or jax.process_count() > 1  # processes would each time the blocks differently
    result = None if at_once else _in_blocks(job, stated, state, num_steps, show, padded)
    result = result or _whole(state, job, num_steps=num_steps, show=show)
    if show:
        jax.effects_barrier()
    return result
