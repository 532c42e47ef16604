"""What is to be estimated, as its derivative in the parameters."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdajax._base.checks import as_arrays
from pdajax._base.compile import compiled
from pdajax._base.trees import PyTree, flatten, take, unflatten
from pdajax._design.candidates import Candidate
from pdajax._design.conditioning import responses
from pdajax._objectives.forms import checked_function, one_row

PLACES, ZOOMS = 256, 6  # on the way from the lowest dose, and then between the two that hold the root: 14 digits
DIFFERENCE = 1e-5  # of the way to the root, for the response's slope there


@dataclass(frozen=True)
class TargetDose:
    """What `design.target_dose` returns."""

    effect: float


@compiled
def _derivatives(of: Any, draws: PyTree) -> Array:
    def estimated(draw: Array) -> Array:
        found = as_arrays("of", of(take(unflatten(draw[None], draws), 0)))
        return flatten(take(jax.tree.map(jnp.asarray, found), None))[0]

    return jax.vmap(jax.jacrev(estimated))(flatten(draws))


def of_function(of: Any, candidate: Candidate) -> np.ndarray:
    """Shaped draws × things wanted × parameters. It doesn't depend on any variance."""
    model, given = candidate.model, candidate.shaped(take(candidate.model.draws, 0))
    words = f"the dict of parameters {list(given)}," if isinstance(given, dict) else "parameters"
    of = checked_function("function `of`", lambda p, of=of: of(candidate.shaped(p)), one_row(model.draws), of=words)
    slopes = np.asarray(_derivatives(of, model.draws))
    wanted, (places, parameters) = np.zeros((*slopes.shape[:2], len(model.estimated))), candidate.estimated_parameters
    wanted[..., places] = slopes[..., parameters]
    return wanted


def of_target_dose(effect: float, model: Any, draw: int, doses: PyTree, label: str) -> np.ndarray:
    """By the implicit function theorem, as one row. `doses` are points from all over the region."""
    if flatten(doses).shape[1] != 1:
        raise ValueError("target_dose needs a region with one factor, the dose.")
    lowest, highest = flatten(doses).min(), flatten(doses).max()

    def at(places: Any) -> tuple[np.ndarray, np.ndarray]:
        found = responses(model, unflatten(np.array(places)[:, None], doses))
        return found.mean[:, draw, 0], found.slopes[:, draw, 0]

    ([base], [by_base]), below, above = at([lowest]), lowest, highest
    for _ in range(ZOOMS):
        places = np.linspace(below, above, PLACES)
        gains = at(places)[0] - base
        if not (is_reached := gains / effect >= 1).any():
            reached = effect * np.nanmax(gains / effect)
            raise ValueError(
                f"No dose in the region adds {effect:g} to the response{label}: the most is {reached:.3g}."
            )
        below, above = places[max(is_reached.argmax() - 1, 0)], places[is_reached.argmax()]
    step = DIFFERENCE * (above - lowest)
    means, slopes = at([above - step, above + step, above])
    return -(slopes[2] - by_base)[None] * 2 * step / (means[1] - means[0])
