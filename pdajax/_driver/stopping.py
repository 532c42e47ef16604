"""When a run with a tolerance stops: once its energy has stopped falling, and little is left unsettled.

The steps are cut into stretches, four to each doubling of the step count, and the record keeps the mean energy of
the latest four. If the excess energy falls as `1/t` or faster, its fall over about a doubling is at least what all
later steps would gain.
"""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pdajax._base.random import Purpose, key_for
from pdajax._base.status import Status
from pdajax._base.trees import flatten
from pdajax._diagnostics.status import MOST_ROWS, TOLERANCE, Diagnosis
from pdajax._objectives.objective import Objective
from pdajax._objectives.statement import Statement
from pdajax._solvers.state import STRETCHES, State

FEW = MOST_ROWS // 2  # examples, which give the scale. The predictions on more may not be up to date
JITTER = TOLERANCE / 2  # of the scale. Finite steps and jumps can keep this much unsettled, however long the run
LEARNT = 0.01  # of the scale. A network that gains less than this on a constant may be on a plateau,
PATIENCE = 10_000  # and is given this many steps to leave it
SLOWER = 1 / (2**0.5 - 1)  # what is left over the last fall, in an opening, whose excess falls only as 1/√t
STALL = 0.04  # of the scale: how far above the optimum an opening can level off, as it has no birth–death
SLOW_START = 2 * STRETCHES  # steps. Before, the record holds those in which an opening has hardly begun to move
FEW_PASSES = 25  # over the data. Until an opening has made these, whole passes are too dear to wait for


def _place_in_stretch(t: Array) -> tuple[Array, Array]:
    """How many steps of its stretch come before step `t`, and the stretch's length."""
    power_of_two = 1 << (31 - lax.clz(jnp.maximum(t - 1, STRETCHES)))
    return (t - 1) % (power_of_two // STRETCHES), power_of_two // STRETCHES


def steps_left_in_stretch(done: int) -> int:
    """The same stretches, on the host. A stretch that has just ended is followed by a whole one."""
    length = (1 << (max(done, STRETCHES).bit_length() - 1)) // STRETCHES
    return length - done % length


def watch(problem: Statement, state: State) -> State:
    """Add this step's energy to the record, where 0 means that there is none yet."""
    energy, past = state.energy(problem), state.record.energies
    place, _ = _place_in_stretch(state.step)
    mean = jnp.where(place == 0, energy, past[0] + (energy - past[0]) / (place + 1).astype(past.dtype))
    mean = jnp.where(mean == 0, jnp.finfo(past.dtype).tiny, mean)
    energies = jnp.concatenate([mean[None], jnp.where(place == 0, past[:-1], past[1:])])
    return replace(state, record=state.record._replace(energies=lax.stop_gradient(energies)))


def ends_stretch(state: State) -> Array:
    place, length = _place_in_stretch(state.step)
    return (state.step > 0) & (place + 1 == length)


def _hidden(seen: Any, outputs: Any, state: State) -> Array:
    """A standard error of the difference between two stretches' mean risks on batches. The older is half as long."""
    rows_seen = len(state.outputs) * _place_in_stretch(state.step)[1].astype(outputs.dtype)
    return seen.risk_error(outputs) * jnp.sqrt(3 * seen.count / rows_seen)


def _waits(state: State, tolerance: Any, *, will_pass: bool) -> Array:
    """Whether an opening is to go on, however level it is."""
    is_worth_passes = will_pass & (tolerance < STALL) & (state.info.get("grad_evals", 0) > FEW_PASSES)
    return state.is_opening & ((state.step < SLOW_START) | is_worth_passes)


def is_level(objective: Objective, state: State, tolerance: Any) -> Array:
    """Whether the energy has changed by less than is allowed, with all that batches could hide, and off any plateau."""
    theta = flatten(state.particles)
    on_batches = state.outputs is not None and objective.is_larger_than(len(state.outputs))
    is_known = not objective.offers.dual or not (state.outputs is None or on_batches or objective.is_larger_than(FEW))
    seen = objective if is_known else objective.sample(FEW, key_for(state.seed, Purpose.VERDICT))
    outputs = state.outputs if is_known else seen.measure(theta, state.weights)[1]
    energies, scale = state.record.energies, seen.scale(theta, outputs, state.weights)
    change = jnp.abs(energies[-1] - energies[0])
    change = jnp.where(state.is_opening, SLOWER * change, change + (_hidden(seen, outputs, state) if on_batches else 0))
    gain = seen.gain_over_constant(outputs)
    has_learnt = True if gain is None else (gain > LEARNT * scale) | (state.step >= PATIENCE)
    waits = _waits(state, tolerance, will_pass=not on_batches)
    return (change <= tolerance * scale) & (energies[-1] != 0) & has_learnt & ~waits


def is_settled(diagnosis: Diagnosis, tolerance: Any) -> Array:
    """Whether a level run has arrived, and isn't only crawling."""
    unsettled, scale = diagnosis.unsettled, diagnosis.scale
    is_still = (unsettled <= JITTER * scale) | (unsettled + diagnosis.trapped <= tolerance * scale)
    may_yet_meet = bool(diagnosis.multipliers) & (diagnosis.status == Status.NOT_CONVERGED)
    return is_still & ~may_yet_meet
