"""Users' functions, traced and checked against the shapes that they must take and return."""

from typing import Any

import jax

from pdajax._base.traced import Untraceable, traced
from pdajax._base.trees import PyTree


def one_row(tree: PyTree, dtype: Any = None) -> PyTree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], dtype or leaf.dtype), tree)


def shapes(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.shape, tree)


@jax.jit
def _call(function: Any, *arguments: PyTree) -> Any:
    with jax.numpy_dtype_promotion("standard"):
        return function(*arguments)


def result_form(function: Any, *arguments: PyTree) -> Any:
    """Of a function that has been `traced`."""
    return _call.eval_shape(function, *arguments)


def check_real(name: str, result: PyTree) -> None:
    if any(leaf.dtype.kind == "c" for leaf in jax.tree.leaves(result)):
        raise ValueError(
            f"The {name} returns complex numbers, but must return real ones. For a vector of both parts, return "
            "jnp.stack([value.real, value.imag]), and stack any targets likewise."
        )


def explained(error: Exception) -> str:
    """An error of a user's function. A `KeyError` says nothing but the key."""
    return f"it reads {error}, which isn't there" if type(error) is KeyError else str(error)


def checked_function(name: str, function: Any, *arguments: PyTree, of: str = "particles") -> Any:
    """The function, traced for arguments of this form."""
    try:
        function = traced(name, function, *arguments)
        result = result_form(function, *arguments)
    except Untraceable:
        raise
    except (TypeError, ValueError, IndexError, KeyError) as error:
        raise ValueError(f"The {name} can't take {of} of shape {shapes(arguments[0])}: {explained(error)}") from error
    check_real(name, result)
    return function


def scalar_function(name: str, function: Any, *arguments: PyTree, of: str = "particles") -> Any:
    function = checked_function(name, function, *arguments, of=of)
    if (shape := shapes(result_form(function, *arguments))) != ():
        raise ValueError(f"The {name} must return a scalar, but gave shape {shape}.")
    return function
