"""When a run with a tolerance stops: once its energy has stopped falling, and little is left unsettled.

The steps are cut into stretches, four to each doubling of the step count, and the record keeps the mean energy of
the latest four. If the excess energy falls as `1/t` or faster, its fall over about a doubling is at least what all
later steps would gain.
"""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pdajax._diagnostics.status import TOLERANCE, Diagnosis
from pdajax._problem import AnyProblem
from pdajax._solvers.state import STRETCHES, State

JITTER = TOLERANCE / 2  # of the scale. Finite steps and jumps can keep this much unsettled, however long the run


def _place_in_stretch(t: Array) -> tuple[Array, Array]:
    """How many steps of its stretch come before step `t`, and the stretch's length."""
    power_of_two = 1 << (31 - lax.clz(jnp.maximum(t - 1, STRETCHES)))
    return (t - 1) % (power_of_two // STRETCHES), power_of_two // STRETCHES


def watch(problem: AnyProblem, state: State) -> State:
    """Add this step's energy to the record."""
    energy, past = state.info["risk"] + problem.lambda1 * state.info["regularizer"], state.record.energies
    place, _ = _place_in_stretch(state.step)
    energies = jnp.where(place == 0, jnp.roll(past, 1), past)
    mean = jnp.where(place == 0, energy, past[0] + (energy - past[0]) / (place + 1).astype(past.dtype))
    return replace(state, record=state.record._replace(energies=lax.stop_gradient(energies.at[0].set(mean))))


def ends_stretch(state: State) -> Array:
    place, length = _place_in_stretch(state.step)
    return place + 1 == length


def is_level(state: State, allowed: Any) -> Array:
    """Whether the energy has changed by less than is allowed, at the problem's own temperature."""
    energies = state.record.energies
    return (jnp.abs(energies[-1] - energies[0]) <= allowed) & (energies[-1] != 0)


def is_settled(diagnosis: Diagnosis, tolerance: Any) -> Array:
    """Whether a level run has arrived, and isn't only crawling."""
    return diagnosis.unsettled <= jnp.maximum(tolerance, JITTER) * diagnosis.scale
