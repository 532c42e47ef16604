"""A small table, and reading it as `pdajax run` does."""

from pathlib import Path

import pandas as pd

from pdajax._cli.config import Config, Data
from pdajax._cli.dataset import load_dataset, reload_dataset
from pdajax._cli.record import begin

SHOPS = Path(__file__).parent / "data" / "shops.csv"
TEXT, TABLE = SHOPS.read_text(encoding="utf-8"), pd.read_csv(SHOPS, dtype={"kind": str})
HEADER, BODY = TEXT.split("\n", 1)
SIZE = len(TABLE)


def load(path, content, seed=0, **options):
    """Whatever loads must also load to the same rows under its saved encoding, or a run couldn't resume."""
    content = content.to_csv(index=False) if isinstance(content, pd.DataFrame) else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    config = Config(seed=seed, data=Data(file=str(path), **{"target": "rent"} | options))
    dataset = load_dataset(config)
    assert reload_dataset(config, begin(config, dataset).encoding, dataset.split).fingerprint == dataset.fingerprint
    return dataset


def with_cells(table=TABLE, row=3, **values):
    table = table.astype(object)
    table.loc[row, list(values)] = list(values.values())
    return table


def said(dataset, text):
    """Whether exactly one note holds the text."""
    return sum(text in note for note in dataset.notes) == 1


def column(dataset, name):
    return next(column for column in dataset.columns if column["name"] == name)
