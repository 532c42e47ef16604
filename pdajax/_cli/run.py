"""`pdajax run`."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import pdajax
from pdajax._cli import folder as files
from pdajax._cli import sweep
from pdajax._cli.build import keys_of, make_problem, make_solver, with_values
from pdajax._cli.config import Config, Sweep, given, read, to_toml, with_options
from pdajax._cli.dataset import Dataset, load_dataset
from pdajax._cli.report import report
from pdajax._cli.train import train
from pdajax._tabular.model import NUM_STEPS
from pdajax._tabular.search import with_lambdas

DEFAULT = Path(__file__).with_name("breast_cancer.toml")


def _check(config: Config, dataset: Dataset) -> None:
    """Raise any error in the settings before a folder is made."""
    config = with_values(config, {key: values[0] for key, values in given(config.sweep).items()})
    make_solver(config)._prepared(*make_problem(config, dataset, dataset.train))


def _resolved(config: Config, dataset: Dataset) -> Config:
    """With the defaults written out, so that the file gives the same run in a later release."""
    if config.sweep.lambda1:  # an unset λ₂ follows it
        model = config.model
    else:
        model = with_lambdas(
            config.model, *dataset.train, dataset.targets, pdajax.MFLD(), NUM_STEPS, keys_of(config)[3]
        )
    config = replace(
        config,
        model=model,
        data=replace(config.data, task=dataset.task),
        solver=replace(config.solver, num_steps=config.num_steps),
    )
    if config.solver.name == "gradient_descent":
        return config
    sampler = replace(config.sampler, name=config.sampler_name, num_steps=make_solver(config).sampler.num_steps)
    return replace(config, sampler=sampler)


def _begin(options: argparse.Namespace) -> tuple[Config, Dataset, Path]:
    path = options.config or (None if options.file else DEFAULT)
    config = read(path) if path else Config()
    config = replace(config, data=with_options(config.data, options))
    dataset = load_dataset(config)
    _check(config, dataset)
    config = _resolved(config, dataset)
    folder = files.create(options.out, (path or options.file).stem, overwrite=options.overwrite)
    files.write_text(folder / files.CONFIG, to_toml(config))
    files.write_model(folder, dataset, config.model)
    return config, dataset, folder


def _reopen(options: argparse.Namespace) -> tuple[Config, Dataset, Path]:
    folder = options.resume
    if any(value for name, value in vars(options).items() if name not in ("resume", "command")):
        raise ValueError(f"--resume takes its settings from {folder / files.CONFIG}, and no other arguments.")
    model, config = files.read_model(folder), read(folder / files.CONFIG)
    dataset = load_dataset(config)
    if dataset.fingerprint != model["fingerprint"]:
        raise ValueError(f"The data, or their split, have changed since the run in {folder} began, so it can't go on.")
    return config, dataset, folder


def _fit(config: Config, dataset: Dataset, folder: Path) -> int:
    winner = None
    if given(config.sweep):
        winner = sweep.best_member(config, dataset, folder)
        if winner is None:
            print(
                f"pdajax: every member of the sweep ended as DIVERGED. See {folder / files.SWEEP_TABLE}.",
                file=sys.stderr,
            )
            return 1
        print(
            "best on the validation rows:", ", ".join(f"{key} = {value:g}" for key, value in winner.items()), flush=True
        )
        config = replace(with_values(config, winner), sweep=Sweep())
    files.write_model(folder, dataset, config.model)
    problem, particles = make_problem(config, dataset, dataset.train)
    solution = train(config, dataset, problem, make_solver(config), particles, folder / files.CHECKPOINT)
    report(config, dataset, problem, solution, folder, winner)
    return int(solution.status == pdajax.Status.DIVERGED)


def main(options: argparse.Namespace) -> int:
    config, dataset, folder = _reopen(options) if options.resume else _begin(options)
    kind = f"{dataset.task} into {len(dataset.classes)} classes" if dataset.classes else dataset.task
    print(
        *dataset.notes,
        f"task: {kind}, on {len(dataset.train.y)} training and {len(dataset.test.y)} test rows",
        sep="\n",
        flush=True,
    )
    try:
        return _fit(config, dataset, folder)
    except KeyboardInterrupt:
        print(f"Stopped. To go on: pdajax run --resume {folder}", file=sys.stderr)
        return 130
