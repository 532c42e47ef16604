"""Two preconditioners, and the target that the sampler is run on under them.

The map `P = (I + B·K/(n·Λ*))⁻¹` softens the few collective modes that hold MFLD's step down.
`K` is the tangent kernel, `Kᵢⱼ = E ∇h(θ, xᵢ)·∇h(θ, xⱼ)`, and `B = ℓ″`. The eigenvalues of `B·K/n` are the curvatures
that the particles feel when they move together. `P` leaves those below the level Λ* alone, and brings the rest down
to Λ*. It moves no fixed point, so a rough one costs only speed, and it needs no derivative.

One raw column, such as a year, can make a mode a million times stiffer than the rest. Softening it by that much
would let it shake. An inertia `m` slows it without any noise: the sampler moves `θ·√m` in place of θ.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdajax._base.random import signs_like, subkey
from pdajax._base.trees import take
from pdajax._objectives.composite import Composite
from pdajax._objectives.rows import Rows
from pdajax._samplers.kinetic import STRONG_DAMPING
from pdajax._samplers.target import Point, Target

RANK = 64  # the cost goes as its square, and twice as many save a tenth of the updates
MOST_ENTRIES = 2**24  # of a sketch, 64 MB

ROWS, PARTICLES = 128, 8  # an order of magnitude is all that is needed
OUTLYING = 1000.0  # times the usual sensitivity. A network's own layers differ by less, and softening handles that

BELOW_STIFFEST = 0.3  # Λ* over Λ. Λ, and Λ* with it, then falls until something that P can't soften limits the step
LOOK_AHEAD = (
    0.5  # updates by which the softened modes look ahead. That damps them by LOOK_AHEAD·Λ*/Λ, and no other mode
)
AVERAGING = 0.6  # w, over the softened modes' damping. Linearised, the loop is stable only below 1
FRICTION = 1.5  # over √μ: a little under the critical 2, as most of the slow modes are stiffer than μ


def sketch_rank(wanted: int | None, theta: Array, z: Array) -> int:
    return min(wanted or max(min(RANK, MOST_ENTRIES // z.size), 1), len(theta))


def sketch(objective: Composite, theta: Array, z: Array, root_inertia: Array, rank: int, key: Array) -> Array:
    """`Y`, of `rank` rows shaped as `z`, with `E YᵀY = K/n`.

    Each particle is pushed along its own random signs, and a row is how a group of them changes the predictions.
    """
    size = len(theta) // rank
    push = objective.space.tangent(theta, signs_like(key, theta) + 0 * theta) / root_inertia  # sharded as θ is
    groups = [rows[: rank * size].reshape(rank, size, -1) for rows in (theta, push)]

    def on_tile(tile: Composite, z: Array) -> Array:
        def change(group: Array, push: Array) -> Array:
            return jax.jvp(lambda at: tile.mean_change(at, z), (group,), (push,))[1]

        return jax.vmap(change, out_axes=1)(*groups)

    changes = objective.map_tiles(on_tile, z, objective.tile_rows(theta))
    return lax.stop_gradient(jnp.moveaxis(changes, 1, 0) * (size / (rank * objective.count)) ** 0.5)


class Softening(NamedTuple):
    """By Woodbury's identity, `P·r = r − spread(stiff(r))`."""

    objective: Composite
    curvature: Callable[[Array], Array]  # B
    rows: Array  # Y, with each row flattened
    inverse: Array  # (Λ*·I + Y·B·Yᵀ)⁻¹
    level: Array  # Λ*

    @classmethod
    def of(cls, objective: Composite, y: Array, z: Array, least: Array, share_of_trace: Array) -> Self:
        """With Λ* at least `least`, and at least that share of the trace of `B·K/n`."""
        rows, curvature = y.reshape(len(y), -1), objective.outer.curvature(lax.stop_gradient(z))
        gram = rows @ jax.vmap(lambda row: objective.outer.weighted(curvature(row)))(y).reshape(rows.shape).T
        invertible = jnp.finfo(y.dtype).eps ** 0.75  # a share that leaves the inverse two digits in float32
        level = jnp.maximum(least, jnp.maximum(share_of_trace, invertible) * jnp.trace(gram))
        identity = jnp.eye(len(y), dtype=y.dtype)
        inverse = jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(gram + level * identity), True), identity)
        inverse = jnp.where(jnp.isfinite(inverse), inverse, 0)  # a loss that isn't convex gets P = I
        return cls(objective, curvature, rows, *lax.stop_gradient((inverse, level)))

    def stiff(self, residual: Array) -> Array:
        """The stiff part of a residual, as a number for each row of the sketch."""
        return self.inverse @ (self.rows @ self.objective.outer.weighted(residual).ravel())

    def spread(self, stiff: Array, like: Array) -> Array:
        """`B·Yᵀ`, from those numbers back to one for each prediction."""
        return self.curvature((stiff @ self.rows).reshape(like.shape))

    def of_stiff(self, stiff: Array) -> Array:
        """`P`, applied to a stiff part."""
        return self.level * self.inverse @ stiff

    def __call__(self, residual: Array) -> Array:
        return residual - self.spread(self.stiff(residual), residual)


def root_inertia(objective: Composite, theta: Array, z: Array, key: Array) -> Array:
    """`√m` for each coordinate, as a row. Each is a power of 2, so that changing variables rounds nothing."""
    sample, few = objective.sample(ROWS, subkey(key, 0)), theta[:: -(-len(theta) // PARTICLES)]
    z = z[sample.rows]
    signs = signs_like(subkey(key, 1), z.reshape(len(z), -1)).reshape(z.shape)

    def squared_gradient(example: Any, z: Array, signs: Array) -> Array:
        one = sample.over(Rows(take(example, None)))
        return jnp.sum(jax.grad(lambda at: jnp.sum(signs * one.mean_change(at, z[None])[0]))(few) ** 2, axis=0)

    sensitivity = jax.vmap(squared_gradient)(sample.x, z, signs).mean(axis=0)
    usual = jnp.nanquantile(jnp.where(sensitivity > 0, sensitivity, jnp.nan), 0.25, method="lower")
    inertia = jnp.fmax(sensitivity / (OUTLYING * usual), 1)
    doublings = jnp.where(objective.space.free & jnp.isfinite(inertia), jnp.round(jnp.log2(inertia) / 2), 0)
    return lax.stop_gradient(jnp.ldexp(jnp.ones_like(inertia), doublings.astype(jnp.int32)))[None]


class Evaluation(NamedTuple):
    """What an evaluation finds, beside the force."""

    dual: Array  # g
    aim: Array  # ĝ
    stiff: Array  # the stiff part of ℓ′ − g; all 0 before the first evaluation
    outputs: Array  # z
    heights: Array  # V with ĝ, at each particle


def augmented_target(
    objective: Composite, theta: Array, dual: Array, outputs: Array, soften: Softening, root: Array, budget: Array
) -> Target:
    """The force of `V`, with `ĝ = g + P·(ℓ′ − g)` in place of `ℓ′`, for the variables `θ·root`."""

    def evaluate(scaled: Array, _: Array, before: Evaluation) -> Point:
        theta = scaled / root
        risk, z = objective.measure(theta)
        slopes = objective.outer.slopes(z)
        dual = objective.outer.within_reach(before.dual, slopes)
        stiff = soften.stiff(slopes - dual)
        ahead = LOOK_AHEAD * soften.of_stiff(jnp.where(before.stiff.any(), stiff - before.stiff, 0))
        aim = slopes - soften.spread(stiff - ahead, z)
        heights, gradient = objective.potential(aim)(theta)

        energy = risk + objective.lambda1 * objective.penalties(theta).mean()
        found = Evaluation(dual, aim, stiff, z, heights)
        return Point(scaled, energy, gradient / root, found)

    def average(found: Evaluation, damping: Array) -> Evaluation:
        weight = AVERAGING * jnp.minimum(damping + LOOK_AHEAD * BELOW_STIFFEST, STRONG_DAMPING)
        return found._replace(dual=found.dual + weight * (found.aim - found.dual))

    start = Evaluation(dual, dual, jnp.zeros_like(soften.inverse[0]), outputs, 0 * theta[:, 0])
    target = Target(evaluate, objective.space, objective.lambda2, objective.confinement(theta), coupled=True)
    return target._replace(budget=budget, friction=FRICTION, extra=start, adapt=average)
