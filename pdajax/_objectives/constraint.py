"""A constraint as the user states it, and its checks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array
from jax.tree_util import register_dataclass

from pdajax._base.checks import as_arrays, cast, require
from pdajax._base.trees import PyTree, working_dtype, wrap_callables
from pdajax._objectives.forms import checked_function, one_row, result_form, shapes


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Constraint:
    """`lower ≤ E_q function(θ) ≤ upper`. Pass a list of them as an objective's `constraints`.

    `ConicDescent`, `MFLD` and `AugmentedPDA` honour them.

    Attributes:
        function: Of one particle. Returns a scalar or an array.
        lower: A number, or an array that broadcasts to the function's shape. `None` or `-inf` is no limit.
        upper: The same. Equal ends make an equality.

    Example:
        ```python
        unit_power = pdajax.Constraint(function=lambda theta: theta @ theta, upper=1.0)
        ```
    """

    function: Callable[[PyTree], Array]
    lower: Any = None
    upper: Any = None

    def __post_init__(self) -> None:
        wrap_callables(self, "function")


def _end(name: str, given: Any, otherwise: float, shape: tuple[int, ...], dtype: Any) -> Any:
    end = as_arrays(name, otherwise if given is None else list(given) if isinstance(given, tuple) else given)
    sizes = getattr(end, "shape", None)
    if sizes is None or len(sizes) > len(shape) or any(a not in (1, b) for a, b in zip(sizes[::-1], shape[::-1])):  # noqa: B905
        raise ValueError(f"{name} has shape {shapes(end)}, which doesn't fit the function's shape, {shape}.")
    end = cast(end, dtype) + np.zeros(shape, dtype)
    message = f"{name} must be a number, or {otherwise} for no limit; got {given}."
    require(lambda end: (abs(end) < np.inf) | (end == otherwise), end, message=lambda *_: message)
    return np.asarray(end) if isinstance(end, np.generic) else end


def _prepared(name: str, constraint: Any, particles: PyTree) -> Constraint:
    if not isinstance(constraint, Constraint) or not callable(constraint.function):
        raise TypeError(f"{name} must be a pdajax.Constraint of a function, got {constraint!r}.")
    if constraint.lower is None and constraint.upper is None:
        raise ValueError(f"{name} has neither a lower nor an upper end, so it would constrain nothing.")
    dtype = working_dtype(particles)
    function = checked_function(f"function of {name}", constraint.function, one_row(particles, dtype))
    form = result_form(function, one_row(particles, dtype))
    if not getattr(form, "size", 0):
        raise ValueError(f"The function of {name} must return a scalar or one array, but gave {shapes(form)}.")
    lower = _end(f"{name}.lower", constraint.lower, -np.inf, form.shape, dtype)
    upper = _end(f"{name}.upper", constraint.upper, np.inf, form.shape, dtype)
    message = f"{name} has its lower above its upper: {constraint.lower} and {constraint.upper}."
    require(lambda lower, upper: lower <= upper, lower, upper, message=lambda *_: message)
    return Constraint(function=function, lower=lower, upper=upper)


def prepare_constraints(constraints: Any, particles: PyTree) -> tuple[Constraint, ...]:
    """Each with both its ends, in its function's shape."""
    if not isinstance(constraints, list | tuple):
        raise TypeError(f"constraints must be a list of pdajax.Constraint, got {constraints!r}.")
    return tuple(_prepared(f"constraints[{index}]", one, particles) for index, one in enumerate(constraints))
