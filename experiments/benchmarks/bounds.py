"""How far the energy's lower bound lies below the best network, and how much a far longer search takes off it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import pdajax
import tasks
from benchmarks.measure import header, row
from pdajax._base.trees import flatten
from pdajax._exchange.rounds import CARRIED
from pdajax._exchange.tiled import Tiled
from pdajax._objectives.prepare import prepare

TASKS = "circles", "breast_cancer", "teacher", "friedman", "concrete", "diabetes", "power_plant", "digits"
SEARCHES = 160  # ten times as many as the bound rests on


@jax.jit
def searched_again(problem: Any, particles: Any, weights: Array, count: int) -> Array:
    """The bound at the same network, from `count` new searches."""
    program = Tiled(jnp, problem, particles)
    at = program.iterate(flatten(particles), weights, program.lower)

    def once(index: Array, past: tuple[Array, Array]) -> tuple[Array, Array]:
        found = program.search(at, past[1], jax.random.fold_in(jax.random.key(2), index), program.search_tolerance(at))
        return jnp.minimum(past[0], found.bound), found.points[:CARRIED]

    return lax.fori_loop(0, count, once, (at.energy, at.points[:CARRIED]))[0]


def measure(name: str, quick: bool = False) -> None:
    task = getattr(tasks, name)()
    solution = tasks.run(task, pdajax.AugmentedPDA(), 5 if quick else 100, jax.random.key(0), 128)
    found = pdajax.certify_energy(task[0], solution, key=jax.random.key(1), num_steps=100 if quick else 2500)
    again = searched_again(*prepare(task[0], found.particles), found.weights, 2 if quick else SEARCHES)
    below = (f"{1 - bound / found.best_energy:.1%}" for bound in (found.lower_bound, min(again, found.lower_bound)))
    row(name, f"{found.energy:.4g}", f"{found.best_energy:.4g}", np.count_nonzero(found.weights), *below)


def main(quick: bool) -> None:
    header("task", "run", "best network", "its particles", "bound lies below it by", "after ten times the search")
    for name in TASKS[:1] if quick else TASKS:
        measure(name, quick)
