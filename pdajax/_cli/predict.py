"""`pdajax predict`."""

import argparse
import sys
from dataclasses import replace

import numpy as np
import pandas as pd

import pdajax
from pdajax._cli import folder as files
from pdajax._cli import record as records
from pdajax._cli.config import Data, read, with_options
from pdajax._cli.dataset import Encoding, describe_filled, wanted_for
from pdajax._cli.interrupt import exit_on_signal
from pdajax._cli.table import read_table, to_csv
from pdajax._io.atomic import remove_drafts
from pdajax._particles import predict_with
from pdajax._tabular.cells import parse
from pdajax._tabular.encoding import Column, describe_unfamiliar, encode, kinds_of


def _inputs(data: Data, columns: list[Column]) -> tuple[np.ndarray, list[str]]:
    cells, source, notes = read_table(data, wanted_for(columns))
    table = parse(cells, kinds_of(columns), source, may_declare=False)
    notes += describe_filled([column for column in columns if column.get("marks_missing")], table)
    return encode(columns, table), notes + describe_unfamiliar(columns, table)


def _predictions(encoding: Encoding, values: np.ndarray) -> pd.DataFrame:
    if not encoding.classes:
        return pd.DataFrame({encoding.target: values})
    result = pd.DataFrame(values.round(6), columns=[f"P({label})" for label in encoding.classes])
    result.insert(0, encoding.target, np.array(encoding.classes, object)[values.argmax(axis=1)], allow_duplicates=True)
    return result


def main(options: argparse.Namespace) -> int:
    folder, out = options.folder, options.out
    if out is not None and out.exists() and not options.overwrite:
        raise ValueError(f"{out} already exists. Choose another file, or pass --overwrite.")
    records.require(folder)
    config = read(folder / files.CONFIG)
    record = records.read(folder, config)
    saved = files.load_stamped(folder / files.CHECKPOINT, record.stamp)
    status, steps = pdajax.Status(int(saved["status"])), int(saved["state"]["step"])
    if status == pdajax.Status.DIVERGED:
        raise ValueError(f"The run in {folder} ended as DIVERGED, so its predictions would mean nothing.")
    x, notes = _inputs(with_options(replace(config.data, skip_rows=0), options), record.encoding.columns)
    is_cut_short = steps < config.num_steps and not (folder / files.METRICS).exists()
    if is_cut_short or status != pdajax.Status.OK:
        notes.append(f"The run {'was stopped' if is_cut_short else 'ended'} at step {steps}, as {status.name}.")
    values = record.encoding.targets.decode(predict_with(record.network.make_neuron(), saved["particles"], x))
    text = to_csv(_predictions(record.encoding, values))
    for note in notes:
        print(note, file=sys.stderr)
    if out is None:
        sys.stdout.write(text)
    else:
        with exit_on_signal(lambda: remove_drafts(out.parent, out.name)):
            files.write_text(out, text)
    return 0
