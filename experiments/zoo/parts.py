"""What the zoo's problems are made of. Losses and regularisers differ only in numbers, so they share programs."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

import pdajax

PARTICLES = 256


@dataclass(frozen=True)
class Case:
    """
    Attributes:
        start: The starting particles.
        radius: Of the grid, where quadrature can't guess it.
        twin: The same objective in a form that quadrature takes, if `problem` is not in one.
        batch_size: For the solvers that take one.
    """

    name: str
    problem: Any
    start: np.ndarray
    radius: float | None = None
    twin: Any = None
    batch_size: int | None = None


def _loss(weights: dict[str, Array], z: Array, y: Array) -> Array:
    terms = {
        "squared": pdajax.losses.squared(z, y),
        "huber": pdajax.losses.huber(z, y, delta=0.2),
        "logistic": pdajax.losses.logistic(z, y),
        "poisson": jnp.exp(jnp.sign(weights["poisson"]) * z) - y * z,
        "above": jax.nn.relu(z - y),
        "below": jax.nn.relu(y - z),
        "hinge": jax.nn.relu(1 - y * z),
        "constant": jnp.ones_like(z),
    }
    return jnp.asarray(sum(weights[name] * term for name, term in terms.items()))


def loss(**weights: float) -> Any:
    """A weighted sum of losses. `above` and `below` together make the absolute and quantile losses."""
    names = "squared", "huber", "logistic", "poisson", "above", "below", "hinge", "constant"
    return Partial(_loss, {name: np.float32(weights.get(name, 0)) for name in names})


def _regularizer(weights: Array, theta: Array) -> Array:
    powers = jnp.stack([theta**2, theta**4, jnp.sqrt(theta**2 + 0.01), theta])
    return jnp.sum(weights[:, None] * powers)


def regularizer(*, square: float = 0, quartic: float = 0, rounded: float = 0, tilt: float = 0) -> Any:
    """A weighted sum of `θ²`, `θ⁴`, `√(θ² + 0.01)` and `θ`, over the particle's numbers."""
    return Partial(_regularizer, np.array([square, quartic, rounded, tilt], np.float32))


def cloud(random: np.random.Generator, size: int, spread: Any, centre: Any = 0.0) -> np.ndarray:
    return (centre + np.asarray(spread) * random.normal(size=(PARTICLES, size))).astype(np.float32)


def sides(share: float) -> np.ndarray:
    """A column that is −1 for this share of the particles, and +1 for the rest."""
    return np.where(np.arange(PARTICLES) < share * PARTICLES, -1.0, 1.0)[:, None]


def cases(part: Any) -> list[Case]:
    return [case for seed, family in enumerate(part.FAMILIES) for case in family(np.random.default_rng(seed))]
