"""What each solver alone remembers. The fields' names are keys of a checkpoint: see `_io.migrations`."""

from typing import Any, NamedTuple

from jax import Array

from pdajax._base.trees import PyTree


class PDAMemory(NamedTuple):
    residuals: Array  # the running sums that the lead is chosen from
    x: PyTree = None  # on a stream, the inputs of every slot of the history


class EFPMemory(NamedTuple):
    average: Any  # of past predictions
    mass: Array  # the weight that they carry


class AugmentedMemory(NamedTuple):
    root_inertia: Array


class WarmUpMemory(NamedTuple):
    """Running means, which stand in for a fixed sample where a step has only one batch."""

    scale: Array
    slope: Array  # the energy's fall along the offset


class ConicMemory(NamedTuple):
    weights: Array
    carried: Array  # the lowest points of the last search
    ballast: Any = None  # always. Pickles and Flax's files hold this field


def from_fields(fields: dict[str, Any]) -> Any:
    """The memory that has these fields, as a pickle of release 0.1 holds it."""
    kinds: tuple[Any, ...] = PDAMemory, EFPMemory, AugmentedMemory, ConicMemory
    return next((kind(**fields) for kind in kinds if kind._fields[0] in fields), None)
