"""Judging the end of a run, by trying to improve on it."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdajax._base.named import register_with_status
from pdajax._base.random import Purpose, key_for, normal_like
from pdajax._base.status import Status
from pdajax._base.trees import take
from pdajax._diagnostics.births import gain_by_births
from pdajax._diagnostics.cloud import QUENCH, REWEIGHT, STRETCH, Cloud
from pdajax._diagnostics.crowding import crowding
from pdajax._diagnostics.feasibility import feasibility, judging
from pdajax._diagnostics.heat import beyond_heat, by_chance
from pdajax._diagnostics.hopping import gain_by_hopping
from pdajax._diagnostics.noise import particle_noise, prediction_variance
from pdajax._diagnostics.regroup import gain_by_regrouping
from pdajax._diagnostics.thinning import Sample, thinned
from pdajax._diagnostics.trials import Trials, try_moves
from pdajax._objectives.lagrangian import Constraints, Lagrangian, Multipliers
from pdajax._objectives.objective import Objective

TOLERANCE = 0.05  # of the scale. A short descent finds only part of what is left, and a quarter is enough to see 20%.
LEVEL_WELLS = 0.25  # of the heat: what reweighting gains at equilibrium. See `cloud.ENTROPY_PRICE`.
MOST_NOISE = 0.25  # of the scale without it. A run that loses more than this to having few particles is no optimum.
MOST_ROWS = 6000  # Beyond this, one sample of half as many guides the descents, and another judges them.


class Snapshot(NamedTuple):
    """All that a run is judged from.

    Attributes:
        theta: The particles, one to a row.
        weights: Their masses, or `None` for `1/M` each.
        dual: An average of past slopes, shaped as the predictions; or `None`.
        entropic: False if the solver ignores λ₂.
        independent: Whether the particles were each sampled from a dual on their own, and so carry particle noise.
        anneal: The multiple of λ₂ at which the last step ran.
        multipliers: Those of the constraints, if they are known.
    """

    theta: Array
    weights: Array | None
    dual: Array | None
    entropic: Array
    independent: bool
    anneal: Array
    multipliers: Multipliers | None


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

    status: Array
    unsettled: Array
    trapped: Array
    particle_noise: Array
    scale: Array
    multipliers: tuple[Array, ...]
    violation: Array
    _at_fault: tuple[Array, ...]


def _key(draw: int) -> Array:
    """The same for every run, so that the same particles get the same status, whichever solver made them."""
    return key_for(jnp.zeros(2, jnp.uint32), Purpose.VERDICT, draw)


def _samples(objective: Objective) -> tuple[Objective, Objective]:
    if not objective.is_larger_than(MOST_ROWS):
        return objective, objective
    guide, judge = (objective.sample(MOST_ROWS // 2, _key(draw)) for draw in (1, 2))
    return guide, judge


def _scale_and_noise(judge: Any, snapshot: Snapshot, trials: Trials, normal: Array) -> tuple[Array, Any, Any]:
    """The scale, the part of the descents' gain that particle noise explains, and the noise to report."""
    theta, weights = snapshot.theta, snapshot.weights
    if not (snapshot.independent and judge.offers.dual):
        return judge.scale(theta, take(trials.outputs, 0), weights), 0, 0
    scale, without_noise = jax.vmap(lambda outputs: judge.scale(theta, outputs, weights))(trials.outputs)
    z, quenched = trials.outputs
    dual = None if snapshot.dual is None else snapshot.dual[judge.rows]
    explained, reported = particle_noise(judge, z, quenched, prediction_variance(judge, theta, z, normal), dual)
    return scale, jnp.fmin(explained, MOST_NOISE * without_noise), reported


def _gain_by_moving(objective: Objective, trials: Trials) -> Array:
    stretches = 2 * int(objective.space.free.sum())  # a shift and a factor for each column
    return (
        jnp.maximum(trials.gains[STRETCH] - by_chance(objective, len(trials.theta), stretches), 0)
        + crowding(objective.space, trials.theta, trials.gradient, objective.lambda2)
        + beyond_heat(objective, len(trials.theta), trials.gains[QUENCH], trials.work, trials.coolness)
    )


def _gain_by_passing_mass(cloud: Cloud, trials: Trials, normal: Array) -> Array:
    """By weights and births where masses mean something, and else by whole particles."""
    objective = cloud.judge
    # Moving mass between wells can take heat that the quench left.
    heat_left = jnp.maximum(objective.heat - trials.gains[QUENCH], LEVEL_WELLS * objective.heat)
    heat_left += objective.lambda2 * math.log(objective.space.choices.combinations)  # and that of finite leaves

    def by_weights() -> Array:
        return jnp.maximum(trials.gains[REWEIGHT] - heat_left, gain_by_births(cloud, trials.quenched, _key(3)))

    def by_particles() -> Array:
        return jnp.maximum(gain_by_regrouping(objective, trials.quenched, normal) - heat_left, 0)

    if not objective.offers.first_variation:
        return by_particles()
    return (
        by_weights()
        if objective.offers.dual
        else lax.cond(objective.is_singular(trials.theta), by_particles, by_weights)
    )


def assess(objective: Objective, snapshot: Snapshot) -> Diagnosis:
    problem = lax.stop_gradient(objective.problem)
    snapshot = lax.stop_gradient(snapshot)._replace(independent=snapshot.independent)  # which must stay static
    problem = replace(problem, lambda2=jnp.where(snapshot.entropic, problem.lambda2, 0))
    objective = problem._objective(objective.like)
    if not problem.constraints:
        return _assess_descents(*_samples(objective), snapshot)
    theta, own = snapshot.theta, snapshot.multipliers
    masses = jnp.full_like(theta[:, 0], 1 / len(theta)) if snapshot.weights is None else snapshot.weights
    guide, judge = _samples(objective)
    is_weighed = snapshot.weights is not None and own is not None
    held = judging(guide, theta, masses, own, is_weighed, _key(4))
    samples = [Lagrangian(sample, held) for sample in ([guide] if judge is guide else [guide, judge])]
    figures = _assess_descents(samples[0], samples[-1], snapshot._replace(independent=False))
    found = feasibility(guide, theta, masses, own, held, is_weighed, TOLERANCE / 2 * figures.scale, _key(5))
    failure, apart = jnp.where(found.at_fault.any(), Status.INFEASIBLE, Status.NOT_CONVERGED), Constraints(guide).apart
    return replace(
        figures,
        status=jnp.where(found.is_met, figures.status, failure).astype(jnp.int32),
        multipliers=apart(jnp.nan * held.values if own is None else own.values),
        violation=found.violation,
        _at_fault=apart(found.at_fault),
    )


def _assess_descents(guide: Objective, judge: Objective, snapshot: Snapshot) -> Diagnosis:
    snapshot = snapshot._replace(theta=guide.space.gathered(snapshot.theta))
    cloud = Cloud(*thinned(Sample(guide, judge, snapshot.theta, snapshot.weights)))
    normal = normal_like(_key(0), cloud.origin[:, :-1])

    trials = try_moves(cloud, normal)
    scale, explained, noise = _scale_and_noise(judge, snapshot, trials, normal)
    gain = _gain_by_moving(judge, trials)
    if judge.space.choices and snapshot.weights is None:
        gain += gain_by_hopping(judge, judge.space.project(snapshot.theta), _key(6))
    unsettled = jnp.maximum(gain - explained, 0)
    trapped = _gain_by_passing_mass(cloud, trials, normal)
    if snapshot.weights is not None:  # then the solver moves mass itself, and more steps will do it
        unsettled, trapped = unsettled + trapped, jnp.zeros_like(trapped)
    # A run at another temperature has been solving another problem, however well.
    wrong_temperature = jnp.where(judge.lambda2 > 0, jnp.minimum(jnp.abs(snapshot.anneal - 1), 1), 0)
    unsettled = jnp.maximum(unsettled, wrong_temperature * scale)
    unsettled = jnp.where(jnp.isnan(unsettled), jnp.inf, unsettled)
    return Diagnosis(
        status=decide(unsettled, trapped, scale),
        unsettled=unsettled,
        trapped=trapped,
        particle_noise=noise + judge.heat / len(snapshot.theta),  # the mean of M draws is itself a hot particle
        scale=scale,
        multipliers=(),
        violation=jnp.zeros_like(scale),
        _at_fault=(),
    )


def decide(unsettled: Array, trapped: Array, scale: Array) -> Array:
    """Particles count as trapped only once they have settled: until then, more steps may yet move them."""
    allowed = TOLERANCE * scale
    failure = jnp.where(unsettled < jnp.minimum(trapped, allowed), Status.NOT_MIXED, Status.NOT_CONVERGED)
    return jnp.where((unsettled + trapped <= allowed) & jnp.isfinite(allowed), Status.OK, failure).astype(jnp.int32)
