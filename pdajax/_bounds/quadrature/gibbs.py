"""Densities `q ∝ exp(−c·V_g/λ₂)` on a grid. The optimum is the one at `c = 1` whose slopes are its own dual `g`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdajax._bounds.quadrature.risks import Risk

Figures = dict[str, Any]

MOST_STEPS = 200
MOST_HALVINGS = 30  # of one step
CONVERGED = 1e-11  # a residual this small, as a share of the dual, is as good as rounding allows
STALLED = 1e-8  # and one above this is no answer
COOLING = 4.0  # from one temperature to the next


def _figures(risk: Risk, volumes: Array, potential: Array) -> Figures:
    problem = risk.problem
    log_mass = jax.nn.log_softmax(jnp.log(volumes) - potential / problem.lambda2)
    mass, log_density = jnp.exp(log_mass), log_mass - jnp.log(volumes)
    value, z = risk.measure(mass)
    regularizer = jnp.where(mass > 0, mass * risk.objective.penalties(risk.points), 0).sum()
    negative_entropy = jnp.where(mass > 0, mass * log_density, 0).sum()
    return {
        "objective": value + problem.lambda1 * regularizer + problem.lambda2 * negative_entropy,
        "risk": value,
        "regularizer": regularizer,
        "negative_entropy": negative_entropy,
        "predictions": z,
        "slopes": risk.slopes(z),
        "mass": mass,
    }


@jax.jit
def prior(risk: Risk, volumes: Array) -> Figures:
    """The density with no risk, and the dual that an average starts from."""
    q = _figures(risk, volumes, risk.problem.lambda1 * risk.objective.penalties(risk.points))
    return q | {"dual": risk.first_dual(q["predictions"])}


@jax.jit
def gibbs(risk: Risk, volumes: Array, dual: Array, c: float) -> Figures:
    return _figures(risk, volumes, c * risk.potential(dual)) | {"dual": dual}


@jax.jit
def _newton_step(risk: Risk, q: Figures, c: float) -> Array:
    """`(I + c·ℓ″·Cov(h)/(nλ₂))⁻¹ (ℓ′(z) − g)`."""
    dual, stiffness = q["dual"], risk.stiffness(q["mass"], q["predictions"], q["dual"])
    matrix = jnp.eye(dual.size) + c * stiffness / risk.problem.lambda2
    return jnp.linalg.solve(matrix, (q["slopes"] - dual).ravel()).reshape(dual.shape)


def _residual(q: Figures) -> float:
    return float(np.linalg.norm(np.subtract(q["slopes"], q["dual"])))


def _newton(risk: Risk, volumes: Array, dual: Array, c: float, enough: float) -> Figures:
    """Each step is halved until it lowers the residual."""
    q = gibbs(risk, volumes, dual, c)
    for _ in range(MOST_STEPS):
        if _residual(q) <= enough:
            break
        step = _newton_step(risk, q, c)
        trials = (gibbs(risk, volumes, q["dual"] + 0.5**k * step, c) for k in range(MOST_HALVINGS))
        if (better := next((trial for trial in trials if _residual(trial) < _residual(q)), None)) is None:
            break
        q = better
    return q


def _cooled(risk: Risk, volumes: Array, dual: Array, size: float) -> Array:
    """Newton's method is blind where all the mass is on one point. So start with it spread over the grid, and cool."""
    dual = gibbs(risk, volumes, dual, 0.0)["slopes"]
    c = float(risk.problem.lambda2 / jnp.ptp(jax.jit(type(risk).potential)(risk, dual)))
    while 0 < c < 1:
        dual, c = _newton(risk, volumes, dual, c, STALLED**0.5 * size)["dual"], COOLING * c
    return dual


def _solved(risk: Risk, volumes: Array, dual: Array, size: float) -> Figures:
    q = _newton(risk, volumes, dual, 1.0, CONVERGED * size)
    return q | {"stalled": not _residual(q) <= STALLED * size}


def optimum(risk: Risk, volumes: Array) -> Figures:
    """By Newton's method on the dual. `stalled` says that it found no answer."""
    q = prior(risk, volumes)
    first, size = q["dual"], float(np.linalg.norm(q["slopes"])) + 1e-4
    if not np.any(first):  # a dual of 0 gives the prior, from where there is seldom a need to cool
        q = _solved(risk, volumes, first, size)
        if not q["stalled"]:
            return q
    return _solved(risk, volumes, _cooled(risk, volumes, first, size), size)
