"""Optimal designs from the literature, in closed form, and an efficiency that owes nothing to the library.

`HELD_BACK` were not run until the solver was finished.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import optimize, special

from pdajax.domains import Box, Simplex, Torus

VARIANCES: dict[str, Any] = {
    "normal": np.ones_like,
    "binomial": lambda mean: mean * (1 - mean),
    "poisson": lambda mean: mean,
}
LINE = Box(lower=-1, upper=1)


class Known(NamedTuple):
    """`weights` of `None` are the D-optimal ones for these points."""

    model: Callable[[Array, Array], Array]
    parameters: Any
    region: Any
    points: Any
    weights: Any = None
    words: dict[str, Any] = {}  # noqa: RUF012
    wanted: Any = None  # the columns whose variances the criterion adds up, unless it is D

    def _rows(self, points: Any) -> np.ndarray:
        with jax.enable_x64():
            each = jax.vmap(jax.value_and_grad(self.model, 1), (0, None))
            means, slopes = map(np.asarray, each(np.array(points, float), np.array(self.parameters, float)))
        return slopes / np.sqrt(VARIANCES[self.words.get("family", "normal")](means))[:, None]

    def _best_weights(self) -> np.ndarray:
        """By the multiplicative algorithm."""
        rows = self._rows(self.points)
        weights = np.full(len(rows), 1 / len(rows))
        while True:
            gains = np.mean(rows @ np.linalg.inv(rows.T * weights @ rows) * rows, axis=1)
            if gains.max() < 1 + 1e-10:
                return weights
            weights *= gains

    def efficiency(self, points: Any, weights: Any) -> float:
        best = self._best_weights() if self.weights is None else np.array(self.weights) / np.sum(self.weights)
        theirs, known = (
            rows.T * w @ rows for rows, w in ((self._rows(points), weights), (self._rows(self.points), best))
        )
        if self.wanted is None:
            return float(np.exp(np.linalg.slogdet(np.linalg.solve(known, theirs))[1] / len(known)))
        wanted = np.array(self.wanted, float).reshape(len(known), -1)
        return float(np.sum(wanted * np.linalg.solve(known, wanted)) / np.sum(wanted * np.linalg.solve(theirs, wanted)))


def polynomial(x: Array | float, p: Array) -> Array:
    return p @ x ** jnp.arange(len(p))


def quadratic(x: Array, p: Array) -> Array:
    return p @ jnp.concatenate([jnp.ones(1), x, jnp.outer(x, x)[np.triu_indices(len(x))]])


def emax(dose: Array, p: Array) -> Array:
    return p[0] + p[1] * dose / (p[2] + dose)


def compartments(time: Array, p: Array) -> Array:
    return p[2] * (jnp.exp(-p[0] * time) - jnp.exp(-p[1] * time))


def logistic(x: Array, p: Array) -> Array:
    return jax.nn.sigmoid(p[0] + p[1:] @ jnp.ravel(x))


def log_linear(x: Array, p: Array) -> Array:
    return jnp.exp(p[0] + p[1:] @ x)


def cube(factors: int) -> Known:
    size, region = (factors + 1) * (factors + 2) // 2, Box(lower=-np.ones(factors), upper=1)
    return Known(quadratic, np.zeros(size), region, [*itertools.product([-1, 0, 1], repeat=factors)])


def counts(slopes: list[float]) -> Known:
    """The corner of the highest mean, and a step of `2/slope` back along each edge."""
    corner, region = np.sign(slopes), Box(lower=-np.ones(len(slopes)), upper=1)
    return Known(
        log_linear, [0, *slopes], region, [corner, *corner - np.diag(2 / np.array(slopes))], None, {"family": "poisson"}
    )


def scheffe(parts: int, order: int) -> Known:
    """Products of up to `order` shares are best seen at the centres of as many vertices."""
    sets = np.array([one for one in itertools.product([0, 1], repeat=parts) if 0 < sum(one) <= order])

    def model(x: Array, p: Array) -> Array:
        return p @ jnp.where(sets, x[None], 1).prod(axis=1)

    return Known(model, np.zeros(len(sets)), Simplex(), sets / sets.sum(axis=1, keepdims=True))


def logit_offset(parameters: int) -> float:
    """The `c` at which `c²·(σ′(c))^parameters` is highest."""
    return optimize.brentq(lambda c: 2 / c - parameters * np.tanh(c / 2), 0.1, 5)


def cubic_blend(x: Array, p: Array) -> Array:
    y = jnp.roll(x, 1)
    return p[:3] @ x + p[3:6] @ (x * y) + p[6:] @ (x * y * (x - y))


def _drug_times() -> np.ndarray:
    """The published 0.2288, 1.3886 and 18.417, refined."""

    def minus_log_det(t: np.ndarray) -> float:
        slow, fast = np.exp(-0.05884 * t), np.exp(-4.298 * t)
        return -np.linalg.slogdet([t * slow, t * fast, slow - fast])[1]

    return optimize.minimize(
        minus_log_det, [0.2288, 1.3886, 18.417], method="Nelder-Mead", options={"xatol": 1e-9, "fatol": 1e-14}
    ).x


EDGE = (1 - 5**-0.5) / 2
DEVELOPED = {
    "Quintic, D": Known(polynomial, np.zeros(6), LINE, [-1, *special.legendre(5).deriv().roots, 1]),
    "Quadratic, A": Known(polynomial, np.zeros(3), LINE, [-1, 0, 1], [1, 2, 1], {"criterion": "A"}, np.eye(3)),
    "Quadratic, c at 2": Known(
        polynomial,
        np.zeros(3),
        LINE,
        [-1, 0, 1],
        [1, 3, 3],
        {"criterion": "c", "of": lambda p: polynomial(2.0, p)},
        [1, 2, 4],
    ),
    "Cubic, Ds for the top term": Known(
        polynomial,
        np.zeros(4),
        LINE,
        [-1, -0.5, 0.5, 1],
        [1, 2, 2, 1],
        {"criterion": "Ds", "of": lambda p: p[3]},
        [0, 0, 0, 1],
    ),
    "Emax": Known(emax, [0, 0.467, 25], Box(lower=0, upper=150), [0, 18.75, 150]),
    "Michaelis–Menten": Known(
        lambda x, p: p[0] * x / (p[1] + x), [200, 0.06], Box(lower=0, upper=1.1), [0.066 / 1.22, 1.1]
    ),
    "Two exponentials": Known(compartments, [0.05884, 4.298, 21.8], Box(lower=0, upper=30), _drug_times()),
    "Logistic": Known(
        logistic, [0, 1], Box(lower=-20, upper=20), np.array([-1, 1]) * logit_offset(2), None, {"family": "binomial"}
    ),
    "Two harmonics": Known(
        lambda x, p: p @ jnp.array([1, jnp.sin(x), jnp.cos(x), jnp.sin(2 * x), jnp.cos(2 * x)]),
        np.zeros(5),
        Torus(period=2 * np.pi),
        0.4 * np.pi * np.arange(5),
    ),
    "Quadratic in 2": cube(2),
    "Quadratic in 3": cube(3),
    "Quadratic in 5": cube(5),
    "Poisson in 3": counts([1.3, -2.1, 3.7]),
    "Quadratic blend of 3": scheffe(3, 2),
}
HELD_BACK = {
    "Cubic on a decay": Known(
        lambda x, p: jnp.exp(polynomial(x, p)),
        [0, -1, 0, 0],
        Box(lower=0, upper=40),
        [0, *special.genlaguerre(3, 1).roots.real],
        None,
        {"family": "poisson"},
    ),
    "Logistic in 2": Known(
        logistic,
        [0.5, 2, 3],
        Box(lower=[-1, -5], upper=[1, 5]),
        [(x, (side * logit_offset(3) - 0.5 - 2 * x) / 3) for x, side in itertools.product([-1, 1], repeat=2)],
        None,
        {"family": "binomial"},
    ),
    "Cubic blend of 3": Known(
        cubic_blend, np.zeros(9), Simplex(), [*np.eye(3), *itertools.permutations([0, EDGE, 1 - EDGE])]
    ),
    "Poisson in 4": counts([1.7, -1.1, 4.3, -2.9]),
    "Quadratic in 6": cube(6),
}
