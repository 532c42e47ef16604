"""What simple changes to the particles would gain. Each gain is a lower bound on the distance to the optimum."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdajax._batches import Batch
from pdajax._network import outputs
from pdajax._potentials import linear_potential
from pdajax._problem import Problem
from pdajax._risk import penalties, risk, slopes
from pdajax._trees import PyTree, flatten, unflatten

TRIAL_MOVES = (1, 0), (0.5, 0), (0.85, 0), (1.2, 0), (1, 0.02), (1, 0.15), (1, 1)  # (scale, shift downhill)
TRIAL_SHARES = 0, *(0.5**k for k in range(12))
REWEIGHTINGS = 6


def energy_of(problem: Problem, batch: Batch, theta: Array, like: PyTree) -> Array:
    z = outputs(problem.neuron, unflatten(theta, like), batch.x)
    return risk(problem, z, batch.y) + problem.lambda1 * penalties(problem, theta, like).mean()


def easy_gain(problem: Problem, batch: Batch, particles: PyTree, gradient: Array) -> Array:
    """How far the objective falls if all particles are rescaled, or shifted downhill, together.

    The change in entropy is known for such moves. It catches particles that have hardly moved, whose dual matches
    them all too well.
    """
    theta, downhill = flatten(particles), -gradient.mean(axis=0, keepdims=True)
    downhill = jnp.sqrt(jnp.sum(theta**2, axis=1).mean()) * jnp.nan_to_num(downhill / jnp.linalg.norm(downhill))

    def objective(move: Array) -> Array:
        energy = energy_of(problem, batch, move[0] * theta + move[1] * downhill, particles)
        return energy - problem.lambda2 * theta.shape[1] * jnp.log(move[0])

    values = lax.map(objective, jnp.array(TRIAL_MOVES, theta.dtype))
    return values[0] - jnp.nanmin(values)


def reweighting_gain(problem: Problem, batch: Batch, particles: PyTree, z: Array, wanted: Array) -> Array:
    """How far the energy falls if mass passes from high particles to low ones. It costs nothing unless `wanted`.

    Each round tilts the weights down the potential, and goes as far toward the tilted weights as helps most.
    """
    theta = flatten(particles)
    decay, shares = problem.lambda1 * penalties(problem, theta, particles), jnp.array(TRIAL_SHARES, theta.dtype)

    def improve(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        weights, z, gain = carry
        height = linear_potential(problem, batch.x, slopes(problem, z, batch.y), theta, particles)[0]
        height = height - jnp.sum(weights * height)
        tilted = jax.nn.softmax(jnp.log(weights) - jnp.nan_to_num(height / jnp.sqrt(jnp.sum(weights * height**2))))
        dz = outputs(problem.neuron, particles, batch.x, len(theta) * tilted) - z
        risks = jax.vmap(lambda share: risk(problem, z + share * dz, batch.y))(shares)
        falls = risks[0] - risks - shares * jnp.sum((tilted - weights) * decay)
        share = shares[jnp.nanargmax(falls)]
        return weights + share * (tilted - weights), z + share * dz, gain + jnp.nanmax(falls)

    start = 1 / len(theta) + 0 * decay, z, jnp.zeros((), theta.dtype)
    return lax.fori_loop(0, REWEIGHTINGS * wanted, improve, start)[2]
