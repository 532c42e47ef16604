"""The values in which a NaN makes the result NaN.

At the points that count, those hold no NaN. Knowing that matters where a function tests for NaN only to pass it on, as
`softplus` and `logsumexp` do: intervals alone can't tell that the branch for NaN gives no number.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from pdajax._bounds.intervals.functions import FUNCTIONS
from pdajax._bounds.intervals.steps import Step

# A NaN in an operand is a NaN at the same place in the result,
ENTRYWISE = {
    *FUNCTIONS,
    *("add", "add_any", "sub", "neg", "mul", "div", "rsqrt", "exp2", "log2", "one_minus_square", "max", "min", "clamp"),
    *("convert_element_type", "copy", "stop_gradient"),
}
# or somewhere in it.
SOMEWHERE = {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "concatenate", "stack", "rev"),
    *("reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "cumsum", "dot_general"),
}


def _passes_nan(step: Step, constants: dict[int, Any]) -> bool:
    """Whether it is of those kinds. A constant 0 in a matrix product leaves an entry out, and `NaN⁰` is 1."""
    name, has_zero = step.equation.primitive.name, lambda slot: slot in constants and not np.all(constants[slot])
    if name == "dot_general":
        return not any(map(has_zero, step.inputs))
    if name == "pow":
        return step.inputs[1] in constants and not has_zero(step.inputs[1])
    if name == "integer_pow":
        return step.equation.params["y"] != 0
    return name in ENTRYWISE | SOMEWHERE and jnp.issubdtype(step.equation.outvars[0].aval.dtype, jnp.floating)


def strict_slots(steps: list[Step], constants: dict[int, Any], result: int) -> set[int]:
    sources: dict[int, set[int]] = {}  # for each slot, those whose NaN it has at the same place
    for step in steps:
        name, inputs = step.equation.primitive.name, [sources.get(slot, set()) | {slot} for slot in step.inputs]
        if name == "select_n":
            sources[step.outputs[0]] = set.intersection(*inputs[1:])
        elif name not in SOMEWHERE and _passes_nan(step, constants):
            sources[step.outputs[0]] = set.union(*inputs)
    strict = {result}
    for step in reversed(steps):
        if step.outputs[0] in strict:
            strict.update(step.inputs if _passes_nan(step, constants) else sources.get(step.outputs[0], ()))
    return strict
