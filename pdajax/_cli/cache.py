"""Keeping the command's compiled programs, so that a second run on a table of the same shape compiles nothing."""

import contextlib
import os
from collections.abc import Iterator

import jax
import platformdirs

MOST_BYTES = 256 * 2**20  # some hundred runs' programs. The least recently used go first


@contextlib.contextmanager
def kept_programs() -> Iterator[None]:
    """Unless the user has turned that off, or has told JAX where to keep them. The programs hold no data."""
    folder = platformdirs.user_cache_path("pdajax")
    is_wanted = not (os.environ.get("PDAJAX_NO_CACHE") or jax.config.values["jax_compilation_cache_dir"])
    if is_wanted:
        with contextlib.suppress(OSError):  # with nowhere to keep them, they are only compiled again
            folder.mkdir(0o700, parents=True, exist_ok=True)
    settings = {
        "jax_compilation_cache_dir": str(folder),
        "jax_compilation_cache_max_size": MOST_BYTES,
        "jax_persistent_cache_min_compile_time_secs": 0.1,
    }
    before = {name: jax.config.values[name] for name in settings if is_wanted and os.access(folder, os.W_OK)}
    for name in before:
        jax.config.update(name, settings[name])
    try:
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
