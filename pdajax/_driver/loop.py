"""The outer loop: one `fori_loop` over any solver's `step`.

Under `jit`, `vmap` or `grad` it is one loop of `num_steps`. Otherwise the same body runs in short blocks, whose
length is an argument: so Ctrl-C is heard, the bar needs no callback, and another `num_steps` compiles nothing.
"""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.tree_util import register_dataclass

from pdajax._compile import compiled
from pdajax._diagnostics.snapshot import judge
from pdajax._driver import progress
from pdajax._driver.stopping import ends_stretch, is_level, is_settled, watch
from pdajax._limits import NUMBERS
from pdajax._objectives.forms import result_form
from pdajax._objectives.prepare import objective_of
from pdajax._problem import AnyProblem
from pdajax._random import Purpose, key_for
from pdajax._solvers.state import State
from pdajax._status import is_frozen
from pdajax._trees import PyTree, choose, flatten

Metrics = Callable[[PyTree], dict[str, Any]]
Trace = dict[str, Any]

BLOCK_SECONDS = 0.25  # long beside the cost of a call, and short to wait for
BLOCK_STEPS, BLOCK_ENTRIES = 1024, 2**22  # the most rows, and numbers, in one block's trace
TRACE_ENTRIES = 5  # in a row, before the user's metrics: the most that our solvers have, but for MALA's sixth


@register_dataclass
@dataclass(frozen=True)
class Job:
    """What stays the same through a run."""

    problem: AnyProblem
    solver: Any
    metrics: Metrics | None
    tolerance: Array | None


def check_trace(job: Job, particles: PyTree, num_steps: int) -> None:
    """For a trace that is made at full length, however soon the run ends."""
    extra = {} if job.metrics is None else result_form(job.metrics, particles)
    row = TRACE_ENTRIES + sum(entry.size for entry in jax.tree.leaves(extra))
    NUMBERS.check("The trace", num_steps, row, advice="It has a row for each of num_steps: resume a shorter run.")


def _row(job: Job, state: State, info: Trace) -> Trace:
    extra = {} if job.metrics is None else job.metrics(state.particles)
    if not isinstance(extra, dict):
        raise TypeError(f"metrics must return a dict, got {type(extra).__name__}.")
    if taken := sorted(extra.keys() & info.keys()):
        raise ValueError(f"metrics returns {taken[0]!r}, which the trace has already: choose another name.")
    return info | extra


@custom_vmap
def _anywhere(flag: Array) -> Array:
    """The flag; or under `vmap`, whether any member has it. A `cond` on this can skip work for a whole sweep."""
    return flag


@_anywhere.def_vmap
def _in_any_member(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return _anywhere(flags.any()), False


def _only_if(wanted: Array, change: Callable[[PyTree], PyTree], value: PyTree) -> PyTree:
    return lax.cond(_anywhere(wanted), lambda: choose(wanted, change(value), value), lambda: value)


def _looks_done(job: Job, state: State) -> Array:
    """The cheap half of the test for stopping."""

    def level(_: Array) -> Array:
        theta, objective = lax.stop_gradient(flatten(state.particles)), objective_of(job.problem, state.particles)
        seen = objective.draw(None, key_for(state.seed, Purpose.VERDICT))
        known = objective.finite and state.outputs is not None and len(state.outputs) == seen.count
        outputs = state.outputs if known else seen.measure(theta, state.weights)[1]
        return is_level(state, job.tolerance * seen.scale(theta, outputs, state.weights))

    return _only_if(ends_stretch(state) & ~is_frozen(state.status), level, jnp.bool_(False))


def _advance(job: Job, state: State, row: Trace, paused: Array) -> tuple[State, Trace, Array]:
    """One step, its row of the trace, and whether to pause there. A paused run repeats its last row."""

    @functools.partial(jax.checkpoint, prevent_cse=False)  # a gradient then keeps one state a step, not every update
    def step(carry: tuple[State, Trace, Array]) -> tuple[State, Trace, Array]:
        state, info = job.solver.step(job.problem, carry[0])
        if job.tolerance is None:
            return state, _row(job, state, info), paused
        state = watch(job.problem, state)
        return state, _row(job, state, info), _looks_done(job, state)

    return step((state, row, paused)) if job.tolerance is None else _only_if(~paused, step, (state, row, paused))


def _blank_row(job: Job, state: State) -> Trace:
    form = jax.eval_shape(lambda: _row(job, *job.solver.step(job.problem, state)))
    return jax.tree.map(lambda entry: jnp.zeros(entry.shape, entry.dtype), form)


def _loop(job: Job, state: State, count: Any, rows: int | None, after: Callable[..., Array]) -> Any:
    """`count` steps, into a trace of `rows` rows. `after(steps, state, paused)` may lift a pause."""

    def body(index: Array, carry: Any) -> Any:
        state, row, paused, trace = carry
        state, row, paused = _advance(job, state, row, paused)
        trace = jax.tree.map(lambda rows, new: lax.dynamic_update_index_in_dim(rows, new, index, 0), trace, row)
        return state, row, after(index + 1, state, paused, carry[2]), trace

    row = _blank_row(job, state)
    size = sum(entry.size for entry in jax.tree.leaves(row))
    rows = rows or min(max(BLOCK_ENTRIES // size, 1), BLOCK_STEPS)
    trace = jax.tree.map(lambda entry: jnp.zeros((rows, *entry.shape), entry.dtype), row)
    state, _, paused, trace = lax.fori_loop(0, count, body, (state, row, jnp.bool_(False), trace))
    return state, paused, trace


@compiled
def _whole(state: State, job: Job, *, num_steps: int, show: bool) -> tuple[State, Trace]:
    def after(done: Array, state: State, paused: Array, was_paused: Array) -> Array:
        if show:
            progress.report(done, num_steps, state.info["risk"])
        if job.tolerance is None:
            return paused
        return _only_if(paused & ~was_paused, lambda _: is_settled(judge(state, job.problem)[1], job.tolerance), paused)

    check_trace(job, state.particles, num_steps)
    state, _, trace = _loop(job, state, num_steps, num_steps, after)
    return state, trace


@compiled
def _block(state: State, job: Job, count: Array) -> tuple[State, Array, Trace]:
    return _loop(job, state, count, None, lambda done, state, paused, was_paused: paused)


def _is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _in_blocks(job: Job, state: State, num_steps: int, show: bool, padded: bool) -> tuple[State, Trace] | None:
    """Or `None`, if it turns out that the caller is being traced."""
    pieces, done, count = [], 0, 1
    with progress.bar(num_steps, show) as update:
        while done < num_steps:
            began, before = time.perf_counter(), state.step
            state, paused, trace = _block(state, job, np.int32(count))
            if _is_traced((state, trace)):
                return None
            try:
                trace, paused, taken = jax.device_get(trace), bool(paused), int(state.step) - int(before)
            finally:
                jax.block_until_ready(state)  # after Ctrl-C too: a process that exits in mid-block crashes
            affordable = math.ceil(count * BLOCK_SECONDS / (time.perf_counter() - began))
            taken = taken if paused else count
            pieces.append(jax.tree.map(lambda rows, taken=taken: rows[:taken], trace))
            done += taken
            update(done, trace["risk"][taken - 1])
            if is_frozen(int(state.status)) or (paused and is_settled(judge(state, job.problem)[1], job.tolerance)):
                break
            count = min(affordable, len(trace["risk"]), num_steps - done)

    padded &= num_steps * sum(rows[0].size for rows in jax.tree.leaves(trace)) <= NUMBERS.most  # if it froze

    def joined(*parts: np.ndarray) -> Array:
        padding = np.broadcast_to(parts[-1][-1], (padded * (num_steps - done), *parts[-1].shape[1:]))
        return jax.device_put(np.concatenate([*parts, padding]))

    return state, jax.tree.map(joined, *pieces)


def run(job: Job, state: State, num_steps: int, show: bool, padded: bool) -> tuple[State, Trace]:
    """Take the steps, and give the last state its status. A `padded` trace has a row for the steps not taken too."""
    # Processes would each time the blocks differently, and must all run the same ones.
    at_once = _is_traced((job, state)) or jax.process_count() > 1
    result = None if at_once else _in_blocks(job, state, num_steps, show, padded)
    state, trace = result or _whole(state, job, num_steps=num_steps, show=show)
    if show:
        jax.effects_barrier()
    if job.solver.is_judged(state):
        state = replace(state, status=judge(state, job.problem)[0])
    return state, trace
