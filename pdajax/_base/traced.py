"""Users' functions, as what they trace to.

JAX keeps a compiled program under the identity of the functions in it. That is wrong when a function reads a global
that has since changed, and wasteful when it has only been defined again. So every entry point traces the user's
functions anew, once, on one particle. Programs are kept under those jaxprs, and the arrays and floats in them become
arguments.
"""

import functools
import types
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Var
from jax.sharding import get_abstract_mesh
from jax.tree_util import Partial, register_dataclass

from pdajax._base.checks import validating
from pdajax._base.compile import arithmetic
from pdajax._base.jaxprs import fingerprint, has_callback
from pdajax._base.trees import STATIC, PyTree

NEEDS_VALUES = {
    jax.errors.TracerBoolConversionError: "it branches on a value, as `if`, `and` and `max` do. Write "
    "jnp.where(condition, a, b), `&` or jnp.maximum",
    jax.errors.TracerArrayConversionError: "it passes a value to NumPy, or indexes a NumPy array with one. Write "
    "jax.numpy's function, such as jnp.exp for np.exp, and jnp.asarray(table)[index]",
    jax.errors.TracerIntegerConversionError: "it uses a value as a Python index or count. Index a JAX array, and loop "
    "with jax.lax.fori_loop",
    jax.errors.NonConcreteBooleanIndexError: "it picks entries by a mask. Write jnp.where(mask, values, 0)",
    jax.errors.ConcretizationTypeError: "it makes a Python number of a value, as float() and the math module do. "
    "Return the array itself, and write jax.numpy's function, such as jnp.exp for math.exp",
}


class Untraceable(TypeError, ValueError):
    """A function that needs the values of its arguments."""


@dataclass(frozen=True)
class TracedProgram:
    """Two are equal if they compute the same."""

    identity: Hashable = field(hash=False, repr=False)  # too long to be hashed at every call
    arguments: Hashable  # their structure, and the shape and dtype of each leaf
    run: Callable[[Any, PyTree], PyTree] = field(compare=False, repr=False)  # of the constants and the arguments


@register_dataclass
@dataclass(frozen=True)
class Traced:
    """A function of arguments of one form."""

    constants: Any
    program: TracedProgram = field(metadata=STATIC)

    def __call__(self, *arguments: PyTree) -> PyTree:
        if (found := _signature(arguments)) != self.program.arguments:
            raise TypeError(f"The function was traced for {self.program.arguments}, and can't take {found}.")
        return self.program.run(self.constants, arguments)


def _signature(arguments: PyTree) -> Hashable:
    leaves, structure = jax.tree.flatten(arguments)
    return structure, tuple((form.shape, form.dtype) for form in map(_form, leaves))


def _form(leaf: Any) -> jax.ShapeDtypeStruct:
    """With no sharding."""
    found = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(found.shape, found.dtype, weak_type=found.weak_type)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float)


def _is_users(node: Any) -> bool:
    """Whether this node of a pytree is code that may change. The library's own reads no global and has no closure."""
    if isinstance(node, Partial):
        function = node.func
        is_plain = isinstance(function, types.FunctionType) and not function.__closure__
        return not (is_plain and function.__globals__.get("__name__", "").startswith("pdajax."))
    is_data = _is_array(node) or type(node) in (tuple, list, dict, types.NoneType)
    return not (is_data or type(node).__module__.startswith("pdajax."))


def is_fixed(function: Any) -> bool:
    """Whether its structure and its leaves say all that it does, so that it needs no tracing."""
    return not any(map(_is_users, jax.tree.leaves(function, is_leaf=_is_users)))


def traced(name: str, function: Any, *arguments: PyTree) -> Any:
    """The function as it is now, for arguments of this form. `name` is what a message calls it."""
    function = Partial(function) if jax.tree_util.all_leaves([function]) else function
    if is_fixed(function):
        return function
    leaves, structure = jax.tree.flatten(function)
    arrays = {place: leaf for place, leaf in enumerate(leaves) if _is_array(leaf)}

    def call(arrays: dict[int, Any], arguments: PyTree) -> PyTree:
        return jax.tree.unflatten(structure, [arrays.get(place, leaf) for place, leaf in enumerate(leaves)])(*arguments)

    try:
        with arithmetic(), validating():  # whose verdicts belong to this trace alone
            closed, results = jax.make_jaxpr(call, return_shape=True)(*jax.tree.map(_form, (arrays, arguments)))
    except tuple(NEEDS_VALUES) as error:
        advice = next(advice for kind, advice in NEEDS_VALUES.items() if isinstance(error, kind))
        raise Untraceable(f"The {name} can't take the arrays that JAX traces it with: {advice}.") from error
    forms, owner = _signature(arguments), structure if has_callback(closed) else None
    if not get_abstract_mesh().empty:
        # A jaxpr from under `set_mesh` or `shard_map` holds for one sharding alone. So it only names the program.
        return Traced(arrays, TracedProgram((fingerprint(closed), jax.tree.structure(results), owner), forms, call))
    jaxpr, constants = _with_constants_as_inputs(closed)
    run = functools.partial(_evaluate, jaxpr, shape := jax.tree.structure(results))
    values = [*map(_as_argument, constants), *arrays.values()]
    return Traced(values, TracedProgram((fingerprint(jaxpr), shape, owner), forms, run))


def _evaluate(jaxpr: Any, results: Any, constants: list[Any], arguments: PyTree) -> PyTree:
    return jax.tree.unflatten(results, jax.core.eval_jaxpr(jaxpr, [], *constants, *jax.tree.leaves(arguments)))


def _with_constants_as_inputs(closed: Any) -> tuple[Any, list[Any]]:
    """Integers stay in the program, and so do exponents, which the compiler turns into products and roots."""
    jaxpr, inputs, constants = closed.jaxpr, list(closed.jaxpr.constvars), list(closed.consts)

    def as_input(atom: Any) -> Any:
        form = atom.aval
        if not isinstance(atom, Literal) or not (form.shape or jnp.issubdtype(form.dtype, jnp.inexact)):
            return atom
        inputs.append(Var(form))
        constants.append(atom.val if form.shape else np.asarray(atom.val, form.dtype))
        return inputs[-1]

    def operands(equation: Any) -> list[Any]:
        if equation.primitive.name == "pow":
            return [as_input(equation.invars[0]), equation.invars[1]]
        return list(map(as_input, equation.invars))

    steps = [equation.replace(invars=operands(equation)) for equation in jaxpr.eqns]
    outputs = list(map(as_input, jaxpr.outvars))
    return jaxpr.replace(constvars=[], invars=[*inputs, *jaxpr.invars], outvars=outputs, eqns=steps), constants


def _as_argument(constant: Any) -> Any:
    """NumPy's arrays are copied: JAX would not see a change in place, for as long as its own conversion lived.

    So are those that are tied to a device, which may not be the particles'.
    """
    if not isinstance(constant, jax.Array):
        return np.array(constant)
    is_tied = not isinstance(constant, jax.core.Tracer) and constant.committed
    return jax.device_get(constant) if is_tied else constant
