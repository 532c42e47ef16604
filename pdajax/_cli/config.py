"""The keys of a config file: their types, defaults and checks."""

import argparse
import difflib
import io
import json
import re
import reprlib
import sys
import tomllib
import typing
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from sklearn import datasets

import pdajax
from pdajax._base.limits import CONFIG_BYTES, MEMBERS, read_bytes
from pdajax._io.atomic import is_stream
from pdajax._tabular.dates import ORDERS
from pdajax._tabular.frequency import MIN_FREQUENCY
from pdajax._tabular.model import ACTIVATIONS, NEURONS, NUM_STEPS, TOLERANCE, Model

SOLVERS = {
    "augmented": pdajax.AugmentedPDA,
    "pda": pdajax.PDA,
    "mfld": pdajax.MFLD,
    "efp": pdajax.EFP,
    "gradient_descent": pdajax.GradientDescent,
}
# An outer step of the first two holds ten updates, and of the others one or two.
DEFAULT_STEPS = {"augmented": NUM_STEPS, "mfld": 200, "pda": 2000, "efp": 2000, "gradient_descent": 2000}
SAMPLERS = {"kinetic_langevin": pdajax.KineticLangevin, "langevin": pdajax.Langevin, "mala": pdajax.MALA}
BUILT_IN = {
    "breast_cancer": lambda: datasets.load_breast_cancer(return_X_y=True),
    "digits": lambda: datasets.load_digits(return_X_y=True),
    "diabetes": lambda: datasets.load_diabetes(return_X_y=True, scaled=False),
    "circles": lambda: datasets.make_circles(400, noise=0.1, factor=0.5, random_state=0),
    "friedman": lambda: datasets.make_friedman1(600, noise=0.5, random_state=0),
}
CHOICES: dict[str, Any] = {
    "data.name": BUILT_IN,
    "data.task": ("classification", "regression"),
    "data.decimal": (".", ","),
    "data.date_order": ORDERS,
    "model.neuron": NEURONS,
    "model.activation": ACTIVATIONS,
    "solver.name": SOLVERS,
    "sampler.name": SAMPLERS,
}
MAY_BE_ZERO = "seed", "data.skip_rows", "solver.offset", "solver.tolerance", "sweep.offset"
TYPE_NAMES = {int: "a whole number", float: "a number", str: "text in quotes", bool: "true or false"}
# A key of 100 dotted parts, where ours have two. TOML's parser takes time as the square of their number.
DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){100}""")


@dataclass(frozen=True, kw_only=True)
class Data:
    name: str | None = None
    file: str | None = None
    target: str | None = None
    task: str | None = None
    test_fraction: float = 0.25
    validation_fraction: float = 0.25
    min_frequency: int = MIN_FREQUENCY
    drop: list[str] | None = None
    text: list[str] | None = None
    missing: list[str] | None = None
    sep: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    encoding: str = "utf-8-sig"
    skip_rows: int = 0
    header: bool = True


@dataclass(frozen=True, kw_only=True)
class SolverKeys:
    name: str = "augmented"
    num_steps: int | None = None
    tolerance: float | None = None
    step_size: float | None = None
    offset: float | None = None
    restart: bool | None = None
    batch_size: int | None = None
    inner_batch_size: int | None = None
    birth_death: bool | None = None
    rank: int | None = None
    lead: bool | None = None
    rescue: bool | None = None


@dataclass(frozen=True, kw_only=True)
class SamplerKeys:
    name: str | None = None
    num_steps: int | None = None
    step_size: float | None = None
    friction: float | None = None


@dataclass(frozen=True, kw_only=True)
class Sweep:
    lambda1: list[float] | None = None
    lambda2: list[float] | None = None
    scale: list[float] | None = None
    step_size: list[float] | None = None
    friction: list[float] | None = None
    offset: list[float] | None = None

    def __post_init__(self) -> None:
        MEMBERS.check("The sweep", *(len(values) for values in vars(self).values() if values))


@dataclass(frozen=True, kw_only=True)
class Config:
    seed: int = 0
    checkpoint_every: int = 50
    memory_mb: int = 1024
    certify: bool = True
    certify_steps: int | None = None
    data: Data = field(default_factory=Data)
    model: Model = field(default_factory=Model)
    solver: SolverKeys = field(default_factory=SolverKeys)
    sampler: SamplerKeys = field(default_factory=SamplerKeys)
    sweep: Sweep = field(default_factory=Sweep)

    @property
    def num_steps(self) -> int:
        return self.solver.num_steps or DEFAULT_STEPS[self.solver.name]

    @property
    def tolerance(self) -> float | None:
        """`None`, which TOML spells as 0, takes every step."""
        if self.solver.tolerance is None and self.solver.name == "augmented":
            return TOLERANCE
        return self.solver.tolerance or None

    @property
    def sampler_name(self) -> str:
        return self.sampler.name or "kinetic_langevin"


def given(section: Any) -> dict[str, Any]:
    return {name: value for name, value in asdict(section).items() if value is not None}


def suggestion(word: str, known: Any) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f"Did you mean {close[0]!r}?" if close else f"The choices are {', '.join(known)}."


def _value(key: str, kind: Any, value: Any) -> Any:
    if type(None) in typing.get_args(kind):
        kind = typing.get_args(kind)[0]
    if is_dataclass(kind):
        return parse(kind, value, f"{key}.")
    if typing.get_origin(kind) is list:
        if not isinstance(value, list) or (not value and key.startswith("sweep.")):
            raise ValueError(f"{key} must be a list of values, in square brackets; got {reprlib.repr(value)}.")
        return [_value(key, typing.get_args(kind)[0], item) for item in value]
    if key == "data.missing" and type(value) in (int, float):
        value = str(value)
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise ValueError(f"{key} must be {TYPE_NAMES[kind]}, got {reprlib.repr(value)}.")
    if key in CHOICES and value not in CHOICES[key]:
        raise ValueError(f"{key} can't be {value!r}. {suggestion(value, CHOICES[key])}")
    if kind in (int, float):
        most = 1 if key.endswith("_fraction") else 2**31 if kind is int else sys.float_info.max
        if not (0 < value < most or (value == 0 and key in MAY_BE_ZERO)):
            least = "at least" if key in MAY_BE_ZERO else "above"
            raise ValueError(f"{key} must be {least} 0 and below {most:,.10g}, got {reprlib.repr(value)}.")
    return kind(value)


def parse(section: Any, table: Any, prefix: str = "") -> Any:
    """The dataclass `section`, from a TOML table."""
    if not isinstance(table, dict):
        raise ValueError(f"{prefix[:-1]} must be a table, headed [{prefix[:-1]}]; got {reprlib.repr(table)}.")
    kinds = {entry.name: entry.type for entry in fields(section)}
    for key in table.keys() - kinds.keys():
        raise ValueError(f"Unknown key {prefix + key!r}. {suggestion(key, kinds)}")
    return section(**{key: _value(prefix + key, kinds[key], value) for key, value in table.items()})


def read(path: Path) -> Config:
    """A data file is found beside the config that names it."""
    content = read_bytes(path, CONFIG_BYTES)
    try:
        text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
        if DEEP_KEY.search(text):
            raise ValueError("A key has too many dotted parts.")
        config = parse(Config, tomllib.loads(text))
        if config.data.file is None:
            return config
        return replace(config, data=replace(config.data, file=str((path.parent / config.data.file).resolve())))
    except RecursionError:
        raise ValueError(f"{path}: Its brackets are nested too deeply.") from None
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it in that encoding.") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def absolute(path: Path) -> Path:
    """A pipe's link, such as /dev/stdin, leads to no path."""
    return path.absolute() if is_stream(path) else path.resolve()


def with_options(data: Data, options: argparse.Namespace) -> Data:
    """The command line's data options, over the config's. Codes for a missing value add to the config's."""
    named = {entry.name: value for entry in fields(Data) if (value := getattr(options, entry.name, None)) is not None}
    if "file" in named:
        data, named["file"] = replace(data, name=None), str(absolute(named["file"]))
    if "missing" in named:
        named["missing"] = [*(data.missing or ()), *named["missing"]]
    return parse(Data, given(data) | named, "data.")


def _toml_value(value: Any) -> str:
    """As in JSON, but that TOML also forbids a bare U+007F."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def to_toml(config: Config) -> str:
    def lines(table: dict[str, Any]) -> str:
        plain = {key: value for key, value in table.items() if value is not None and not isinstance(value, dict)}
        return "".join(f"{key} = {_toml_value(value)}\n" for key, value in plain.items())

    tables = {name: lines(table) for name, table in asdict(config).items() if isinstance(table, dict)}
    return lines(asdict(config)) + "".join(f"\n[{name}]\n{text}" for name, text in tables.items() if text)
