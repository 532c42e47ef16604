"""`pdajax predict`."""

import argparse
import sys
from dataclasses import replace

import numpy as np
import pandas as pd

import pdajax
from pdajax._cli import folder as files
from pdajax._cli.config import read, with_options
from pdajax._cli.table import as_numbers, as_text, read_table, require_columns, to_csv
from pdajax._particles import predict_with
from pdajax._tabular.encoding import Targets, encode
from pdajax._tabular.model import Model


def main(options: argparse.Namespace) -> int:
    folder, out = options.folder, options.out
    if out is not None and out.exists() and not options.overwrite:
        raise ValueError(f"{out} already exists. Choose another file, or pass --overwrite.")
    model, config = files.read_model(folder), read(folder / files.CONFIG)
    saved = pdajax.load(folder / files.CHECKPOINT)
    status, steps = pdajax.Status(int(saved["status"])), int(saved["state"]["step"])
    if status == pdajax.Status.DIVERGED:
        raise ValueError(f"The run in {folder} ended as DIVERGED, so its predictions would mean nothing.")
    data = with_options(replace(config.data, skip_rows=0), options)
    table, notes = read_table(data)
    if status != pdajax.Status.OK or steps < config.num_steps:
        notes.append(f"The run took {steps} of its {config.num_steps} steps, and its status is {status.name}.")
    require_columns(table, [column["name"] for column in model["columns"]])
    features = {
        c["name"]: as_text(table[c["name"]]) if "levels" in c else as_numbers(table[c["name"]], data.decimal)
        for c in model["columns"]
    }
    x = encode(model["columns"], pd.DataFrame(features))
    values = Targets(**model["targets"]).decode(
        predict_with(Model(**model["network"]).make_neuron(), saved["particles"], x)
    )
    if classes := model["classes"]:
        result = pd.DataFrame(values.round(6), columns=[f"P({label})" for label in classes])
        result.insert(0, model["target"], np.array(classes, object)[values.argmax(axis=1)], allow_duplicates=True)
    else:
        result = pd.DataFrame({model["target"]: values})
    for note in notes:
        print(note, file=sys.stderr)
    if out is None:
        sys.stdout.write(to_csv(result))
    else:
        files.write_text(out, to_csv(result))
    return 0
