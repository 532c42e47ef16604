"""The shapes that users' functions take and return, found without running them."""

from collections.abc import Iterator
from typing import Any

import jax

from pdajax._base.trees import PyTree

JUMPS = {"lt", "le", "gt", "ge", "sign", "floor", "ceil", "round", "rem", "argmax", "argmin"}  # JAX's primitives


def equations(program: Any) -> Iterator[Any]:
    """Those of a jaxpr, and of those that it calls, such as a `jit` or a `checkpoint`."""
    for equation in program.eqns:
        yield equation
        for parameter in jax.tree.leaves(equation.params):
            if hasattr(parameter, "eqns"):
                yield from equations(parameter)


def may_jump(function: Any, *arguments: PyTree) -> bool:
    return any(
        step.primitive.name in JUMPS for step in equations(jax.make_jaxpr(lambda *at: function(*at))(*arguments))
    )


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


def check_real(name: str, result: PyTree) -> None:
    if any(leaf.dtype.kind == "c" for leaf in jax.tree.leaves(result)):
        raise ValueError(
            f"The {name} returns complex numbers, but must return real ones. For a vector of both parts, return "
            "jnp.stack([value.real, value.imag]), and stack any targets likewise."
        )


def checked_form(name: str, function: Any, *arguments: PyTree, of: str = "particles") -> Any:
    try:
        result = result_form(function, *arguments)
    except (TypeError, ValueError, IndexError, KeyError) as error:
        raise ValueError(f"The {name} can't take {of} of shape {shapes(arguments[0])}: {error}") from error
    check_real(name, result)
    return result


def check_scalar(name: str, function: Any, *arguments: PyTree, of: str = "particles") -> None:
    if (shape := shapes(checked_form(name, function, *arguments, of=of))) != ():
        raise ValueError(f"The {name} must return a scalar, but gave shape {shape}.")
