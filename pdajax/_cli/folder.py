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
from pdajax._base.trees import PyTree
from pdajax._cli.interrupt import on_signal
from pdajax._cli.terminal import warn
from pdajax._io.atomic import InUse, atomic_write, drafted, naming, remove_drafts

CONFIG, MODEL, NETWORK, CHECKPOINT, ROWS = "config.toml", "model.json", "network.npz", "checkpoint.npz", "rows.npz"
SOURCE, METRICS, CURVES = "source.json", "metrics.json", "curves.png"
SWEEP_FILES = SWEEP_SCORES, SWEEP_TABLE, SWEEP_MAP = "sweep.npz", "sweep.csv", "sweep.png"
FILES = MODEL, CONFIG, NETWORK, CHECKPOINT, ROWS, SOURCE, METRICS, CURVES, *SWEEP_FILES
LOCK = ".lock"
DAMAGE = ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError  # in using bad JSON


def names(*, sweep: bool) -> set[str]:
    """Of the files that a new run writes."""
    return set(FILES) - set(() if sweep else SWEEP_FILES)


@contextlib.contextmanager
def held(folder: Path) -> Iterator[None]:
    """Keep other runs out of the folder.

    The system frees the lock however the process ends. But where it has no locks, the file itself is one.
    """
    if not (folder / MODEL).exists() and (folder / LOCK).exists() and (folder / LOCK).stat().st_size:
        raise ValueError(f"Another run or program is using {folder / LOCK}. Choose another folder.")
    lock = filelock.FileLock(folder / LOCK, thread_local=False)
    try:
        acquired = lock.acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(
            f"Another run is using {folder}. Wait for it, stop it, or choose another folder. If none is running, "
            f"delete {folder / LOCK}."
        ) from None
    with acquired, on_signal(lock.release), on_signal(lambda: remove_drafts(folder)), naming(folder):
        remove_drafts(folder)
        yield


@contextlib.contextmanager
def unless_in_use() -> Iterator[None]:
    """A file that another program has open is no reason to give up a run."""
    try:
        yield
    except InUse as error:
        warn(f"\n{error.filename} was not updated, as another program has it open. The run goes on.")


def _first_free(name: str) -> Path:
    """Making the folder is the test, so two runs that start together get one each."""
    Path("runs").mkdir(exist_ok=True)
    numbers = itertools.count(1)
    while True:
        with contextlib.suppress(FileExistsError):
            (folder := Path("runs", f"{name}-{next(numbers)}")).mkdir()
            return folder


def made(out: Path | None, name: str) -> Path:
    """`out`, or the first free `runs/NAME-N`."""
    folder = out or _first_free(name)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def write_figure(path: Path, figure: Any) -> None:
    with unless_in_use(), atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=120)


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
        if archive.comment != stamp.encode() and stamp.encode().startswith(archive.comment):
            raise ValueError(f"{path} is truncated, or was not saved by a run: its stamp is cut short or missing.")
        if archive.comment != stamp.encode():
            raise ValueError(f"{path} and the {MODEL} beside it are from different runs. Restore one, or train again.")
    return tree
