"""The duality gap, which bounds the distance to the global optimum without an entropy estimate."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import register_dataclass

from pdajax._checks import check_count, check_key
from pdajax._compile import compiled
from pdajax._diagnostics.conjugate import tangent_point
from pdajax._objectives.network import Network
from pdajax._objectives.prepare import dual_shape, objective_of, prepare, prepare_dual
from pdajax._problem import Problem
from pdajax._random import Purpose, key_for, normal_beside, raw_seed
from pdajax._samplers.kinetic import KineticLangevin
from pdajax._samplers.run import run
from pdajax._samplers.target import Chain, Target, start_chain
from pdajax._solvers.targets import gibbs_target
from pdajax._trees import PyTree, flatten, length, row_sums

GROUPS = 32  # of independent chains, whose scatter gives the bias and the standard error
ROUND = 25  # steps between looks at the chains
DISAGREEMENT = 4.0  # standard errors
MEMORY = 3.0  # standard errors of a correlation between that many groups


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Certificate:
    """What `certify` returns."""

    gap: Array
    stderr: Array
    mixed: Array
    particles: PyTree


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class _Careful(KineticLangevin):
    """Half the usual step, for a quarter of its bias, and less friction, as the potential stands still."""

    def _safe_step(self, target: Target, theta: Array, chain: Chain) -> Array:
        return super()._safe_step(target, theta, chain) / 2


def certify(problem: Problem, solution: Any, *, key: Array, num_steps: int = 1000) -> Certificate:
    """Bound how far the Gibbs distribution `q_g` of `solution.state.dual` is from the global optimum:

        L(q_g) − L* ≤ mean[ℓ(zᵢ) + ℓ*(gᵢ) − gᵢ·zᵢ],  with z the predictions of q_g

    It is a statistical statement about `q_g`, not about `solution.particles`, and it holds only if the
    chains sample `q_g`: read `mixed` first. Where `ℓ*` is infinite, `g` is projected into its domain.

    Args:
        problem: A problem on finite data, with both λ positive.
        solution: From any solver whose state has a `dual`.
        key: A JAX random key.
        num_steps: The length of the chains. The first half is discarded.

    Returns:
        `.gap`, without the bias from sampling noise, so it may be a little below 0; its `.stderr`; `.mixed`,
            whether chains from the solution's particles forgot their start, and agree with chains from the
            prior; and `.particles`, the last draws of the former.
    """
    check_key(key)
    check_count("num_steps", num_steps)
    if jnp.ndim(getattr(solution, "status", 0)):
        raise ValueError("certify takes one run, but this solution is a sweep: call it under jax.vmap.")
    problem, particles = prepare(problem, solution.particles, gibbs=True)
    dual = getattr(solution.state, "dual", None)
    if dual_shape(problem, particles) is None or dual is None:
        raise ValueError("A certificate needs finite data, not a Stream, and a solver whose state has a `dual`.")
    if length(particles) < 4:
        raise ValueError(f"A standard error needs at least 4 particles, got {length(particles)}.")
    return _certify(
        particles, problem, prepare_dual(problem, particles, dual), raw_seed(key), -(-num_steps // (2 * ROUND))
    )


def _group_means(objective: Network, target: Target, theta: Array, key: Array) -> tuple[Array, Array]:
    """For each group of chains, its predictions and its mean potential."""
    groups = min(GROUPS, len(theta))
    members = (jnp.arange(groups)[:, None] == jnp.arange(len(theta))[None] % groups).astype(theta.dtype)
    weights = members / members.sum(axis=1, keepdims=True)

    def on_tile(tile: Network, z: Array) -> Array:
        return jnp.tensordot(weights, tile.features(theta, z), 1).swapaxes(0, 1)

    z = objective.map_tiles(on_tile, None, objective.tile_rows(theta, features=True)).swapaxes(0, 1)
    return z, weights @ target.evaluate(theta, key, None).value


def _sample(
    objective: Network, target: Target, theta: Array, rounds: Array, key: Array
) -> tuple[Array, tuple[Array, Array]]:
    """Run the chains for `2·rounds` rounds. Returns their ends, and the group means over the second half."""

    def advance(index: Array, carry: tuple[Array, Chain, PyTree]) -> tuple[Array, Chain, PyTree]:
        moved = run(
            _Careful(num_steps=ROUND),
            target._replace(friction=1.5),
            *carry[:2],
            index,
            jax.random.fold_in(key, index + 1),
        )
        weight = 1 / jnp.maximum(index + 1 - rounds, 1).astype(theta.dtype)
        seen = _group_means(objective, target, moved.theta, key)
        return (moved.theta, moved.chain, jax.tree.map(lambda old, new: old + weight * (new - old), carry[2], seen))

    zero = jax.tree.map(jnp.zeros_like, _group_means(objective, target, theta, key))
    start = theta, start_chain(objective.space, theta, 1.0, jax.random.fold_in(key, 0)), zero
    end, _, means = lax.fori_loop(0, 2 * rounds, advance, start)
    return end, means


def debiased_gap(objective: Network, dual: Array, u: Array, z: Array) -> tuple[Array, Array]:
    """The gap and its standard error, from each group's predictions `z`, to second order in their noise."""
    groups, mean = len(z), z.mean(axis=0)
    terms = objective.losses(mean), -objective.losses(u), row_sums(dual * (u - mean))
    errors = (z - mean[None]) / (groups - 1) ** 0.5  # each about the size of the error in `mean`
    # ℓ″·error, as a secant so that it sees a kink
    bent = jax.vmap(lambda error: (objective.slopes(mean + error) - objective.slopes(mean - error)) / 2)(errors)
    products = errors.reshape(groups, -1) @ bent.reshape(groups, -1).T / len(mean)
    linear = jnp.tensordot(errors, objective.slopes(mean) - dual, mean.ndim) / len(mean)
    crossed = jnp.where(jnp.eye(groups, dtype=bool), 0, products**2).sum() / (groups * (groups - 1))
    rounding = jnp.finfo(z.dtype).eps * jnp.abs(jnp.stack(terms)).mean()
    gap = (terms[0] + terms[1] + terms[2]).mean() - jnp.trace(products) / (2 * groups)
    return gap, jnp.sqrt((linear**2).mean() + crossed + rounding**2)


def _agree(first: Array, second: Array) -> Array:
    """Whether two sets of group means differ by no more than their scatter explains."""
    variance = (first.var(axis=0, ddof=1) + second.var(axis=0, ddof=1)).sum() / len(first)
    return jnp.sum((first.mean(axis=0) - second.mean(axis=0)) ** 2) <= DISAGREEMENT**2 * variance


def _forgot(start: Array, later: Array) -> Array:
    """Whether the groups' predictions have lost their correlation with those that they started from.

    Chains stuck in separate wells have not. Their scatter is then wide enough for almost any others to agree.
    """
    start, later = start - start.mean(axis=0)[None], later - later.mean(axis=0)[None]
    return jnp.sum(start * later) <= MEMORY * jnp.sqrt(jnp.sum(start**2) * jnp.sum(later**2) / len(start))


@compiled
def _certify(particles: PyTree, problem: Problem, dual: Array, seed: Array, rounds: Array) -> Certificate:
    objective, theta = objective_of(problem, particles), flatten(particles)
    u, dual = tangent_point(objective, dual, objective.outputs(theta))
    target = gibbs_target(objective, dual, theta)
    if objective.has_gaussian_prior:
        prior = objective.prior_draws(normal_beside(key_for(seed, Purpose.RESTART), theta))
    else:
        empty = gibbs_target(objective, jnp.zeros_like(dual), theta)
        prior, _ = _sample(objective, empty, theta, -(-rounds // 2), key_for(seed, Purpose.RESTART))
    keys = jax.random.split(key_for(seed, Purpose.SAMPLER))
    ends, (z, f) = lax.map(
        lambda pair: _sample(objective, target, pair[0], rounds, pair[1]), (jnp.stack([theta, prior]), keys)
    )
    gap, stderr = debiased_gap(objective, dual, u, z[0])
    mixed = _agree(z[0], z[1]) & _agree(f[0], f[1])
    mixed &= _forgot(_group_means(objective, target, theta, keys[0])[0], z[0])
    return Certificate(gap=gap, stderr=stderr, mixed=mixed, particles=objective.particles(ends[0]))
