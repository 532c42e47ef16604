"""`pdajax predict`."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import pdajax
from pdajax._base.limits import CELLS
from pdajax._cli import folder as files
from pdajax._cli import guard
from pdajax._cli import record as records
from pdajax._cli.config import Data, read, with_options
from pdajax._cli.dataset import Encoding, wanted_for
from pdajax._cli.interrupt import on_signal
from pdajax._cli.notes import describe_filled
from pdajax._cli.table import read_table, to_csv
from pdajax._cli.terminal import put, warn
from pdajax._io.atomic import remove_drafts
from pdajax._solvers.solution import predict_with
from pdajax._tabular.cells import Table, parse
from pdajax._tabular.encoding import Column, describe_unfamiliar, encoded_blocks, readings_of


def _network(folder: Path, stamp: str) -> dict[str, Any]:
    """The particles, the status and the step. Before format 3, only the checkpoint had them."""
    if files.NETWORK in records.files_of(folder) and (folder / files.NETWORK).exists():
        return files.load_stamped(folder / files.NETWORK, stamp)
    if not (folder / files.CHECKPOINT).exists():
        raise ValueError(f"{folder} has no {files.NETWORK}: its run has saved nothing yet, or the file was removed.")
    saved = files.load_stamped(folder / files.CHECKPOINT, stamp)
    return saved | {"step": saved["state"]["step"], "finished": (folder / files.METRICS).exists()}


def _inputs(data: Data, columns: list[Column], decimal_is_for: str | None) -> tuple[Table, list[str]]:
    cells, source, _, notes = read_table(
        data, replace(wanted_for(columns), every_row=True, decimal_is_for=decimal_is_for)
    )
    readings = readings_of(columns)
    table = parse(cells, readings, source.with_decimal(cells, readings), training=False)
    notes += describe_filled([column for column in columns if column.get("marks_missing")], table)
    return table, notes + describe_unfamiliar(columns, table)


def _predictions(encoding: Encoding, values: np.ndarray) -> pd.DataFrame:
    if not encoding.classes:
        return pd.DataFrame({encoding.target: values})
    result = pd.DataFrame(values.round(6), columns=[f"P({label})" for label in encoding.classes])
    result.insert(0, encoding.target, np.array(encoding.classes, object)[values.argmax(axis=1)], allow_duplicates=True)
    return result


def main(options: argparse.Namespace) -> int:
    folder, out = options.folder, options.out
    records.require(folder)
    config = read(folder / files.CONFIG)
    record = records.read(folder, config)
    if out is not None:
        guard.check_file(out, folder, [options.file, config.data.file, *records.data_paths(folder)], options.overwrite)
    saved, encoding = _network(folder, record.stamp), record.encoding
    status, steps = pdajax.Status(int(saved["status"])), int(saved["step"])
    if status == pdajax.Status.DIVERGED:
        raise ValueError(f"The run in {folder} ended as DIVERGED, so its predictions would mean nothing.")
    data = with_options(replace(config.data, skip_rows=0), options)
    table, notes = _inputs(data, encoding.columns, None if options.decimal else record.sep)
    CELLS.check("The table of predictions", len(next(iter(table.values()))), len(encoding.classes))
    is_cut_short = steps < config.num_steps and not saved["finished"]
    if is_cut_short or status != pdajax.Status.OK:
        notes.append(f"The run {'was stopped' if is_cut_short else 'ended'} at step {steps}, as {status.name}.")
    neuron = record.network.make_neuron(encoding.targets)
    outputs = [predict_with(neuron, saved["particles"], x) for x in encoded_blocks(encoding.columns, table)]
    text = to_csv(_predictions(encoding, encoding.targets.decode(np.concatenate(outputs))))
    warn(*notes)
    if out is None:
        put(text)
    else:
        with on_signal(lambda: remove_drafts(out.parent, out.name)):
            files.write_text(out, text)
    return 0
