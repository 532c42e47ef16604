"""The space of a whole particle: its leaves side by side as columns, each free or in a domain."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pdajax._trees import PyTree, working_dtype
from pdajax.domains import Box, Sphere, Torus, Transport, _Domain


def is_domain(node: Any) -> bool:
    return node is None or isinstance(node, _Domain)


def leaf_domains(domain: PyTree, like: PyTree) -> list[Any]:
    """The domain of each leaf of a particle, or `None`."""
    structure: Any
    domains, structure = jax.tree.flatten(domain, is_leaf=is_domain)
    if not all(map(is_domain, domains)):
        raise TypeError(f"domain must be Torus(...), Sphere(), Box(...), None or a pytree of them; got {domain!r}.")
    try:
        branches = structure.flatten_up_to(like)
    except ValueError as error:
        raise ValueError(f"domain must be one domain, or a pytree prefix of a particle: {error}") from None
    return [one for one, branch in zip(domains, branches, strict=True) for _ in jax.tree.leaves(branch)]


class Space:
    """Geometry for the rows of an M × p matrix.

    Attributes:
        domains: Each leaf's domain, or `None` if it is free.
        sizes: The number of columns in each leaf.
        free: Which columns are free.
        periodic: Which columns wrap around.
        walled: Which columns lie between walls.
        dimension: The number of directions that a particle can move in.
    """

    def __init__(self, domain: PyTree, like: PyTree) -> None:
        shapes, dtype = [leaf.shape[1:] for leaf in jax.tree.leaves(like)], working_dtype(like)
        self.domains = [d and d._fitted(s, dtype) for d, s in zip(leaf_domains(domain, like), shapes, strict=True)]
        self.sizes = [math.prod(shape) for shape in shapes]
        self.free = np.repeat([d is None for d in self.domains], self.sizes)
        self.periodic = np.repeat([isinstance(d, Torus) for d in self.domains], self.sizes)
        self.walled = np.repeat([isinstance(d, Box) for d in self.domains], self.sizes)
        self.dimension = sum(self.sizes) - sum(isinstance(d, Sphere) for d in self.domains)

    def blocks(self, matrix: Array) -> list[Array]:
        """The columns of each leaf."""
        return list(lax.split(matrix, self.sizes, axis=1))

    def _by_leaf(self, method: str, *matrices: Array) -> Array:
        """A domain's method on its columns. Free columns keep those of the last matrix."""
        if self.free.all():
            return matrices[-1]
        leaves = zip(self.domains, *map(self.blocks, matrices), strict=True)
        return jnp.concatenate([getattr(d, method)(*blocks) if d else blocks[-1] for d, *blocks in leaves], axis=1)

    def project(self, theta: Array) -> Array:
        """The nearest points of the space. A descent stays inside with this."""
        return self._by_leaf("_project", theta)

    def tangent(self, theta: Array, vector: Array) -> Array:
        """The part of each vector along which its particle can move."""
        return self._by_leaf("_tangent", theta, vector)

    def scatter(self, normal: Array, scale: Array | float) -> Array:
        """From standard normal draws: Gaussian ones of this scale on free columns, and uniform ones elsewhere."""
        return self._by_leaf("_uniform", normal) * jnp.where(self.free[None], jnp.asarray(scale, normal.dtype), 1)

    def move(self, theta: Array, shift: Array) -> tuple[Array, Transport]:
        """Travel by a tangent `shift`: round a torus, along a great circle, and off walls. A sampler moves so."""
        if self.free.all():
            return theta + shift, _unchanged
        leaves = zip(self.domains, self.blocks(theta), self.blocks(shift), strict=True)
        moves: list[tuple[Array, Callable[[Array], Array]]] = [
            d._move(block, by) if d else (block + by, _unchanged) for d, block, by in leaves
        ]

        def transport(vector: Array) -> Array:
            pairs = zip(moves, self.blocks(vector), strict=True)
            return jnp.concatenate([carry(block) for (_, carry), block in pairs], axis=1)

        return jnp.concatenate([end for end, _ in moves], axis=1), transport


def _unchanged(vector: Array) -> Array:
    return vector
