"""From a config to the library's objects."""

from dataclasses import fields, replace
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pdajax._base.trees import PyTree, length
from pdajax._cli.config import SAMPLERS, SOLVERS, Config, given
from pdajax._cli.dataset import Dataset, Part
from pdajax._objectives import Problem


def _options(section: str, keys: Any, kind: Any, name: str) -> dict[str, Any]:
    options = {key: value for key, value in given(keys).items() if key != "name"}
    for key in options.keys() - {entry.name for entry in fields(kind)}:
        raise ValueError(f"{section}.{key} doesn't apply to the {section} {name!r}.")
    return options


def make_solver(config: Config) -> Any:
    name, kind = config.solver.name, SOLVERS[config.solver.name]
    options = _options("solver", replace(config.solver, num_steps=None, tolerance=None), kind, name)  # for `solve`
    if name == "gradient_descent":
        if given(config.sampler) or "step_size" not in options:
            raise ValueError("The solver 'gradient_descent' needs solver.step_size, and takes no [sampler] keys.")
        return kind(**options)
    sampler = kind().sampler if config.sampler_name == "kinetic_langevin" else SAMPLERS[config.sampler_name]()
    settings = _options("sampler", config.sampler, sampler, config.sampler_name)
    return kind(sampler=replace(sampler, **settings), **options)


def with_values(config: Config, values: dict[str, Any]) -> Config:
    """The config with one member of its sweep filled in."""
    sections = {"friction": "sampler", "offset": "solver"}
    sections["step_size"] = "solver" if config.solver.name == "gradient_descent" else "sampler"
    for key, value in values.items():
        section = sections.get(key, "model")
        changes: dict[str, Any] = {section: replace(getattr(config, section), **{key: value})}
        config = replace(config, **changes)
    return config


def keys_of(config: Config) -> jax.Array:
    """One each for the particles, the run, the certificate and the search for λ₁."""
    return jax.random.split(jax.random.key(config.seed), 4)


def make_problem(config: Config, dataset: Dataset, rows: Part) -> tuple[Problem, PyTree]:
    """The problem, and its particles spread over as many devices as share them evenly."""
    model = config.model.resolved(len(dataset.train.y), dataset.targets)
    problem, particles = model.start(rows.x, rows.y, dataset.targets, keys_of(config)[0])
    count = max(n for n in range(1, jax.device_count() + 1) if length(particles) % n == 0)
    if count > 1:
        sharding = NamedSharding(Mesh(jax.devices()[:count], "particles"), PartitionSpec("particles"))
        particles = jax.device_put(particles, sharding)
    return problem, particles
