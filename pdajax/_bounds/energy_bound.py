"""A lower bound on the energy of every distribution, which needs a search over one particle and no sampling.

A convex energy lies above its tangent at any network ν. With `V` the first variation there,

    E(q)  ≥  E(ν) + ∫V dq − ∫V dν  ≥  E(ν) − (∫V dν − min V)        for every q.

The last term is of first order in ν's own error, so most of the work goes into making ν nearly the best network.
"""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import register_dataclass

from pdajax._base.checks import check_count, check_key, concrete, validating
from pdajax._base.compile import compiled, is_tracing
from pdajax._base.random import Purpose, key_for, raw_seed, subkey
from pdajax._base.status import ConvergenceWarning
from pdajax._base.trees import PyTree, flatten, rounding, select
from pdajax._bounds.confirm import Searched, confirmed, may_be_cheap
from pdajax._diagnostics.energy import weighed
from pdajax._diagnostics.held import check_one_run, multipliers_of
from pdajax._numerics.quasi_newton import PATIENCE
from pdajax._objectives.lagrangian import Constraints, lagrangian
from pdajax._objectives.objective import Objective
from pdajax._objectives.prepare import objective_of, offers_of
from pdajax._objectives.statement import Offers, Statement
from pdajax._solvers.solution import equal_masses
from pdajax._weighted.ballast import ballast_points, is_on_edge
from pdajax._weighted.descent import descended
from pdajax._weighted.gap import NOT_CONVEX, is_seen_concave, lower_bound
from pdajax._weighted.improve import BIRTH_REACH, BLOCK, SLIDE_STEPS
from pdajax._weighted.multipliers import STIFF, followed, stiffest, stiffness
from pdajax._weighted.network import Weighted, weighted
from pdajax._weighted.region import Region, column_lengths, region_of
from pdajax._weighted.search import CARRIED, MOST_STARTS, NEGLIGIBLE, NUM_STEPS, Found, search

EARLY = 0.3  # the share of the budget in which every slide is a whole one
SLIDING, SETTLING = 0.7, 0.92  # the shares of the budget by which the particles stop moving, and their masses too
LEAST_UNIT = 256  # the particles in one of the budget's gradients, if the run has no more
ADMISSION_COST = 8  # about what solving for the masses takes, in gradients
QUIET = 8  # searches in a row that find nothing lower, after which the network counts as settled
LEAST_CHECKS = 4  # searches, however small the budget
FAR = 2.0**30  # how many times further out `V` is tried, to see whether it falls for ever


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class EnergyCertificate:
    """What `certify_energy` returns."""

    energy: Array
    lower_bound: Array
    best_energy: Array
    particles: PyTree
    weights: Array
    proved: Array


def certify_energy(problem: Statement, solution: Any, *, key: Array, num_steps: int = 2500) -> EnergyCertificate:
    """Bound the energy `risk + λ₁·E r` of every distribution from below, and so of every network of any width.

    It improves the solution into a weighted network, and then searches afresh for the one particle that would lower
    that network's energy fastest. The bound rests on the risk being convex, and on that search not missing a well.
    Outside `jit`, for particles of up to three dimensions, it then spends a few seconds on a proof that none is missed.
    A run at λ₂ > 0 lies about `p·λ₂/2` above the best network, for particles of `p` numbers.

    Args:
        problem: A `Problem` on finite data, a `Mixture`, `Moments`, or an `Interaction` with `convex=True`. Either λ
            may be 0.
        solution: A `Solution`, a state, `optax.Params` or bare particles. Only the particles and their masses count.
        key: A JAX random key.
        num_steps: The most work to do, in gradients of as many particles as the solution has, or of 256 if that is
            more. A larger budget tightens the bound and makes it surer.

    Returns:
        `.energy`, of the solution; `.lower_bound`, which is −∞ if one particle can lower the energy at an unlimited
            rate, or if the loss is found not to be convex; `.proved`, whether that bound is proved;
            and the best network found, as `.particles`, their masses `.weights`, many of them 0, and
            `.best_energy`.

    Example:
        ```python
        solution = pdajax.solve(problem, pdajax.MFLD(), particles, num_steps=20, key=jax.random.key(2))
        bound = pdajax.certify_energy(problem, solution, key=jax.random.key(3), num_steps=300)
        assert bound.lower_bound <= bound.best_energy <= bound.energy
        ```
    """
    check_key(key)
    check_count("num_steps", num_steps)
    check_one_run(solution, "certify_energy")
    _check_convex(offers_of(problem))
    with validating() as is_valid:
        stated, (problem, particles, weights) = problem, weighed(problem, solution, None, "certify_energy")
        problem._check_masses(particles, "certify_energy")
    weights = equal_masses(particles, 0) if weights is None else weights
    own = multipliers_of(solution, problem)
    certificate, is_concave, searched = _certify_energy(particles, weights, problem, own, key, num_steps, is_valid())
    if concrete(is_concave):
        warnings.warn(NOT_CONVEX, ConvergenceWarning, stacklevel=2)
    if is_tracing(certificate) or not may_be_cheap(problem, particles):
        return certificate
    bound, is_proved = confirmed(stated, searched, *jax.device_get((certificate.lower_bound, certificate.best_energy)))
    return replace(certificate, lower_bound=jnp.asarray(bound), proved=jnp.asarray(is_proved))


def _check_convex(offers: Offers) -> None:
    if not offers.first_variation:
        raise TypeError(
            "A bound needs the first variation, which a Functional doesn't give. "
            "State the energy as a Problem, a Mixture, Moments or a convex Interaction."
        )
    if not offers.finite:
        raise ValueError("A bound needs finite data: replace the Stream by a large sample from it.")
    if not offers.convex:
        raise ValueError("A bound holds only for a convex energy. If this Interaction is one, pass convex=True.")


class _Progress(NamedTuple):
    network: Weighted
    envelope: Any  # its dual and its softness, if the loss may have kinks
    multipliers: Any  # if there are constraints
    carried: Array
    level: Array
    spent: Array  # gradients
    searches: Array
    quiet: Array
    checks: Array  # searches since the network was fixed
    excess: Array  # the lowest that they found


def _smooth(objective: Any, envelope: Any, multipliers: Any = None) -> Any:
    return lagrangian(objective if envelope is None else objective.enveloped(*envelope), multipliers)


def _lowest_excess(objective: Objective, network: Weighted, found: Found) -> Array:
    """The lowest that a search found; or −∞ if `V` is far lower a long way out, beyond the end of some descent."""
    deepest = found.excess.min()
    if objective.free_mass:  # no shrinking of the dual makes up for a negative cost
        return jnp.where(jnp.any(objective.lambda1 * objective.penalties(found.points) < 0), jnp.nan, deepest)
    if not objective.space.free.any():
        return deepest
    far = jnp.where(objective.space.free[None], FAR * found.points, found.points)
    value = objective.minorant(network.theta, network.weights)[0](far)[0]
    value += 2 * rounding(objective.cancelled(far))
    lowest = jnp.fmin(deepest, jnp.nanmin(value) - found.level)
    ran_away = deepest < -(jnp.finfo(deepest.dtype).max ** 0.4)  # so far that there is no room to look further
    falls = lowest < 2 * jnp.minimum(deepest, 0) - jnp.abs(network.energy) - jnp.abs(found.level)
    return jnp.where(ran_away | falls, -jnp.inf, lowest)


def _slide_steps(weights: Array, used: Array) -> Array:
    """Once a share of the budget is `used`, what keeps the bound low is wells not yet found, so searches get more.

    A network of few particles settles soonest.
    """
    later = jnp.ceil(SLIDE_STEPS * jnp.mean(weights > 0)).astype(int) + PATIENCE
    return jnp.where(used < SLIDING, jnp.where(used < EARLY, SLIDE_STEPS, jnp.minimum(later, SLIDE_STEPS)), 0)


def _improve(objective: Any, at: _Progress, found: Found, region: Region, steps: Array, key: Array) -> _Progress:
    """Move the envelope's dual, the masses and the particles. With no `steps` the dual stays, and there is no slide."""
    network, envelope, multipliers = at.network, at.envelope, at.multipliers
    if envelope is not None:
        z = objective.outputs(network.theta, network.weights)
        envelope = select(steps > 0, (_smooth(objective, envelope).outer.slopes(z), objective.envelope(z)[1]), envelope)
    if multipliers is not None:  # the run's own particles may be far from meeting the constraints
        multipliers = select(at.searches > 1, followed(objective, multipliers, *network[:2]), multipliers)
        multipliers = multipliers._replace(stiffness=stiffness(objective, *network[:2], STIFF, subkey(key, 1)))
    smooth = _smooth(objective, envelope)
    felt = lagrangian(smooth, multipliers)
    network = network if felt is objective else weighted(felt, network.theta, network.weights)
    new, multipliers, gradients = descended(smooth, multipliers, region, network, found, key, steps)
    if objective.offers.edged:  # where the loss's value is rounding error
        new = select(is_on_edge(objective, new, ballast_points(objective, network, subkey(key, 0))), network, new)
    spent = at.spent + gradients + ADMISSION_COST
    return at._replace(network=new, envelope=envelope, multipliers=multipliers, spent=spent)


def _tighten(objective: Any, run: Weighted, own: Any, seed: Array, budget: Array) -> _Progress:
    """Search and improve by turns. Then fix the network, and go on searching: only those searches give the bound."""
    space, search_cost = objective.space, MOST_STARTS / len(run.theta)
    least_lengths = column_lengths(space, run.theta, run.weights)
    needed = jnp.maximum((1 - SETTLING) * budget / (NUM_STEPS * search_cost), LEAST_CHECKS)

    def advance(at: _Progress) -> _Progress:
        network, smooth, key = (
            at.network,
            _smooth(objective, at.envelope, at.multipliers),
            key_for(seed, Purpose.RESTART, at.searches),
        )
        used = at.spent / budget
        steps, fixed = _slide_steps(network.weights, used), (used >= SETTLING) | (at.quiet >= QUIET)
        lengths = jnp.maximum(column_lengths(space, network.theta, network.weights), least_lengths)
        searched = region_of(space, lengths, jnp.where(fixed, jnp.inf, BIRTH_REACH))
        found = search(smooth, searched, network, at.carried, MOST_STARTS, subkey(key, 0))
        idle = found.is_empty
        if at.envelope is not None:  # the envelope must also have met the loss
            true = objective.energy(network.theta, network.weights)
            idle &= (steps == 0) | (at.searches > 0) & (true - network.energy <= NEGLIGIBLE * rounding(true))
        if at.multipliers is not None:
            idle &= ~Constraints(objective).beyond_rounding(network.theta, network.weights).any()
        at = at._replace(
            carried=found.lowest(),
            level=found.level,
            spent=at.spent + search_cost * (found.gradients + 1).astype(at.spent.dtype) + 1,
            searches=at.searches + 1,
            quiet=jnp.where(fixed | idle, at.quiet + 1, 0),
            checks=at.checks + fixed,
            excess=jnp.where(fixed, jnp.minimum(at.excess, _lowest_excess(smooth, network, found)), at.excess),
        )
        region = region_of(space, lengths)
        return lax.cond(fixed | idle, lambda: at, lambda: _improve(objective, at, found, region, steps, subkey(key, 1)))

    zero, none, z = jnp.zeros_like(run.energy), jnp.asarray(0), objective.measure(run.theta, run.weights)[1]
    envelope = (kinked := objective.envelope(z)) and (kinked[0], zero)
    multipliers = None
    if objective.problem.constraints:
        multipliers = stiffest(objective, run.theta, run.weights, own, key_for(seed, Purpose.OFFSET))
        run = weighted(lagrangian(objective, multipliers), run.theta, run.weights)
    start = _Progress(run, envelope, multipliers, run.theta[:CARRIED], zero, zero, none, none, none, zero)
    return lax.while_loop(lambda at: at.checks + 1 <= needed, advance, start)


@compiled
def _certify_energy(
    particles: PyTree, weights: Array, problem: Statement, own: Any, key: Array, budget: Array, is_valid: Array
) -> tuple[EnergyCertificate, Array, Searched]:
    objective, count = objective_of(problem, particles), len(weights)
    # The best network needs at most one particle more than there are predictions. Twice that leaves room for births.
    predictions, limits = problem._dual_shape(particles), sum(one.lower.size for one in problem.constraints)
    spare = max(min(BLOCK, 2 * (math.prod(predictions or (BLOCK,)) + limits) + CARRIED) - count, 0)
    theta = jnp.pad(objective.space.project(flatten(particles)), ((0, spare), (0, 0)), mode="wrap")
    run = weighted(objective, theta, jnp.pad(weights, (0, spare)))
    end = _tighten(objective, run, own, raw_seed(key), budget * min(max(count, LEAST_UNIT) / len(theta), 1))
    bound = lower_bound(
        objective, _smooth(objective, end.envelope, end.multipliers), end.network, end.excess, end.level
    )
    is_concave = is_seen_concave(objective, *end.network[:2], key_for(raw_seed(key), Purpose.VERDICT))
    is_exact = end.envelope is None and end.multipliers is None
    best = end.network if is_exact else weighted(objective, end.network.theta, end.network.weights)
    if not problem.constraints:  # or the run may be lower only by missing them
        best = select(best.energy <= run.energy, best, run)
    certificate = EnergyCertificate(
        energy=run.energy,
        lower_bound=jnp.where(is_valid & ~is_concave & jnp.isfinite(bound), jnp.minimum(bound, best.energy), -jnp.inf),
        best_energy=best.energy,
        particles=objective.particles(best.theta),
        weights=best.weights,
        proved=jnp.bool_(False),
    )
    return certificate, is_concave, _searched(objective, end)


def _searched(objective: Any, end: _Progress) -> Searched:
    theta, weights, _ = end.network
    dual = end.envelope and _smooth(objective, end.envelope).outer.slopes(objective.outputs(theta, weights))
    multipliers = end.multipliers and followed(objective, end.multipliers, theta, weights)
    return Searched(objective.shaped(theta), weights, dual, multipliers)
