"""Keeping the command's compiled programs, so that a second run on a table of the same shape compiles nothing."""

import contextlib
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

import filelock
import jax
import platformdirs

from pdajax._cli.terminal import warn

MOST_BYTES = 256 * 2**20  # some hundred runs' programs. The least recently used go first
LOCK, LOCK_SECONDS = ".lockfile", 10  # JAX's own, which it holds while it writes an entry, and its own wait for that


def _is_private(folder: Path) -> bool:
    """Whoever can write an entry chooses the code that we run. Windows has no modes, and a folder for each user."""
    if sys.platform == "win32":
        return True
    found = folder.stat()
    return found.st_uid == os.geteuid() and not found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _remove_unfinished(folder: Path) -> None:
    """JAX writes an entry's time of use last. An entry without one may be cut short, and fails every later write."""
    with filelock.FileLock(folder / LOCK, timeout=LOCK_SECONDS):
        for entry in folder.glob("*-cache"):
            if not entry.with_name(entry.name.removesuffix("-cache") + "-atime").exists():
                entry.unlink()


def _prepared(folder: Path) -> bool:
    """Whether the folder is now fit to use."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if not _is_private(folder):
            warn(f"Others can write to {folder}, so no compiled programs are kept there. Make it yours alone.")
            return False
        _remove_unfinished(folder)
    except OSError:  # with nowhere to keep them, they are only compiled again
        return False
    return os.access(folder, os.W_OK)


@contextlib.contextmanager
def kept_programs() -> Iterator[None]:
    """Unless the user has turned that off, or has told JAX where to keep them. The programs hold no data."""
    folder = platformdirs.user_cache_path("pdajax")
    is_wanted = not (os.environ.get("PDAJAX_NO_CACHE") or jax.config.values["jax_compilation_cache_dir"])
    settings = {
        "jax_compilation_cache_dir": str(folder),
        "jax_compilation_cache_max_size": MOST_BYTES,
        "jax_persistent_cache_min_compile_time_secs": 0.1,
    }
    before = {name: jax.config.values[name] for name in settings} if is_wanted and _prepared(folder) else {}
    for name in before:
        jax.config.update(name, settings[name])
    try:
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
