"""What follows a search: births, a slide and perhaps Newton's method."""

from jax import Array

from pdajax._objectives.lagrangian import Multipliers, lagrangian
from pdajax._objectives.objective import Objective
from pdajax._weighted.cliffs import walled_at_cliffs
from pdajax._weighted.finish import finished
from pdajax._weighted.improve import admit, slide, with_own_lengths
from pdajax._weighted.network import Weighted
from pdajax._weighted.region import Region
from pdajax._weighted.search import Found


def descended(
    objective: Objective,
    multipliers: Multipliers | None,
    region: Region,
    network: Weighted,
    found: Found,
    key: Array,
    num_steps: Array | int,
    *,
    finishes: bool = False,
) -> tuple[Weighted, Multipliers | None, Array]:
    """The network's energy must be that for these multipliers. Also counts the gradients.

    With constraints it always ends by Newton's method, as a slide alone crawls along the valley that they make.
    """
    felt = lagrangian(objective, multipliers)
    network = admit(felt, network, found, key)
    region = walled_at_cliffs(felt, region, network)
    region = with_own_lengths(felt, region, network) if finishes else region
    network, gradients = slide(felt, region, network, num_steps)
    if multipliers is None and not finishes:
        return network, None, gradients
    network, multipliers, more = finished(objective, multipliers, region, network)
    return network, multipliers, gradients + more
