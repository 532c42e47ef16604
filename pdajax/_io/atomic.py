"""Writing a file whole or not at all."""

import contextlib
import errno
import glob
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

DRAFT_SUFFIX = "." + "[0-9a-f]" * 32 + ".tmp"  # as a glob: a UUID, which no file of the user's has there
OWNER_ONLY, AS_UMASK_ALLOWS = 0o600, 0o666
PAUSES = 0.01, 0.03, 0.1, 0.3, 1.0  # seconds between tries to replace a file. A virus scanner lets go within these


class InUse(PermissionError):
    """Windows won't replace a file that another program has open."""


def is_stream(path: Path) -> bool:
    """Whether it is a pipe or a device, which is written to and never replaced."""
    return path.exists() and not (path.is_file() or path.is_dir())


def remove_drafts(folder: Path, name: str | None = None) -> None:
    """Remove what killed writers left in `folder`: their drafts of the file `name`, or of any file."""
    for draft in folder.glob(f".{glob.escape(name) if name else '*'}{DRAFT_SUFFIX}"):
        with contextlib.suppress(OSError):  # gone already, or another user's
            draft.unlink()


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Make a system error name `path`. By itself a full disk names nothing, and a failed draft names the draft."""
    try:
        yield
    except OSError as error:
        if (
            isinstance(error, InUse)
            or error.errno is None
            or (error.filename and not Path(error.filename).match(f".*{DRAFT_SUFFIX}"))
        ):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


def _replace(draft: Path, path: Path) -> None:
    for pause in *PAUSES, 0:
        with contextlib.suppress(PermissionError):
            return os.replace(draft, path)
        time.sleep(pause)
    raise InUse(errno.EACCES, "It can't be replaced, as another program has it open or it is protected", str(path))


def _publish(draft: Path, path: Path) -> None:
    try:
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        _replace(draft, path)
    except FileNotFoundError:
        # A simultaneous writer finished and removed our draft. Its file stands, as if it had replaced ours.
        if not path.exists():
            raise


@contextlib.contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """The path of an empty file, which takes the place and the mode of `path` once it is complete and on disk."""
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Can't write {path}: its folder does not exist.")
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    with naming(path):
        try:
            draft.touch(OWNER_ONLY if path.exists() else AS_UMASK_ALLOWS)
            yield draft
            _publish(draft, path)
        finally:
            draft.unlink(missing_ok=True)
    remove_drafts(path.parent, path.name)


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """As `drafted`, with the file open."""
    with (
        contextlib.nullcontext(path) if is_stream(path) else drafted(path) as draft,
        naming(path),
        draft.open("wb") as file,
    ):
        yield file
