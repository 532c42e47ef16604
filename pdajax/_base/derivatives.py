"""Tools for giving a result a derivative of its own, or none."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from pdajax._base.trees import PyTree

Changes = dict[int, Array]  # tangents, under the places of their leaves. Those that are known to be 0 are left out


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)


def is_traced_float(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer) and _is_float(leaf)


def detached(tree: PyTree) -> PyTree:
    """With no derivative. Under `grad` alone, what was traced is then a plain array again."""
    return jax.tree.map(lambda leaf: lax.stop_gradient(leaf) if is_traced_float(leaf) else leaf, tree)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _refusing(reason: str, leaf: Array) -> Array:
    return leaf


@_refusing.defjvp
def _refuse(reason: str, *_: Any) -> NoReturn:
    raise ValueError(reason)


def refusing(reason: str, tree: PyTree) -> PyTree:
    """The same values. To differentiate them is an error, which gives this reason."""
    return jax.tree.map(lambda leaf: _refusing(reason, leaf) if is_traced_float(leaf) else leaf, tree)


def changes_of(tangents: PyTree) -> Changes:
    """From those that a rule with symbolic zeros is given."""
    leaves = ((i, one) for i, one in enumerate(jax.tree.leaves(tangents)) if not isinstance(one, SymbolicZero))
    return {i: one for i, one in leaves if jax.typeof(one).dtype != jax.dtypes.float0}


def change_in(function: Callable[[PyTree], PyTree], primals: PyTree, changes: Changes) -> PyTree:
    """The tangent of `function(primals)`. No work is spent on the leaves that don't change."""
    leaves, structure = jax.tree.flatten(primals)

    def of_changing(changing: Changes) -> PyTree:
        return function(jax.tree.unflatten(structure, [changing.get(i, leaf) for i, leaf in enumerate(leaves)]))

    return jax.jvp(of_changing, ({i: leaves[i] for i in changes},), (changes,))[1]


@jax.jit
def undefined(values: PyTree, changes: Changes) -> PyTree:
    """Tangents for these values that make NaN of any derivative that uses them, and of no other.

    A product with NaN would not do: in reverse mode, a value that goes unused may still get a cotangent of 0.
    """
    total = sum(jnp.sum(change) for change in changes.values())

    def tangent(value: Array) -> Array:
        return lax.custom_linear_solve(
            lambda vector: vector,
            jnp.broadcast_to(total, value.shape).astype(value.dtype),
            solve=lambda _, vector: vector + jnp.nan,
            transpose_solve=lambda _, cotangent: jnp.where(cotangent == 0, cotangent, jnp.nan),
        )

    return jax.tree.map(tangent, values)


@jax.jit
def _selected(values: PyTree, causes: list[Array]) -> PyTree:
    flag = sum(jnp.sum(cause) for cause in causes) > 0
    return jax.tree.map(lambda leaf: jnp.where(flag, leaf, leaf), values)


def mapped_with(values: PyTree, causes: PyTree) -> PyTree:
    """The same values, which `vmap` maps wherever it maps a cause. A rule's results must be, if its tangents are."""
    return _selected(values, detached(list(filter(is_traced_float, jax.tree.leaves(causes)))))


@jax.custom_jvp
def _depending(values: dict[int, Array], causes: list[Array]) -> dict[int, Array]:
    return values


@functools.partial(_depending.defjvp, symbolic_zeros=True)
def _depending_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    return primals[0], undefined(primals[0], changes_of(tangents))


def with_undefined_derivative(tree: PyTree, causes: PyTree) -> PyTree:
    """For results that were worked out from the `causes` with no derivative. Theirs is then NaN, and not 0."""
    if not (causes := list(filter(is_traced_float, jax.tree.leaves(causes)))):
        return tree
    leaves, structure = jax.tree.flatten(tree)
    floats = _depending(mapped_with({i: leaf for i, leaf in enumerate(leaves) if _is_float(leaf)}, causes), causes)
    return jax.tree.unflatten(structure, [floats.get(i, leaf) for i, leaf in enumerate(leaves)])
