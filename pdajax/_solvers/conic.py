"""Descent on particles that have masses."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax.tree_util import register_dataclass

from pdajax._base.random import Purpose, key_for, subkey
from pdajax._base.trees import flatten
from pdajax._objectives.objective import Objective
from pdajax._objectives.statement import Offers, Statement
from pdajax._solvers.memories import ConicMemory
from pdajax._solvers.solver import Solver
from pdajax._solvers.state import State
from pdajax._weighted.improve import BIRTH_REACH, SLIDE_STEPS, admit, slide
from pdajax._weighted.network import weighted
from pdajax._weighted.region import column_lengths, region_of
from pdajax._weighted.search import CARRIED, MOST_STARTS, search

FEWEST_STARTS = 32  # of a search. Up to `MOST_STARTS`, it has one for each particle.


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class ConicDescent(Solver):
    """Particles with masses, at no temperature: for optima that are a few points, such as sparse ones.

    Each step searches for the minima of `V` and offers a birth at each, solves for the best masses, and then
    descends on positions and masses together (Chizat, 2019). The energy never rises, and there is nothing to tune.
    Ten or twenty steps are often enough. Read the masses from `solution.weights`: those not needed are exactly 0.

    It takes a `Problem` on finite data, with or without `free_mass`; a `Mixture`; `Moments`; or an `Interaction` whose
    kernel is finite everywhere. It ignores λ₂. The trace gains `mass`, the total, and `support`, how many particles
    have any.

    Example:
        ```python
        mixture = pdajax.Mixture(log_likelihood=lambda mean, x: -((x - mean) ** 2) / 2, data=jnp.array([-3.0, 3, 3]))
        solution = pdajax.solve(mixture, pdajax.ConicDescent(), jnp.zeros(8), num_steps=5, key=jax.random.key(0))
        assert abs(solution.weights @ (solution.particles > 0) - 2 / 3) < 1e-3
        ```
    """

    _entropic: ClassVar[bool] = False
    _weighs: ClassVar[bool] = True

    def _start(self, objective: Objective, state: State) -> State:
        theta = flatten(state.particles)
        weights = jnp.full(len(theta), 1 / len(theta), theta.dtype)
        info = {name: value for name, value in state.info.items() if name != "step_size"}
        return replace(
            state,
            info=info | {"mass": weights.sum(), "support": jnp.int32(len(theta))},
            memory=ConicMemory(weights, jnp.resize(theta, (CARRIED, theta.shape[1]))),
        )

    def _advance(self, objective: Any, state: State) -> State:
        old = weighted(objective, flatten(state.particles), state.memory.weights)
        count, key = len(old.theta), key_for(state.seed, Purpose.SAMPLER, state.step)
        lengths, starts = (
            column_lengths(objective.space, old.theta, old.weights),
            min(max(count, FEWEST_STARTS), MOST_STARTS),
        )
        near = region_of(objective.space, lengths, BIRTH_REACH)
        found = search(objective, near, old, state.memory.carried, starts, subkey(key, 0))
        grown = admit(objective, old, found, subkey(key, 1))
        new, gradients = slide(objective, region_of(objective.space, lengths), grown, SLIDE_STEPS)
        gradients = (gradients + found.gradients * starts / count).astype(new.energy.dtype)
        info = {
            "grad_evals": state.info["grad_evals"] + gradients,
            "mass": new.weights.sum(),
            "support": jnp.sum(new.weights > 0, dtype=jnp.int32),
        }
        memory = ConicMemory(new.weights, found.lowest())
        state = replace(state, particles=objective.particles(new.theta), info=state.info | info, memory=memory)
        state = self._measured(objective, state)
        return state if state.dual is None else replace(state, dual=objective.outer.slopes(state.outputs))

    def _check_objective(self, offers: Offers, name: str) -> None:
        if not offers.first_variation:
            raise TypeError(
                f"ConicDescent moves masses, which a {name} knows nothing of: it takes a Problem, a Mixture, Moments "
                f"or an Interaction. For this {name}, use MFLD() or GradientDescent(...)."
            )
        if not offers.finite:
            raise ValueError("ConicDescent compares exact energies, so it can't take a Stream: use MFLD or PDA.")

    def _checked(self, problem: Statement, dtype: Any) -> Self:
        return self
