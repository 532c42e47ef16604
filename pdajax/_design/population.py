"""Normal responses whose variances are estimated too, with random effects on the parameters or without.

To first order in the effects (Mentré, Mallet and Baccar, 1997), a subject's responses have the covariance
`S = Z·Ω·Zᵀ + Σ`, where `Z` is the mean's derivative in them. Their information is `Jᵀ·S⁻¹·J + ½·tr(S⁻¹·∂S·S⁻¹·∂S)`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jax.tree_util import register_dataclass

from pdajax._base.arrays import Array
from pdajax._base.checks import as_scalar
from pdajax._base.trees import STATIC

ERRORS = "additive", "proportional"


@register_dataclass
@dataclass(frozen=True)
class Variances:
    """
    Attributes:
        values: Of the log-normal effects, and then of each of the `ERRORS`.
        varying: The places of the parameters that have those effects.
    """

    values: Array
    varying: tuple[int, ...] = field(metadata=STATIC)

    def rows(self, slopes: Array, mean: Array, parameters: Array) -> Array:
        """Whose products are the information, on the parameters and then the variances.

        With random effects the parameters' part in `S` is left out, as PopED and PFIM do. Without, it is exact.
        """
        effects = (slopes * parameters[None])[:, np.array(self.varying, int)].T
        errors = jnp.stack([jnp.eye(len(mean)), jnp.diag(mean**2)])
        by_variances = jnp.concatenate([effects[:, :, None] * effects[:, None], errors])
        by_parameters = jax.vmap(jnp.diag)(2 * self.values[-1] * mean[None] * slopes.T) * (not self.varying)
        root = jnp.linalg.cholesky(jnp.tensordot(self.values, by_variances, 1))
        inverse = solve_triangular(root, jnp.eye(len(mean)), lower=True)
        changes = inverse[None] @ jnp.concatenate([by_parameters, by_variances]) @ inverse.T[None]
        above = np.triu_indices(len(mean))
        by_covariance = changes[:, *above].T * np.where(above[0] == above[1], 0.5**0.5, 1)[:, None]
        return jnp.concatenate([jnp.pad(inverse @ slopes, ((0, 0), (0, len(self.values)))), by_covariance])


def _by_name(what: str, given: Any, names: tuple[str, ...]) -> dict[str, float]:
    if not isinstance(given, Mapping):
        raise TypeError(
            f"{what} must be a dict from names to variances, such as {{{names[-1]!r}: 0.1}}; got {given!r}."
        )
    if unknown := [name for name in given if name not in names]:
        raise ValueError(f"{what} has {unknown[0]!r}, but can have only {', '.join(map(repr, names))}.")
    values = {name: float(as_scalar(f"{what}[{name!r}]", given[name], float, allow_zero=True)) for name in given}
    return {name: values[name] for name in names if values.get(name)}


def variances_of(random: Any, error: Any, parameters: tuple[str, ...]) -> tuple[Variances | None, dict[str, bool]]:
    """Also each variance's name, and whether the model has it."""
    if random is None and error is None:
        return None, {}
    effects, errors = _by_name("random", random or {}, parameters), _by_name("error", error or {}, ERRORS)
    if not errors:
        raise ValueError('Random effects need a residual error: pass error={"additive": …}, "proportional" or both.')
    values = np.array([*effects.values(), *(errors.get(name, 0.0) for name in ERRORS)])
    names = {f"var({name})": True for name in effects} | {name: name in errors for name in ERRORS}
    return Variances(values, tuple(map(parameters.index, effects))), names
