"""Judging the end of a run, by trying to improve on it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import xlogy
from jax.tree_util import register_dataclass

from pdajax._diagnostics.crowding import crowding
from pdajax._diagnostics.noise import particle_noise, prediction_variance
from pdajax._diagnostics.trials import QUENCH, REWEIGHT, STRETCH, Outcome, try_moves
from pdajax._objectives.examples import Examples
from pdajax._objectives.objective import Objective
from pdajax._random import Purpose, key_for
from pdajax._status import Status
from pdajax._trees import take

TOLERANCE = 0.05  # of the scale. A short descent finds only part of what is left, and a quarter is enough to see 20%.
LEVEL_WELLS = 0.25  # of the heat: what reweighting gains at equilibrium. See `trials.ENTROPY_PRICE`.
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
        seed: The run's seed.
    """

    theta: Array
    weights: Array | None
    dual: Array | None
    entropic: Array
    independent: Array
    anneal: Array
    seed: Array


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """What a status is decided from, in units of the objective. The run fails if `unsettled + trapped > 0.05·scale`.

    Attributes:
        unsettled: What moving the particles a little further gains, beyond what heat and particle noise explain.
        trapped: What passing mass from high wells to low ones then gains.
        particle_noise: What the run loses by averaging only this many particles. It falls as 1 over their number.
        scale: The size of the objective, measured so that a constant in the loss or the regulariser doesn't count.
    """

    unsettled: Array
    trapped: Array
    particle_noise: Array
    scale: Array


def beyond_heat(fall: Array, work: Array, heat: Array) -> Array:
    """The part of a quench's `fall` that is left once the entropy it loses is paid for.

    Stop each particle at a share `s` of its distance from where the quench ends. That loses at most
    `−2·heat·log s` in entropy. The energy above the end goes as `fall·sᵏ`, and its slope at `s = 1` is `work`, which
    gives `k`. The best `s` then gains `fall·(1 − u + u·log u)`, with `u = 2·heat/work`. At equilibrium `u = 1` in a
    well of any shape, by equipartition, and the gain is 0. From a plateau `k < 1`, and is taken as 1.
    """
    u = jnp.fmin(2 * heat / jnp.fmax(work, fall), 1)
    return fall * (1 - u + xlogy(u, u))


def _samples(objective: Objective, seed: Array) -> tuple[Objective, Objective]:
    if objective.finite and not (isinstance(objective, Examples) and objective.count > MOST_ROWS):
        return objective, objective
    guide, judge = (objective.sample(MOST_ROWS // 2, key_for(seed, Purpose.VERDICT, t)) for t in (1, 2))
    return guide, judge


def _noise(judge: Objective, snapshot: Snapshot, trials: Outcome) -> tuple[Array, Array]:
    """The part of the descents' gain that particle noise explains, and the noise to report."""
    by_chance = 2 * judge.heat / len(snapshot.theta)  # a shift and a stretch each gain λ₂/2M a direction from any draws
    if not isinstance(judge, Examples):
        return by_chance, by_chance
    z, quenched = trials.outputs[STRETCH], trials.outputs[REWEIGHT]
    variance = prediction_variance(judge, snapshot.theta, z, key_for(snapshot.seed, Purpose.VERDICT))
    dual = None if snapshot.dual is None else snapshot.dual[judge.rows]
    explained, reported = particle_noise(judge, z, quenched, jnp.where(snapshot.independent, variance, 0), dual)
    return by_chance + explained, by_chance + reported


def assess(objective: Objective, snapshot: Snapshot) -> Diagnosis:
    problem, snapshot = lax.stop_gradient((objective.problem, snapshot))
    problem = replace(problem, lambda2=jnp.where(snapshot.entropic, problem.lambda2, 0))
    guide, judge = _samples(type(objective)(problem, objective.like), snapshot.seed)
    theta, weights, heat = snapshot.theta, snapshot.weights, judge.heat

    trials = try_moves(guide, judge, theta, weights)
    scale = judge.scale(theta, take(trials.outputs, STRETCH), weights)
    explained, noise = _noise(judge, snapshot, trials)
    by_moving = (
        trials.fall[STRETCH]
        + crowding(judge.space, theta, trials.gradient[STRETCH], judge.lambda2)
        + beyond_heat(trials.fall[QUENCH], trials.work[QUENCH], heat)
    )
    unsettled = jnp.maximum(by_moving - explained, 0)
    trapped = jnp.maximum(trials.fall[REWEIGHT:].sum() - LEVEL_WELLS * heat, 0)
    if weights is not None:  # then the solver moves mass itself, and more steps will do it
        unsettled, trapped = unsettled + trapped, jnp.zeros_like(trapped)
    # A run at another temperature has been solving another problem, however well.
    wrong_temperature = jnp.where(heat > 0, jnp.minimum(jnp.abs(snapshot.anneal - 1), 1), 0)
    unsettled = jnp.maximum(unsettled, wrong_temperature * scale)
    unsettled = jnp.where(jnp.isnan(unsettled), jnp.inf, unsettled)
    return Diagnosis(unsettled=unsettled, trapped=trapped, particle_noise=noise, scale=scale)


def decide(diagnosis: Diagnosis) -> Array:
    """Particles count as trapped only once they have settled: until then, more steps may yet move them."""
    unsettled, trapped, allowed = diagnosis.unsettled, diagnosis.trapped, TOLERANCE * diagnosis.scale
    failure = jnp.where(unsettled < jnp.minimum(trapped, allowed), Status.NOT_MIXED, Status.NOT_CONVERGED)
    return jnp.where((unsettled + trapped <= allowed) & jnp.isfinite(allowed), Status.OK, failure).astype(jnp.int32)
