"""Reading jaxprs: their equations, and a fingerprint that two share only if they compute the same."""

import functools
import hashlib
import numbers
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import DebugInfo, Jaxpr, Literal, Var
from jax.sharding import AbstractMesh, Mesh

CUSTOM_DERIVATIVES = "custom_jvp_call", "custom_vjp_call"
CALLS = "jit", "closed_call", "core_call", "eval_jaxpr", "remat2", "checkpoint", *CUSTOM_DERIVATIVES
CLOSURE_DEPTH = 4  # of functions within functions. JAX wraps a callback in two, and a closure may hold itself

_known: weakref.WeakKeyDictionary[Any, dict[bool, Hashable]] = weakref.WeakKeyDictionary()


def equations(program: Any, into_rules: bool = True) -> Iterator[Any]:
    """Those of a jaxpr, and of those that it calls, such as a `jit`, a loop or a function with a custom derivative."""
    for equation in program.eqns:
        yield equation
        for parameter in jax.tree.leaves(equation.params):
            if hasattr(parameter, "eqns") and (into_rules or equation.primitive.name != "custom_jvp_call"):
                yield from equations(parameter, into_rules)


def called_by(equation: Any) -> Any:
    """The jaxpr of its value, if it does no more than call one."""
    is_call = equation.primitive.name in CALLS
    return next(value for value in equation.params.values() if hasattr(value, "eqns")) if is_call else None


def apply(equation: Any, operands: list[Any]) -> list[Any]:
    """The results of one equation."""
    inputs, outputs = ([Var(atom.aval) for atom in atoms] for atoms in (equation.invars, equation.outvars))
    alone = [equation.replace(invars=inputs, outvars=outputs)]
    info = DebugInfo("pdajax", equation.primitive.name, None, None)
    return list(jax.core.eval_jaxpr(Jaxpr([], inputs, outputs, alone, equation.effects, info), [], *operands))


def interpret(program: Any, arguments: list[Any], rule: Callable[[Any, list[Any]], list[Any]]) -> list[Any]:
    """Evaluate a jaxpr, with `rule(equation, operands)` in place of `apply`."""
    jaxpr = getattr(program, "jaxpr", program)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(program, "consts", ()), *arguments], strict=True))

    def read(atoms: Any) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, rule(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def fingerprint(program: Any, with_derivatives: bool = True) -> Hashable:
    """It covers the values of constants, and what any custom derivative traces to."""
    known = _known.setdefault(program, {})
    if with_derivatives not in known:
        known[with_derivatives] = _of_jaxpr(program, with_derivatives)
    return known[with_derivatives]


def has_callback(program: Any) -> bool:
    """Whether it holds a Python function, of which a fingerprint knows only the numbers and strings in its closure."""
    calls = (equation for equation in equations(program) if equation.primitive.name not in CUSTOM_DERIVATIVES)
    return any(_callback(value) is not None for call in calls for value in jax.tree.leaves(call.params))


def _of_jaxpr(program: Any, with_derivatives: bool) -> Hashable:
    jaxpr = getattr(program, "jaxpr", program)
    places: dict[Any, int] = {}

    def declare(variables: Any) -> Hashable:
        for variable in variables:
            places[variable] = len(places)
        return tuple(variable.aval for variable in variables)

    def read(atoms: Any) -> Hashable:
        return tuple((atom.aval, _of_array(atom.val)) if isinstance(atom, Literal) else places[atom] for atom in atoms)

    inputs = declare([*jaxpr.constvars, *jaxpr.invars]), tuple(map(_of_array, getattr(program, "consts", ())))
    steps = tuple(
        (step.primitive, read(step.invars), _of_parameters(step, with_derivatives), declare(step.outvars))
        for step in jaxpr.eqns
    )
    return inputs, steps, read(jaxpr.outvars)


def _of_array(array: Any) -> Hashable:
    if isinstance(array, jax.core.Tracer):
        return object()
    if jax.dtypes.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    array = np.asarray(array)
    return array.dtype, array.shape, hashlib.blake2b(array.tobytes()).digest()


def _of_parameters(equation: Any, with_derivatives: bool) -> Hashable:
    if equation.primitive.name not in CUSTOM_DERIVATIVES:
        return _of_value(equation.params, with_derivatives)
    value = fingerprint(equation.params["call_jaxpr"], False)
    return value, with_derivatives and _of_derivative(equation)


def _of_derivative(equation: Any) -> Hashable:
    """A rule is Python code, which may read a number that the value doesn't depend on. So it is traced too."""
    forms = [jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in equation.invars]
    floats = [place for place, form in enumerate(forms) if jnp.issubdtype(form.dtype, jnp.inexact)]
    varied = [place for place in floats if place >= equation.params["num_consts"]]

    def derivative(*operands: Any) -> Any:
        def call(changed: dict[int, Any]) -> list[Any]:
            results = apply(equation, [changed.get(place, one) for place, one in enumerate(operands)])
            return [one for one in results if jnp.issubdtype(one.dtype, jnp.inexact)]

        at = {place: operands[place] for place in varied}
        if equation.primitive.name == "custom_jvp_call":
            return jax.jvp(call, (at,), (at,))
        results, back = jax.vjp(call, at)
        return results, back(results)

    try:
        return fingerprint(jax.make_jaxpr(derivative)(*forms), False)
    except Exception:  # a rule may refuse, as those that forbid a derivative do
        return None


def _of_value(value: Any, with_derivatives: bool) -> Hashable:
    if hasattr(value, "eqns"):
        return fingerprint(value, with_derivatives)
    if isinstance(value, dict):
        return tuple((name, _of_value(entry, with_derivatives)) for name, entry in value.items())
    if isinstance(value, tuple | list):
        return tuple(_of_value(entry, with_derivatives) for entry in value)
    if isinstance(value, float | np.ndarray | jax.Array):
        return _of_array(value)
    if _is_function(value):
        return tuple(_captured(_callback(value), CLOSURE_DEPTH))
    return value if isinstance(value, Hashable) else repr(value)


def _is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, type | Mesh | AbstractMesh)


def _callback(value: Any) -> Any:
    """Equinox's are made anew in each trace of a model by diffrax, and only raise errors. So they don't count."""
    function = getattr(value, "callback_func", value)
    is_own = _is_function(value) and not str(getattr(function, "__module__", "")).startswith("equinox.")
    return function if is_own else None


def _captured(value: Any, depth: int) -> Iterator[Hashable]:
    if isinstance(value, numbers.Number | str | np.ndarray):
        yield _of_array(value)
    elif depth and isinstance(value, functools.partial):
        yield from _captured((value.func, *value.args, *value.keywords.values()), depth)
    elif isinstance(value, tuple):
        for entry in value:
            yield from _captured(entry, depth - 1)
    elif depth > 0 and hasattr(value, "__code__"):
        yield value.__code__
        cells = (cell.cell_contents for cell in value.__closure__ or ())
        yield from _captured((*cells, *(value.__defaults__ or ())), depth)
