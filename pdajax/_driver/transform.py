"""Any solver as an optax transformation."""

import traceback
from dataclasses import replace
from typing import Any

import jax
import optax
from jax import Array

from pdajax._base.checks import as_arrays, check_count, check_key, check_switch, validating
from pdajax._base.compile import compiled
from pdajax._base.trees import PyTree, flatten, only_if
from pdajax._driver import accumulation
from pdajax._driver.adopted import Ours, Theirs, adopt, in_one_form
from pdajax._objectives.delivered import Minibatch
from pdajax._objectives.forms import shapes
from pdajax._objectives.prepare import objective_of, offers_of
from pdajax._objectives.statement import Statement
from pdajax._solvers.carried import TransformState, carried, unpacked
from pdajax._solvers.solver import Solver, as_pytree, marked
from pdajax._solvers.state import State

NEEDS_BATCH = (
    "With batches=True every update needs its own minibatch: call update(grads, state, params, problem=...). "
    "Flax's TrainState.apply_gradients passes nothing on, so call state.tx.update yourself."
)
DROPS_BATCHES = (
    "optax.MultiSteps averages gradients, which this transformation ignores, so all but the last of each set of "
    "batches would be dropped. Pass accumulate= to transform, and put MultiSteps round your other optimisers alone."
)


def transform(
    solver: Any, problem: Statement, *, key: Array, batches: bool = False, accumulate: int = 1, like: PyTree = None
) -> optax.GradientTransformationExtraArgs:
    """Any solver as a transformation of the particles, with its own step rule, momentum and birth–death.

    `update(grads, state, params, problem=None)` takes one outer step from `params`, and returns the change. **It
    ignores `grads`**, so clipping or scaling them does nothing. With one key and one problem it takes `solve`'s steps.

    The state has `.weights`, the particles' masses, and `.status`, which is `OK` until the run freezes. For whether
    it has converged, ask `diagnose`.

    Args:
        solver: Any that `solve` takes.
        problem: What to minimise. An update may pass another, with new features for the same rows.
        key: A JAX random key.
        batches: Whether each update passes a problem on a fresh minibatch, of any size. An outer step is then one
            move. `problem` is on such a batch too. `AugmentedPDA`, `MFLD` and `GradientDescent` can do this.
        accumulate: With `batches`, take one step for so many of them, on all their rows. The updates between are 0, and
            the state keeps those rows. It takes the place of `optax.MultiSteps`, which is refused.
        like: One particle, if the parameters hold the particles' leaves, in the same order, in another structure:
            as they do under `optax.partition` or in an `nnx.Optimizer`.
    """
    check_key(key)
    check_switch("batches", batches)
    check_count("accumulate", accumulate)
    if accumulate > 1 and not batches:
        raise ValueError("accumulate joins minibatches, so it needs batches=True.")
    first, form = problem, in_one_form(solver)
    if batches and isinstance(form, Solver):
        solver = form = as_pytree(form)._for_batches()

    def adopted(problem: Statement, params: PyTree) -> tuple[Any, PyTree, Ours | Theirs]:
        offers = offers_of(problem)
        if batches and not (offers.rows and offers.finite):
            raise TypeError("batches=True needs a Problem or a Mixture whose data are one minibatch.")
        problem, particles, runner = adopt(problem, form, _as_particles(params, like))
        return Minibatch(problem) if batches and isinstance(runner, Ours) else problem, particles, runner

    def init(params: PyTree) -> TransformState:
        if not jax.tree.leaves(params):  # as from an empty group of `optax.partition`, or `optax.tree.map_params`
            return TransformState(params, *[0] * (len(TransformState._fields) - 1))
        if batches and any(frame.f_code is optax.MultiSteps.init.__code__ for frame, _ in traceback.walk_stack(None)):
            raise ValueError(DROPS_BATCHES)
        with validating() as is_valid:
            problem, particles, runner = adopted(first, params)
        state = runner.init(solver, first, problem, particles, key)
        state = carried(marked(runner.traced_for(state).enter(problem, state), is_valid()))
        return state if accumulate == 1 else accumulation.keeping(state, accumulation.empty(problem.data, accumulate))

    def update(
        grads: PyTree, state: TransformState, params: PyTree = None, *, problem: Any = None, **_: Any
    ) -> tuple[PyTree, TransformState]:
        if params is None:
            raise ValueError("pdajax.optax.transform needs the parameters: call update(grads, state, params).")
        if not jax.tree.leaves(params):
            return params, state
        if batches and problem is None:
            raise ValueError(NEEDS_BATCH)
        stated, (state, waiting), is_due = first if problem is None else problem, accumulation.apart(state), None
        with validating() as is_valid:
            problem, particles, runner = adopted(stated, params)
            if waiting is not None:
                stated, waiting, is_due = accumulation.joined(stated, problem.data, waiting)
                problem, particles, runner = adopted(stated, params)
        _check_fit(problem, particles, state)
        runner = runner.traced_for(getattr(state.memory, "inner", None))
        new, change = _moved(marked(unpacked(state), is_valid()), particles, problem, runner, is_due)
        updates = jax.tree.unflatten(jax.tree.structure(params), jax.tree.leaves(change.particles))
        return updates, carried(new) if waiting is None else accumulation.keeping(carried(new), waiting)

    return optax.GradientTransformationExtraArgs(init, update)


def _as_particles(params: PyTree, like: PyTree) -> PyTree:
    if like is None:
        return params
    like, leaves = as_arrays("like", like), jax.tree.leaves(as_arrays("params", params))
    found, wanted = [leaf.shape[1:] for leaf in leaves], [leaf.shape for leaf in jax.tree.leaves(like)]
    if found != wanted:
        raise ValueError(
            f"The parameters must be the leaves of like, in order and stacked on axis 0: like has the shapes "
            f"{wanted}, and the parameters {[leaf.shape for leaf in leaves]}."
        )
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _check_fit(problem: Statement, particles: PyTree, state: TransformState) -> None:
    if [leaf.shape for leaf in jax.tree.leaves(particles)] != [leaf.shape for leaf in jax.tree.leaves(state.particles)]:
        raise ValueError(f"The state is for particles of shape {shapes(state.particles)}, not {shapes(particles)}.")
    if state.dual is not None and (shape := problem._dual_shape(particles)) not in (None, state.dual.shape):
        raise ValueError(
            f"This problem's predictions have shape {shape}, but the first one's had {state.dual.shape}. "
            "For minibatches, pass batches=True to transform."
        )


@compiled
def _moved(
    state: State, particles: PyTree, problem: Statement, runner: Ours | Theirs, is_due: Array | None
) -> tuple[State, TransformState]:
    """The new state, and the change. Another link of a chain may have taken the particles out of their domain."""
    objective = objective_of(problem, particles)
    inside = objective.particles(objective.space.project(flatten(particles)))

    def stepped(state: State) -> State:
        return replace(runner.step(problem, runner.moved_to(problem, state, inside))[0], outputs=None)

    new = stepped(state) if is_due is None else only_if(is_due, stepped, replace(state, particles=particles))
    return new, TransformState(jax.tree.map(lambda a, b: a - b, new.particles, particles))
