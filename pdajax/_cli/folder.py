"""The files of a run, which one process at a time may write."""

import contextlib
import itertools
import json
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

import pdajax
from pdajax._io.atomic import atomic_write, drafted, naming, remove_drafts
from pdajax._trees import PyTree

CONFIG, MODEL, CHECKPOINT = "config.toml", "model.json", "checkpoint.npz"
METRICS, CURVES = "metrics.json", "curves.png"
SWEEP_SCORES, SWEEP_TABLE, SWEEP_MAP = "sweep.npz", "sweep.csv", "sweep.png"
FILES = CONFIG, MODEL, CHECKPOINT, METRICS, CURVES, SWEEP_SCORES, SWEEP_TABLE, SWEEP_MAP
LOCK = ".lock"


@contextlib.contextmanager
def held(folder: Path) -> Iterator[None]:
    """Keep other runs out of the folder. The system frees the lock when the process ends, however it ends."""
    try:
        lock = filelock.FileLock(folder / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"Another run is using {folder}. Wait for it, stop it, or choose another folder.") from None
    with lock, naming(folder):
        remove_drafts(folder)
        yield


def refuse_used(out: Path | None, *, overwrite: bool) -> None:
    if out is not None and not overwrite and out.exists() and any(path.name != LOCK for path in out.iterdir()):
        raise ValueError(f"{out} already exists. Choose another folder, or pass --overwrite or --resume.")


def _first_free(name: str) -> Path:
    """Making the folder is the test, so two runs that start together get one each."""
    Path("runs").mkdir(exist_ok=True)
    numbers = itertools.count(1)
    while True:
        with contextlib.suppress(FileExistsError):
            (folder := Path("runs", f"{name}-{next(numbers)}")).mkdir()
            return folder


@contextlib.contextmanager
def created(out: Path | None, name: str, *, overwrite: bool) -> Iterator[Path]:
    """An empty place for a run, held: `out`, or the first free `runs/NAME-N`."""
    folder = out or _first_free(name)
    folder.mkdir(parents=True, exist_ok=True)
    with held(folder):
        refuse_used(folder, overwrite=overwrite)
        for file in FILES:
            (folder / file).unlink(missing_ok=True)
        yield folder


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: dict[str, Any]) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def finite(value: Any) -> float | None:
    """JSON has no NaN."""
    return float(value) if math.isfinite(value) else None


def save_stamped(path: Path, tree: PyTree, stamp: str) -> None:
    """Save with the run's stamp as the archive's comment, where `pdajax.load` passes over it."""
    with drafted(path) as draft:
        pdajax.save(draft, tree)
        with zipfile.ZipFile(draft, "a") as archive:
            archive.comment = stamp.encode()


def load_stamped(path: Path, stamp: str, like: PyTree = None) -> PyTree:
    """The stamp is read last, so that a file which a new run replaces meanwhile is refused too."""
    tree = pdajax.load(path, like=like)
    with zipfile.ZipFile(path) as archive:
        if archive.comment != stamp.encode():
            raise ValueError(f"{path} and the {MODEL} beside it are from different runs. Restore one, or train again.")
    return tree
