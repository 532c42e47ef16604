"""`source.json`: where a run's data are. A path may name people and places, so the files to share hold none."""

import contextlib
import json
import os
from pathlib import Path

from pdajax._base.limits import CONFIG_BYTES, read_bytes
from pdajax._cli import folder as files


def write(folder: Path, data_file: str | None) -> None:
    """The path from the folder, so that the two can move together; then the whole path, so that it can move alone."""
    paths = [] if data_file is None else [data_file]
    if data_file is not None:
        with contextlib.suppress(ValueError):  # on Windows no relative path leads to another drive
            paths.insert(0, os.path.relpath(data_file, folder.resolve()))
    files.write_json(folder / files.SOURCE, {"paths": paths})


def read(folder: Path) -> list[str]:
    """Where to look for the data, in order. A folder that was shared says nothing of that."""
    if not (path := folder / files.SOURCE).is_file():
        return []
    try:
        return [str((folder / place).resolve()) for place in json.loads(read_bytes(path, CONFIG_BYTES))["paths"]]
    except files.DAMAGE as error:
        raise ValueError(f"{path} is damaged: {error!r}") from None
