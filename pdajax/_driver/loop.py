"""The outer loop: one `fori_loop` over any solver's `step`.

Under `jit`, `vmap` or `grad` it is one loop of `num_steps`. Otherwise the same body runs in short blocks, whose
length is an argument: so Ctrl-C is heard, the bar needs no callback, and no other `num_steps` or `tolerance` compiles.
"""

import functools
import inspect
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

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
from pdajax._diagnostics.ensemble import with_masses
from pdajax._driver import progress
from pdajax._driver.closing import is_closed
from pdajax._driver.stopping import Lookout, steps_left_in_stretch, watch
from pdajax._objectives.forms import result_form
from pdajax._objectives.statement import Statement
from pdajax._solvers.solution import Interrupted, Solution, equal_masses
from pdajax._solvers.state import State

Metrics = Callable[..., dict[str, Any]]
Trace = dict[str, Any]

BLOCK_SECONDS = 0.25  # long beside the cost of a call, and short to wait for
BLOCK_STEPS, BLOCK_ENTRIES = 1024, 2**22  # the most rows, and numbers, in one block's trace
NO_CALLBACK = (
    "A callback runs between compiled steps, so it can't be used under jit, vmap or derivative='path', or with several "
    "processes. Record what you need with metrics, or call resume in a loop."
)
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


class Request(NamedTuple):
    """What the caller wants of the loop.

    Attributes:
        padded: Whether the trace has a row for the steps not taken too.
        so_far: From a state and its trace, what a callback or an interruption gives the user.
    """

    num_steps: int
    show: bool
    padded: bool
    callback: Callable[[Solution], Any] | None
    every: int
    so_far: Callable[[State, Trace], Solution]


class Ending(NamedTuple):
    state: State
    trace: Trace
    is_by_callback: bool = False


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


def _last_status(state: State, job: Job) -> Array:
    """A run with a gap is `OK` if it has closed it, and only then."""
    look = Lookout(job.problem, None)
    if job.gap is None:
        return look(state, is_last=True)[1]
    xp = jnp if is_tracing(state) else np
    closed = xp.asarray(is_closed(state, job.problem, job.gap))
    status = xp.asarray(look(state, is_last=~closed)[1])
    is_final = closed | is_frozen(status) | (status == Status.INFEASIBLE)
    return jax.device_put(xp.where(is_final, status, np.int32(Status.NOT_CONVERGED)))


def _blank(form: Trace, rows: int) -> Trace:
    return jax.tree.map(lambda entry: jnp.zeros((rows, *entry.shape), entry.dtype), form)


def _written(trace: Trace, index: Array, row: Trace) -> Trace:
    return jax.tree.map(lambda rows, new: lax.dynamic_update_index_in_dim(rows, new, index, 0), trace, row)


@compiled
def _whole(state: State, job: Job, *, num_steps: int, show: bool) -> tuple[State, Trace]:
    check_trace(job.metrics, state.particles, state.weights, num_steps)

    @functools.partial(jax.checkpoint, prevent_cse=False)  # a gradient then keeps one state a step, not every update
    def step(carry: tuple[State, Trace, Array]) -> tuple[State, Trace, Array]:
        state, row = _step(job.stepping, carry[0])
        has_arrived = job.tolerance is not None and Lookout(job.problem, job.tolerance)(state)[0]
        return state, row, jnp.asarray(has_arrived if job.gap is None else is_closed(state, job.problem, job.gap))

    def body(index: Array, carry: Any) -> Any:
        """A run that has arrived repeats its last row."""
        state, row, has_arrived = only_if(~carry[0][2], step, carry[0]) if job.may_stop else step(carry[0])
        if show:
            progress.report(index + 1, num_steps, state.info["risk"])
        return (state, row, has_arrived), _written(carry[1], index, row)

    trace = _blank(_step.eval_shape(job.stepping, state)[1], num_steps)
    start = state, jax.tree.map(lambda rows: rows[0], trace), jnp.bool_(False)
    (state, _, _), trace = lax.fori_loop(0, num_steps, body, (start, trace))
    return replace(state, status=_last_status(state, job)), trace


@compiled
def _block(state: State, job: Job, most: Array) -> tuple[Array, State, Trace]:
    """So many steps, or as many as its solver lasts for; and their number."""

    def goes_on(carry: tuple[Array, State, Trace]) -> Array:
        return (carry[0] == 0) | (carry[0] < most) & job.solver.lasts(carry[1])

    def body(carry: tuple[Array, State, Trace]) -> tuple[Array, State, Trace]:
        state, row = _step(job, carry[1])
        return carry[0] + 1, state, _written(carry[2], carry[0], row)

    form = _step.eval_shape(job, state)[1]
    rows = min(max(BLOCK_ENTRIES // sum(entry.size for entry in jax.tree.leaves(form)), 1), BLOCK_STEPS)
    return lax.while_loop(goes_on, body, (jnp.int32(0), state, _blank(form, rows)))


def _joined(pieces: list[Trace]) -> Trace:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *pieces) if pieces else {}


def _padded(trace: Trace, num_steps: int) -> Trace:
    """Its last row is repeated, unless a run of endless steps froze."""
    if num_steps * sum(rows[0].size for rows in jax.tree.leaves(trace)) > NUMBERS.most:
        return trace
    return jax.tree.map(lambda rows: rows[np.minimum(np.arange(num_steps), len(rows) - 1)], trace)


def _taken(state: State, job: Job, most: int) -> tuple[int, State, Trace] | None:
    """One block: how many steps it could have held, the new state, and the rows of those that it took."""
    count, state, trace = _block(state, job, np.int32(most))
    if is_tracing((state, trace)):
        return None
    try:
        count, trace = int(count), jax.device_get(trace)
    finally:
        jax.block_until_ready(state)  # after Ctrl-C too: a process that exits in mid-block crashes
    return len(trace["risk"]), state, jax.tree.map(lambda rows: rows[:count], trace)


def _end_status(job: Job, look: Lookout, state: State, is_last: bool) -> Array | None:
    """If the run ends here."""
    if job.gap is not None:
        return _last_status(state, job) if is_last or is_closed(state, job.problem, job.gap) else None
    if not (job.tolerance or is_last):
        return None
    has_arrived, status = jax.block_until_ready(look(state, is_last=np.bool_(is_last)))
    return status if is_last or has_arrived else None


def _in_blocks(job: Job, stated: Statement, state: State, request: Request) -> Ending | None:
    """Or `None`, if it turns out that the caller is being traced."""
    num_steps, show, padded, callback, every, so_far = request
    ahead = job.solver.on_host(stated, job.problem, state.particles)
    job = replace(job, problem=jax.device_put(job.problem))  # or NumPy's data would be copied for every block
    look = Lookout(job.problem, job.tolerance, is_draft=job.is_draft)
    pieces: list[Trace] = []
    done, most, first, status, is_stopped = 0, 1, int(state.step), None, False
    with progress.bar(num_steps, show) as update:
        try:
            while status is None:
                began = time.perf_counter()
                stepping = replace(job.stepping, solver=ahead(state)) if ahead else job.stepping
                if not done and job.gap is None:
                    _block.while_compiling(functools.partial(look.prepare, state), state, stepping, np.int32(most))
                if (taken := _taken(state, stepping, most)) is None:
                    return None
                (room, state, rows), pieces = taken, [*pieces, taken[2]]
                affordable = math.ceil(len(rows["risk"]) * BLOCK_SECONDS / (time.perf_counter() - began))
                update(done := done + len(rows["risk"]), rows["risk"][-1])
                if callback is not None and done % every == 0:
                    pieces = [_joined(pieces)]
                    is_stopped = np.array_equal(callback(so_far(state, pieces[0])), True)
                status = _end_status(job, look, state, is_stopped or done == num_steps or is_frozen(int(state.status)))
                most = min(affordable, room, num_steps - done, every - done % every if callback else room)
                most = min(most, steps_left_in_stretch(first + done)) if job.tolerance else most
        except KeyboardInterrupt as interruption:
            raise Interrupted(so_far(state, _joined(pieces))) from interruption
    trace = _padded(_joined(pieces), num_steps) if padded else _joined(pieces)
    return Ending(replace(state, status=status), jax.device_put(trace), is_stopped)


def run(job: Job, stated: Statement, state: State, request: Request) -> Ending:
    """Take the steps, and give the last state its status."""
    at_once = is_tracing((job, state)) or jax.process_count() > 1  # processes would each time the blocks differently
    ending = None if at_once else _in_blocks(job, stated, state, request)
    if ending is None and request.callback is not None:
        raise ValueError(NO_CALLBACK)
    ending = ending or Ending(*_whole(state, job, num_steps=request.num_steps, show=request.show))
    if request.show:
        jax.effects_barrier()
    return ending
