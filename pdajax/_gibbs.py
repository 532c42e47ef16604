"""Sampling the Gibbs distribution of a dual vector."""

import dataclasses

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pdajax._checks import check_key
from pdajax._potentials import gibbs_target
from pdajax._prepare import prepare, prepare_dual
from pdajax._problem import Problem
from pdajax._random import Purpose, key_for, raw_seed
from pdajax._samplers.sampler import Sampler, checked_sampler
from pdajax._samplers.target import start_chain
from pdajax._sharding import compiled
from pdajax._trees import PyTree, cast_like, flatten, unflatten, working_dtype

ROUND = 20  # steps between measurements of the curvature, which changes as the particles move


def sample_gibbs(problem: Problem, dual: ArrayLike, particles: PyTree, *, sampler: Sampler, key: Array) -> PyTree:
    """Move particles toward `exp(−f)`, with `f(θ) = [(1/n) Σᵢ gᵢ·h(θ, xᵢ) + λ₁·r(θ)]/λ₂`.

    This is the building block for a new outer rule. A call remembers nothing of the last: it measures
    the curvature and draws velocities anew, so give the sampler some tens of steps. A step-size
    schedule is read at `t = 1`.

    Args:
        problem: A problem on finite data.
        dual: `g`, shaped like the predictions on that data.
        particles: Where the chains start.
        sampler: `Langevin`, `KineticLangevin` or `MALA`.
        key: A JAX random key.

    Returns:
        The particles after `sampler.num_steps` steps; with an automatic step size, that is rounded up to
        equal rounds of at most 20. They are not finite if the sampler diverged.
    """
    check_key(key)
    problem, particles = prepare(problem, particles, gibbs=True)
    sampler = checked_sampler(sampler, working_dtype(particles))
    return _sample(particles, problem, prepare_dual(problem, particles, dual), sampler, key)["particles"]


@compiled()
def _sample(particles: PyTree, problem: Problem, dual: Array, sampler: Sampler, key: Array) -> dict[str, PyTree]:
    seed = raw_seed(key)
    for_start, for_run = key_for(seed, Purpose.START), key_for(seed, Purpose.SAMPLER)
    theta = flatten(particles)
    target = gibbs_target(problem, problem.data[0], dual, 1.0, particles)
    chain = start_chain(theta, 1.0, for_start)
    rounds = -(-sampler.num_steps // ROUND) if sampler.step_size is None else 1
    sampler = dataclasses.replace(sampler, num_steps=-(-sampler.num_steps // rounds))
    moved = sampler._repeat(target, theta, chain, jnp.int32(1), for_run, rounds, fresh=True)
    return {"particles": cast_like(unflatten(moved.theta, particles), particles)}
