"""Four candidate curves of response against dose, each of which rises by at most 0.4, and six doses."""

from typing import Any

import jax.numpy as jnp

DOSES, EFFECT = [0, 10, 25, 50, 100, 150], 0.2
WEIGHTS = {"linear": 0.2, "emax": 0.3, "exponential": 0.2, "logistic": 0.3}
MODELS: dict[str, Any] = {
    "linear": lambda dose, p: p[0] + p[1] * dose,
    "emax": lambda dose, p: p[0] + p[1] * dose / (p[2] + dose),
    "exponential": lambda dose, p: p[0] + p[1] * jnp.expm1(dose / p[2]),
    "logistic": lambda dose, p: p[0] + p[1] / (1 + jnp.exp((p[2] - dose) / p[3])),
}
PARAMETERS = {
    "linear": [0, 0.4 / 150],
    "emax": [0, 0.4667, 25],
    "exponential": [0, 0.0827, 85],
    "logistic": [-0.004, 0.404, 50, 10.88],
}
