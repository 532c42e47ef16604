"""PDA and mean-field Langevin dynamics as optax transformations.

PDA averages loss derivatives and evaluates `∂h` at the new particles, so ordinary gradients can't drive it.
Here the dual vector rides in the parameters, and `loss` has the gradient that `pda` needs.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from pdajax._checks import as_scalar, as_schedule, check_count, check_key, check_rows, concrete
from pdajax._network import outputs
from pdajax._potentials import gibbs_target, linear_potential
from pdajax._prepare import prepare, prepare_dual, prepare_inputs
from pdajax._problem import Problem, is_stream
from pdajax._random import Purpose, key_for, normal_like, raw_seed
from pdajax._risk import mean_penalty, risk, slopes
from pdajax._samplers.curvature import probe
from pdajax._samplers.langevin import langevin_move
from pdajax._samplers.sampler import at_step, step_keys
from pdajax._samplers.target import start_chain
from pdajax._sharding import compiled
from pdajax._solvers.offset import measure_offset
from pdajax._solvers.pda import gibbs_factor
from pdajax._solvers.solver import average_in, dual_weight
from pdajax._trees import PyTree, Scalar, Schedule, cast_like, flatten, length, take, unflatten, widened, working_dtype

__all__ = ["Params", "init_params", "loss", "mfld", "pda", "suggest"]


class Params(NamedTuple):
    """What `pda` trains: the particles, and the dual vector `g`."""

    particles: PyTree
    dual: Array


class _State(NamedTuple):
    step: Array
    seed: Array


def init_params(problem: Problem, particles: PyTree) -> Params:
    """The particles, with a dual vector of zeros."""
    if is_stream(problem):
        raise ValueError("The dual has one entry for each example, so it needs finite data. For a Stream, use solve.")
    problem, particles = prepare(problem, particles, gibbs=True)
    x, output = prepare_inputs(problem.neuron, particles, problem.data[0])
    return Params(jax.tree.map(jnp.asarray, particles), jnp.zeros((length(x), *output), working_dtype(particles)))


def _check_params(params: Any, needs: str) -> None:
    if params is None:
        raise ValueError(f"{needs} needs the parameters: call update(grads, state, params).")
    if not isinstance(params, Params):
        raise ValueError(f"{needs} needs the parameters from pdajax.optax.init_params(problem, particles).")


def _prepared(params: Params, problem: Problem, needs: str) -> tuple[Params, Problem]:
    _check_params(params, needs)
    problem, particles = prepare(problem, params.particles, gibbs=True)
    return Params(particles, prepare_dual(problem, particles, params.dual)), problem


def loss(params: Params, problem: Problem, indices: Array | None = None) -> Array:
    """The energy `risk + λ₁·mean r(θ)`, with the surrogate gradient that `pda` needs.

    For each particle that gradient is `∇f` at `c = 1`, and for the dual it is `g − ℓ′(z, y)`.

    Args:
        params: From `init_params`.
        problem: The problem that they were made for.
        indices: The rows of a minibatch. The value and the gradient are then unbiased estimates from those rows.
    """
    params, problem = _prepared(params, problem, "pdajax.optax.loss")
    if indices is not None:
        indices = _checked_indices(indices, len(params.dual))
    value, gradient = _surrogate(*lax.stop_gradient((params, problem)), indices)
    change = jax.tree.map(lambda p, g: jnp.sum((p - lax.stop_gradient(p)) * g), params, gradient)
    return value + sum(jax.tree.leaves(change))


def _checked_indices(indices: Any, n: int) -> Array:
    indices = indices if isinstance(indices, jax.Array) else np.asarray(indices)
    if indices.ndim != 1 or indices.size == 0 or indices.dtype.kind not in "iu":
        raise ValueError(f"indices must be a vector of row numbers, got {indices.dtype}{list(indices.shape)}.")
    known = concrete(indices)
    if known is not None and (known.min() < -n or known.max() >= n):
        raise ValueError(f"indices run from {known.min()} to {known.max()}, out of range for {n} rows.")
    return jnp.asarray(indices)


@compiled()
def _surrogate(params: Params, problem: Problem, indices: Array | None) -> tuple[Array, Params]:
    (particles, dual), rows = params, ... if indices is None else indices
    x, y = take(problem.data, rows)
    z = outputs(problem.neuron, widened(particles), x)
    gradient = linear_potential(problem, x, dual[rows], flatten(particles), particles)[1] / problem.lambda2
    slope = average_in(jnp.zeros_like(dual), slopes(problem, z, y), rows, jnp.ones((), z.dtype))
    value = risk(problem, z, y) + problem.lambda1 * mean_penalty(problem, particles)
    return value, Params(unflatten(gradient, particles), dual - slope)


def pda(
    step_size: Scalar | Schedule, *, inner_steps: int, key: Array, offset: Scalar = 0
) -> optax.GradientTransformation:
    """PDA, for the gradients of `loss`. In each cycle one update moves the dual, and `inner_steps` the particles.

    With the same key it takes the same steps as `solve` with `PDA(offset=offset, sampler=Langevin(...))`.

    Args:
        step_size: The Langevin step, or a function of the outer step `t = 1, 2, …`. See `suggest`.
        inner_steps: The Langevin steps in each cycle.
        key: A JAX random key.
        offset: `t₀`. See `suggest`.
    """
    check_key(key)
    if np.ndim(inner_steps) or not isinstance(inner_steps, jax.Array):  # `inject_hyperparams` traces it
        check_count("inner_steps", inner_steps)
    as_schedule("step_size", step_size, np.float32)
    as_scalar("offset", offset, np.float32, allow_zero=True)

    def init(params: Params) -> _State:
        _check_params(params, "pdajax.optax.pda")
        return _State(jnp.int32(0), raw_seed(key))

    def update(grads: Params, state: _State, params: Params | None = None) -> tuple[Params, _State]:
        _check_params(params, "pdajax.optax.pda")
        cycle, phase = jnp.divmod(state.step, jnp.asarray(inner_steps, jnp.int32) + 1)
        gradient = flatten(grads.particles)
        s, step = (at_step(cycle + 1 + offset, cycle, gradient.dtype), at_step(step_size, cycle + 1, gradient.dtype))
        for_noise, _ = step_keys(key_for(state.seed, Purpose.SAMPLER, cycle + 1), phase - 1)
        move = langevin_move(gibbs_factor(s) * gradient, normal_like(for_noise, gradient), step, 1.0)
        updates = Params(unflatten((phase > 0) * move, grads.particles), (phase == 0) * -dual_weight(s) * grads.dual)
        return cast_like(updates, grads), state._replace(step=state.step + 1)

    return optax.GradientTransformation(init, update)


def suggest(params: Params, problem: Problem, *, key: Array) -> dict[str, Array]:
    """A safe `step_size` and `offset`, to pass on as `pda(**suggest(...), inner_steps=..., key=...)`.

    The step is fixed for the whole run, so it comes from the curvature at the present loss derivatives, which
    are usually at their largest at the start.
    """
    check_key(key)
    params, problem = _prepared(params, problem, "pdajax.optax.suggest")
    return _suggest(params.particles, problem, key)


@compiled()
def _suggest(particles: PyTree, problem: Problem, key: Array) -> dict[str, Array]:
    (x, y), theta, seed = problem.data, flatten(particles), raw_seed(key)
    target = gibbs_target(
        problem, x, slopes(problem, outputs(problem.neuron, widened(particles), x), y), 1.0, particles
    )
    key = key_for(seed, Purpose.START)
    chain, _ = probe(target, theta, target.evaluate(theta, key)[1], start_chain(theta, 1.0, key), key)
    return {
        "step_size": jnp.minimum(0.25 / chain.curvature, 0.05 / target.confinement),
        "offset": measure_offset(problem, particles, None, key_for(seed, Purpose.OFFSET)),
    }


def mfld(step_size: Scalar | Schedule, *, lambda2: Scalar, key: Array) -> optax.GradientTransformation:
    """Noisy gradient descent, `θ ← θ − η·M·grad + √(2ηλ₂)·ζ`, for any model with `M` particles on axis 0.

    Give it the ordinary gradients of `risk + λ₁·mean‖θ‖²`.

    Args:
        step_size: `η`, or a function of the update's number `t = 1, 2, …`.
        lambda2: The temperature.
        key: A JAX random key.
    """
    check_key(key)
    as_schedule("step_size", step_size, np.float32)
    as_scalar("lambda2", lambda2, np.float32, allow_zero=True)

    def init(params: PyTree) -> _State:
        check_rows(params=params)
        return _State(jnp.int32(0), raw_seed(key))

    def update(grads: PyTree, state: _State, params: PyTree = None) -> tuple[PyTree, _State]:
        t, gradient = state.step + 1, length(grads) * flatten(grads)
        noise = normal_like(key_for(state.seed, Purpose.SAMPLER, t), gradient)
        move = langevin_move(gradient, noise, at_step(step_size, t, gradient.dtype), lambda2)
        return cast_like(unflatten(move, grads), grads), state._replace(step=t)

    return optax.GradientTransformation(init, update)
