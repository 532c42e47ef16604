"""The solvers as optax transformations.

`transform` runs any of them. `pda` is the published algorithm, one Langevin move at a time: its dual vector rides in
the parameters, and `loss` has the gradient that it needs. `mfld` is noisy descent on ordinary gradients.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.tree_util import keystr

from pdajax._base.checks import as_scalar, check_count, check_key, check_rows, concrete, named_leaves
from pdajax._base.compile import compiled
from pdajax._base.random import Purpose, key_for, normal_like, raw_seed
from pdajax._base.trees import PyTree, Scalar, Schedule, cast_like, flatten, length, unflatten
from pdajax._driver.noise import check_precision, own_seed
from pdajax._driver.transform import transform
from pdajax._objectives.prepare import composite_of, objective_of, prepare, prepare_dual
from pdajax._objectives.statement import Statement
from pdajax._samplers.langevin import langevin_move
from pdajax._samplers.sampler import as_schedule, at_step, step_keys
from pdajax._samplers.step_rule import FIRST_PROBES, probe
from pdajax._samplers.target import start_chain
from pdajax._solvers.examples import dual_weight
from pdajax._solvers.pda import PDA, gibbs_factor
from pdajax._solvers.targets import gibbs_target

__all__ = ["Params", "init_params", "loss", "mfld", "pda", "suggest", "transform"]

FIRST_AXIS = np.int64(0)  # `optax.inject_hyperparams` would trace a Python integer, and keep it in its state
STABLE = 0.25  # η·Λ: an eighth of that at which the update diverges, as Λ may grow during the run
ACCURATE = 0.05  # η·μ, at which the variance along the regulariser's curvature μ is 2.5% too large


class Params(NamedTuple):
    """What `pda` trains: the particles, and the dual vector `g`."""

    particles: PyTree
    dual: Array


class _State(NamedTuple):
    step: Array
    seed: Array


def init_params(problem: Statement, particles: PyTree) -> Params:
    """The particles, with the dual vector that PDA starts from: zeros, for a `Problem`."""
    problem, particles = _prepared(problem, particles)
    return Params(jax.tree.map(jnp.asarray, particles), _first_dual(particles, problem))


@compiled
def _first_dual(particles: PyTree, problem: Statement) -> Array:
    objective = composite_of(problem, particles)
    return objective.outer.first_dual(objective.outputs(flatten(particles)))


def _prepared(problem: Any, particles: PyTree) -> tuple[Any, PyTree]:
    problem, particles = prepare(problem, particles, gibbs=True)
    if problem._dual_shape(particles) is None:
        raise ValueError(
            "The dual has one entry for each example, so it needs a Mixture, Moments, or a Problem on finite data. "
            "For a Stream, an Interaction or a Functional, use solve or pdajax.optax.mfld."
        )
    if not objective_of(problem, particles).space.free.all():
        raise ValueError("optax adds each update as it is, so it can't keep particles in a domain: use solve.")
    if getattr(problem, "free_mass", False):
        raise ValueError("Only ConicDescent takes free_mass.")
    return problem, particles


def _prepared_params(params: Params, problem: Any, needs: str) -> tuple[Params, Any]:
    if not isinstance(params, Params):
        raise ValueError(
            f"{needs} needs the Params from pdajax.optax.init_params(problem, particles). "
            "If your model keeps their two parts apart, pass pdajax.optax.Params(particles, dual)."
        )
    problem, particles = _prepared(problem, params.particles)
    return Params(particles, prepare_dual(problem, particles, params.dual)), problem


def loss(params: Params, problem: Statement, indices: Array | None = None) -> Array:
    """The energy `risk + λ₁·mean r(θ)`, with the surrogate gradient that `pda` needs.

    For each particle that gradient is `∇f` at `c = 1`, and for the dual it is `g − ℓ′(z, y)`. In the problem's data and
    floats it is the energy's own, so a feature extractor can be trained by it.

    Args:
        params: From `init_params`.
        problem: The problem that they were made for.
        indices: The rows of a minibatch. The value and the gradient are then unbiased estimates from those rows.
    """
    params, problem = _prepared_params(params, problem, "pdajax.optax.loss")
    if indices is not None:
        indices = _checked_indices(indices, len(params.dual))
    value, gradient = _surrogate(lax.stop_gradient(params), problem, indices)
    change = jax.tree.map(lambda p, g: jnp.sum((p - lax.stop_gradient(p)) * g), params, gradient)
    return value + sum(jax.tree.leaves(change))


def _checked_indices(indices: Any, n: int) -> Array:
    indices = indices if isinstance(indices, jax.Array) else np.asarray(indices)
    if indices.ndim != 1 or indices.size == 0 or indices.dtype.kind not in "iu":
        raise ValueError(f"indices must be a vector of row numbers, got {indices.dtype}{list(indices.shape)}.")
    known = concrete(indices)
    if known is not None and (known.min() < -n or known.max() >= n):
        raise ValueError(f"indices run from {known.min()} to {known.max()}, out of range for {n} rows.")
    return jnp.asarray(indices)


@compiled
def _surrogate(params: Params, problem: Statement, indices: Array | None) -> tuple[Array, Params]:
    (particles, dual), objective = params, composite_of(problem, params.particles)
    batch, theta = objective if indices is None else objective.take(indices), flatten(particles)
    risk, z = batch.measure(theta)
    gradient = batch.potential(dual[batch.rows])(theta)[1] / problem.lambda2
    aim = objective.outer.average_in(dual, batch.outer.slopes(z), batch.rows, jnp.ones((), z.dtype))
    energy = risk + problem.lambda1 * objective.penalties(theta).mean()
    return energy, lax.stop_gradient(Params(unflatten(gradient, particles), dual - aim))


def _dual_index(params: PyTree) -> int:
    """Which leaf is the dual. Flax and `optax.partition` wrap `Params` in containers of their own, so go by name."""
    if params is None:
        raise ValueError("pdajax.optax.pda needs the parameters: call update(grads, state, params).")
    paths = [[keystr((key,), simple=True) for key in path] for path, _ in jax.tree.leaves_with_path(params)]
    duals = sorted((path.index("dual"), index) for index, path in enumerate(paths) if "dual" in path)
    others = [path for index, path in enumerate(paths) if not duals or index != duals[0][1]]
    if not duals or not others or any("particles" not in path for path in others):
        raise ValueError(
            "pdajax.optax.pda trains the Params from pdajax.optax.init_params(problem, particles), or a model "
            "that holds just their two parts, under the names particles and dual."
        )
    return duals[0][1]


def _check_step(step_size: Any) -> None:
    """`inject_hyperparams` passes a schedule's present value as an array, and that may be 0."""
    as_schedule("step_size", step_size, np.float32, allow_zero=isinstance(step_size, jax.Array))


def pda(
    step_size: Scalar | Schedule, *, inner_steps: int, key: Array, offset: Scalar = 0
) -> optax.GradientTransformation:
    """PDA, for the gradients of `loss`. In each cycle one update moves the dual, and `inner_steps` the particles.

    With the same key it takes the same steps as `solve` with `PDA(offset=offset, sampler=Langevin(...))`.

    Args:
        step_size: The Langevin step, or a function of the outer step `t = 1, 2, …`. See `suggest`.
        inner_steps: The Langevin steps in each cycle.
        key: A JAX random key.
        offset: `t₀`. See `suggest`.
    """
    check_key(key)
    if np.ndim(inner_steps) or not isinstance(inner_steps, jax.Array):  # `inject_hyperparams` traces it
        check_count("inner_steps", inner_steps)
    _check_step(step_size)
    as_scalar("offset", offset, np.float32, allow_zero=True)

    def init(params: PyTree) -> _State:
        if jax.tree.leaves(params):  # `optax.partition` and `optax.tree.map_params` may give it none
            _dual_index(params)
            check_precision(params)
        return _State(jnp.int32(0), raw_seed(key))

    def update(grads: PyTree, state: _State, params: PyTree = None, **_: Any) -> tuple[PyTree, _State]:
        if not jax.tree.leaves(grads):
            return grads, state._replace(step=state.step + 1)
        (leaves, structure), index = jax.tree.flatten(grads), _dual_index(params)
        by_dual, gradient = leaves.pop(index), flatten(leaves)
        cycle, phase = jnp.divmod(state.step, jnp.asarray(inner_steps, jnp.int32) + 1)
        s = at_step(offset, cycle, gradient.dtype) + (cycle + 1).astype(gradient.dtype)
        noise = normal_like(
            step_keys(key_for(own_seed(state.seed, grads), Purpose.SAMPLER, cycle + 1), phase - 1)[0], gradient
        )
        move = langevin_move(gibbs_factor(s) * gradient, noise, at_step(step_size, cycle + 1, gradient.dtype), 1.0)
        updates = unflatten(jnp.where(phase > 0, move, 0), leaves)
        updates.insert(index, jnp.where(phase == 0, -dual_weight(s) * by_dual, 0))
        return cast_like(jax.tree.unflatten(structure, updates), grads), state._replace(step=state.step + 1)

    return optax.GradientTransformationExtraArgs(init, update)


def suggest(params: Params, problem: Statement, *, key: Array) -> dict[str, Array]:
    """A safe `step_size` and `offset`, to pass on as `pda(**suggest(...), inner_steps=..., key=...)`.

    The step is fixed for the whole run, so it comes from the curvature at the present loss derivatives, which
    are usually at their largest at the start.
    """
    check_key(key)
    params, problem = _prepared_params(params, problem, "pdajax.optax.suggest")
    offset = PDA().init(problem, params.particles, key=key).offset
    return {"step_size": _fixed_step(params.particles, problem, key), "offset": offset}


@compiled
def _fixed_step(particles: PyTree, problem: Statement, key: Array) -> Array:
    objective, theta = composite_of(problem, particles), flatten(particles)
    target = gibbs_target(objective, objective.outer.slopes(objective.outputs(theta)), theta)
    chain = start_chain(objective.space, theta, 1.0, key_for(raw_seed(key), Purpose.START))
    curvature = probe(target, target.evaluate(theta, key, None), chain, key, jnp.int32(FIRST_PROBES)).curvature
    return jnp.minimum(STABLE / curvature, ACCURATE / target.confinement)


def _static_axis(axis: Any) -> int:
    if isinstance(axis, jax.core.Tracer) or np.asarray(axis).dtype.kind != "i":
        raise TypeError(f"axis must be an integer, and one of inject_hyperparams's static_args; got {axis!r}.")
    return int(axis)


def _axes_of_leaves(axis: PyTree, tree: PyTree) -> list[int]:
    """A group of `optax.partition` has no leaves where the others' are, so a prefix of the whole model serves."""
    try:
        by_part = jax.tree.map(lambda own, part: [own] * len(jax.tree.leaves(part)), axis, tree)
    except ValueError as error:
        raise ValueError(f"axis must be an integer, or a pytree prefix of the parameters: {error}") from None
    return jax.tree.leaves(by_part)


def _particles_first(axis: PyTree, tree: PyTree) -> PyTree:
    def moved(named: tuple[str, Any], own: int) -> Any:
        if named[1].ndim and not -named[1].ndim <= own < named[1].ndim:
            raise ValueError(f"{named[0]} has shape {named[1].shape}, so it has no axis {own}.")
        return jnp.moveaxis(named[1], own, 0) if named[1].ndim else named[1]

    leaves = map(moved, named_leaves("params", tree), _axes_of_leaves(axis, tree))
    return jax.tree.unflatten(jax.tree.structure(tree), list(leaves))


def mfld(
    step_size: Scalar | Schedule, *, lambda2: Scalar, key: Array, axis: PyTree = FIRST_AXIS
) -> optax.GradientTransformation:
    """Noisy gradient descent, `θ ← θ − η·M·grad + √(2ηλ₂)·ζ`, for any model with `M` particles.

    Give it the ordinary gradients of `risk + λ₁·mean‖θ‖²`. Under `shard_map`, `M` is one shard's count.

    Args:
        step_size: `η`, or a function of the update's number `t = 1, 2, …`.
        lambda2: The temperature.
        key: A JAX random key.
        axis: The axis that holds the particles, or a pytree prefix of axes. A Flax layer has its own units last.
    """
    check_key(key)
    _check_step(step_size)
    as_scalar("lambda2", lambda2, np.float32, allow_zero=True)
    axis = jax.tree.map(_static_axis, axis)

    def init(params: PyTree) -> _State:
        if jax.tree.leaves(params):  # `optax.partition` and `optax.tree.map_params` may give it none
            check_rows(params=_particles_first(axis, jax.tree.map(jnp.asarray, params)))
            check_precision(params)
        return _State(jnp.int32(0), raw_seed(key))

    def update(grads: PyTree, state: _State, params: PyTree = None, **_: Any) -> tuple[PyTree, _State]:
        t = state.step + 1
        if not jax.tree.leaves(grads):
            return grads, state._replace(step=t)
        rows = jax.tree.leaves(_particles_first(axis, grads))
        gradient = length(rows) * flatten(rows)
        noise = normal_like(key_for(own_seed(state.seed, grads), Purpose.SAMPLER, t), gradient)
        step, temperature = at_step(step_size, t, gradient.dtype), jnp.asarray(lambda2, gradient.dtype)
        moves = unflatten(langevin_move(gradient, noise, step, temperature), rows)
        moves = [jnp.moveaxis(move, 0, own) for move, own in zip(moves, _axes_of_leaves(axis, grads), strict=True)]
        return cast_like(jax.tree.unflatten(jax.tree.structure(grads), moves), grads), state._replace(step=t)

    return optax.GradientTransformationExtraArgs(init, update)
