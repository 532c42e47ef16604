"""`model.json`: what a run began with, so that it predicts and resumes with nothing else."""

import hashlib
import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from pdajax._base.limits import FILE_BYTES, read_bytes
from pdajax._cli import folder as files
from pdajax._cli import source
from pdajax._cli.config import Config, given, parse
from pdajax._cli.dataset import Dataset, Encoding
from pdajax._tabular.encoding import Targets
from pdajax._tabular.levels import matcher
from pdajax._tabular.model import Model

FORMAT = 4
# These say how long a run goes on and where it finds its rows, and not what it computes.
FREE_KEYS = frozenset(
    ["checkpoint_every", "memory_mb", "certify", "certify_steps", "solver.num_steps", "solver.tolerance"]
    + [f"data.{key}" for key in ("file", "sep", "decimal", "date_order", "encoding", "skip_rows", "header")]
)


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    encoding: Encoding
    network: Model
    fingerprint: str  # of the encoded rows
    settings: dict[str, Any]  # the config's keys but for the free ones
    sep: str | None  # the data file's separator
    has_rows: bool  # whether `rows.npz` records the split
    stamp: str  # which the run's checkpoints carry too


def _settings(config: Config) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in asdict(config).items():
        flat |= {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
    return {key: value for key, value in flat.items() if key not in FREE_KEYS}


def begin(config: Config, dataset: Dataset) -> RunRecord:
    encoding = Encoding(**{entry.name: getattr(dataset, entry.name) for entry in fields(Encoding)})
    identity = json.dumps([asdict(encoding), _settings(config), dataset.fingerprint])
    return RunRecord(
        encoding=encoding,
        network=config.model,
        fingerprint=dataset.fingerprint,
        settings=_settings(config),
        sep=dataset.sep,
        has_rows=True,
        stamp=hashlib.sha256(identity.encode()).hexdigest(),
    )


def write(folder: Path, record: RunRecord) -> None:
    entries = asdict(record)
    files.write_json(folder / files.MODEL, {"format": FORMAT, **entries.pop("encoding"), **entries})


def _from_format_1(entries: dict[str, Any], config: Config) -> dict[str, Any]:
    """Format 1 stamped nothing, and of the settings kept only the network's, after a sweep with the winner's values."""
    network = {f"model.{key}": value for key, value in entries["network"].items() if key not in given(config.sweep)}
    return entries | {"settings": _settings(config) | network, "stamp": ""}


def _from_format_2(entries: dict[str, Any], config: Config) -> dict[str, Any]:
    """Format 2 read no units, and recorded no split: `reload_dataset` repeats its rule. Its `targets` had no gain."""
    return entries | {"target_unit": "", "sep": None, "has_rows": False}


def _entries(folder: Path) -> Any:
    return json.loads(read_bytes(folder / files.MODEL, FILE_BYTES).decode())


def files_of(folder: Path) -> set[str]:
    """The names that the run in a folder writes; or none, if the folder has no record of a run."""
    try:
        entries = _entries(folder) if (folder / files.MODEL).is_file() else {}
        if not {"format", "fingerprint", "network"} <= entries.keys():
            return set()
        version = int(entries["format"])
        swept = [value for key, value in entries.get("settings", {}).items() if key.startswith("sweep.")]
    except files.DAMAGE:
        return set()
    names = files.names(sweep=any(swept) if swept else (folder / files.SWEEP_SCORES).exists())
    is_written = {files.NETWORK: version >= 3, files.SOURCE: version >= 4, files.ROWS: entries.get("has_rows")}
    return {name for name in names if is_written.get(name, True)}


def data_paths(folder: Path) -> list[str]:
    """Where the run in a folder last found its data. Formats 2 and 3 kept that in `model.json` itself."""
    ours = files_of(folder)
    if files.SOURCE in ours:
        return source.read(folder)
    path = _entries(folder).get("data_file") if ours else None
    return [path] if isinstance(path, str) else []


def _check_types(encoding: Encoding) -> None:
    """Use each entry as predicting will, so that one of the wrong type raises now."""
    for column in encoding.columns:
        hash(column["name"])
        matcher(column["levels"]) if "levels" in column else float(column["mean"] + column["std"])
    matcher([encoding.target, *encoding.classes, encoding.columns[0]["name"]])
    float(encoding.targets.mean + encoding.targets.std + encoding.targets.gain + encoding.targets.num_classes)


def require(folder: Path) -> None:
    if not (folder / files.MODEL).is_file():
        raise ValueError(f"{folder} is not the folder of a run: it has no {files.MODEL}.")


def read(folder: Path, config: Config) -> RunRecord:
    path = folder / files.MODEL
    try:
        entries = _entries(folder)
        if (version := int(entries["format"])) <= FORMAT:
            for migration in (_from_format_1, _from_format_2)[version - 1 :]:  # format 4 only adds flags to columns
                entries = migration(entries, config)
            network = {key: value for key, value in entries["network"].items() if value is not None}
            entries |= {"targets": Targets(**entries["targets"]), "network": parse(Model, network, "model.")}
            entries["encoding"] = Encoding(**{entry.name: entries[entry.name] for entry in fields(Encoding)})
            _check_types(entries["encoding"])
            return RunRecord(**{entry.name: entries[entry.name] for entry in fields(RunRecord)})
    except files.DAMAGE as error:
        raise ValueError(f"{path} is damaged: {error!r}") from None
    raise ValueError(f"{path} has format version {version}, newer than this release's {FORMAT}: upgrade pdajax.")


def refuse_edits(record: RunRecord, config: Config, path: Path) -> None:
    """A run that went on under other settings would be neither the old run nor a new one."""

    def shown(value: Any) -> str:
        return "unset" if value is None else json.dumps(value, ensure_ascii=False)

    now = _settings(config)
    edits = [
        f"{key} was {shown(before)} and is now {shown(now.get(key))}"
        for key, before in record.settings.items()
        if now.get(key) != before
    ]
    if edits:
        raise ValueError(
            f"{path} has changed since the run began: {'; '.join(edits)}. Change it back to resume, or start a new "
            f"run with: pdajax run {path}"
        )
