"""How far a run may be from the best, in words, as far as that can be told in the time of a few fits."""

import math
from typing import Any, NamedTuple

import pdajax
from pdajax._bounds.certificate import SMALLEST_ISLAND
from pdajax._bounds.tempering import ISLANDS
from pdajax._cli import folder as files
from pdajax._cli.build import keys_of
from pdajax._cli.config import Config
from pdajax._cli.dataset import Dataset
from pdajax._exchange.tiled import BLOCK
from pdajax._objectives.prepare import objective_of

# Work is counted in gradients of one particle on all the rows. Timing it would make a run's output a matter of chance.
FITS = 3  # the work that certifying may take, over that of training
START_UP = 4e10  # multiplications, which take about as long as the compiling that every fit begins with
ACTIVATION = 30  # multiplications, which take about as long as one neuron's activation and its derivative
LEAST_STEPS, MOST_STEPS = 300, 2500  # of `certify_energy`: fewer give too loose a bound to read, and more add little
GAP_STEPS = 1000  # of `certify`


class Finding(NamedTuple):
    figures: dict[str, Any] | None
    words: str


def _training_work(config: Config, dataset: Dataset, solution: pdajax.Solution) -> float:
    rows = len(dataset.train.y)
    batch = min(config.solver.inner_batch_size or config.solver.batch_size or rows, rows)
    return float(solution.trace["grad_evals"][-1]) * config.model.num_particles * batch / rows


def _bound_steps(config: Config, dataset: Dataset, work: float) -> int:
    rows, inputs = dataset.train.x.shape
    start_up = START_UP / (rows * (inputs + (dataset.targets.num_outputs or 1) + ACTIVATION))
    return min(int(FITS * (work + start_up) / max(config.model.num_particles, BLOCK)), MOST_STEPS)


def _gap_work(num_particles: int) -> float:
    """Chains from the particles, and chains that first cool for half as long again."""
    return GAP_STEPS * (num_particles + 1.5 * max(num_particles, ISLANDS * SMALLEST_ISLAND))


def describe_bound(energy: float, lower_bound: float, best_energy: float, heat: float) -> str:
    if not math.isfinite(lower_bound):
        return "none, as the search found neurons that lower the energy without limit"
    lowest = max(lower_bound, 0)  # neither the losses nor the penalty can be negative
    room = 1 - lowest / energy
    words = (
        f"a search estimates that no network, however wide, has an energy below {lowest:.4g}, {room:.1%} lower.\n"
        f"  The best network found is {1 - best_energy / energy:.1%} lower."
    )
    if heat:
        words += f" About {min(heat / energy, room):.1%} is heat, the jitter that lambda2 gives the particles."
    return words


def _bound(config: Config, problem: pdajax.Problem, solution: pdajax.Solution, num_steps: int) -> Finding:
    found = pdajax.certify_energy(problem, solution, key=keys_of(config)[2], num_steps=num_steps)
    figures = {name: float(getattr(found, name)) for name in ("energy", "lower_bound", "best_energy")}
    is_hot = config.solver.name != "gradient_descent"
    figures["heat"] = float(objective_of(problem, solution.particles).heat) if is_hot else 0.0
    return Finding({name: files.finite(value) for name, value in figures.items()}, describe_bound(**figures))


def _gap(config: Config, problem: pdajax.Problem, solution: pdajax.Solution) -> Finding:
    try:
        found = pdajax.certify(problem, solution, key=keys_of(config)[2], num_steps=GAP_STEPS)
    except ValueError as error:  # the solver has no dual, or the particles are too few
        return Finding(None, f"none. {error}")
    figures = {"gap": files.finite(found.gap), "stderr": files.finite(found.stderr), "mixed": bool(found.mixed)}
    if not found.mixed:
        return Finding(figures, "none, as its chains have not mixed. A larger lambda2 helps them.")
    return Finding(figures, f"duality gap {float(found.gap):.2g} ± {float(found.stderr):.1g}, and the chains mixed")


def certify(config: Config, dataset: Dataset, problem: pdajax.Problem, solution: pdajax.Solution) -> dict[str, Finding]:
    """The bound on the energy; and the duality gap, if training was long enough to pay for that too."""
    if not config.certify:
        return {"bound": Finding(None, "none, as certify = false")}
    if solution.status == pdajax.Status.DIVERGED:
        return {"bound": Finding(None, "none, as the run diverged")}
    work = _training_work(config, dataset, solution)
    steps = config.certify_steps or _bound_steps(config, dataset, work)
    if steps < LEAST_STEPS and not config.certify_steps:
        advice = f"To have it anyway, put certify_steps = {MOST_STEPS} at the top of the run's config, and --resume."
        return {"bound": Finding(None, f"skipped, as it would take longer than {FITS} fits. {advice}")}
    findings = {"bound": _bound(config, problem, solution, steps)}
    particles = config.model.num_particles
    if FITS * work >= steps * max(particles, BLOCK) + _gap_work(particles):
        findings["certificate"] = _gap(config, problem, solution)
    return findings
