"""Opening a run's folder to go on with it."""

from dataclasses import replace
from pathlib import Path

from pdajax._cli import folder as files
from pdajax._cli import record as records
from pdajax._cli.config import Config, absolute, read
from pdajax._cli.dataset import Dataset, Split, reload_dataset
from pdajax._cli.record import RunRecord


def _find_data(folder: Path, named: str | None) -> Path:
    """Where the config says, or where they last were, or by their name in the folder or those above it."""
    paths = [Path(path) for path in (named, *records.data_paths(folder)) if path is not None]
    if not paths:
        raise ValueError(f"{folder} doesn't record where the run's data are. Say where, with --data.")
    nearby = [place / paths[0].name for place in (folder.resolve(), *folder.resolve().parents)]
    for path in *paths, *nearby:
        if path.is_file():
            return path
    raise ValueError(f"The run's data are no longer at {paths[0]}. Say where they are, with --data.")


def reopen(folder: Path, data_file: Path | None) -> tuple[Config, Dataset, RunRecord]:
    """The run as it began, on the very same rows."""
    config = read(folder / files.CONFIG)
    record = records.read(folder, config)
    records.refuse_edits(record, config, folder / files.CONFIG)
    if config.data.name is None:
        data_file = data_file or _find_data(folder, config.data.file)
        config = replace(config, data=replace(config.data, file=str(absolute(data_file))))
    elif data_file is not None:
        raise ValueError(f"{folder / files.CONFIG} names no data file.")
    split = Split(**files.load_stamped(folder / files.ROWS, record.stamp)) if record.has_rows else None
    dataset = reload_dataset(config, record.encoding, split)
    if dataset is None or dataset.fingerprint != record.fingerprint:
        raise ValueError(
            f"The data in {config.data.file or config.data.name}, or their split, have changed since the run in "
            f"{folder} began, so it can't go on. If the original data are elsewhere, name them with --data."
        )
    return config, dataset, record
