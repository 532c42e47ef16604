"""The inner scan: choose a step, take the sampler's updates, and keep them or undo them."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from pdajax._base.random import normal_like, subkey
from pdajax._base.trees import choose
from pdajax._samplers.hops import hop
from pdajax._samplers.sampler import Pace, Sampler, at_step, step_keys
from pdajax._samplers.step_rule import measure_noise, probe, probes_due, relaxed, review
from pdajax._samplers.target import Chain, Point, Target


class Moved(NamedTuple):
    theta: Array
    chain: Any
    step_size: Array
    grad_evals: Array
    acceptance: Array  # the share of the moves that were kept
    failed: Array  # whether rejections hid a failure. Any other shows as particles that are not finite
    first: Any = None  # the `Point` where the particles began
    last: Any = None  # and where they ended, if the scan was closed


def is_closed(sampler: Sampler, target: Target) -> bool:
    """Whether the scan evaluates its last point too.

    An adjusted sampler must. The step rule does for coupled particles, where one bad move can throw them all.
    """
    return sampler._adjusted or (target.coupled and sampler.step_size is None)


def _scan(
    sampler: Sampler, target: Target, first: Point, velocity: Array, pace: Pace, key: Array
) -> tuple[Point, Array, Any]:
    """Take the updates and add up their info, particle by particle: independent particles never communicate."""
    count, closed = sampler.num_steps, is_closed(sampler, target)

    def update(point: Point, velocity: Array, k: Array) -> tuple[Point, Array, Any]:
        wanted = closed | (k + 1 < count)

        def evaluate(theta: Array, key: Array, extra: Any) -> Point:
            return lax.cond(wanted, lambda: target.evaluate(theta, key, extra), lambda: point._replace(theta=theta))

        noise = target.space.tangent(point.theta, normal_like(step_keys(key, k)[0], point.theta))
        for_end = step_keys(key, (k + 1) % count)[1]  # the last point shares the first one's subsample
        seen = target if closed else target._replace(evaluate=evaluate)
        point, velocity, info = sampler._update(seen, point, velocity, pace, noise, for_end)
        info = jax.tree.map(lambda entry: jnp.where(wanted, entry, 0), info)
        return point._replace(extra=target.adapt(point.extra, pace.damping)), velocity, info

    def body(carry: tuple[Point, Array, Any], k: Array) -> tuple[tuple[Point, Array, Any], None]:
        point, velocity, info = update(*carry[:2], k)
        return (point, velocity, jax.tree.map(jnp.add, carry[2], info)), None

    zero = sampler._info(*(0 * first.theta[:, 0] for _ in sampler._info._fields))
    return lax.scan(body, (first, velocity, zero), jnp.arange(count))[0]


def _measured_step(
    sampler: Sampler, target: Target, first: Point, chain: Chain, t: Array, key: Array
) -> tuple[Array, Chain, Array]:
    """The step, the chain with its new measurements, and the gradients that they took. None has a derivative."""
    count = probes_due(target, chain, t, sampler.num_steps)
    measured = probe(target, first, chain, step_keys(key, 0)[1], count)
    if target.subsampled:
        other = step_keys(key, sampler.num_steps)[1]
        measured = lax.cond(count > 0, lambda m: measure_noise(target, first, m, other), lambda m: m, measured)
        count += count > 0
    chain = lax.stop_gradient(measured)._replace(velocity=chain.velocity)
    return lax.stop_gradient(sampler._safe_step(target, first.theta, chain)), chain, count


def run(
    sampler: Sampler, target: Target, theta: Array, chain: Chain, t: Array, key: Array, fresh: Any = False
) -> Moved:
    """Take `sampler.num_steps` updates, at outer step `t`.

    A `fresh` velocity has had no half kick yet, so the first, merged, kick is cut to half.
    """
    count, closed = sampler.num_steps, is_closed(sampler, target)
    if target.space.choices and not target.coupled:
        theta = hop(target, theta, count, subkey(key, -2))
    first = target.evaluate(theta, step_keys(key, 0)[1], target.extra)
    chex.assert_equal_shape([theta, first.gradient, chain.velocity])
    if sampler.step_size is None:
        step, chain, probes = _measured_step(sampler, target, first, chain, t, key)
    else:
        step, probes = at_step(sampler.step_size, t, theta.dtype), jnp.int32(0)
    velocity = chain.velocity if fresh is False else chain.velocity + fresh * step / 2 * first.gradient
    pace = sampler._pace(target, theta, step)
    last, velocity, info = _scan(sampler, target, first, velocity, pace, key)

    acceptance, failed, curvature = jnp.ones_like(step), jnp.bool_(False), chain.curvature
    if sampler._adjusted:
        acceptance, failed = info.accepted.mean() / count, info.failed
        curvature = relaxed(curvature, t)
    elif sampler.step_size is None:
        seen = max(count - 1 + closed, 1)
        keep, curvature = lax.stop_gradient(review(target, first, last, info, seen, curvature, t))
        keep |= ~jnp.isfinite(first.gradient).all()  # no step would be small enough, so let the failure show
        last, velocity = choose(keep, (last, velocity), (first, chain.velocity))
        acceptance = keep.astype(step.dtype)
    chain = chain._replace(velocity=velocity, curvature=curvature)
    return Moved(last.theta, chain, step, probes + count + closed, acceptance, failed, first, last if closed else None)


def repeat(
    sampler: Sampler, target: Target, theta: Array, chain: Chain, t: Array, key: Array, count: Any, fresh: bool
) -> Moved:
    """`run`, `count` times over, choosing the step anew each time. Its `first` is that of the last time."""

    def once(index: Array, past: Moved) -> Moved:
        moved = run(sampler, target, past.theta, past.chain, t, jax.random.fold_in(key, index), fresh and index == 0)
        acceptance = past.acceptance + (moved.acceptance - past.acceptance) / (index + 1).astype(theta.dtype)
        evals, failed = past.grad_evals + moved.grad_evals, past.failed | moved.failed
        return Moved(moved.theta, moved.chain, moved.step_size, evals, acceptance, failed, moved.first)

    zero = jnp.zeros((), theta.dtype)
    unseen = Point(theta, 0 * theta[:, 0], 0 * theta)
    return lax.fori_loop(0, count, once, Moved(theta, chain, zero, jnp.int32(0), zero, jnp.bool_(False), unseen))
