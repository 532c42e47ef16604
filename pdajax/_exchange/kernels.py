"""The user's functions, as two compiled kernels: the features of a batch of points, and the loss of their mean.

A point's *column* is its features, then the constraints' functions, then `λ₁·r`. A mixture's features are logarithms.
On the host each kernel takes a batch of one size, so that no other number of points compiles.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pdajax._base.arrays import Array, in_batches
from pdajax._base.compile import KernelCalls, compiled
from pdajax._base.jaxprs import equations
from pdajax._base.trees import PyTree, take
from pdajax._exchange.differences import differenced
from pdajax._objectives.composite import Composite
from pdajax._objectives.forms import one_row
from pdajax._objectives.mixture import bounded_exp
from pdajax._objectives.prepare import composite_of

BATCH_ENTRIES = 2**14  # in a batch's columns and their derivatives: about as costly as the call itself
BATCHES = 16, 256  # the fewest points in a batch, and the most
LONG = 2048  # entries in the derivative of a column
DIRECTIONS = 64  # in one call for the loss's curvature
JUMPS = {"lt", "le", "gt", "ge", "sign", "floor", "ceil", "round", "rem", "argmax", "argmin"}  # JAX's primitives
LOOPS = {"while", "custom_vjp_call", "pure_callback"}  # such a function may be slow, and have no second derivative


class Dual(NamedTuple):
    """`V = slopes·column`. A mixture's features count as `exp(column − units)`."""

    slopes: Array
    units: Array | None


class Local(NamedTuple):
    """What is known at each of some points."""

    column: Array
    jacobian: Array
    value: Array  # of V
    gradient: Array
    hessian: Array


class Traits(NamedTuple):
    has_loop: bool  # in the features, however deep
    has_opaque_loop: bool  # and outside any rule for its derivative
    may_jump: bool  # as the features of a tail's chance do
    has_branches: bool  # in the loss


def _parts(objective: Composite, particle: PyTree) -> list[Array]:
    features = jax.vmap(objective.features, (None, 0))(particle, objective.x)
    return [features, *(one.function(particle) for one in objective.problem.constraints)]


def _column(objective: Composite, point: Array) -> Array:
    theta = objective.space.retracted(point[None])
    parts = *_parts(objective, take(objective.shaped(theta), 0)), objective.lambda1 * objective.penalties(theta)
    return jnp.concatenate([jnp.ravel(jnp.asarray(part, point.dtype)) for part in parts])


def _contracted(column: Array, dual: Dual) -> Array:
    if dual.units is None:
        return dual.slopes @ column
    count = len(dual.units)
    return dual.slopes[:count] @ bounded_exp(column[:count] - dual.units) + dual.slopes[count:] @ column[count:]


def _second_order(function: Callable[[Array], tuple[Array, Array]], point: Array) -> Local:
    """For a function that gives a value and a column."""

    def first_order(point: Array) -> Any:
        (value, column), gradient = jax.value_and_grad(function, has_aux=True)(point)
        return (column, gradient), value

    def along(direction: Array) -> Any:
        return jax.jvp(first_order, (point,), (direction,), has_aux=True)

    directions = jnp.eye(len(point), dtype=point.dtype)
    (column, gradient), (jacobian, hessian), value = jax.vmap(along, out_axes=(None, 0, None))(directions)
    return Local(column, jacobian, value, gradient, hessian)


@compiled
def _features(problem: Any, like: PyTree, points: Array, dual: Dual) -> Local:
    objective = composite_of(problem, like)

    def potential(point: Array) -> tuple[Array, Array]:
        return _contracted(column := _column(objective, point), dual), column

    return jax.vmap(functools.partial(_second_order, potential))(points)


@compiled
def _values(problem: Any, like: PyTree, points: Array, dual: Dual) -> tuple[Array, Array]:
    columns = jax.vmap(functools.partial(_column, composite_of(problem, like)))(points)
    return jax.vmap(_contracted, (0, None))(columns, dual), columns


@compiled
def _misfits(problem: Any, like: PyTree, points_and_rows: tuple[Array, Array]) -> Local:
    objective = composite_of(problem, like)

    def of_row(row: PyTree, point: Array) -> tuple[Array, Array]:
        return -objective.features(take(objective.shaped(objective.space.retracted(point[None])), 0), row), point[:0]

    points, rows = points_and_rows
    each = jax.vmap(lambda point, row: _second_order(functools.partial(of_row, row), point))
    return each(points, take(objective.x, rows))


def _predictions(problem: Any, like: PyTree, mean: Array, units: Array | None) -> Array:
    return (mean if units is None else jnp.log(mean) + units).reshape(problem._dual_shape(like))


@compiled
def _loss(
    problem: Any, like: PyTree, directions: Array, mean: Array, units: Array | None
) -> tuple[Array, Array, Array]:
    outer = composite_of(problem, like).outer
    risk = jax.value_and_grad(lambda mean: outer.value(_predictions(problem, like, mean, units)))
    (value, slopes), (_, curved) = jax.vmap(lambda way: jax.jvp(risk, (mean,), (way,)), out_axes=(None, 0))(directions)
    return value, slopes, curved


@compiled
def _tangent(problem: Any, like: PyTree, mean: Array) -> tuple[Array, Array]:
    objective = composite_of(problem, like)
    slopes, below = objective.outer.subgradient(_predictions(problem, like, mean, None), objective.spread_outputs)
    return jnp.ravel(objective.outer.weighted(slopes)) / objective.count, below


@functools.lru_cache(64)
def _traits(structure: Any, forms: tuple[Any, ...]) -> Traits:
    found: list[Any] = []

    def look(problem: Any, like: PyTree) -> None:
        objective = composite_of(problem, like)
        z = jax.ShapeDtypeStruct(problem._dual_shape(like), objective.space.dtype)
        functions = jax.make_jaxpr(functools.partial(_parts, objective))(one_row(like))
        found.extend([functions, objective.outer.has_branches(one_row(z))])

    jax.eval_shape(look, *jax.tree.unflatten(structure, forms))
    program, has_branches = found
    deep, shallow = ({step.primitive.name for step in equations(program, into_rules)} for into_rules in (True, False))
    return Traits(bool(deep & LOOPS), bool(shallow & LOOPS), bool(deep & JUMPS), has_branches)


def traits_of(problem: Any, like: PyTree) -> Traits:
    leaves, structure = jax.tree.flatten((problem, like))
    return _traits(structure, tuple(jax.ShapeDtypeStruct(np.shape(one), jax.typeof(one).dtype) for one in leaves))


class Kernels:
    """For a prepared problem, and a stack of one particle. Features that have a `stencil` are differenced on it."""

    def __init__(self, xp: Any, problem: Any, like: PyTree) -> None:
        self.xp, self.traits, self.shape = xp, traits_of(problem, like), problem._dual_shape(like)
        self.count, self.dtype = math.prod(self.shape), jax.tree.leaves(like)[0].dtype
        width = sum(leaf.size for leaf in jax.tree.leaves(like))
        fitting = 2 ** round(math.log2(BATCH_ENTRIES / (self.count * (1 + width))))
        self.batch = BATCHES[0] if self.traits.has_loop else int(np.clip(fitting, *BATCHES))
        self.is_long = self.count * width >= LONG
        self.values_batch = self.batch if self.traits.has_loop else min(self.batch * width, BATCHES[1])
        self.stencil = getattr(getattr(problem, "features", None), "stencil", None) if xp is np else None
        self._call = KernelCalls(xp, problem, like)

    def features(self, points: Array, dual: Dual, wanted: Callable[[Local], PyTree]) -> Any:
        """Only what is `wanted` is kept from each batch."""
        if self.stencil is not None and len(points):
            values = functools.partial(self.values, dual=dual, wanted=lambda *both: both)
            return wanted(Local(*differenced(values, self.stencil, points)))
        return in_batches(self.xp, lambda batch: wanted(self._call(_features, batch, dual)), points, self.batch)

    def values(self, points: Array, dual: Dual, wanted: Callable[[Array, Array], PyTree]) -> Any:
        """What is `wanted` of `V` and the column. Only a costly column repays a kernel without the derivatives."""
        if self.xp is np and not self.is_long and self.stencil is None:
            return self.features(points, dual, lambda found: wanted(found.value, found.column))
        return in_batches(self.xp, lambda batch: wanted(*self._call(_values, batch, dual)), points, self.values_batch)

    def misfits(self, points: Array, rows: Array) -> Local:
        """Minus a mixture's log-likelihood, of one row at each point."""
        return in_batches(self.xp, functools.partial(self._call, _misfits), (points, rows), BATCHES[1])

    @functools.cached_property
    def _basis(self) -> np.ndarray:
        """A direction for each entry of a prediction, on every row at once; or one alone, if there are many."""
        entries = self.count // self.shape[0]
        return np.tile(np.eye(entries if entries <= DIRECTIONS else 1, entries, dtype=self.dtype), self.shape[0])

    def loss(self, mean: Array, units: Array | None) -> tuple[Array, Array]:
        """The risk, and its gradient in the mean."""
        return self._call(_loss, self._basis, mean, units)[:2]

    def _curved(self, mean: Array, units: Array | None, directions: Array) -> Array:
        """The risk's Hessian times each direction. Where a feature is 0 in them all, the loss may have no curvature."""
        rows, entries = self.shape[0], self.count // self.shape[0]
        if entries > DIRECTIONS:
            curved = in_batches(self.xp, lambda ways: self._call(_loss, ways, mean, units)[2], directions, DIRECTIONS)
            return self.xp.nan_to_num(curved, posinf=0.0, neginf=0.0)
        blocks = self.xp.nan_to_num(self._call(_loss, self._basis, mean, units)[2], posinf=0.0, neginf=0.0)
        if entries == 1:
            return directions * blocks
        by_row = directions.reshape(-1, rows, entries).swapaxes(0, 1) @ blocks.reshape(-1, rows, entries).swapaxes(0, 1)
        return by_row.swapaxes(0, 1).reshape(directions.shape)

    def curvature(self, mean: Array, units: Array | None, directions: Array) -> Array:
        """The risk's Hessian, between each two of the directions."""
        return self._curved(mean, units, directions) @ directions.T

    def tangent(self, mean: Array) -> tuple[Array, Array]:
        """The slopes of one that is known to lie below the loss, and how far below it is."""
        return self._call(_tangent, mean)
