"""A status that prints by name, and is an array of integers in every other way."""

from dataclasses import fields
from typing import Any, TypeVar

import jax
import numpy as np
from jax.tree_util import GetAttrKey

from pdajax._base.checks import concrete
from pdajax._base.status import Status

T = TypeVar("T", bound=type)

_NAMES = {status.value: status.name for status in Status}


def names_of(status: Any) -> Any:
    """A name, or nested lists of them."""
    return np.vectorize(lambda code: _NAMES.get(code, str(code)), otypes=[object])(np.asarray(status)).tolist()


class Named(np.ndarray):
    def __repr__(self) -> str:
        return str(names_of(self) if self.dtype == np.int32 else np.asarray(self)).replace("'", "")

    __str__ = __repr__

    def __format__(self, spec: str) -> str:
        return format(np.asarray(self), spec) if spec[-1:].isalpha() and spec[-1] != "s" else format(str(self), spec)

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(np.asarray(self)[index]).view(Named)

    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **options: Any) -> Any:
        """What is computed from a status is none."""
        return getattr(ufunc, method)(*map(_plain, inputs), **options)

    def __reduce__(self) -> Any:
        return np.asarray(self).__reduce__()


def _plain(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, Named) else value


def _named(status: Any) -> Any:
    known = concrete(status) if isinstance(status, jax.Array | np.ndarray | np.integer) else None
    return status if known is None else known.view(Named)


def register_with_status(kind: T) -> T:
    """Make a dataclass a pytree, whose field `status` is `Named` when read outside `jit`. Its leaf stays as it was."""
    names = [entry.name for entry in fields(kind)]

    def store(node: Any, status: Any) -> None:
        vars(node)["status"] = _plain(status)

    kind.status = property(lambda node: _named(vars(node)["status"]), store)  # type: ignore[attr-defined]
    jax.tree_util.register_pytree_with_keys(
        kind,
        lambda node: ([(GetAttrKey(name), vars(node).get(name)) for name in names], None),
        lambda _, leaves: kind(**dict(zip(names, leaves, strict=True))),
    )
    return kind
