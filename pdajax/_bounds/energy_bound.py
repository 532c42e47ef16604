"""A lower bound on the energy of every distribution, which needs a search over one particle and no sampling.

A convex energy lies above its tangent at any network ν. With `V` the first variation there,

    E(q)  ≥  E(ν) + ∫V dq − ∫V dν  ≥  E(ν) − (∫V dν − min V)        for every q.

The last term is of first order in ν's own error, so most of the work goes into making ν nearly the best network.
"""

import copy
import functools
import math
import warnings
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import register_dataclass

from pdajax._base.arrays import either
from pdajax._base.checks import check_count, check_key, concrete, is_float, validating
from pdajax._base.compile import compiled, is_tracing
from pdajax._base.random import Purpose, key_for, raw_seed
from pdajax._base.status import ConvergenceWarning
from pdajax._base.trees import PyTree, flatten, length, rounding, select
from pdajax._bounds.confirm import Searched, confirmed, may_be_cheap
from pdajax._diagnostics.energy import weighed
from pdajax._diagnostics.ensemble import check_one_run, multipliers_of
from pdajax._exchange.choice import host_program, iterate_of, running, traced_program
from pdajax._exchange.program import Iterate, Program
from pdajax._exchange.region import WIDEST, column_lengths
from pdajax._exchange.rounds import CARRIED, NOT_CONVEX, Progress, Round, first_progress, solved
from pdajax._exchange.search import MOST_STARTS, NUM_STEPS
from pdajax._exchange.tiled import BLOCK, SLIDE_STEPS, Tiled
from pdajax._numerics.quasi_newton import PATIENCE
from pdajax._objectives.composite import Composite
from pdajax._objectives.evaluator import kernel
from pdajax._objectives.lagrangian import Multipliers
from pdajax._objectives.prepare import objective_of, offers_of
from pdajax._objectives.statement import Offers, Statement
from pdajax._solvers.solution import equal_masses

EARLY = 0.3  # the share of the budget in which every slide is a whole one
SLIDING, SETTLING = 0.7, 0.92  # the shares of the budget by which the particles stop moving, and their masses too
LEAST_UNIT = 256  # the particles in one of the budget's gradients, if the run has no more
FEWEST_SEARCHES = 4  # that the bound rests on, however small the budget
NEGLIGIBLE = 64  # roundings of the energy: a gap that counts as closed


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
    own, count = multipliers_of(solution, problem), _capacity(problem, particles)
    budget = float(num_steps * min(max(length(particles), LEAST_UNIT), count))
    is_concrete = not is_tracing((weights, own, key))
    if is_concrete and (program := host_program(stated, problem, particles, aims=False, starts=MOST_STARTS)):
        given = jax.device_get((particles, weights, own))
        random = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        with running(program):
            best = _best(program, iterate_of(program, *given), count, random, budget)
        best = jax.tree.map(lambda leaf: leaf.astype(weights.dtype) if is_float(leaf) else leaf, best)
    else:
        best = _best_traced(particles, weights, problem, own, key, budget)
    certificate, searched = _certificate(particles, weights, problem, best, is_valid())
    if concrete(best.is_concave):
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


class _Best(NamedTuple):
    theta: Array
    weights: Array
    multipliers: Array
    dual: Array | None  # of the loss's envelope, if it has one
    bound: Array
    is_concave: Array


def _capacity(problem: Statement, particles: PyTree) -> int:
    """The best network needs at most one particle more than there are predictions. Births need as many again."""
    predictions, limits = problem._dual_shape(particles), sum(one.lower.size for one in problem.constraints)
    return max(min(BLOCK, 2 * (math.prod(predictions or (BLOCK,)) + limits) + CARRIED), length(particles))


def _slide_steps(xp: Any, weights: Array, used: Array) -> Array:
    """Once a share of the budget is `used`, what keeps the bound low is wells not yet found, so searches get more.

    A network of few particles settles soonest.
    """
    later = xp.minimum(xp.ceil(SLIDE_STEPS * xp.mean(weights > 0)) + PATIENCE, SLIDE_STEPS)
    return xp.where(used < SLIDING, xp.where(used < EARLY, SLIDE_STEPS, later), 0).astype(np.int32)


@kernel
def _envelope(objective: Composite, theta: Array, weights: Array, last: Any) -> tuple[Array, Array] | None:
    """If the loss may have kinks, the dual and the softness that follow the `last`."""
    z = objective.outputs(theta, weights)
    first: Any = objective.outer.envelope(z)
    return first if last is None else (objective.enveloped(*last).outer.slopes(z), first[1])


def _scheduled(plain: Tiled, least_lengths: Array, budget: Array, now: Progress) -> Round:
    """A loss that may have kinks is replaced by its envelope, whose dual moves for as long as the particles do."""
    xp, program, used = plain.xp, copy.copy(plain), now.gradients / budget
    program.slide_steps, is_spent = _slide_steps(xp, now.at.weights, used), used >= SETTLING
    program.reach, program.least_lengths = xp.where(is_spent, np.inf, WIDEST).astype(used.dtype), least_lengths
    program.searches = xp.maximum((1 - SETTLING) * budget / (NUM_STEPS * MOST_STARTS), FEWEST_SEARCHES)
    if now.memory is None:
        return Round(program, now, is_spent)
    moved = plain.objective.call(_envelope, *now.at[:2], now.memory)
    envelope = either(xp, (program.slide_steps > 0) & (now.rounds > 0), moved, now.memory)
    program.objective = plain.objective.with_parts(envelope=envelope)
    at, true = program.iterate(*now.at[:3]), plain.iterate(*now.at[:3]).energy
    has_met = (now.rounds > 0) & (true - at.energy <= NEGLIGIBLE * rounding(true))
    return Round(program, now._replace(at=at, memory=envelope), is_spent, has_met)


def _by_newton(program: Program, at: Iterate, count: int, key: Any, budget: Any) -> tuple[Progress, None]:
    def plan(now: Progress) -> Round:
        return Round(program, now, now.gradients >= budget)

    # Only a dense program's arrays can grow, and only on the host. Any other needs room for its births.
    start = first_progress(program, at if program.xp is np else program.padded(at, count))
    return solved(program.xp, plan, start, count, key, program.least_tolerance), None


def _in_tiles(program: Tiled, at: Iterate, count: int, key: Any, budget: Any) -> tuple[Progress, Array | None]:
    """With the dual of the loss's envelope, if it has one."""
    at = program.padded(at, count)
    call, lengths = program.objective.call, column_lengths(program.space, *at[:2])
    kinked = call(_envelope, *at[:2], None) if program.objective.offers.dual else None
    start = first_progress(program, at)._replace(memory=kinked and (kinked[0], 0 * kinked[1]))
    plan = functools.partial(_scheduled, program, lengths, budget)
    end = solved(program.xp, plan, start, count, key, lambda at: NEGLIGIBLE * program.search_tolerance(at))
    return end, end.memory and call(_envelope, *end.at[:2], end.memory)[0]


def _best(program: Program, at: Iterate, count: int, key: Any, budget: Any) -> _Best:
    """Improve the network, and then search afresh: only those last searches give the bound."""
    improved: Any = _in_tiles if isinstance(program, Tiled) else _by_newton
    end, dual = improved(program, at, count, key, budget)
    at = program.padded(end.at, count)
    return _Best(at.points, at.weights, at.multipliers, dual, end.bound, end.is_concave)


@compiled
def _best_traced(particles: PyTree, weights: Array, problem: Statement, own: Any, key: Array, budget: Array) -> _Best:
    program = traced_program(problem, particles, aims=False, starts=MOST_STARTS)
    at, key = iterate_of(program, particles, weights, own), key_for(raw_seed(key), Purpose.RESTART)
    return _best(program, at, _capacity(problem, particles), key, budget)


@compiled
def _certificate(
    particles: PyTree, weights: Array, problem: Statement, best: _Best, is_valid: Array
) -> tuple[EnergyCertificate, Searched]:
    objective, spare = objective_of(problem, particles), len(best.weights) - len(weights)
    theta = jnp.pad(objective.space.project(flatten(particles)), ((0, spare), (0, 0)), mode="wrap")
    run, found = ((*given, objective.energy(*given)) for given in ((theta, jnp.pad(weights, (0, spare))), best[:2]))
    if not problem.constraints:  # or the run may be lower only by missing them
        found = select(found[2] <= run[2], found, run)
    bound = jnp.minimum(best.bound - rounding(best.bound), found[2])
    certificate = EnergyCertificate(
        energy=run[2],
        lower_bound=jnp.where(is_valid & jnp.isfinite(bound), bound, -jnp.inf),
        best_energy=found[2],
        particles=objective.particles(found[0]),
        weights=found[1],
        proved=jnp.bool_(False),
    )
    multipliers = Multipliers(best.multipliers, jnp.zeros(0)) if problem.constraints else None
    return certificate, Searched(objective.shaped(best.theta), best.weights, best.dual, multipliers)
