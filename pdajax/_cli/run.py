"""`pdajax run`."""

import argparse
import contextlib
import os
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pdajax
from pdajax._base.limits import NUMBERS
from pdajax._cli import folder as files
from pdajax._cli import guard, source, sweep
from pdajax._cli import record as records
from pdajax._cli.advice import to_resume
from pdajax._cli.build import keys_of, make_problem, make_solver, with_values
from pdajax._cli.config import Config, Sweep, given, read, to_toml, with_options
from pdajax._cli.dataset import Dataset, load_dataset
from pdajax._cli.interrupt import on_signal
from pdajax._cli.record import RunRecord
from pdajax._cli.report import report
from pdajax._cli.resume import reopen
from pdajax._cli.terminal import say, warn
from pdajax._cli.train import starting_point, train
from pdajax._driver.loop import TRACE_ENTRIES
from pdajax._tabular.model import NUM_STEPS, TOLERANCE
from pdajax._tabular.search import search_lambdas

DEFAULT = Path(__file__).with_name("breast_cancer.toml")


def _check(config: Config, dataset: Dataset) -> None:
    """Raise any error in the settings before a folder is made."""
    if given(config.sweep):
        NUMBERS.check("The trace", config.num_steps, TRACE_ENTRIES, advice="Lower solver.num_steps.")
    config = with_values(config, {key: values[0] for key, values in given(config.sweep).items()})
    make_solver(config)._prepared(*make_problem(config, dataset, dataset.train))


def _resolved(config: Config, dataset: Dataset) -> Config:
    """With the defaults written out, so that the file gives the same run in a later release."""
    if config.sweep.lambda1:  # an unset λ₂ follows it
        model = config.model
    else:
        (x, y), solver, key = dataset.train, pdajax.AugmentedPDA(), keys_of(config)[3]
        model = search_lambdas(config.model, x, y, dataset.targets, solver, NUM_STEPS, key, tolerance=TOLERANCE).model
    config = replace(
        config,
        model=model,
        data=replace(config.data, task=dataset.task, decimal=dataset.decimal),
        solver=replace(config.solver, num_steps=config.num_steps, tolerance=config.tolerance or 0.0),
    )
    if config.solver.name == "gradient_descent":
        return config
    sampler = replace(config.sampler, name=config.sampler_name, num_steps=make_solver(config).sampler.num_steps)
    return replace(config, sampler=sampler)


def _introduce(dataset: Dataset) -> None:
    kind = f"{dataset.task} into {len(dataset.classes)} classes" if dataset.classes else dataset.task
    task = f"task: {kind}, on {len(dataset.train.y)} training and {len(dataset.test.y)} test rows"
    say(*dataset.notes, task)


def _with_data(config: Config, path: Path | None) -> Config:
    """A run's own config names no file, so a new run from it takes the one that its folder records."""
    if path is None or config.data.name is not None or config.data.file is not None:
        return config
    paths = records.data_paths(path.parent)
    return replace(config, data=replace(config.data, file=max(paths, key=os.path.exists, default=None)))


@contextlib.contextmanager
def _begun(options: argparse.Namespace) -> Iterator[tuple[Config, Dataset, RunRecord, Path]]:
    path = options.config or (None if options.file else DEFAULT)
    config = read(path) if path else Config()
    config = _with_data(replace(config, data=with_options(config.data, options)), path)
    wanted, inputs = files.names(sweep=bool(given(config.sweep))), [path, config.data.file]
    guard.check_new_folder(options.out, wanted, inputs, options.overwrite)  # before any slow work
    dataset = load_dataset(config)
    _check(config, dataset)
    _introduce(dataset)
    config = _resolved(config, dataset)
    record = records.begin(config, dataset)
    with files.held(folder := files.made(options.out, (path or options.file).stem)):
        for name in guard.check_new_folder(folder, wanted, inputs, options.overwrite) - {files.MODEL}:
            (folder / name).unlink(missing_ok=True)
        records.write(folder, record)  # first, as it tells that the other files are a run's
        source.write(folder, config.data.file)
        files.write_text(folder / files.CONFIG, to_toml(replace(config, data=replace(config.data, file=None))))
        files.save_stamped(folder / files.ROWS, dataset.split and dataset.split._asdict(), record.stamp)
        yield config, dataset, record, folder


@contextlib.contextmanager
def _resumed(options: argparse.Namespace) -> Iterator[tuple[Config, Dataset, RunRecord, Path]]:
    folder = options.resume
    if any(value is not None for name, value in vars(options).items() if name not in ("command", "resume", "file")):
        raise ValueError(f"--resume takes its settings from {folder / files.CONFIG}, and no other argument but --data.")
    records.require(folder)
    with files.held(folder):
        config, dataset, record = reopen(folder, options.file)
        wanted = files.names(sweep=bool(given(config.sweep))) - {files.ROWS}
        guard.check_folder(folder, wanted, [config.data.file])
        _check_saved(folder, record.stamp)
        _check(config, dataset)
        _introduce(dataset)
        yield config, dataset, record, folder


def _check_saved(folder: Path, stamp: str) -> None:
    """Raise for a damaged file before anything is written."""
    if (folder / files.NETWORK).exists() and not (folder / files.CHECKPOINT).exists():
        again = f"pdajax run {shlex.quote(str(folder / files.CONFIG))}"
        raise ValueError(f"{folder} has lost its {files.CHECKPOINT}, so its run can't go on. Start anew with: {again}")
    if (folder / files.CHECKPOINT).exists():
        files.load_stamped(folder / files.CHECKPOINT, stamp)


def _fit(config: Config, dataset: Dataset, record: RunRecord, folder: Path) -> int:
    winner = None
    if given(config.sweep):
        winner = sweep.best_member(config, dataset, folder, record.stamp)
        if winner is None:
            warn(f"pdajax: every member of the sweep ended as DIVERGED. See {folder / files.SWEEP_TABLE}.")
            return 1
        say("best on the validation rows: " + ", ".join(f"{key} = {value:g}" for key, value in winner.items()))
        config = replace(with_values(config, winner), sweep=Sweep())
    (problem, particles), solver = make_problem(config, dataset, dataset.train), make_solver(config)
    solution = starting_point(config, problem, solver, particles, folder, record.stamp)
    records.write(folder, replace(record, network=config.model))
    source.write(folder, config.data.file)  # as they may have moved
    with contextlib.suppress(FileNotFoundError, PermissionError):  # the second, on Windows, if it is open
        (folder / files.METRICS).unlink()  # which only a finished run has
    solution = train(config, dataset, problem, solver, solution, folder, record.stamp)
    report(config, dataset, problem, solution, folder, winner)
    return int(solution.status == pdajax.Status.DIVERGED)


def main(options: argparse.Namespace) -> int:
    opened = _resumed(options) if options.resume else _begun(options)
    with (
        opened as (config, dataset, record, folder),
        on_signal(lambda: warn(f"\nStopped. To go on: {to_resume(folder)}")),
    ):
        return _fit(config, dataset, record, folder)
