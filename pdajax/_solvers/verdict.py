"""Judging the end of a run.

For any dual `g`, the distance to the optimum is at most a mismatch between `g` and `ℓ′(z)`, plus
`λ₂·KL(q‖q_g)`. Both are estimated here in units of the objective, less what chance explains. A run
fails if together they pass a fixed share of its energy. Particles count as trapped only once the
first part is small: until then, more steps may yet move them.
"""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from pdajax._batches import Batch, draw_batch
from pdajax._network import outputs
from pdajax._potentials import linear_potential, mean_field_potential
from pdajax._problem import Problem, is_stream
from pdajax._random import Purpose, key_for, normal_like
from pdajax._risk import energy_scale, half_mean_square, penalty_curvature, risk, slopes, spread
from pdajax._solvers.gains import easy_gain, energy_of, reweighting_gain
from pdajax._solvers.state import State
from pdajax._solvers.wells import thermal_range
from pdajax._status import Status
from pdajax._trees import PyTree, flatten, unflatten, widened

TOLERANCE = 0.05  # of the energy
CHANCE = 10  # a chi-squared variable passes ten times its mean less than twice in a thousand
SAMPLE = 1024  # examples


def _samples(problem: Problem, state: State) -> list[Batch]:
    """One to choose a move on and one to try it on: a move tried on its own sample would gain by overfitting."""
    return [draw_batch(problem, SAMPLE, key_for(state.seed, Purpose.VERDICT, t)) for t in (3, 4)]


def _sampling_noise(problem: Problem, state: State, batch: Batch, z: Array) -> tuple[Array, Array]:
    """The mismatch that the particles' thermal motion explains, and a typical `1/ℓ″`.

    The whole variance of `h` would overstate it, as particles in distant wells seldom change places.
    """
    theta = flatten(state.particles)
    prior_variance = problem.lambda2 / penalty_curvature(problem, theta, state.particles)
    shake = jnp.sqrt(2 * jnp.fmin(theta.var(axis=0, keepdims=True), prior_variance))
    shaken = theta + shake * normal_like(key_for(state.seed, Purpose.VERDICT, 1), theta)
    of_loss, of_slope = spread(
        problem, widened(state.particles), unflatten(shaken, state.particles), batch.x, batch.y, z
    )
    return of_loss / (2 * len(theta)), jnp.where(of_slope > 0, of_loss / of_slope, 0)


def _trapped(problem: Problem, state: State, x: PyTree, dual_error: Array | None) -> Array:
    """How far the particles lie above the best of them, beyond what heat and the dual's own noise explain."""
    theta, like = flatten(state.particles), state.particles
    value, gradient = linear_potential(problem, x, state.dual, theta, like)
    excess = value.mean() - value.min() - thermal_range(theta, gradient, problem.lambda2)
    if dual_error is not None:
        excess -= 2 * jnp.ptp(linear_potential(replace(problem, lambda1=0.0), x, dual_error, theta, like)[0])
    return jnp.maximum(excess, 0)


def verdict(problem: Problem, state: State, batch_size: int | None) -> Array:
    """The status of a finite state."""
    particles, (batch, other) = widened(state.particles), _samples(problem, state)
    z = outputs(problem.neuron, particles, batch.x)
    slope, s = slopes(problem, z, batch.y), state.step + state.offset
    energy = energy_scale(problem, risk(problem, z, batch.y), state.info["regularizer"])
    noise, softness = _sampling_noise(problem, state, batch, z)

    # A stream has no residual, but the share of the dual that is still its start, zero, is known.
    residual = (state.offset / s) ** 2 * slope if is_stream(problem) else slope - state.dual[batch.rows]
    mismatch = half_mean_square(residual) * softness - jnp.minimum(CHANCE * noise, energy / 2)
    unmixed = jnp.zeros_like(mismatch)
    if is_stream(problem):
        if state.dual is not None:
            unmixed = _trapped(problem, state, state.memory["x"], None)
    elif batch_size is None:
        unmixed = _trapped(problem, state, problem.data[0], None)
    else:
        dual_error = jnp.sqrt(max(len(state.dual) / batch_size - 1, 0) * 4 / (3 * s)) * slope
        mismatch -= 4 * half_mean_square(dual_error) * softness
        if batch.rows is ...:  # otherwise a pass over all the data might cost more than the run did
            signs = normal_like(key_for(state.seed, Purpose.VERDICT, 2), slope.reshape(len(slope), -1))
            unmixed = _trapped(problem, state, batch.x, dual_error * signs.reshape(slope.shape))

    gradient = linear_potential(problem, batch.x, slope, flatten(particles), particles)[1]
    unsettled = jnp.maximum(mismatch, easy_gain(problem, other, particles, gradient))
    # `unmixed` is what moving mass would gain if the dual never answered, and may overstate that a hundredfold.
    # Moving some gives a bound from below. Where the verdict hangs on it, take their geometric mean.
    doubtful = (unsettled < TOLERANCE * energy) & (unsettled + unmixed > TOLERANCE * energy)
    gain = reweighting_gain(problem, batch, particles, z, doubtful)
    unmixed = jnp.where(doubtful, jnp.fmin(unmixed, jnp.sqrt(unmixed * gain)), unmixed)
    failure = jnp.where(unsettled < jnp.minimum(unmixed, TOLERANCE * energy), Status.NOT_MIXED, Status.NOT_CONVERGED)
    return jnp.where(unsettled + unmixed <= TOLERANCE * energy, Status.OK, failure).astype(jnp.int32)


def descent_verdict(problem: Problem, state: State) -> Array:
    """Gradient descent has not converged if its own next step, or an easy move, would change the energy."""
    problem, (batch, other) = replace(problem, lambda2=0.0), _samples(problem, state)
    particles, theta = widened(state.particles), flatten(state.particles)
    gradient = mean_field_potential(problem, batch.x, batch.y, theta, particles)[1]
    now, then = (energy_of(problem, other, theta - step * gradient, particles) for step in (0, state.info["step_size"]))
    change = jnp.maximum(jnp.abs(then - now), easy_gain(problem, other, particles, gradient))
    return jnp.where(change <= TOLERANCE * jnp.abs(now), Status.OK, Status.NOT_CONVERGED).astype(jnp.int32)
