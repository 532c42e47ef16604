"""The shapes that users' functions take and return, found without running them."""

from typing import Any

import jax

from pdajax._trees import PyTree


def one_row(tree: PyTree, dtype: Any = None) -> PyTree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], dtype or leaf.dtype), tree)


def shapes(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.shape, tree)


@jax.jit
def _call(function: Any, *arguments: PyTree) -> Any:
    with jax.numpy_dtype_promotion("standard"):
        return function(*arguments)


def result_form(function: Any, *arguments: PyTree) -> Any:
    """It is cached, so a second solve doesn't trace the user's functions again."""
    return _call.eval_shape(function, *arguments)
