"""What our solvers share: checking, starting, measuring, and freezing on failure."""

import abc
from dataclasses import replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from pdajax._batches import Batch, draw_batch
from pdajax._checks import check_key
from pdajax._network import outputs
from pdajax._prepare import check_first_draw, prepare
from pdajax._problem import Problem, is_stream
from pdajax._random import Purpose, key_for, raw_seed
from pdajax._risk import energy_scale, half_mean_square, mean_penalty, risk, slopes
from pdajax._samplers.sampler import Moved
from pdajax._sharding import compiled
from pdajax._solvers.state import State
from pdajax._status import Status, is_frozen
from pdajax._trees import PyTree, all_finite, cast_like, length, select, unflatten, widened, working_dtype

HEAT_SHARE = 0.005  # of the energy: what the noise of a subsampled gradient may add


class Solver(abc.ABC):
    _gibbs: ClassVar[bool] = False  # whether it samples a dual's Gibbs distribution

    def init(self, problem: Problem, particles: PyTree, *, key: Array) -> State:
        """The state before the first step."""
        check_key(key)
        problem, particles, solver = self._prepared(problem, particles)
        check_first_draw(problem, key)
        return start(particles, problem, solver, key)

    def step(self, problem: Problem, state: State) -> tuple[State, dict[str, Array]]:
        """Take one outer step. Returns the new state, and a dict that describes it."""
        problem, _, solver = self._prepared(problem, state.particles)
        state = _step(state, problem, solver)
        return state, state.info

    @abc.abstractmethod
    def _checked(self, problem: Problem, dtype: Any) -> Self:
        """The solver with its numbers in one dtype, or an error that names a bad one."""

    @abc.abstractmethod
    def _advance(self, problem: Problem, state: State, t: Array) -> State:
        """The outer rule: the particles and the dual after step `t`."""

    @abc.abstractmethod
    def _verdict(self, problem: Problem, state: State) -> Array:
        """The status of a run that ended at this finite state."""

    def _start(self, problem: Problem, state: State) -> State:
        """Add what this solver alone needs to a new state."""
        return state

    def _batch_size(self) -> int | None:
        return None

    def _watches_all(self, problem: Problem) -> bool:
        """Whether a step can afford to predict on every example."""
        return not is_stream(problem) and self._batch_size() is None

    def _halt(self, state: State) -> Array:
        """The status that forbids another step, or `OK`."""
        return jnp.where(is_frozen(state.status), state.status, jnp.int32(Status.OK))

    def _prepared(self, problem: Problem, particles: PyTree) -> tuple[Problem, PyTree, Self]:
        problem, particles = prepare(problem, particles, gibbs=self._gibbs)
        return problem, particles, self._checked(problem, working_dtype(particles))

    def _batch(self, problem: Problem, seed: Array, t: Array | int) -> Batch:
        return draw_batch(problem, self._batch_size(), key_for(seed, Purpose.BATCH, t))

    def _watched(self, problem: Problem, seed: Array, t: Array | int) -> Batch:
        """The rows predicted before step `t`."""
        return draw_batch(problem, None, seed) if self._watches_all(problem) else self._batch(problem, seed, t)

    def _slopes(self, problem: Problem, state: State, t: Array) -> tuple[Batch, Array]:
        """Step `t`'s batch, and `ℓ′` on it."""
        batch = self._batch(problem, state.seed, t)
        z = state.outputs[batch.rows] if self._watches_all(problem) else state.outputs
        return batch, slopes(problem, z, batch.y)

    def _track_dual(self, problem: Problem, state: State, t: Array) -> State:
        """PDA's running mean of `ℓ′`, for solvers that keep it only to be judged and certified by."""
        if is_stream(problem):
            return state
        batch, slope = self._slopes(problem, state, t)
        return replace(state, dual=average_in(state.dual, slope, batch.rows, dual_weight(t.astype(slope.dtype))))

    def _measure(self, problem: Problem, state: State) -> State:
        """Predict once, for the trace and for the next step."""
        watched = self._watched(problem, state.seed, state.step + 1)
        z = outputs(problem.neuron, widened(state.particles), watched.x)
        info = {"risk": risk(problem, z, watched.y), "regularizer": mean_penalty(problem, state.particles)}
        if self._gibbs and not is_stream(problem):
            info["residual"] = half_mean_square(slopes(problem, z, watched.y) - state.dual[watched.rows])
        return replace(state, outputs=z, info=state.info | info)

    def _guarded_step(self, problem: Problem, state: State) -> State:
        t = state.step + 1
        new = self._measure(problem, replace(self._advance(problem, state, t), step=t))
        halt = self._halt(state)
        finite = all_finite((new.particles, new.dual, new.chain, new.info))
        status = jnp.where((halt == Status.OK) & ~finite, jnp.int32(Status.DIVERGED), halt)
        return replace(select(status == Status.OK, new, state), status=status)


@compiled()
def start(particles: PyTree, problem: Problem, solver: Solver, key: Array) -> State:
    seed, zero = raw_seed(key), jnp.zeros((), working_dtype(particles))
    z = jax.eval_shape(outputs, problem.neuron, widened(particles), solver._watched(problem, seed, 1).x)
    state = State(
        particles=particles,
        dual=None if is_stream(problem) else jnp.zeros((length(problem.data[0]), *z.shape[1:]), z.dtype),
        step=jnp.int32(0),
        status=jnp.int32(Status.OK),
        seed=seed,
        offset=zero,
        chain=None,
        outputs=jnp.zeros(z.shape, z.dtype),
        info={"step_size": zero, "grad_evals": zero},
        memory={},
    )
    return solver._start(problem, solver._measure(problem, state))


@compiled()
def _step(state: State, problem: Problem, solver: Solver) -> State:
    return solver._guarded_step(problem, state)


def dual_weight(t: Array) -> Array:
    """The share of step `t` in a mean that weights step `s` by `s`."""
    return 2 / (t + 1)


def average_in(dual: Array, slope: Array, rows: Any, weight: Array) -> Array:
    """`g ← g + weight·(ℓ′ − g)`. On a batch of `b` rows, `ℓ′` counts `n/b` times there and is 0 elsewhere."""
    if rows is ...:
        return dual + weight * (slope - dual)
    return ((1 - weight) * dual).at[rows].add(weight * len(dual) / len(slope) * slope)


def after_move(state: State, moved: Moved) -> State:
    info = {"step_size": moved.step_size, "grad_evals": state.info["grad_evals"] + moved.grad_evals}
    particles = cast_like(unflatten(moved.theta, state.particles), state.particles)
    return replace(state, particles=particles, chain=moved.chain, info=state.info | info)


def heat_budget(problem: Problem, state: State) -> Array:
    return HEAT_SHARE * energy_scale(problem, state.info["risk"], state.info["regularizer"])
