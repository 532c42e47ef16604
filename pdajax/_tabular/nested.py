"""A solver's settings under scikit-learn's nested names, such as `solver__sampler__num_steps`."""

import dataclasses
from typing import Any


def settings_of(name: str, value: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for entry in dataclasses.fields(value) if dataclasses.is_dataclass(value) else ():
        path, setting = f"{name}__{entry.name}", getattr(value, entry.name)
        found |= {path: setting} | settings_of(path, setting)
    return found


def with_setting(owner: Any, path: str, value: Any) -> Any:
    """A copy, as solvers are frozen; or the `owner` itself if it has that very value."""
    name, _, rest = path.partition("__")
    names = [entry.name for entry in dataclasses.fields(owner)] if dataclasses.is_dataclass(owner) else []
    if name not in names:
        raise ValueError(f"Invalid parameter {name!r} for {type(owner).__name__}. Valid parameters are: {names}.")
    value = with_setting(getattr(owner, name), rest, value) if rest else value
    return owner if value is getattr(owner, name) else dataclasses.replace(owner, **{name: value})
