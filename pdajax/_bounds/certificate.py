"""The duality gap, which bounds the distance to the global optimum without an entropy estimate."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import register_dataclass

from pdajax._base.checks import check_count, check_key, concrete, validating
from pdajax._base.compile import PER_PARTICLE, compiled
from pdajax._base.random import Purpose, key_for, raw_seed
from pdajax._base.trees import PyTree, flatten, length, per_row, take
from pdajax._bounds.tempering import ISLANDS, STAGE, Careful, cool, effective_share
from pdajax._diagnostics.ensemble import check_one_run, ensemble_of, needed_multipliers
from pdajax._diagnostics.variation import own_dual
from pdajax._objectives.composite import Composite
from pdajax._objectives.lagrangian import Constraints, Multipliers
from pdajax._objectives.outer import Tangent
from pdajax._objectives.particles import masses
from pdajax._objectives.prepare import NEEDS_DUAL, composite_of, offers_of, prepare, prepare_dual
from pdajax._objectives.statement import Statement
from pdajax._samplers.run import run
from pdajax._samplers.target import Chain, Target, start_chain
from pdajax._solvers.targets import gibbs_target

GROUPS = 32  # of the chains that start from the solution
SMALLEST_ISLAND = 32  # chains. In a smaller one, resampling soon loses a well by chance.
ROUND = 25  # steps between looks at the chains
FRICTION = 1.5  # half the solvers', as the potential stands still
DISAGREEMENT = 4.0  # standard errors
STUCK_DISAGREEMENT = 2.5  # the same, for chains that can't correct their wells' shares themselves
MEMORY = 3.0  # standard errors of a correlation between that many groups
FEWEST_ISLANDS = 0.5  # the share of them that their weights must be worth, for their scatter to be believed


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Certificate:
    """What `certify` returns."""

    gap: Array
    stderr: Array
    mixed: Array
    particles: PyTree = field(metadata=PER_PARTICLE)


def certify(problem: Statement, solution: Any, *, key: Array, num_steps: int = 1000) -> Certificate:
    """Bound how far the Gibbs distribution `q_g` of `solution.state.dual` is from the global optimum:

        L(q_g) − L* ≤ mean[ℓ(zᵢ) + ℓ*(gᵢ) − gᵢ·zᵢ],  with z the predictions of q_g

    It is a statistical statement about `q_g`, not about `solution.particles`, and it holds only if the
    chains sample `q_g`: read `mixed` first. Where `ℓ*` is infinite, `g` is projected into its domain. Constraints add
    their multipliers to the dual, and to the gap what `q_g`'s miss of them is worth.

    Args:
        problem: A `Problem` on finite data, a `Mixture` or `Moments`. λ₂ must be positive, and λ₁ too if any leaf
            is free.
        solution: A `Solution`, a state, `optax.Params` or bare particles. Where there is no `dual`, the loss's slopes
            at their own predictions serve.
        key: A JAX random key.
        num_steps: The length of the chains. The first half is discarded. Cooling takes half as many again.

    Returns:
        `.gap`, from chains cooled from a hot start, without the bias from sampling noise, so it may be a little below
            0; its `.stderr`, both infinite if unknown; `.mixed`, whether those chains agree with chains from the
            solution's particles; and `.particles`, the last draws of the latter.

    Example:
        ```python
        solution = pdajax.solve(problem, pdajax.PDA(), particles, num_steps=50, key=jax.random.key(0))
        certificate = pdajax.certify(problem, solution, key=jax.random.key(1))
        assert certificate.mixed and certificate.gap + 2 * certificate.stderr < 0.01
        ```
    """
    check_key(key)
    check_count("num_steps", num_steps)
    check_one_run(solution, "certify")
    if not offers_of(problem).own_dual:
        raise ValueError(f"A certificate needs a dual, and so finite data: {NEEDS_DUAL}.")
    with validating() as is_valid:
        particles, weights, state = ensemble_of(solution)
        problem, particles = prepare(problem, particles, gibbs=True, constrained=True)
        multipliers = needed_multipliers(solution, problem, "certify")
        if length(particles) < 4:
            raise ValueError(f"A standard error needs at least 4 particles, got {length(particles)}.")
        dual, is_stale = getattr(state, "dual", None), getattr(state, "is_warming_up", False)
        dual = None if dual is None else prepare_dual(problem, particles, dual)
        if dual is None or concrete(is_stale) is None or is_stale:
            own = own_dual(particles, problem, masses(weights, particles))
            dual = own if dual is None else jnp.where(is_stale, own, dual)
    return _certify(particles, problem, (dual, multipliers), raw_seed(key), -(-num_steps // (2 * ROUND)), is_valid())


def debiased_gap(objective: Composite, tangent: Tangent, z: Array) -> tuple[Array, Array]:
    """The gap and its standard error, from each group's predictions `z`, to second order in their noise."""
    groups, mean = len(z), z.mean(axis=0)
    terms = tangent.losses(mean), -tangent.losses(tangent.u), tangent.dual * (tangent.u - mean)
    errors = (z - mean[None]) / (groups - 1) ** 0.5  # each about the size of the error in `mean`

    def curved(error: Array) -> Array:
        """ℓ″·error, as a secant so that it sees a kink; or NaN, if the error reaches beyond the loss's domain."""
        inside = jnp.isfinite(tangent.losses(mean + error) + tangent.losses(mean - error)).all()
        return jnp.where(inside, (tangent.slopes(mean + error) - tangent.slopes(mean - error)) / 2, jnp.nan)

    shares = jax.vmap(objective.outer.weighted)(errors).reshape(groups, -1) / len(mean)
    products = shares @ jax.vmap(curved)(errors).reshape(groups, -1).T
    linear = shares @ (tangent.slopes(mean) - tangent.dual).reshape(-1)
    crossed = jnp.where(jnp.eye(groups, dtype=bool), 0, products**2).sum() / (groups * (groups - 1))
    rounding = jnp.finfo(z.dtype).eps * sum(objective.outer.mean(jnp.abs(term)) for term in terms) / len(terms)
    gap = sum(map(objective.outer.mean, terms)) - jnp.trace(products) / (2 * groups)
    return gap, jnp.sqrt((linear**2).mean() + crossed + rounding**2)


def _charge(constraints: Constraints, multipliers: Multipliers, means: Array) -> Array:
    """What the constraints add to the gap, and to its standard error. A miss is charged on either side of an end."""
    mean, values = means.mean(axis=0), multipliers.values
    miss = mean - jnp.clip(mean, constraints.lower, constraints.upper)
    charge = jnp.abs(values @ (mean - constraints.pressed(values))) + miss @ multipliers.stiffness @ miss / 2
    slopes = means @ values, means @ multipliers.stiffness @ miss
    return jnp.stack([charge, sum(slope.std(ddof=1) for slope in slopes) / len(means) ** 0.5])


class ChainMeans(NamedTuple):
    """For each group of chains."""

    z: Array
    f: Array
    c: Array  # of the constraints' functions


def _memberships(count: int, size: int) -> np.ndarray:
    """The weight of each chain in each group: `count` chains dealt into groups, and then islands of `size`."""
    groups = min(GROUPS, count)
    labels = np.concatenate([np.arange(count) % groups, groups + np.arange(ISLANDS * size) // size])
    members = np.arange(groups + ISLANDS)[:, None] == labels[None]
    return members / members.sum(axis=1, keepdims=True)


def _sample(
    target: Target, look: Callable[[Array], ChainMeans], theta: Array, rounds: Array, key: Array
) -> tuple[Array, ChainMeans, ChainMeans]:
    """Run the chains for `2·rounds` rounds, and look at them after each of the second half.

    Returns their ends, the mean of the looks, and half the difference between the means of the later and earlier.
    """

    def advance(
        index: Array, carry: tuple[Array, Chain, ChainMeans, ChainMeans]
    ) -> tuple[Array, Chain, ChainMeans, ChainMeans]:
        theta, chain, mean, drift = carry
        moved = run(Careful(num_steps=ROUND), target, theta, chain, index, jax.random.fold_in(key, index + 1))
        seen, kept = look(moved.theta), (index >= rounds).astype(theta.dtype) / rounds.astype(theta.dtype)
        side = jnp.sign(2 * index + 1 - 3 * rounds).astype(theta.dtype)
        mean = jax.tree.map(lambda total, new: total + jnp.where(kept > 0, kept * new, 0), mean, seen)
        drift = jax.tree.map(lambda total, new: total + jnp.where(kept > 0, side * kept * new, 0), drift, seen)
        return moved.theta, moved.chain, mean, drift

    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(look, theta))
    start = theta, start_chain(target.space, theta, 1.0, jax.random.fold_in(key, 0)), zero, zero
    end, _, mean, drift = lax.fori_loop(0, 2 * rounds, advance, start)
    return end, mean, drift


def _forgot(start: Array, later: Array) -> Array:
    """Whether the groups' predictions have lost their correlation with those that they started from.

    Chains stuck in separate wells have not.
    """
    start, later = start - start.mean(axis=0)[None], later - later.mean(axis=0)[None]
    return jnp.sum(start * later) <= MEMORY * jnp.sqrt(jnp.sum(start**2) * jnp.sum(later**2) / len(start))


def _reweighed(values: Array, weights: Array) -> Array:
    """Values whose plain mean is the weighted mean of these, and whose scatter gives that mean's standard error."""
    mean = jnp.tensordot(weights, values, 1)[None]
    return mean + len(values) * per_row(weights, values) * (values - mean)


def _agree(own: Array, drift: Array, cooled: Array, forgot: Array) -> Array:
    """Whether the solution's groups and the islands differ by no more than noise.

    The scatter of groups that are stuck is no noise, and would excuse almost anything. Only their drift counts then.
    """
    noise = jnp.where(forgot, own.var(axis=0, ddof=1), jnp.mean(drift**2, axis=0)).sum() / len(own)
    noise += cooled.var(axis=0, ddof=1).sum() / len(cooled)
    allowed = jnp.where(forgot, DISAGREEMENT, STUCK_DISAGREEMENT)
    return jnp.sum((own.mean(axis=0) - cooled.mean(axis=0)) ** 2) <= allowed**2 * noise


@compiled
def _certify(
    particles: PyTree, problem: Statement, duals: Any, seed: Array, rounds: Array, is_valid: Array
) -> Certificate:
    objective, (dual, multipliers) = composite_of(problem, particles), duals
    if constraints := problem.constraints and Constraints(objective):
        objective = constraints.tilted(multipliers.values)
    theta = objective.space.project(flatten(particles))
    tangent, dual = objective.outer.tangent(dual, objective.outputs(theta))
    target = gibbs_target(objective, dual, theta)._replace(friction=FRICTION)
    size, key = max(-(-len(theta) // ISLANDS), SMALLEST_ISLAND), key_for(seed, Purpose.SAMPLER)
    cooled = cool(objective, dual, target, size, rounds * ROUND // STAGE, key_for(seed, Purpose.RESTART))
    members = jnp.asarray(_memberships(len(theta), size), theta.dtype)

    def look(chains: Array) -> ChainMeans:
        def on_tile(tile: Composite, dual: Array) -> Array:
            return jnp.tensordot(members, tile.changes(chains, -dual), 1).swapaxes(0, 1)

        z = objective.map_tiles(on_tile, dual, objective.tile_rows(chains, changes=True)).swapaxes(0, 1)
        return ChainMeans(
            z,
            members @ target.evaluate(chains, key, None).value,
            members @ (constraints.at(chains) if constraints else chains[:, :0]),
        )

    chains = jnp.concatenate([theta, cooled.theta])
    ends, means, drift = _sample(target, look, chains, rounds, key)
    own, islands = take(means, slice(-ISLANDS)), take(means, slice(-ISLANDS, None))
    forgot = _forgot(look(chains).z[:-ISLANDS], own.z)
    # Where chains don't mix, an island that missed a well must count for less. Where they do, its weight is noise.
    log_weights = jnp.where(forgot, 0, cooled.log_mass)
    islands = ChainMeans(*(_reweighed(values, jax.nn.softmax(log_weights)) for values in islands))
    gap, stderr = debiased_gap(objective, tangent, islands.z)
    if constraints:
        gap, stderr = jnp.stack([gap, stderr]) + _charge(constraints, multipliers, islands.c)
    known, drift = is_valid & jnp.isfinite(gap + stderr), take(drift, slice(-ISLANDS))
    agreed = _agree(own.z, drift.z, islands.z, forgot) & _agree(own.f, drift.f, islands.f, forgot)
    return Certificate(
        gap=jnp.where(known, gap, jnp.inf),
        stderr=jnp.where(known, stderr, jnp.inf),
        mixed=known & agreed & (effective_share(log_weights) >= FEWEST_ISLANDS),
        particles=objective.particles(ends[: len(theta)]),
    )
