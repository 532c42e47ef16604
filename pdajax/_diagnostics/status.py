"""Judging the end of a run, by trying to improve on it."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pdajax._base.arrays import Array, branch, like_jax, when
from pdajax._base.compile import compiled, suits_host
from pdajax._base.named import register_with_status
from pdajax._base.random import normal_like
from pdajax._base.status import Status, is_frozen
from pdajax._base.trees import PyTree, flatten
from pdajax._diagnostics.births import gain_by_births
from pdajax._diagnostics.descents import QUENCH, REWEIGHT, STRETCH, Cloud, Descents, descents
from pdajax._diagnostics.feasibility import feasibility, judging
from pdajax._diagnostics.heat import beyond_heat, by_chance, gain_by_spreading
from pdajax._diagnostics.hopping import gain_by_hopping
from pdajax._diagnostics.noise import particle_noise
from pdajax._diagnostics.regroup import gain_by_regrouping
from pdajax._diagnostics.sample import Subsample, samples_of, thinned, verdict_key
from pdajax._diagnostics.shape import gain_by_reshaping, has_shape
from pdajax._objectives.evaluator import kernel
from pdajax._objectives.lagrangian import apart
from pdajax._objectives.objective import Objective
from pdajax._objectives.statement import Statement
from pdajax._solvers.state import State, bare_state

TOLERANCE = 0.05  # of the scale. A short descent finds only part of what is left, and a quarter is enough to see 20%.
LEVEL_WELLS = 0.25  # of the heat: what reweighting gains at equilibrium. See `descents.ENTROPY_PRICE`.
COLD = 0.01  # of the scale. With a lower λ₂, no shape costs enough entropy to matter
MOST_NOISE = 0.25  # of the scale without it. A run that loses more than this to having few particles is no optimum.


@register_with_status
@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """What a status is decided from, in units of the objective. The run fails if `unsettled + trapped > 0.05·scale`.

    Attributes:
        status: A `Status`, as an integer array.
        unsettled: What moving the particles a little further gains, beyond what heat and particle noise explain.
        trapped: What passing mass from high wells to low ones, or to an empty one, then gains.
        particle_noise: What the particles' randomness adds. It falls as 1 over their number. It doesn't say whether
            more particles could fit what these can't.
        scale: The size of the objective, measured so that a constant in the loss or the regulariser doesn't count.
        multipliers: For each constraint, the rate at which the optimum falls as both its ends rise. It is NaN for
            bare particles.
        violation: The most by which a constraint is missed.
    """

    status: jax.Array
    unsettled: jax.Array
    trapped: jax.Array
    particle_noise: jax.Array
    scale: jax.Array
    multipliers: tuple[jax.Array, ...]
    violation: jax.Array
    _at_fault: tuple[jax.Array, ...]


def as_state(problem: Statement, state: Any, particles: PyTree) -> State:
    """Ours as it is. Of a user's, the particles, and the dual if it is shaped as the predictions."""
    if isinstance(state, State):
        return state
    bare, dual = bare_state(particles), getattr(state, "dual", None)
    if getattr(dual, "shape", ()) != problem._dual_shape(particles):
        return bare
    return replace(bare, dual=jnp.asarray(dual, bare.offset.dtype), independent=True)


@kernel
def _is_singular(objective: Objective, theta: Array) -> Array:
    return objective.is_singular(theta)


def _gain_by_moving(judge: Subsample, found: Descents) -> Array:
    count, stretches = len(found.theta), 2 * int(judge.space.free.sum())  # a shift and a factor for each column
    return (
        judge.xp.maximum(found.gains[STRETCH] - by_chance(judge.lambda2, count, stretches), 0)
        + gain_by_spreading(judge, found.theta, found.gradient)
        + beyond_heat(judge, count, found.gains[QUENCH], found.work, found.coolness)
    )


def _gain_by_passing_mass(cloud: Cloud, found: Descents, normal: Array) -> Array:
    """By weights and births where masses mean something, and else by whole particles."""
    xp, judge = cloud.xp, cloud.judge
    # Moving mass between wells can take heat that the quench left.
    heat_left = xp.maximum(judge.heat - found.gains[QUENCH], LEVEL_WELLS * judge.heat)
    heat_left += judge.lambda2 * math.log(judge.space.choices.combinations)  # and that of finite leaves

    def by_weights() -> Array:
        return xp.maximum(found.gains[REWEIGHT] - heat_left, gain_by_births(cloud, found.quenched, verdict_key(xp, 3)))

    def by_particles() -> Array:
        return xp.maximum(judge.call(gain_by_regrouping, found.quenched, normal) - heat_left, 0)

    if not judge.offers.first_variation:
        return by_particles()
    if judge.offers.dual:
        return by_weights()
    return branch(xp, judge.call(_is_singular, found.theta), by_particles, by_weights)


def _decided(xp: Any, unsettled: Array, trapped: Array, scale: Array) -> Array:
    """Particles count as trapped only once they have settled: until then, more steps may yet move them."""
    allowed = TOLERANCE * scale
    failure = xp.where(unsettled < xp.minimum(trapped, allowed), Status.NOT_MIXED, Status.NOT_CONVERGED)
    return xp.where((unsettled + trapped <= allowed) & xp.isfinite(allowed), Status.OK, failure).astype(np.int32)


def _by_descents(guide: Subsample, judge: Subsample, state: State, ceiling: float | None) -> Diagnosis:
    xp, theta, weights = guide.xp, guide.space.gathered(flatten(state.particles)), state.weights
    cloud = Cloud(*thinned(guide, judge, theta, weights))
    normal = normal_like(verdict_key(xp, 0), cloud.origin[:, :-1])
    found = descents(cloud, normal)
    gain, scale = _gain_by_moving(judge, found), judge.scale(theta, found.outputs[0], weights)
    if judge.space.choices and weights is None:
        gain = gain + judge.call(gain_by_hopping, judge.space.project(theta))

    is_noisy, zero = state.independent and judge.offers.dual, xp.zeros_like(scale)
    excused = MOST_NOISE * judge.scale(theta, found.outputs[1], weights) if is_noisy else zero
    trapped = noise = zero
    if ceiling is None or not gain - excused > ceiling * scale:
        trapped = _gain_by_passing_mass(cloud, found, normal)
        if is_noisy:
            dual = state.dual[judge.rows] if state.dual is not None and judge.rows is not None else None
            explained, noise = judge.call(particle_noise, theta, *found.outputs, dual, normal)
            excused = xp.fmin(explained, excused)
    unsettled = xp.maximum(gain - excused, 0)
    if weights is None and has_shape(judge.space, judge.parts.like):
        may_tell = (unsettled + trapped <= TOLERANCE * scale) & (judge.lambda2 > COLD * scale)
        by_shape = when(xp, may_tell, lambda _: judge.call(gain_by_reshaping, judge.space.project(theta)), zero)
        unsettled = unsettled + xp.maximum(by_shape - gain - trapped, 0)
    if weights is not None:  # then the solver moves mass itself, and more steps will do it
        unsettled, trapped = unsettled + trapped, zero
    # A run at another temperature has been solving another problem, however well.
    wrong_temperature = xp.where(judge.lambda2 > 0, xp.minimum(xp.abs(state.record.anneal - 1), 1), 0)
    unsettled = xp.maximum(unsettled, wrong_temperature * scale)
    unsettled = xp.where(xp.isnan(unsettled), np.inf, unsettled)
    return Diagnosis(
        status=_decided(xp, unsettled, trapped, scale),
        unsettled=unsettled,
        trapped=trapped,
        particle_noise=noise + judge.heat / len(theta),  # the mean of M draws is itself a hot particle
        scale=scale,
        multipliers=(),
        violation=zero,
        _at_fault=(),
    )


def _under_constraints(guide: Subsample, judge: Subsample, state: State, ceiling: float | None) -> Diagnosis:
    """The descents are on the Lagrangian."""
    xp, theta, own = guide.xp, flatten(state.particles), state.multipliers
    masses = xp.full_like(theta[:, 0], 1 / len(theta)) if state.weights is None else state.weights
    is_weighed = state.weights is not None and own is not None
    judged = guide.call(judging, theta, masses, own, np.bool_(is_weighed))
    samples = [sample.with_parts(multipliers=judged) for sample in ([guide] if judge is guide else [guide, judge])]
    figures = _by_descents(samples[0], samples[-1], replace(state, independent=False), ceiling)
    found = feasibility(guide, theta, masses, own, judged, is_weighed, TOLERANCE / 2 * figures.scale)
    failure = xp.where(found.at_fault.any(), Status.INFEASIBLE, Status.NOT_CONVERGED)
    each = functools.partial(apart, guide.parts.problem.constraints)
    return replace(
        figures,
        status=xp.where(found.is_met, figures.status, failure).astype(np.int32),
        multipliers=each(np.nan * judged.values if own is None else own.values),
        violation=found.violation,
        _at_fault=each(found.at_fault),
    )


def assess(guide: Subsample, judge: Subsample, state: State, ceiling: float | None = None) -> Diagnosis:
    """The status of a run that ended at this state, and the figures behind it.

    On the host, a `ceiling` saves work. Once `unsettled` is sure to pass that share of the scale, no more is sought.
    """
    state = guide.fetched(state)
    figures = (_under_constraints if guide.parts.problem.constraints else _by_descents)(guide, judge, state, ceiling)
    return replace(figures, status=guide.xp.where(is_frozen(state.status), state.status, figures.status))


@compiled
def _traced_verdict(state: State, problem: Statement) -> Diagnosis:
    return assess(*samples_of(jnp, state, problem), state)


def verdict(state: State, problem: Statement) -> Diagnosis:
    if not suits_host((state, problem)):
        return _traced_verdict(state, problem)
    with like_jax():
        return jax.device_put(assess(*samples_of(np, state, problem), state))
