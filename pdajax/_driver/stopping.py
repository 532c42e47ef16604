"""When a run with a tolerance stops: once its energy has stopped falling, and little is left unsettled.

The steps are cut into stretches, four to each doubling of the step count, and the record keeps the mean energy of
the latest four. If the excess energy falls as `1/t` or faster, its fall over about a doubling is at least what all
later steps would gain.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pdajax._base.arrays import Array, like_jax, namespace, when
from pdajax._base.compile import compiled, suits_host
from pdajax._base.status import Status, is_frozen
from pdajax._base.trees import flatten
from pdajax._diagnostics.sample import MOST_ROWS, Subsample, samples_of
from pdajax._diagnostics.status import TOLERANCE, Diagnosis, assess
from pdajax._objectives.composite import Composite
from pdajax._objectives.evaluator import kernel
from pdajax._objectives.statement import Statement
from pdajax._solvers.augmented.warm_up import allowed_noise
from pdajax._solvers.state import STRETCHES, State

FEW = MOST_ROWS // 2  # examples. The state's predictions on more may not be up to date
JITTER = TOLERANCE / 2  # of the scale. Finite steps and jumps can keep this much unsettled, however long the run
LEARNT = 0.01  # of the scale. A network that gains less than this on a constant may be on a plateau,
PATIENCE = 10_000  # and is given this many steps to leave it
SLOWER = 1 / (2**0.5 - 1)  # what is left over the last fall, in a warm-up, whose excess falls only as 1/√t
USUAL_UPDATES = 100  # in an outer step of a warm-up
STALL = 0.04  # of the scale: how far above the optimum a warm-up can level off, as it makes few jumps or none
SLOW_START = 2 * STRETCHES  # steps. Before, the record holds those in which a warm-up has hardly begun to move
FEW_PASSES = 25  # over the data. Until a warm-up has made these, whole passes are too dear to wait for


def _place_in_stretch(t: Any) -> tuple[Array, Array]:
    """How many steps of its stretch come before step `t`, and the stretch's length."""
    before = namespace(t).maximum(t - 1, STRETCHES)
    doublings = int(before).bit_length() - 1 if namespace(t) is np else 31 - lax.clz(before)
    length = (1 << doublings) // STRETCHES
    return (t - 1) % length, length


def steps_left_in_stretch(done: int) -> int:
    """A stretch that has just ended is followed by a whole one."""
    place, length = _place_in_stretch(done + 1)
    return length - place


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


@kernel
def _of_predictions(objective: Composite, z: Array) -> tuple[Array, Array | None]:
    """The standard deviation of an example's loss; and what the risk owes to telling the examples apart."""
    outer = objective.outer
    return jnp.std(outer.weighted(outer.losses(z))), outer.gain_over_constant(z)


def _waits(state: State, tolerance: Any, *, will_pass: bool) -> Array:
    """Whether a warm-up is to go on, however level it is."""
    is_worth_passes = will_pass & (tolerance < STALL) & (state.info.get("grad_evals", 0) > FEW_PASSES)
    return state.is_warming_up & ((state.step < SLOW_START) | is_worth_passes)


def _is_level(judge: Subsample, state: State, tolerance: Any) -> Array:
    """Whether the energy has changed by less than is allowed, with all that batches could hide, and off any plateau."""
    xp, theta, outputs, energies = judge.xp, flatten(state.particles), state.outputs, state.record.energies
    on_batches = outputs is not None and judge.is_larger_than(len(outputs))
    if judge.offers.dual and (outputs is None or on_batches or judge.is_larger_than(FEW)):
        outputs = judge.measure(theta, state.weights)[1]
    scale, change = judge.scale(theta, outputs, state.weights), abs(energies[-1] - energies[0])
    spread, gain = judge.call(_of_predictions, outputs) if judge.offers.rows else (0, None)
    # A standard error of the difference between two stretches' mean risks. The older is half as long.
    hidden = spread * xp.sqrt(3 / len(state.outputs) / _place_in_stretch(state.step)[1]) if on_batches else 0
    noise = allowed_noise(USUAL_UPDATES * state.step.astype(scale.dtype)) * scale
    change = xp.where(state.is_warming_up, SLOWER * change + noise, change + hidden)
    has_learnt = True if gain is None else (gain > LEARNT * scale) | (state.step >= PATIENCE)
    return (change <= tolerance * scale) & has_learnt & ~_waits(state, tolerance, will_pass=not on_batches)


def _is_settled(diagnosis: Diagnosis, tolerance: Any) -> Array:
    """Whether a level run has arrived, and isn't only crawling."""
    unsettled, scale = diagnosis.unsettled, diagnosis.scale
    is_still = (unsettled <= JITTER * scale) | (unsettled + diagnosis.trapped <= tolerance * scale)
    may_yet_meet = bool(diagnosis.multipliers) & (diagnosis.status == Status.NOT_CONVERGED)
    return is_still & ~may_yet_meet


def _looked(guide: Subsample, judge: Subsample, state: State, tolerance: Array, is_last: Array, is_draft: bool) -> Any:
    xp, (state, tolerance) = guide.xp, guide.fetched((state, tolerance))
    is_live = ~is_frozen(state.status)
    is_due = is_live & (tolerance > 0) & ends_stretch(state) & (state.record.energies[-1] != 0)
    is_level = when(xp, is_due, lambda _: _is_level(judge, state, tolerance), np.False_)

    def judged(_: Any) -> tuple[Array, Array]:
        diagnosis = assess(guide, judge, state, max(float(tolerance), TOLERANCE) if xp is np else None)
        return is_level & _is_settled(diagnosis, tolerance), diagnosis.status

    unjudged = is_level, state.status
    return unjudged if is_draft else when(xp, is_level | (is_live & is_last), judged, unjudged)


@compiled
def _traced_look(state: State, problem: Statement, tolerance: Array, is_last: Array, *, is_draft: bool) -> Any:
    return _looked(*samples_of(jnp, state, problem), state, tolerance, is_last, is_draft)


class Lookout:
    """Says whether a run has met its tolerance, and gives its status, which is worked out only where it may stop.

    A level energy is enough to stop a draft, which gets no status.
    """

    def __init__(self, problem: Statement, tolerance: Array | None, *, is_draft: bool = False) -> None:
        self.problem, self.tolerance, self.is_draft = problem, tolerance, is_draft
        self._samples: Any = None

    def prepare(self, state: State) -> None:
        """Compile the status's kernels, by using them. Which ones a constraint needs is known only at the end."""
        if suits_host((state, self.problem)) and not self.problem.constraints:
            with like_jax():
                guide, judge = self._samples = samples_of(np, state, self.problem)
                assess(guide, judge, state, TOLERANCE if self.tolerance is None else None)

    def __call__(self, state: State, *, is_last: Any = False) -> tuple[Array, Array]:
        tolerance = np.zeros((), state.offset.dtype) if self.tolerance is None else self.tolerance
        if not suits_host((state, self.problem, tolerance)):
            return _traced_look(state, self.problem, tolerance, is_last, is_draft=self.is_draft)
        with like_jax():
            self._samples = self._samples or samples_of(np, state, self.problem)
            guide, judge = self._samples
            has_arrived, status = _looked(guide, judge, state, tolerance, np.bool_(is_last), self.is_draft)
        return has_arrived, jax.device_put(status)
