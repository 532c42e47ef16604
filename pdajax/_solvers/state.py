"""What our solvers carry from one outer step to the next."""

from dataclasses import dataclass
from typing import Any

from jax import Array
from jax.tree_util import register_dataclass

from pdajax._trees import PyTree


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class State:
    """Plain arrays only, so that it can be saved. These names are the keys of a checkpoint."""

    particles: PyTree
    dual: Any  # g; on a stream, one entry for each slot of PDA's history, or None
    step: Array  # outer steps completed
    status: Array
    seed: Array
    offset: Array  # t₀
    chain: Any  # the sampler's memory, if there is a sampler
    outputs: Array  # the predictions on the watched rows: all of them, or the next step's batch
    info: dict[str, Array]  # the trace's row for this state
    memory: dict[str, PyTree]  # whatever one solver alone needs
