"""Small operations on pytrees whose leaves are stacked on axis 0."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap

PyTree: TypeAlias = Any
Scalar: TypeAlias = float | Array
Schedule: TypeAlias = Callable[[Array], Any]
T = TypeVar("T")

STATIC = {"static": True}


def namespace(tree: PyTree) -> Any:
    """NumPy, unless any of its arrays is JAX's."""
    for leaf in jax.tree.leaves(tree):
        if type(leaf) is not np.ndarray and isinstance(leaf, jax.Array):  # the first test is far quicker
            return jnp
    return np


def wrap_callables(config: object, *names: str) -> None:
    """Make the plain functions among a frozen dataclass's fields into pytrees."""
    for name in names:
        value = getattr(config, name)
        if callable(value) and jax.tree_util.all_leaves([value]):
            object.__setattr__(config, name, jax.tree_util.Partial(value))


def unwrap(function: Any) -> Any:
    """The plain function inside a `Partial`."""
    return getattr(function, "func", function)


def length(tree: PyTree) -> int:
    return jax.tree.leaves(tree)[0].shape[0]


def device_count(tree: PyTree) -> int:
    """The size of the mesh that it lies on."""
    return max(jax.typeof(jax.tree.leaves(tree)[0]).sharding.mesh.size, 1)


def row_size(tree: PyTree) -> int:
    """How many numbers one row holds, over all the leaves."""
    return sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(tree))


def take(tree: PyTree, index: Any) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def select(condition: Array, chosen: T, other: T) -> T:
    return jax.tree.map(lambda a, b: jax.lax.select(condition, jnp.asarray(a), jnp.asarray(b)), chosen, other)


def changed_leaves(new: PyTree, old: PyTree) -> list[Array]:
    """Those of `new` that are not the very arrays of `old`."""
    return [leaf for leaf, was in zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True) if leaf is not was]


def choose(condition: Array, chosen: T, other: T) -> T:
    """As `select`, but by a branch, which gives the compiler no code to generate for each leaf.

    A branch copies its results, so what the two share stays out of it.
    """
    picked = iter(jax.lax.cond(condition, lambda: changed_leaves(chosen, other), lambda: changed_leaves(other, chosen)))
    return jax.tree.map(lambda one, two: one if one is two else next(picked), chosen, other)


@custom_vmap
def _anywhere(flag: Array) -> Array:
    """The flag; or under `vmap`, whether any member has it. A `cond` on this can skip work for a whole sweep."""
    return flag


@_anywhere.def_vmap
def _in_any_member(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return _anywhere(flags.any()), False


def only_if(wanted: Array, change: Callable[[PyTree], PyTree], value: PyTree) -> PyTree:
    """`change(value)` or `value`. A sweep skips the work if none of its members wants it."""
    return jax.lax.cond(_anywhere(wanted), lambda: choose(wanted, change(value), value), lambda: value)


def one_or_other(is_first: Array, first: Callable[[], T], second: Callable[[], T]) -> T:
    """As `lax.cond`, but a sweep runs only the branches that a member takes, and tangents can pass through them."""
    first, second = jax.jit(first), jax.jit(second)  # so that each is traced once
    zeros = jax.tree.map(jnp.zeros_like, first.eval_shape())
    one = jax.lax.cond(_anywhere(is_first), first, lambda: zeros)
    return select(is_first, one, jax.lax.cond(_anywhere(~is_first), second, lambda: zeros))


def all_finite(tree: PyTree) -> Array:
    """Leaves of one shape share a reduction, as each is a kernel to compile."""
    by_shape: dict[tuple[int, ...], Array] = {}
    for leaf in jax.tree.leaves(tree):
        by_shape[leaf.shape] = by_shape.get(leaf.shape, True) & jnp.isfinite(leaf)
    return functools.reduce(jnp.logical_and, [flags.all() for flags in by_shape.values()])


def working_dtype(particles: PyTree) -> Any:
    """Arithmetic is done in the particles' precision, and in float32 at the least."""
    return jnp.result_type(jnp.float32, *(leaf.dtype for leaf in jax.tree.leaves(particles)))


def cast_like(tree: PyTree, like: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf, model: jnp.asarray(leaf, model.dtype), tree, like)


def flatten(particles: PyTree) -> Any:
    """Particles as one matrix, M × p, in the working dtype. It is NumPy's if they are."""
    columns = [leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(particles)]
    return namespace(particles).concatenate(columns, axis=1, dtype=working_dtype(particles))


def unflatten(theta: Any, like: PyTree) -> PyTree:
    """The rows of `theta` shaped as the particles `like`, still in the working dtype."""
    leaves, structure = jax.tree.flatten(like)
    ends = np.cumsum([math.prod(leaf.shape[1:]) for leaf in leaves[:-1]], dtype=int)
    pieces = namespace(theta).split(theta, ends, axis=1)
    shaped = [piece.reshape(len(theta), *leaf.shape[1:]) for piece, leaf in zip(pieces, leaves, strict=True)]
    return jax.tree.unflatten(structure, shaped)


def per_row(values: Array, like: Array) -> Array:
    """One value per row, shaped to broadcast against `like`."""
    return values.reshape(values.shape + (1,) * (like.ndim - 1))


def row_sums(values: Array) -> Array:
    return values.reshape(len(values), -1).sum(axis=1)


def row_dots(a: Array, b: Array) -> Array:
    return jnp.sum(a * b, axis=1)


def rounding(*terms: Array) -> Array:
    """About the most that rounding adds to a sum of these terms, each itself a mean."""
    return 4 * jnp.finfo(terms[0].dtype).eps * sum(map(abs, terms))


def quotient(a: Scalar, b: Array, otherwise: Scalar = 0.0) -> Array:
    """`a/b` where `b` is positive. It makes no NaN on the way, at which `checkify` would raise an alarm."""
    xp = namespace((a, b, otherwise))
    return xp.where(b > 0, a / xp.where(b > 0, b, 1), otherwise)


def safe_sqrt(value: Scalar) -> Array:
    """A square root whose derivative at 0 is 0, not NaN."""
    return jnp.where(value == 0, 0, jnp.sqrt(jnp.where(value == 0, 1, value)))


def widened(particles: PyTree) -> PyTree:
    """The particles in the working dtype."""
    return jax.tree.map(lambda leaf: leaf.astype(working_dtype(particles)), particles)
