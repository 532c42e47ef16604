"""Running on meshes with Explicit axes, which refuse a sum over the sharded axis."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec, auto_axes, use_abstract_mesh

from pdajax._trees import PyTree

PER_PARTICLE = ("particles", "velocity", "direction")


def compiled(*static: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`jax.jit` for a function of positional arrays and keyword-only `static` settings.

    On an Explicit mesh the compiler is left to shard the body. Results filed under a name in
    `PER_PARTICLE` come back sharded like the first sharded argument, and the rest replicated.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def run(*arguments: PyTree, **settings: Any) -> PyTree:
            body = functools.partial(function, **settings)
            types = [jax.typeof(leaf) for leaf in jax.tree.leaves(arguments)]
            explicit = [t for t in types if t.sharding.mesh.explicit_axes]
            if not explicit:
                return body(*arguments)
            split = next((t for t in explicit if t.ndim and t.sharding.spec[0]), explicit[0])

            def spec(path: Any, result: Any) -> PartitionSpec:
                named = any(name in jax.tree_util.keystr(path) for name in PER_PARTICLE)
                follows = named and "trace" not in jax.tree_util.keystr(path) and result.shape[:1] == split.shape[:1]
                return PartitionSpec(*split.sharding.spec[:1]) if follows else PartitionSpec()

            with use_abstract_mesh(split.sharding.mesh):
                automatic = auto_axes(jax.jit(body))
                results = jax.eval_shape(functools.partial(automatic, out_sharding=PartitionSpec()), *arguments)
                return automatic(*arguments, out_sharding=jax.tree.map_with_path(spec, results))

        return jax.jit(run, static_argnames=static)

    return decorate
