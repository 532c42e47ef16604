"""Sampling the Gibbs distribution of a dual vector."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pdajax._base.checks import check_key
from pdajax._base.compile import compiled
from pdajax._base.random import Purpose, key_for, raw_seed
from pdajax._base.trees import PyTree, flatten, working_dtype
from pdajax._objectives.prepare import composite_of, prepare, prepare_dual
from pdajax._objectives.statement import Statement
from pdajax._samplers.run import repeat
from pdajax._samplers.sampler import Sampler, checked_sampler
from pdajax._samplers.target import start_chain
from pdajax._solvers.targets import gibbs_target

ROUND = 20  # steps between measurements of the curvature, which changes as the particles move


def sample_gibbs(problem: Statement, dual: ArrayLike, particles: PyTree, *, sampler: Sampler, key: Array) -> PyTree:
    """Move particles toward `exp(−f)`, with `f(θ) = [(1/n) Σᵢ gᵢ·h(θ, xᵢ) + λ₁·r(θ)]/λ₂`.

    This is the building block for a new outer rule. A call remembers nothing of the last: it measures
    the curvature and draws velocities anew, so give the sampler some tens of steps. A step-size
    schedule is read at `t = 1`.

    Args:
        problem: A `Problem` on finite data, a `Mixture` or `Moments`.
        dual: `g`, shaped like the predictions on that data; for a mixture, `log(−g)`.
        particles: Where the chains start.
        sampler: `Langevin`, `KineticLangevin` or `MALA`.
        key: A JAX random key.

    Returns:
        The particles after `sampler.num_steps` steps; with an automatic step size, that is rounded up to
        equal rounds of at most 20. They are not finite if the sampler diverged.

    Example:
        ```python
        sampler = pdajax.KineticLangevin(num_steps=40)
        draws = pdajax.sample_gibbs(problem, jnp.zeros(32), particles, sampler=sampler, key=jax.random.key(0))
        ```
    """
    check_key(key)
    problem, particles = prepare(problem, particles, gibbs=True)
    sampler = checked_sampler(sampler, working_dtype(particles))
    return _sample(particles, problem, prepare_dual(problem, particles, dual), sampler, raw_seed(key)).particles


class _Sampled(NamedTuple):
    particles: PyTree  # named so that they keep their sharding


@compiled
def _sample(particles: PyTree, problem: Statement, dual: Array, sampler: Sampler, seed: Array) -> _Sampled:
    objective = composite_of(problem, particles)
    theta = objective.space.project(flatten(particles))
    chain = start_chain(objective.space, theta, 1.0, key_for(seed, Purpose.START))
    rounds = -(-sampler.num_steps // ROUND) if sampler.step_size is None else 1
    sampler = dataclasses.replace(sampler, num_steps=-(-sampler.num_steps // rounds))
    target, key = gibbs_target(objective, dual, theta), key_for(seed, Purpose.SAMPLER)
    moved = repeat(sampler, target, theta, chain, jnp.int32(1), key, rounds, fresh=True)
    return _Sampled(objective.particles(jnp.where(moved.failed, jnp.nan, moved.theta)))
