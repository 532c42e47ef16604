"""`prove`."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pdajax._base.checks import as_scalar, check_count
from pdajax._base.compile import is_tracing
from pdajax._base.limits import ATOMS, NUMBERS
from pdajax._base.status import ConvergenceWarning
from pdajax._base.trees import PyTree, length, row_size
from pdajax._bounds.boxes.bounds import Proved, cold, warm
from pdajax._bounds.boxes.potential import Potential, exactly, exactly_held, offered_energy
from pdajax._diagnostics.ensemble import check_one_run, ensemble_of
from pdajax._driver.exactly import Run
from pdajax._exchange.choice import on_host
from pdajax._exchange.rounds import NOT_CONVEX
from pdajax._objectives.prepare import NEEDS_DUAL, offers_of, prepare_dual
from pdajax._objectives.statement import Statement

MOST_BOXES = 2_000_000
MOST_WITNESSES = 16  # each is the deepest well that is left


@dataclass(frozen=True, kw_only=True)
class Proof:
    """What `prove` returns."""

    lower_bound: float
    value: float
    closed: bool
    witness: PyTree
    boxes: int


def prove(problem: Statement, solution: Any, *, gap: float, max_boxes: int = MOST_BOXES) -> Proof:
    """Prove that a run is within `gap` of the global optimum, by interval arithmetic over the whole domain.

    It is for particles of a few numbers, as its cost grows exponentially with them. It takes the loss to be convex.
    It works in float64 on the CPU, outside `jit`. Long work shows its progress, and Ctrl-C stops it.

    Args:
        problem: A `Problem` on finite data, a `Mixture` or `Moments`, with any constraints. With λ₂ > 0 the proof is
            of the whole objective; for the energy alone, pass the problem with `lambda2=0`.
        solution: A `Solution`, a state, `optax.Params` or bare particles.
        gap: In the objective's own units.
        max_boxes: The budget. Memory is some 50 bytes for each box and each number in a particle.

    Returns:
        `.lower_bound`, which holds for every distribution, whatever the budget; `.value`, the run's energy, or with
            λ₂ > 0 an upper bound on the objective of its dual's Gibbs distribution; `.closed`, whether the two are
            within `gap`; `.witness`, a particle that would improve the run, or `None`; and the `.boxes` that it took.

    Raises:
        NotImplementedError: Your functions use a primitive that has no interval rule. It is named.

    Example:
        ```python
        solution = pdajax.solve(problem, pdajax.PDA(), particles, num_steps=50, key=jax.random.key(0))
        proof = pdajax.prove(problem, solution, gap=1e-3)
        assert proof.closed and proof.lower_bound <= proof.value
        ```
    """
    check_count("max_boxes", max_boxes)
    check_one_run(solution, "prove")
    if not offers_of(problem).own_dual:
        raise TypeError(f"A proof needs a dual: {NEEDS_DUAL}.")
    if getattr(problem, "free_mass", False):
        raise ValueError("prove bounds distributions, so it can't take free_mass: use certify_energy.")
    if is_tracing((problem, ensemble_of(solution).particles)):
        raise TypeError("A proof takes as many boxes as it needs, so call prove outside jit and vmap.")
    with on_host():
        gap = float(as_scalar("gap", gap, np.float64))
        start = exactly_held(problem, solution)
        NUMBERS.check("max_boxes × twice the numbers in a particle", max_boxes, 2, row_size(start.particles))
        kept = getattr(ensemble_of(solution).state, "dual", None)
        is_averaged = (
            start.problem.lambda2 > 0
            and kept is not None
            and not getattr(ensemble_of(solution).state, "is_warming_up", 0)
        )
        potential = start.potential(
            prepare_dual(start.problem, start.particles, np.asarray(kept)) if is_averaged else None
        )
        if potential.dual.is_concave:
            warnings.warn(NOT_CONVEX, ConvergenceWarning, stacklevel=2)
            return Proof(lower_bound=-np.inf, value=float(potential.dual.energy), closed=False, witness=None, boxes=0)
        if start.problem.lambda2 > 0:
            found = warm(potential, start.particles, gap, max_boxes)
            value, is_met = found.upper, True
        else:
            found = _polished(start, potential, gap, max_boxes)
            value, is_met = float(potential.dual.energy), bool(potential.dual.is_met)
    closed = is_met and value - found.lower <= gap
    return Proof(
        lower_bound=found.lower,
        value=value,
        closed=closed,
        witness=None if closed else found.witness,
        boxes=found.boxes,
    )


def _polished(start: Any, potential: Potential, gap: float, most: int) -> Proved:
    """A bound is of first order in the run's error, and the energy of second. A better dual may yet close the gap."""
    goal = float(potential.dual.energy) - gap
    first = cold(potential, goal, gap / 2, most)
    if first.witness is None or length(start.particles) > ATOMS.most:
        return first
    if not start.problem.constraints and offered_energy(*start[:3], first.witness) < goal:
        return first
    run = Run.start(start.problem, start.particles, lambda _: gap / 4, None, start.weights, start.multipliers)
    run = run.looking_at(first.witness).closed()
    found = with_witnesses(start.problem, run, gap / 2, most - first.boxes, Run.closed, goal)[1]
    return first._replace(lower=max(first.lower, found.lower), boxes=first.boxes + found.boxes)


def with_witnesses(
    problem: Statement, run: Run, gap: float, most: int, improve: Callable[[Run], Run], enough: float = np.inf
) -> tuple[Run, Proved]:
    """Put each witness back into the run, until a bound is within `gap` of its energy, or is `enough`."""
    lower, boxes = -np.inf, 0
    for _ in range(MOST_WITNESSES):
        potential = exactly(problem, *run.support).potential()
        if potential.dual.is_concave:
            break
        found = cold(potential, min(float(potential.dual.energy) - gap, enough), gap / 2, most - boxes)
        lower, boxes = max(lower, found.lower), boxes + found.boxes
        if found.witness is None:
            break
        run = improve(run.looking_at(found.witness))
    return run, Proved(lower, float(potential.dual.energy), None, boxes)


def proved_run(
    problem: Statement, run: Run, gap: float, max_boxes: int, improve: Callable[[Run], Run]
) -> tuple[Run, float]:
    """The run, and a proved bound on every energy. It warns if that is further than `gap` below."""
    check_count("max_boxes", max_boxes)
    NUMBERS.check("max_boxes × twice the numbers in a point", max_boxes, 2, row_size(run.like))
    run, found = with_witnesses(problem, run, gap, max_boxes, improve)
    if not found.upper - found.lower <= gap * (1 + 1e-3):
        cause = "raise max_boxes" if 2 * found.boxes > max_boxes else "no smaller box would make it tighter"
        message = f"After {found.boxes:,} boxes the proved bound is weaker than was asked for: {cause}."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return run, found.lower
