"""Two population models, and their information matrices in plain NumPy, which owe nothing to the library."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

STEP = 1e-30  # of a complex step, which gives a derivative with no cancellation


def one_compartment(hours: Any, p: dict[str, Any], xp: Any = jnp) -> Any:
    """After a dose of 70 with first-order absorption."""
    out = p["CL"] / p["V"]
    return 70 / p["V"] * p["KA"] / (p["KA"] - out) * (xp.exp(-out * hours) - xp.exp(-p["KA"] * hours))


def two_compartments(hours: Any, p: dict[str, Any], xp: Any = jnp) -> Any:
    """After a bolus of 100."""
    out, away, back = p["CL"] / p["V1"], p["Q"] / p["V1"], p["Q"] / p["V2"]
    half = (out + away + back) / 2
    fast, slow = (half + sign * xp.sqrt(half**2 - out * back) for sign in (1, -1))
    return (
        100 / p["V1"] * ((fast - back) * xp.exp(-fast * hours) + (back - slow) * xp.exp(-slow * hours)) / (fast - slow)
    )


class Study(NamedTuple):
    """The arguments of `design.optimal`."""

    model: Callable[..., Any]
    parameters: dict[str, float]
    region: list[tuple[float, float]]
    random: dict[str, float]
    error: dict[str, float]
    known: list[str]

    @property
    def words(self) -> dict[str, Any]:
        return self._asdict() | {"samples": len(self.region)}

    def information(self, times: np.ndarray) -> np.ndarray:
        """Of one subject, to first order in the random effects."""
        p, mean = self.parameters, self.model(times, self.parameters, np)
        slopes = {name: self.model(times, p | {name: p[name] + STEP * 1j}, np).imag / STEP for name in sorted(p)}
        changes = {name: np.outer(slopes[name], slopes[name]) * p[name] ** 2 for name in sorted(self.random)}
        changes |= {"additive": np.eye(len(times)), "proportional": np.diag(mean**2)}
        inverse = np.linalg.inv(sum(size * changes[name] for name, size in (self.random | self.error).items()))
        wanted = [
            inverse @ change
            for name, change in changes.items()
            if name in self.random | self.error and name not in self.known
        ]
        jacobian, size = np.array(list(slopes.values())), len(p) + len(wanted)
        information = np.zeros((size, size))
        information[: len(p), : len(p)] = jacobian @ inverse @ jacobian.T
        information[len(p) :, len(p) :] = np.einsum("aij,bji->ab", wanted, wanted) / 2
        return information


STUDIES = {
    "One compartment": Study(
        one_compartment,
        {"CL": 0.15, "V": 8.0, "KA": 1.0},
        [(0.25, 2), (1, 8), (8, 48), (48, 120)],
        {"CL": 0.07, "V": 0.02, "KA": 0.6},
        {"proportional": 0.01, "additive": 0.01},
        ["additive"],
    ),
    "Two compartments": Study(
        two_compartments,
        {"CL": 3.0, "V1": 10.0, "Q": 6.0, "V2": 30.0},
        [(0.1, 48)] * 4,
        {"CL": 0.09, "V1": 0.04, "Q": 0.16},
        {"proportional": 0.02, "additive": 0.0025},
        [],
    ),
}
