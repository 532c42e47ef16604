"""What the command's user can do about a run: edit a config, and resume or start again."""

import math
import shlex
from pathlib import Path

from pdajax._base.status import Status
from pdajax._cli import folder as files
from pdajax._cli.config import Config

SLIGHT = 0.01  # particle noise, as a share of the objective, that is too small to matter


def to_resume(folder: Path) -> str:
    return f"pdajax run --resume {shlex.quote(str(folder))}"


def remedies(config: Config, folder: Path) -> dict[Status, str]:
    path = folder / files.CONFIG
    again = f"Edit {path}, and start again with: pdajax run {shlex.quote(str(path))}"
    if config.solver.name == "gradient_descent":
        steadier = "Lower solver.step_size."
    elif config.sampler.step_size is not None:
        steadier = "Remove sampler.step_size, to have it measured."
    elif config.solver.offset is not None:
        steadier = "Remove solver.offset, to have it measured."
    else:
        steadier = "Raise model.lambda1, or lower model.scale."
    if config.solver.name == "augmented":
        freer = "Raise model.lambda2 or model.num_particles."
    else:
        freer = "Remove the [solver] and [sampler] tables: the default solver moves particles between wells."
    return {
        Status.DIVERGED: f"{steadier} {again}",
        Status.NOT_CONVERGED: f"Raise solver.num_steps{', and lower solver.tolerance,' if config.tolerance else ''} "
        f"in {path}, and go on with: {to_resume(folder)}",
        Status.NOT_MIXED: f"{freer} {again}",
    }


def describe_noise(share: float, num_particles: int) -> str:
    """The noise falls as 1 over the number of particles. It says nothing of what a wider network could fit."""
    cost = f"the jitter of {num_particles} particles adds {share:.1%} to the objective"
    if share <= SLIGHT:
        return cost
    more = num_particles * 2 ** math.ceil(math.log2(share / SLIGHT))
    return f"{cost}. With model.num_particles = {more} it would add under {SLIGHT:.0%}"
