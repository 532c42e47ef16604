"""The files of a run."""

import itertools
import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pdajax._cli.dataset import Dataset
from pdajax._io.atomic import atomic_write
from pdajax._tabular.model import Model

FORMAT = 1
CONFIG, MODEL, CHECKPOINT = "config.toml", "model.json", "checkpoint.npz"
METRICS, CURVES = "metrics.json", "curves.png"
SWEEP_SCORES, SWEEP_TABLE, SWEEP_MAP = "sweep.npz", "sweep.csv", "sweep.png"
FILES = CONFIG, MODEL, CHECKPOINT, METRICS, CURVES, SWEEP_SCORES, SWEEP_TABLE, SWEEP_MAP


def create(out: Path | None, name: str, *, overwrite: bool) -> Path:
    """An empty place for a run: `out`, or the first free `runs/NAME-N`."""
    if out is None:
        out = next(path for n in itertools.count(1) if not (path := Path("runs", f"{name}-{n}")).exists())
        out.mkdir(parents=True)
    elif out.exists() and any(out.iterdir()) and not overwrite:
        raise ValueError(f"{out} already exists. Choose another folder, or pass --overwrite or --resume.")
    out.mkdir(parents=True, exist_ok=True)
    for file in FILES:
        (out / file).unlink(missing_ok=True)
    return out


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: dict[str, Any]) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def finite(value: Any) -> float | None:
    """JSON has no NaN."""
    return float(value) if math.isfinite(value) else None


def write_model(folder: Path, dataset: Dataset, network: Model) -> None:
    """What turns a table into the network's inputs, and its outputs into the user's labels."""
    described = {name: getattr(dataset, name) for name in ("columns", "target", "classes", "fingerprint")}
    write_json(
        folder / MODEL, {"format": FORMAT, **described, "targets": asdict(dataset.targets), "network": asdict(network)}
    )


def read_model(folder: Path) -> dict[str, Any]:
    path = folder / MODEL
    if not path.is_file():
        raise ValueError(f"{folder} is not the folder of a run: it has no {MODEL}.")
    try:
        model = json.loads(path.read_text(encoding="utf-8"))
        version = int(model["format"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if version > FORMAT:
        raise ValueError(f"{path} has format version {version}, newer than this release's {FORMAT}: upgrade pdajax.")
    return model
