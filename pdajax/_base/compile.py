"""How the library's functions are compiled: at full precision, on any mesh, and into a cache of bounded size."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, is_dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec, auto_axes, use_abstract_mesh

from pdajax._base.trees import PyTree

PER_PARTICLE = {"per_particle": True}  # as a dataclass field's metadata: its arrays have one row for each particle
PER_EXAMPLE = PER_PARTICLE  # or for each example. Either follows the argument that is as long
KEPT_PROGRAMS = 16  # of each function. One holds some hundred memory maps, and a process may have only 65,530.


@contextlib.contextmanager
def arithmetic() -> Iterator[None]:
    """Accelerators round float32 products by default, and 1/λ₂ magnifies that. A user's own precision wins."""
    precision = jax.config.values["jax_default_matmul_precision"] or "highest"
    with jax.default_matmul_precision(precision), jax.numpy_dtype_promotion("standard"):
        yield


@contextlib.contextmanager
def float64_on_cpu() -> Iterator[None]:
    """Some accelerators have no float64. One is used only if `JAX_PLATFORMS` leaves the CPU out."""
    has_cpu = "cpu" in (jax.config.values["jax_platforms"] or "cpu")
    with jax.enable_x64(True), jax.default_device(jax.local_devices(backend="cpu" if has_cpu else None)[0]):
        yield


def _declared(node: Any) -> list[str]:
    """The fields of a dataclass that are marked `PER_PARTICLE`, or those that a named tuple lists."""
    if is_dataclass(node):
        return [entry.name for entry in fields(node) if entry.metadata.get("per_particle")]
    return list(getattr(node, "per_particle", ()))


def _is_per_particle(tree: PyTree, path: Any) -> bool:
    for key in path:
        if isinstance(key, jax.tree_util.GetAttrKey):
            if key.name == "particles" or key.name in _declared(tree):  # every solver's state has `particles`
                return True
            tree = getattr(tree, key.name)
        elif isinstance(key, jax.tree_util.DictKey | jax.tree_util.SequenceKey):
            tree = tree[key.key if isinstance(key, jax.tree_util.DictKey) else key.idx]
        else:
            break
    return False


def _on_any_mesh(body: Callable[..., Any], arguments: PyTree) -> PyTree:
    """Explicit axes refuse a sum over the sharded axis, so on such a mesh the compiler is left to shard the body.

    Results that are declared per particle or example come back sharded like an argument of their length, and the
    rest replicated.
    """
    types = [jax.typeof(leaf) for leaf in jax.tree.leaves(arguments)]
    explicit = [t for t in types if t.sharding.mesh.explicit_axes]
    if not explicit:
        return body(*arguments)
    splits = {t.shape[:1]: t.sharding.spec[:1] for t in reversed(explicit) if t.ndim and t.sharding.spec[0]}
    with use_abstract_mesh(explicit[0].sharding.mesh):
        automatic = auto_axes(jax.jit(body))
        results = jax.eval_shape(functools.partial(automatic, out_sharding=PartitionSpec()), *arguments)

        def spec(path: Any, result: Any) -> PartitionSpec:
            return PartitionSpec(*splits.get(result.shape[:1], ()) if _is_per_particle(results, path) else ())

        return automatic(*arguments, out_sharding=jax.tree.map_with_path(spec, results))


def is_tracing(tree: PyTree) -> bool:
    """Whether the caller is being traced. Under `jit` even a new constant is."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((tree, jax.device_put(np.int32(0)))))


def suits_host(tree: PyTree) -> bool:
    """Whether it is neither traced nor on several devices, so that bookkeeping on it can be left to NumPy."""
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    return not is_tracing(tree) and all(len(array.sharding.device_set) == 1 for array in arrays)


class compiled:
    """`jax.jit` for a function of positional pytrees and keyword-only static settings.

    JAX keeps a program for as long as its function lives. So each set of shapes gets a function of its own, and
    only the latest few are kept.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._kept = functools.lru_cache(KEPT_PROGRAMS)(self._new_program)

    def _new_program(self, structure: Any, shapes: Any, settings: Any) -> Any:
        def run(*arguments: PyTree) -> PyTree:
            with arithmetic():
                return _on_any_mesh(functools.partial(self.function, **dict(settings)), arguments)

        run.__name__ = self.function.__name__
        # An argument that goes unused may be the only one that says which devices to use.
        return jax.jit(run, keep_unused=True)

    def program(self, *arguments: PyTree, **settings: Any) -> Any:
        """The jitted function, for arguments of these shapes."""
        leaves, structure = jax.tree.flatten(arguments)
        return self._kept(structure, tuple(getattr(leaf, "shape", ()) for leaf in leaves), tuple(settings.items()))

    def __call__(self, *arguments: PyTree, **settings: Any) -> PyTree:
        return self.program(*arguments, **settings)(*arguments)

    def while_compiling(self, other_work: Callable[[], Any], *arguments: PyTree) -> None:
        """If these arguments' shapes are new, compile for them on another thread, and do the work on this one."""
        known = self._kept.cache_info().misses
        program = self.program(*arguments)
        if self._kept.cache_info().misses > known:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(program.lower(*arguments).compile)  # an error will come again from the call itself
                other_work()

    def form(self, *arguments: PyTree) -> PyTree:
        """The shapes and dtypes of the results, from a trace that is kept."""
        return self.program(*arguments).eval_shape(*arguments)


class KernelCalls:
    """Calls of compiled functions that all take the same first arguments, for code that runs in the namespace `xp`.

    On the host those go to the device once, each program is looked up once, and the results are NumPy's.
    """

    def __init__(self, xp: Any, *first: PyTree) -> None:
        self.xp, self.first = xp, jax.device_put(first) if xp is np else first
        self._programs: dict[Any, Any] = {}

    def __call__(self, kernel: compiled, *arguments: PyTree) -> Any:
        if self.xp is not np:
            return kernel(*self.first, *arguments)
        key = kernel, *map(np.shape, jax.tree.leaves(arguments))
        if key not in self._programs:
            self._programs[key] = kernel.program(*self.first, *arguments)
        return jax.tree.map(np.asarray, self._programs[key](*self.first, *arguments))
