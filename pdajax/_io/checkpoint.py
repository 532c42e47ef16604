"""Saving a pytree to one `.npz` file.

Each leaf is an entry named by its path, such as `state/particles/b`. The entry `__pdajax__` is
JSON: `{"format": 3, "leaves": {name: {"path": [...], "dtype": ..., "key_impl": ...}}}`. What changed between
formats is in `migrations`.
"""

import dataclasses
import json
import os
import zipfile
from pathlib import Path
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding

from pdajax._base.trees import PyTree
from pdajax._io.archives import DAMAGE, check_sums, read_array
from pdajax._io.atomic import atomic_write
from pdajax._io.migrations import FORMAT, Parts, migrated
from pdajax._solvers.solution import Solution

MANIFEST = "__pdajax__"


def save(path: str | os.PathLike[str], tree: PyTree) -> None:
    """Write a state, a `Solution` or any pytree of arrays to `path`.

    The write is atomic: after a kill or a full disk, the earlier file is still there. Nothing is pickled, and
    functions and training data are not saved. With several processes, all must call this, and process 0 writes.

    Example:
        ```python
        pdajax.save("particles.npz", particles)
        ```
    """
    arrays, leaves = {}, {}
    for parts, leaf in _saved_leaves(tree).items():
        name = "/".join(part.replace("%", "%25").replace("/", "%2F") for part in parts) or "%"
        arrays[name], description = _encode(name, leaf)
        leaves[name] = {"path": parts, **description}
    if MANIFEST in arrays:
        raise ValueError(f"{MANIFEST!r} names the file's manifest, so it can't name a leaf.")
    arrays[MANIFEST] = np.array(json.dumps({"format": FORMAT, "leaves": leaves}))
    try:
        if jax.process_index() == 0:
            with atomic_write(Path(path)) as file, zipfile.ZipFile(file, "w") as archive:
                for name, array in arrays.items():  # `np.savez` would take a leaf called "file" for its argument
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                        np.lib.format.write_array(entry, array, allow_pickle=False)
    finally:
        if jax.process_count() > 1:
            multihost_utils.sync_global_devices("pdajax.save")


def load(path: str | os.PathLike[str], *, like: PyTree = None) -> PyTree:
    """Read what `save` wrote.

    Args:
        path: The file.
        like: A pytree of the same structure, shapes and dtypes, such as `solver.init(...)` or a short run's
            `Solution`, whose trace may differ. The result takes its sharding and its functions.
            Without it, the result is nested dicts of NumPy arrays.

    Raises:
        ValueError: The file is damaged, is from a newer release, or doesn't fit `like`.

    Example:
        ```python
        state = pdajax.PDA().init(problem, particles, key=jax.random.key(0))
        pdajax.save("state.npz", state)
        assert (pdajax.load("state.npz", like=state).particles == particles).all()
        ```
    """
    saved, version = _read(Path(path))
    if like is None:
        return _nested(saved)
    written, saved = saved.keys(), migrated(saved, version)
    paths, structure = jax.tree.flatten_with_path(_without_traces(like), is_leaf=lambda node: node is ...)
    unused, leaves = dict(saved), []
    for keys, model in paths:
        parts = _parts(keys)
        if model is ...:
            rows = {p[len(parts) :]: unused.pop(p) for p in saved if p[: len(parts)] == parts}
            leaves.append(_nested(rows))
        else:
            leaves.append(model if _is_unsaved(keys) else _restore(path, parts, unused.pop(parts, None), model))
    if lost := [parts for parts in unused if parts in written]:
        raise ValueError(f"{path} doesn't fit `like`, which lacks the saved {'/'.join(lost[0])}.")
    return jax.tree.unflatten(structure, leaves)


def _parts(keys: Any) -> Parts:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def _is_unsaved(keys: Any) -> bool:
    """A solution's neuron is a function, and its response holds nothing outside a derivative."""
    return any(jax.tree_util.GetAttrKey(name) in keys for name in ("_neuron", "_response"))


def _saved_leaves(tree: PyTree) -> dict[Parts, Any]:
    return {_parts(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree) if not _is_unsaved(keys)}


def _without_traces(tree: PyTree) -> PyTree:
    """Mark each trace with `...`: it is taken from the file as it stands."""

    def mark(node: Any) -> Any:
        return dataclasses.replace(node, trace=cast(Any, ...)) if isinstance(node, Solution) else node

    return jax.tree.map(mark, tree, is_leaf=lambda node: isinstance(node, Solution))


def _encode(name: str, leaf: Any) -> tuple[np.ndarray, dict[str, str]]:
    description = {}
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        description["key_impl"], leaf = str(jax.random.key_impl(leaf)), jax.random.key_data(leaf)
    if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
        leaf = multihost_utils.process_allgather(leaf, tiled=True)
    array = np.asarray(leaf)
    if array.dtype == object:
        raise TypeError(f"Only arrays can be saved, but {name} is a {type(leaf).__name__}.")
    if array.dtype.isbuiltin == 2:  # bfloat16 and its kin, which the format doesn't know
        description["dtype"], array = array.dtype.name, array.view(f"u{array.itemsize}")
    return array, description


def _decode(array: np.ndarray, description: dict[str, Any]) -> Any:
    if "key_impl" in description:
        return jax.random.wrap_key_data(jnp.asarray(array), impl=description["key_impl"])
    return array.view(jnp.dtype(description["dtype"])) if "dtype" in description else array


def _read(path: Path) -> tuple[dict[Parts, Any], int]:
    """The leaves, and the format that they were written in."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                check_sums(archive)
                manifest = json.loads(str(read_array(archive, f"{MANIFEST}.npy")))
                if manifest["format"] <= FORMAT:
                    entries = manifest["leaves"].items()
                    leaves = {tuple(d["path"]): _decode(read_array(archive, f"{n}.npy"), d) for n, d in entries}
                    return leaves, manifest["format"]
        except DAMAGE as error:
            raise ValueError(f"{path} is truncated, corrupt, or not a pdajax checkpoint: {error}") from error
    raise ValueError(
        f"{path} has format version {manifest['format']}, newer than this release's {FORMAT}: upgrade pdajax."
    )


def _nested(leaves: dict[Parts, Any]) -> Any:
    if () in leaves:
        return leaves[()]
    heads = dict.fromkeys(parts[0] for parts in leaves)
    return {head: _nested({p[1:]: leaf for p, leaf in leaves.items() if p[0] == head}) for head in heads}


def _restore(path: Any, parts: Parts, array: Any, model: Any) -> Any:
    problem = f"{path} doesn't fit `like`: {'/'.join(parts)}"
    if array is None:
        raise ValueError(f"{problem} is missing from the file.")
    if array.shape != np.shape(model):
        raise ValueError(f"{problem} was saved with shape {array.shape}, not {np.shape(model)}.")
    if not hasattr(model, "dtype"):
        return array.item()
    if array.dtype != model.dtype:
        raise ValueError(f"{problem} was saved with dtype {array.dtype}, not {model.dtype}.")
    if isinstance(sharding := getattr(model, "sharding", None), NamedSharding):
        return jax.device_put(array, sharding)
    return array if isinstance(model, np.ndarray | np.generic) else jnp.asarray(array)
