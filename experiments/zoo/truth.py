"""How far particles really are above the optimum, found with no solver and no part of the status."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.optimize import minimize
from scipy.spatial import KDTree
from scipy.special import digamma, gammaln

import pdajax
from pdajax._objectives.prepare import objective_of, prepare
from zoo.parts import PARTICLES, Case

NEIGHBOUR = 6  # A further neighbour gives a less noisy entropy, and a more biased one.
JITTER = 0.4  # of the grid's spacing: enough to hide the grid from an estimate of the entropy
FARTHEST, CUTS = 100, 60  # the first ellipsoid's radius; and cuts for each squared dimension, to shrink it by e³⁰
REDRAWS = 20  # of particles from the optimum itself


@dataclasses.dataclass(frozen=True)
class Optimum:
    """
    Attributes:
        objective: The lowest objective.
        energy: The lowest energy, which is the lowest objective at λ₂ = 0.
        noise: The largest gap among `REDRAWS` sets of independent draws from the optimum: their particle noise.
    """

    objective: float
    energy: float
    noise: float


@jax.jit
def _energy(problem: Any, theta: Array, weights: Array | None) -> Array:
    objective = objective_of(problem, theta)
    return objective.energy(objective.space.project(theta), weights)


_energy_and_gradient = jax.jit(jax.value_and_grad(_energy, 1))


@jax.jit
@jax.value_and_grad
def _weighted_energy(numbers: Array, problem: Any) -> Array:
    """Each row is a particle and the log of its mass."""
    return _energy(problem, numbers[:, :-1], jax.nn.softmax(numbers[:, -1]))


def _stated(case: Case) -> Any:
    """For float64 particles. It must be called with `enable_x64` on."""
    return prepare(case.twin or case.problem, np.float64(case.start))[0]


def is_linear(case: Case) -> bool:
    return getattr(getattr(case.twin or case.problem, "neuron", None), "func", None) is jnp.dot


def entropy(case: Case, theta: np.ndarray) -> float:
    """Of a Gaussian fit for a linear neuron, whose laws are Gaussian. Otherwise from distances to neighbours."""
    (count, size), domain = theta.shape, case.problem.domain
    if is_linear(case):
        bias = np.sum(digamma((count - 1 - np.arange(size)) / 2) + np.log(2 / (count - 1))) / 2
        return np.linalg.slogdet(2 * np.pi * np.e * np.cov(theta.T))[1] / 2 - bias
    period = getattr(domain, "period", None)
    theta = theta if period is None else theta % period
    distances = KDTree(theta, boxsize=period).query(theta, [NEIGHBOUR + 1])[0]
    size -= isinstance(domain, pdajax.domains.Sphere)
    log_ball = size / 2 * np.log(np.pi) - gammaln(size / 2 + 1)
    return digamma(count) - digamma(NEIGHBOUR) + log_ball + size * np.log(np.maximum(distances, 1e-30)).mean()


def value(case: Case, particles: Any, weights: Any = None, *, entropic: bool = True) -> float:
    theta = np.asarray(particles, float)
    with jax.enable_x64(True):
        energy = float(_energy(_stated(case), theta, None if weights is None else np.asarray(weights, float)))
    return energy - case.problem.lambda2 * entropy(case, theta) if entropic else energy


def _lowest(function: Any, start: np.ndarray, method: str, **options: Any) -> Any:
    def flat(numbers: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = function(numbers.reshape(start.shape))
        return float(value), np.ravel(gradient)

    return minimize(flat, start.ravel(), jac=True, method=method, options=options)


def _by_ellipsoids(function: Any, size: int) -> tuple[np.ndarray, float]:
    """The minimum of a convex function, kinks and all: each gradient cuts an ellipsoid that holds it in half."""
    centre, axes, best = np.zeros(size), FARTHEST * np.eye(size), (np.zeros(size), np.inf)
    for _ in range(CUTS * size**2):
        value, gradient = function(centre[None])
        best = (centre, float(value)) if value < best[1] else best
        across = axes.T @ np.ravel(gradient)
        if not np.isfinite(value + across @ across):  # an overflow: the minimum is on the side of the best so far
            across = axes.T @ (centre - best[0])
        if not across.any():
            break
        across /= np.linalg.norm(across)
        centre = centre - axes @ across / (size + 1)
        shrink = 1 - np.sqrt((size - 1) / (size + 1))
        axes = size / np.sqrt(size**2 - 1) * (axes - shrink * np.outer(axes @ across, across))
    return best


def _of_linear(case: Case, random: np.random.Generator) -> tuple[float, float, np.ndarray]:
    """Only the mean matters to the risk. So the optimum is the prior, moved to the minimiser of a convex function."""
    problem, size = _stated(case), case.start.shape[1]
    mean, lowest = _by_ellipsoids(lambda mean: _energy_and_gradient(problem, mean, None), size)
    variance = case.problem.lambda2 / (2 * case.problem.lambda1)
    draws = mean + np.sqrt(variance) * random.normal(size=(REDRAWS, PARTICLES, size))
    return lowest - case.problem.lambda2 * size / 2 * np.log(2 * np.pi * variance), lowest, draws


def _on_a_grid(case: Case, random: np.random.Generator) -> tuple[float, float, np.ndarray]:
    """Quadrature gives the optimum. Draws from it, with masses and places set free, give the lowest energy."""
    exact = pdajax.quadrature.solve(case.twin or case.problem, like=case.start[0], radius=case.radius)
    points, problem = exact.points.reshape(exact.mass.size, -1), _stated(case)
    draws = points[random.choice(len(points), (REDRAWS, PARTICLES), p=exact.mass.ravel() / exact.mass.sum())]
    start = np.column_stack([draws[0, :64], np.zeros(64)])
    lowest = _lowest(
        lambda numbers: _weighted_energy(numbers, problem), start, "L-BFGS-B", ftol=1e-13, gtol=0, maxfun=1500
    )
    space, draws = objective_of(problem, points).space, draws.reshape(-1, points.shape[1])
    jitter = space.tangent(draws, JITTER * np.diff(exact.grid)[0] * random.normal(size=draws.shape))
    return float(exact.objective), lowest.fun, np.reshape(space.move(draws, jitter)[0], (REDRAWS, PARTICLES, -1))


def optimum(case: Case) -> Optimum:
    with jax.enable_x64(True):
        objective, energy, draws = (_of_linear if is_linear(case) else _on_a_grid)(case, np.random.default_rng(0))
    return Optimum(objective, energy, max(value(case, draw) for draw in draws) - objective)
