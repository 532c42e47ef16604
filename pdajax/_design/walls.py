"""A region that `where` has cut, as the exchange method meets it: a projection, and derivatives along the walls."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import ndtr

from pdajax._base.arrays import Array, by_row, in_batches
from pdajax._base.compile import KernelCalls, compiled
from pdajax._base.trees import PyTree, take, unflatten
from pdajax._design.margins import Margins, margins
from pdajax._exchange.dense import Dense
from pdajax._exchange.kernels import Dual, Kernels, Local
from pdajax._geometry.space import Space
from pdajax._numerics.least_distance import least_distance

BATCH, LARGE_BATCH = 64, 1024  # points, for their margins; and for whether they are allowed
MOST_STEPS = 40  # of Newton's method, onto a curved wall
INSIDE = 8 * np.finfo(float).eps  # of a point's size, by which it is put inside a wall, so that `where` is true of it
TOUCHING = 1e-10  # extents, within which a point is on a wall
STIFFNESS = 1e8  # of `V` across a wall that holds a point, over its size along the wall


def _of_vector(where: Any, domain: PyTree, like: PyTree, *, retracted: bool) -> Callable[[Array], Array]:
    space = Space(domain, like)
    return lambda point: where(take(unflatten(space.retracted(point[None]) if retracted else point[None], like), 0))


@compiled
def _are_allowed(where: Any, domain: PyTree, like: PyTree, points: Array) -> Array:
    return jax.vmap(_of_vector(where, domain, like, retracted=False))(points)


@compiled
def _margins(where: Any, domain: PyTree, like: PyTree, points: Array) -> Margins:
    return jax.vmap(lambda point: margins(_of_vector(where, domain, like, retracted=True), point))(points)


class Faces(NamedTuple):
    """The walls near each point, those of `where` first. Lengths are in units of the space's extents."""

    normals: np.ndarray  # of length 1, inward and along the domain; or 0
    distances: np.ndarray  # inward
    curvatures: np.ndarray  # the Hessians of those distances, for the walls of `where`


def _onto_span(normals: np.ndarray) -> np.ndarray:
    """For each point, the projection on the span of its normals."""
    sizes, axes = np.linalg.eigh(normals.mT @ normals)
    return (axes * (sizes > TOUCHING)[:, None]) @ axes.mT


class Cut(Space):
    """The points of a space that `where` is true of. It works on the host alone.

    Attributes:
        whole: The space that was cut.
        anchors: Points that are allowed, spread evenly. They stand in for any that can't be projected.
    """

    def __init__(self, domain: PyTree, like: PyTree, where: Any) -> None:
        super().__init__(domain, like)
        self.whole, self._call = Space(domain, like), KernelCalls(np, where, domain, like)
        self.anchors = np.zeros((0, len(self.free)))

    def allows(self, theta: Array) -> np.ndarray:
        return in_batches(np, lambda batch: self._call(_are_allowed, batch), theta, LARGE_BATCH)

    def margins(self, theta: Array) -> Margins:
        return in_batches(np, lambda batch: self._call(_margins, batch), theta, BATCH)

    def _along(self, theta: Array, vectors: Array) -> Array:
        """Several for each point."""
        flat = self.tangent(theta.repeat(vectors.shape[1], axis=0), vectors.reshape(-1, theta.shape[1]))
        return flat.reshape(vectors.shape)

    def faces(self, theta: Array) -> Faces:
        (values, gradients, hessians), (lower, upper), units = self.margins(theta), self.walls(), self.extents()
        axes = np.broadcast_to(np.eye(theta.shape[1])[self.walled], (len(theta), self.walled.sum(), theta.shape[1]))
        values = np.c_[values, (theta - lower)[:, self.walled], (upper - theta)[:, self.walled]]
        normals = self._along(theta, np.concatenate([gradients, axes, -axes], axis=1)) * units
        sizes = np.linalg.norm(normals, axis=2)
        is_wall, sizes = sizes > 0, np.where(sizes > 0, sizes, 1)
        distances = np.where(is_wall & ~np.isnan(values), values / sizes, np.inf)
        curvatures = hessians * (units * units.T) / sizes[:, : hessians.shape[1], None, None]
        return Faces(normals / sizes[..., None], distances, curvatures)

    def _stopped_at_corners(self, theta: Array) -> tuple[Array, np.ndarray]:
        """Points inside the whole space, and which are allowed.

        A point on one wall that has passed another goes back to where the two meet. The nearest point would lie on
        the second alone, and a descent would then pass the corner again and again.
        """
        inside = np.array(self.whole.inside(theta))
        is_allowed = np.array(self.allows(inside))
        is_out = (np.abs(inside - theta) > TOUCHING * self.extents()).any(axis=1) | ~is_allowed
        if not len(rows := np.flatnonzero(is_out & np.isfinite(theta).all(axis=1))):
            return inside, is_allowed
        normals, distances, _ = self.faces(inside[rows])
        beyond = self.tangent(inside[rows], theta[rows] - inside[rows]) / self.extents()
        distances = distances + (normals @ beyond[..., None])[..., 0]
        is_on = np.abs(distances) <= TOUCHING
        normals = normals - normals @ _onto_span(normals * is_on[..., None])
        sizes = np.linalg.norm(normals, axis=2).clip(TOUCHING)
        levels = np.where(is_on, -np.inf, -distances / sizes)
        move, _, exists = least_distance(normals / sizes[..., None] * (sizes > TOUCHING)[..., None], levels)
        ends = self.whole.inside(inside[rows] + (beyond + move) * self.extents())
        inside[rows] = by_row(np, exists & is_on.any(axis=1), ends, inside[rows])
        is_allowed[rows] = self.allows(inside[rows])
        return inside, is_allowed

    def nearest(self, theta: Array) -> tuple[Array, np.ndarray]:
        """Allowed points near these, by projections on the walls' tangents; and for which of them one was found."""
        theta, is_allowed = self._stopped_at_corners(theta)
        rows = np.flatnonzero(~is_allowed & np.isfinite(theta).all(axis=1))
        for _ in range(MOST_STEPS):
            if not len(rows):
                break
            normals, distances, curvatures = self.faces(theta[rows])
            sizes = 1 + np.abs(normals) @ (np.abs(theta[rows]) / self.extents())[..., None]
            inside = INSIDE * sizes[..., 0] * (np.arange(distances.shape[1]) < curvatures.shape[1])
            move, _, exists = least_distance(normals, inside - distances)
            theta[rows] = self.whole.inside(theta[rows] + move * self.extents())
            is_allowed[rows] = self.allows(theta[rows])
            rows = rows[~is_allowed[rows] & exists & move.any(axis=1)]
        return theta, is_allowed

    def inside(self, theta: Array) -> Array:
        theta, is_allowed = self.nearest(theta)
        theta[~is_allowed] = self.anchors[np.flatnonzero(~is_allowed) % len(self.anchors)]
        return theta

    def project(self, theta: Array) -> Array:
        """A point that is allowed is left as it is, as even a rounding could take it outside."""
        projected = self.whole.project(theta)
        is_same = (np.abs(projected - theta) <= INSIDE * self.extents()).all(axis=1)
        is_kept = is_same & self.allows(theta)
        return np.array(theta) if is_kept.all() else by_row(np, is_kept, theta, self.inside(projected))

    def scatter(self, normal: Array, scale: Array | float) -> Array:
        return self.anchors[(len(self.anchors) * ndtr(normal[:, 0])).astype(int).clip(max=len(self.anchors) - 1)]

    def along_walls(self, theta: Array, local: Local) -> Local:
        """Where `V` presses a point against a wall of `where`, the derivatives along the walls that hold it."""
        (normals, distances, curvatures), units = self.faces(theta), self.extents()
        is_touching, count = distances <= TOUCHING, curvatures.shape[1]
        gradient = self.tangent(theta, local.gradient) * units
        rows = np.flatnonzero(is_touching[:, :count].any(axis=1) & np.isfinite(gradient).all(axis=1))
        if not len(rows):
            return local
        normals, gradient = normals[rows], gradient[rows]
        levels = np.where(is_touching[rows], (normals @ gradient[..., None])[..., 0], -np.inf)
        forces = least_distance(normals, levels).multipliers
        holding = normals * (forces > 0)[..., None]
        identity = np.broadcast_to(np.eye(theta.shape[1]), (len(rows), *units.shape[1:] * 2))
        along = self._along(theta[rows], identity) - _onto_span(holding)
        hessian = local.hessian[rows] * (units * units.T) - np.einsum(
            "nk,nkij->nij", forces[:, :count], curvatures[rows]
        )
        size = np.abs(hessian).max(axis=(1, 2)) + np.abs(gradient).max(axis=1)
        hessian = along @ hessian @ along + STIFFNESS * size[:, None, None] * (identity - along)
        along = along * (units / units.T)
        jacobians, gradients, hessians = (np.array(part) for part in (local.jacobian, local.gradient, local.hessian))
        jacobians[rows], gradients[rows] = along @ jacobians[rows], (along @ gradients[rows, :, None])[..., 0]
        hessians[rows] = hessian / (units * units.T)
        return local._replace(jacobian=jacobians, gradient=gradients, hessian=hessians)


class _CutKernels:
    """A point that isn't allowed has features of NaN, and so gets no mass."""

    def __init__(self, whole: Kernels, space: Cut) -> None:
        self.whole, self.space = whole, space

    def __getattr__(self, name: str) -> Any:
        return getattr(self.whole, name)

    def _where_allowed(self, points: Array, found: PyTree) -> PyTree:
        return by_row(np, self.space.allows(points), found, jax.tree.map(lambda _: np.nan, found))

    def features(self, points: Array, dual: Dual, wanted: Callable[[Local], PyTree]) -> Any:
        def of_part(part: Array) -> Any:
            local = self.whole.features(part, dual, lambda found: found)
            local = self.space.along_walls(part, local) if len(part) else local
            return wanted(local._replace(value=self._where_allowed(part, local.value)))

        parts = map(of_part, np.array_split(points, len(points) // LARGE_BATCH + 1))
        return jax.tree.map(lambda *pieces: np.concatenate(pieces), *parts)

    def values(self, points: Array, dual: Dual, wanted: Callable[[Array, Array], PyTree]) -> Any:
        return self._where_allowed(points, self.whole.values(points, dual, wanted))


def program_on(space: Space, xp: Any, problem: Any, like: PyTree, hints: Array | None) -> Dense:
    program = Dense(xp, problem, like, hints)
    if isinstance(space, Cut):
        program.space, program.kernels = space, _CutKernels(program.kernels, space)  # type: ignore[assignment]
    return program


def all_true(where: Callable[[PyTree], Any]) -> Callable[[PyTree], Array]:
    """`where` may return several truths, which must all hold."""

    def is_allowed(point: PyTree) -> Array:
        truths = [jnp.asarray(leaf) for leaf in jax.tree.leaves(where(point))]
        if not truths or any(truth.dtype != bool for truth in truths):
            raise TypeError("it must return a comparison, or several joined by & and |, each in brackets")
        return jnp.concatenate([jnp.ravel(truth) for truth in truths]).all()

    return is_allowed
