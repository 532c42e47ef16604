"""No command replaces or deletes a file that it reads, or that is somebody else's."""

from collections.abc import Iterable
from pathlib import Path

from pdajax._cli import folder as files
from pdajax._cli import record as records
from pdajax._io.atomic import is_stream


def _refuse_inputs(outputs: Iterable[Path], inputs: Iterable[Path | str | None]) -> None:
    """Under whatever name: through a link, or in other letter case."""
    existing = [Path(path) for path in inputs if path is not None and Path(path).exists()]
    for path in outputs:
        if path.exists() and any(path.samefile(other) for other in existing):
            raise ValueError(f"{path} is an input of this command or of its run, so it can't be written over too.")


def check_folder(folder: Path, wanted: Iterable[str], inputs: Iterable[Path | str | None]) -> set[str]:
    """Raise unless a run can write the `wanted` files. Returns the names that the folder's present run has written."""
    ours = records.files_of(folder)
    _refuse_inputs([folder / name for name in {*wanted, *ours, files.LOCK}], inputs)
    for name in sorted(set(wanted) - ours):
        if (folder / name).exists() or (folder / name).is_symlink():
            raise ValueError(f"{folder / name} is not a file that a run wrote. Move it, or choose another folder.")
    return ours


def check_new_folder(
    out: Path | None, wanted: Iterable[str], inputs: list[Path | str | None], overwrite: bool
) -> set[str]:
    if out is None or not out.exists():
        return set()
    if not overwrite and any(path.name != files.LOCK for path in out.iterdir()):
        raise ValueError(f"{out} already exists. Choose another folder, or pass --overwrite or --resume.")
    return check_folder(out, wanted, inputs)


def check_file(out: Path, folder: Path, inputs: list[Path | str | None], overwrite: bool) -> None:
    """Raise unless predictions of the run in `folder` can go to `out`. A pipe or a device loses nothing by them."""
    if is_stream(out):
        return
    _refuse_inputs([out], [*inputs, *(folder / name for name in files.FILES)])
    if out.resolve().name.casefold() in files.FILES and records.files_of(out.resolve().parent):
        raise ValueError(f"{out} is a name that the run in that folder uses. Choose another file.")
    if out.is_dir():
        raise ValueError(f"{out} is a folder. Give --out the name of a file.")
    if out.exists() and not overwrite:
        raise ValueError(f"{out} already exists. Choose another file, or pass --overwrite.")
