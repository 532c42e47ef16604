"""Judging the end of a run.

For any dual `g`, the distance to the optimum is at most a mismatch between `g` and `ℓ′(z)`, plus
`λ₂·KL(q‖q_g)`. Both are estimated here in units of the objective, less what chance explains, and
each is held to the same share of the energy.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdajax._batches import Batch, draw_batch
from pdajax._network import outputs
from pdajax._potentials import linear_potential, mean_field_potential
from pdajax._problem import Problem, is_stream
from pdajax._random import Purpose, key_for
from pdajax._risk import (
    bend,
    energy_scale,
    half_mean_square,
    penalties,
    penalty_curvature,
    risk,
    slopes,
    spread,
)
from pdajax._solvers.state import State
from pdajax._status import Status
from pdajax._trees import PyTree, flatten, length, row_sums, take, unflatten, widened

TOLERANCE = 0.05  # of the energy
SAMPLE = 2048  # examples


def _sample(problem: Problem, state: State) -> Batch:
    return draw_batch(problem, SAMPLE, key_for(state.seed, Purpose.VERDICT))


def _energy(problem: Problem, batch: Batch, theta: Array, like: PyTree) -> Array:
    z = outputs(problem.neuron, unflatten(theta, like), batch.x)
    return risk(problem, z, batch.y) + problem.lambda1 * penalties(problem, theta, like).mean()


def easy_gain(problem: Problem, batch: Batch, particles: PyTree, gradient: Array) -> Array:
    """How far the objective falls if all particles are rescaled, or shifted downhill, together.

    The change in entropy is known for such moves, so this is a lower bound on the distance to the optimum.
    """
    theta = flatten(particles)
    reach = jnp.sqrt(jnp.sum(theta**2, axis=1).mean())
    downhill = -gradient.mean(axis=0, keepdims=True)
    downhill = reach * downhill / jnp.linalg.norm(downhill)
    moves = [(1, 0), (0.5, 0), (0.85, 0), (1.2, 0), (1, 0.02), (1, 0.15), (1, 1)]

    def objective(move: Array) -> Array:
        moved = move[0] * theta + move[1] * jnp.nan_to_num(downhill)
        return _energy(problem, batch, moved, particles) - problem.lambda2 * theta.shape[1] * jnp.log(move[0])

    values = lax.map(objective, jnp.array(moves, theta.dtype))
    return values[0] - jnp.nanmin(values)


def thermal_range(theta: Array, gradient: Array, temperature: Array) -> Array:
    """How far the least of `M` potentials may lie below their mean at equilibrium.

    Within one well that is the spread of a chi-squared. A wide well also holds mass above a narrow, deeper,
    one, by the log of their widths' ratio; `Var θ·E(∇U)²/τ²` is its square, for each coordinate.
    """
    count, size = theta.shape
    widths = theta.var(axis=0) * (gradient**2).mean(axis=0)
    entropy = 0.5 * jnp.sum(jnp.log(jnp.maximum(widths, temperature**2)) - 2 * jnp.log(temperature))
    allowance = jnp.sqrt(size * jnp.log(count)) + jnp.log(count) + entropy
    return jnp.where(temperature > 0, temperature * allowance, 0)


def measures(
    problem: Problem, state: State, batch_size: int | None, history: PyTree = None
) -> dict[str, Array]:
    particles, theta, batch = widened(state.particles), flatten(state.particles), _sample(problem, state)
    z = outputs(problem.neuron, particles, batch.x)
    slope = slopes(problem, z, batch.y)
    energy = energy_scale(problem, risk(problem, z, batch.y), state.info["regularizer"])
    own_value, own_gradient = linear_potential(problem, batch.x, slope, theta, particles)
    found = {"energy": energy, "gain": easy_gain(problem, batch, particles, own_gradient)}
    of_loss, of_slope = spread(problem, particles, batch.x, batch.y)
    softness = jnp.where(of_slope > 0, of_loss / of_slope, 0)  # 1/ℓ″
    t, s = state.step + 0 * energy, state.step + state.offset
    batch_noise = 0 * energy
    if is_stream(problem):
        difference = (state.offset / s) ** 2 * slope
    else:
        difference = slope - state.dual[batch.rows]
        if batch_size is not None:
            share = length(problem.data[0]) / batch_size
            batch_noise = max(share - 1, 0) * 4 / (3 * s) * half_mean_square(slope) * softness
    found |= {
        "mismatch": half_mean_square(difference) * softness,
        "noise": of_loss / (2 * len(theta)),
        "batch_noise": batch_noise,
    }
    if state.dual is None:
        value, gradient = own_value, own_gradient
    else:
        x = history if is_stream(problem) else problem.data[0]
        value, gradient = linear_potential(problem, x, state.dual, theta, particles)
    found |= {
        "range": value.mean() - value.min(),
        "thermal": thermal_range(theta, gradient, problem.lambda2),
        "own_range": own_value.mean() - own_value.min(),
    }
    return found


def verdict(problem: Problem, state: State, batch_size: int | None, history: PyTree = None) -> Array:
    m = measures(problem, state, batch_size, history)
    allowed = TOLERANCE * m["energy"]
    unsettled = (m["gain"] > allowed) | (
        m["mismatch"] > allowed + 4 * m["batch_noise"] + jnp.minimum(20 * m["noise"], m["energy"] / 2)
    )
    unmixed = m["range"] - m["thermal"] > allowed
    return jnp.select([unsettled, unmixed], [Status.NOT_CONVERGED, Status.NOT_MIXED], Status.OK).astype(
        jnp.int32
    )


def descent_verdict(problem: Problem, state: State) -> Array:
    """Gradient descent has not converged if its own next step would raise the energy, or an easy move lower it."""
    problem, batch = replace(problem, lambda2=0.0), _sample(problem, state)
    particles, theta = widened(state.particles), flatten(state.particles)
    gradient = mean_field_potential(problem, batch.x, batch.y, theta, particles)[1]
    now, then = (
        _energy(problem, batch, theta - step * gradient, particles) for step in (0, state.info["step_size"])
    )
    change = jnp.maximum(jnp.abs(then - now), easy_gain(problem, batch, particles, gradient))
    return jnp.where(change <= TOLERANCE * jnp.abs(now), Status.OK, Status.NOT_CONVERGED).astype(jnp.int32)
