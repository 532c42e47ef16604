"""What our solvers carry from one outer step to the next."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import register_dataclass

from pdajax._base.compile import PER_EXAMPLE, PER_PARTICLE
from pdajax._base.status import Status
from pdajax._base.trees import STATIC, PyTree, working_dtype
from pdajax._solvers.memories import EFPMemory, from_fields

STRETCHES = 4  # of recent steps, whose mean energies `tolerance` compares


class Record(NamedTuple):
    """What the driver and the status need to know of a run, whichever solver made it."""

    entropic: Array  # whether the solver heeds λ₂
    anneal: Array  # the multiple of λ₂ at which the last step ran
    acceptance: Array  # the share of the last step's moves that were kept. In a warm-up, 1 while its jumps go on
    energies: Array  # over the latest stretches, newest first, or 0 before `tolerance` has watched one

    def with_short_memory(self) -> "Record":
        """So that a new kind of move gets two stretches to show what it gains, before a tolerance can stop it."""
        return self._replace(energies=self.energies.at[STRETCHES // 2 :].set(0))


def first_record(zero: Any, *, entropic: bool) -> Record:
    """`zero` gives the working dtype, and the axes of a sweep."""
    one = jnp.ones_like(zero)
    return Record(jnp.full(one.shape, entropic), one, one, jnp.zeros((*one.shape, STRETCHES), one.dtype))


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class State:
    """Plain arrays only, so that it can be saved. These names are the keys of a checkpoint: see `_io.migrations`."""

    particles: PyTree = field(metadata=PER_PARTICLE)
    dual: Any = field(metadata=PER_EXAMPLE)  # g; on a stream, one entry for each slot of PDA's history; or None
    step: Array  # outer steps completed
    status: Array
    seed: Array
    offset: Array  # t₀
    chain: Any  # the sampler's memory, if there is a sampler
    outputs: Any = field(metadata=PER_EXAMPLE)  # predictions on every example, or on the next step's batch; or None
    info: dict[str, Array]  # the trace's row for this state
    memory: Any  # one of `memories`, or None
    record: Record
    multipliers: Any = None  # of the constraints, if there are any
    independent: bool = field(default=False, metadata=STATIC)  # each particle is drawn from a dual, with noise

    @property
    def weights(self) -> Array | None:
        """The particles' masses, if the solver moves them."""
        return getattr(self.memory, "weights", None)

    @property
    def is_warming_up(self) -> Any:
        """Whether the run is in `augmented.warm_up`. Its risk is then that of a fixed sample, and its dual is stale."""
        return np.False_ if self.chain is None else (self.chain.curvature == 0) & (self.chain.noise > 0)

    def energy(self, problem: Any) -> Array:
        """As the trace has it."""
        return self.info["risk"] + problem.lambda1 * self.info["regularizer"]

    def without_rows(self) -> "State":
        """With nothing that has an entry for each example. `resume` and `certify` rebuild those from the particles."""
        memory = self.memory._replace(average=None) if isinstance(self.memory, EFPMemory) else self.memory
        return replace(self, dual=None, outputs=None, memory=memory)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """A pickle of release 0.1 holds its memory as a dict, and may have no record."""
        if "record" not in fields:
            record = first_record(fields["offset"], entropic=fields["chain"] is not None)
            fields = fields | {"record": record, "independent": "residual" in fields["info"] or "x" in fields["memory"]}
        if isinstance(fields["memory"], dict):
            fields = fields | {"memory": from_fields(fields["memory"])}
        self.__dict__.update(fields)


def bare_state(particles: PyTree, *, entropic: bool = True) -> State:
    """A state that holds nothing but particles."""
    zero = jnp.zeros((), working_dtype(particles))
    return State(
        particles=particles,
        dual=None,
        step=jnp.int32(0),
        status=jnp.int32(Status.OK),
        seed=jnp.zeros(2, jnp.uint32),
        offset=zero,
        chain=None,
        outputs=None,
        info={},
        memory=None,
        record=first_record(zero, entropic=entropic),
    )
