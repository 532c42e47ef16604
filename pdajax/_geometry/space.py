"""The space of a whole particle: its leaves side by side as columns, each in its own domain."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pdajax._base.arrays import Array, namespace
from pdajax._base.checks import as_arrays, cast
from pdajax._base.trees import PyTree, working_dtype
from pdajax._geometry.choices import Choices
from pdajax._geometry.domain import Balls, Domain, Free, Transport, column_means, unchanged

KINDS = "Torus(...), Sphere(), Box(...), Simplex(), Finite(...)"


def is_domain(node: Any) -> bool:
    return node is None or isinstance(node, Domain)


def _leaf_domains(domain: PyTree, like: PyTree) -> list[Domain]:
    structure: Any
    domains, structure = jax.tree.flatten(domain, is_leaf=is_domain)
    if not all(map(is_domain, domains)):
        raise TypeError(f"domain must be {KINDS}, None or a pytree of them; got {domain!r}.")
    try:
        branches = structure.flatten_up_to(like)
    except ValueError as error:
        raise ValueError(f"domain must be one domain, or a pytree prefix of a particle: {error}") from None
    return [one or Free() for one, branch in zip(domains, branches, strict=True) for _ in jax.tree.leaves(branch)]


def prepare_domain(domain: PyTree, particles: PyTree) -> tuple[PyTree, bool]:
    """The domain, checked and with its numbers as arrays; and whether it leaves any leaf free."""
    _leaf_domains(domain, particles)

    def with_arrays(one: Any) -> Any:
        numbers = {
            name: list(value) if isinstance(value, tuple | range) else value for name, value in vars(one).items()
        }
        return jax.tree.map(lambda a: cast(a, working_dtype(particles)), replace(one, **as_arrays("domain", numbers)))

    domain = jax.tree.map(lambda one: one and with_arrays(one), domain, is_leaf=is_domain)
    domains = _leaf_domains(domain, particles)
    for one, leaf in zip(domains, jax.tree.leaves(particles), strict=True):
        one._check(leaf.shape[1:])
    return domain, not all(one._bounded for one in domains)


def is_pressed(theta: Array, gradient: Array, lower: Array, upper: Array) -> Array:
    """Which numbers a descent only presses against a wall."""
    return (theta <= lower) & (gradient > 0) | (theta >= upper) & (gradient < 0)


class Space:
    """Geometry for the rows of an M × p matrix. What the exchange method and the status need also works in NumPy.

    Attributes:
        domains: Each leaf's domain.
        sizes: The number of columns in each leaf.
        free: Which columns are unbounded.
        penalised: Which columns the default regulariser counts.
        walled: Which columns lie between walls.
        discrete: Which columns belong to finite leaves.
        choices: Those leaves.
        dimension: The number of directions that a particle can move in.
    """

    def __init__(self, domain: PyTree, like: PyTree) -> None:
        shapes, self.dtype = [leaf.shape[1:] for leaf in jax.tree.leaves(like)], working_dtype(like)
        self.xp = namespace((domain, like))
        self.domains = [
            d._fitted(self.xp, s, self.dtype) for d, s in zip(_leaf_domains(domain, like), shapes, strict=True)
        ]
        self.sizes = [math.prod(shape) for shape in shapes]
        self.free = np.repeat([not d._bounded for d in self.domains], self.sizes)
        self.penalised = np.repeat([d._penalised for d in self.domains], self.sizes)
        self.walled = np.repeat([d._walls() is not None for d in self.domains], self.sizes)
        self.discrete = np.repeat([d._discrete for d in self.domains], self.sizes)
        owners, finite = (
            np.repeat(np.arange(len(shapes)), self.sizes),
            [i for i, d in enumerate(self.domains) if d._discrete],
        )
        self.choices = Choices([self.domains[i]._values() for i in finite], [owners == i for i in finite])
        self.dimension = sum(d._dimension(size) for d, size in zip(self.domains, self.sizes, strict=True))

    def thermal_range(self, count: int) -> float:
        """How far, over τ, the highest of `count` particles in a well may lie above the lowest at equilibrium.

        In a quadratic well `V/τ` is half a chi-squared of `p` degrees, whose extremes lie within `√(p·log M) + log M`
        of its mean (Laurent and Massart, 2000). Finite leaves add their entropy.
        """
        return 2 * (math.sqrt(self.dimension * math.log(count)) + math.log(count)) + math.log(self.choices.combinations)

    @property
    def longest_move(self) -> float:
        """In one column, that a sampler's moves may usually be."""
        return min(d._longest_move(size) for d, size in zip(self.domains, self.sizes, strict=True))

    def blocks(self, matrix: Array) -> list[Array]:
        """The columns of each leaf."""
        return namespace(matrix).split(matrix, np.cumsum(self.sizes[:-1], dtype=int), axis=1)

    def _by_leaf(self, method: str, *matrices: Array) -> Array:
        """A domain's method on its columns. On free ones, each of these methods returns its last argument."""
        if self.free.all():
            return matrices[-1]
        leaves = zip(self.domains, *map(self.blocks, matrices), strict=True)
        parts = [getattr(d, method)(*blocks) for d, *blocks in leaves]
        return self._namespace(matrices).concatenate(parts, axis=1)

    def _namespace(self, tree: PyTree) -> Any:
        return namespace(tree) if self.xp is np else jnp

    def _row(self, value_of: Callable[[Domain, int], Any]) -> Array:
        xp, leaves = self.xp, zip(self.domains, self.sizes, strict=True)
        return xp.concatenate([xp.broadcast_to(xp.asarray(value_of(d, n), self.dtype), (1, n)) for d, n in leaves], 1)

    def project(self, theta: Array) -> Array:
        """The nearest points of the space."""
        return self._by_leaf("_project", theta)

    def inside(self, theta: Array) -> Array:
        """As `project`, but angles are left unwrapped, so that a descent's move is the difference between its ends."""
        return self._by_leaf("_inside", theta)

    def retracted(self, theta: Array) -> Array:
        """The same points, by a map whose derivative keeps to a sphere or a simplex."""
        return self._by_leaf("_retracted", theta)

    def following(self, theta: Array) -> tuple[Array, Array]:
        """The same points, which follow a change in the domains' numbers; and the log of how that stretches each."""
        leaves = zip(self.domains, self.blocks(theta), strict=True)
        points, log_volumes = zip(*(d._following(block) for d, block in leaves), strict=True)
        return jnp.concatenate(points, axis=1), sum(log_volumes)

    def shortest(self, differences: Array, columns: int | slice) -> Array:
        """Differences between points in these columns, the short way round a torus."""
        xp, periods = self._namespace(differences), self._row(lambda d, _: d._period())[0, columns]
        periods = periods if periods.ndim == 0 else periods[None]
        return differences - periods * xp.round(differences / xp.where(periods > 0, periods, np.inf))

    def gathered(self, theta: Array) -> Array:
        """With angles unwrapped about their mean, so that a cluster across the seam is a cluster."""
        return self._by_leaf("_gathered", theta)

    def offsets(self, theta: Array) -> Array:
        """From the particles' centre to each."""
        theta = self.gathered(theta)
        return theta - column_means(theta)

    def tangent(self, theta: Array, vector: Array) -> Array:
        """The part of each vector along which its particle can move."""
        return self._by_leaf("_tangent", theta, vector)

    def downhill(self, theta: Array, gradient: Array) -> Array:
        """A tangent gradient, as a descent between walls needs it."""
        return self._by_leaf("_downhill", theta, gradient) if self.walled.any() else gradient

    def drift(self, theta: Array, score: Array) -> Array:
        return self._by_leaf("_drift", theta, score)

    def scatter(self, normal: Array, scale: Array | float) -> Array:
        """From standard normal draws: Gaussian ones of this scale on free columns, and uniform ones elsewhere."""
        xp = self._namespace((normal, scale))
        return self._by_leaf("_uniform", normal) * xp.where(self.free[None], xp.asarray(scale, normal.dtype), 1)

    def walls(self) -> tuple[Array, Array]:
        """The least and the most of each column, as rows. They are infinite where there is no wall."""
        lower = self._row(lambda d, _: (d._walls() or (-np.inf, np.inf))[0])
        return lower, self._row(lambda d, _: (d._walls() or (-np.inf, np.inf))[1])

    def off_walls(self, theta: Array) -> Array:
        """Moved inward by a rounding, as a gradient such as that of `exp(x·log θ)` is 0·∞ at the wall itself."""
        if not self.walled.any():
            return theta
        xp, (lower, upper), floats = self._namespace(theta), self.walls(), jnp.finfo(theta.dtype)
        inward = xp.where(theta == lower, 1, xp.where(theta == upper, -1, 0)).astype(theta.dtype)
        rounding = xp.maximum(floats.eps * abs(theta), floats.tiny**0.5)
        return theta + inward * (rounding if xp is np else lax.stop_gradient(rounding))

    def extents(self) -> Array:
        """About the standard deviation of each column that isn't free, under the uniform law, as a row."""
        return self._row(lambda d, size: d._extent(size))

    def balls(self, theta: Array) -> list[Balls]:
        """One factor for each leaf that moves in a domain, and a round one for all the free columns."""
        leaves = zip(self.domains, self.blocks(theta), strict=True)
        factors = [d._balls(block) for d, block in leaves if d._bounded and not d._discrete]
        return [*factors, Free()._balls(theta[:, self.free])] if self.free.any() else factors

    def charted(self, coordinates: Array) -> tuple[Array, Array]:
        """For one row of coordinates in a box of the domains' covers: the point, and the log of the volume there."""
        points, volumes = zip(
            *(d._charted(block) for d, block in zip(self.domains, self.blocks(coordinates), strict=True)), strict=True
        )
        return jnp.concatenate(points, axis=1), jnp.asarray(sum(volumes))

    def move(self, theta: Array, shift: Array) -> tuple[Array, Transport]:
        """Travel by a tangent `shift`: round a torus, along a great circle, and off walls. A sampler moves so."""
        if self.free.all():
            return theta + shift, unchanged
        leaves = zip(self.domains, self.blocks(theta), self.blocks(shift), strict=True)
        ends, transports = zip(*(d._move(block, by) for d, block, by in leaves), strict=True)

        def transport(vector: Array) -> Array:
            return jnp.concatenate([carry(v) for carry, v in zip(transports, self.blocks(vector), strict=True)], axis=1)

        return jnp.concatenate(ends, axis=1), transport
