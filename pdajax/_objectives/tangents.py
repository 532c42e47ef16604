"""A tangent that lies below a convex loss, however the loss is written.

Every bound rests on one. JAX's slope gives one wherever the loss is smooth. At the brink of a branch it is the slope of
whichever branch was taken, and may be anything: `p·log(where(p > 0, p, 1))` gets 0 at `p = 0`, where the true slope is
−∞. So the tangent is taken at the first of some points, each further into the loss's domain than the last, at which no
branch is at its brink and the line is below the loss at all the others.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdajax._base.jaxprs import apply, called_by, equations, interpret
from pdajax._base.trees import PyTree

POINTS = 7  # after the first. In float64 each is 256 times as far as the last
AHEAD = 2  # points. A tie that lasts so long, as that of `x != x` does, is no brink
NEAREST = 16  # roundings, by which the first move leaves a brink

RowLoss = Callable[[Array, PyTree], Array]


def _has_twin(x: Array, *_: Array) -> Array:
    return jnp.diff(jnp.sort(x.ravel())) == 0


def _is_whole(x: Array) -> Array:
    return x == jnp.floor(x)


# Where each of JAX's primitives is at a brink. The derivatives of `abs`, `max` and their kin are made of comparisons.
TIES: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(("lt", "le", "gt", "ge", "eq", "ne"), jnp.equal),
    **dict.fromkeys(("sort", "top_k", "argmax", "argmin"), _has_twin),
    **dict.fromkeys(("floor", "ceil"), _is_whole),
    "eigh": lambda matrix: _has_twin(jnp.linalg.eigvalsh(matrix)),
    "svd": lambda matrix: _has_twin(jnp.append(jnp.linalg.svdvals(matrix), 0)),
    "round": lambda x: _is_whole(x + 0.5),
    "rem": lambda x, y: x % y == 0,
    "sign": lambda x: x == 0,
}


class Line(NamedTuple):
    """Through `height` at the prediction `u`."""

    u: Array
    height: Array
    slope: Array


def _is_branch(equation: Any) -> bool:
    return equation.primitive.name in TIES and jnp.issubdtype(equation.invars[0].aval.dtype, jnp.floating)


def _with_slope(loss: RowLoss, z: Any, y: PyTree) -> Any:
    return jax.make_jaxpr(jax.value_and_grad(lambda z, y: jnp.asarray(loss(z, y), z.dtype)))(z, y)


def has_branches(loss: RowLoss, z: Any, y: PyTree) -> bool:
    """The arguments are one row's, or their forms."""
    return any(map(_is_branch, equations(_with_slope(loss, z, y))))


def _with_ties(program: Any, arguments: list[Any], is_moved: Array) -> tuple[list[Any], Array]:
    """A jaxpr's results, and its ties. Those in a loop are unseen, so one is assumed until the point has moved."""
    ties = [jnp.zeros(1, bool)]

    def rule(equation: Any, operands: list[Any]) -> list[Any]:
        if (inner := called_by(equation)) is not None:
            return interpret(inner, operands, rule)
        if _is_branch(equation):
            ties.append(jnp.ravel(TIES[equation.primitive.name](*jnp.broadcast_arrays(*operands))))
        elif any(map(_is_branch, equations(SimpleNamespace(eqns=[equation])))):
            ties.append(~is_moved[None])
        return apply(equation, operands)

    return interpret(program, arguments, rule), jnp.concatenate(ties)


def _points(u: Array, inside: Array) -> Array:
    """From `u` to `inside`. Where those agree, an entry moves up from 0 or down to it, as a guarded chance would."""
    eps, way = jnp.finfo(u.dtype).eps, jnp.where(jnp.isfinite(inside), inside - u, 0)
    size = jnp.maximum(jnp.abs(u), jnp.abs(u + way)).max()
    is_seen = jnp.abs(way) > NEAREST * eps * jnp.abs(u)
    least = NEAREST * eps * jnp.where(is_seen, jnp.abs(u), jnp.where(size > 0, size, 1))
    sign = jnp.where(is_seen, jnp.sign(way), jnp.where(u > 0, -1, 1))
    shares = np.geomspace(NEAREST * float(eps), 1, POINTS).astype(u.dtype)
    return jnp.concatenate([u[None], jax.vmap(lambda t: u + sign * jnp.maximum(t * jnp.abs(way), least))(shares)])


def _is_below(line: Line, points: Array, heights: Array) -> Array:
    """To half the digits, as an ill-conditioned loss may have no more."""
    rises = jax.vmap(lambda point: jnp.sum(line.slope * (point - line.u)))(points)
    sizes = jnp.abs(heights) + jnp.abs(line.height) + jnp.abs(rises) + jnp.sum(jnp.abs(line.slope * line.u))
    is_cut = heights < line.height + rises - jnp.finfo(points.dtype).eps ** 0.5 * sizes
    return jnp.isfinite(line.height) & jnp.isfinite(line.slope).all() & ~is_cut.any()


def supporting(loss: RowLoss, y: PyTree, line: Line, inside: Array) -> tuple[Line, Array]:
    """For one row: this line, if it is known to lie below the loss, or else a tangent near it that is.

    `inside` is a prediction that some widely spread distribution makes. Where no tangent is known, the line comes back
    with NaN for its `u`. Also says whether it is the line that was given.
    """
    program, points = _with_slope(loss, line.u, y), _points(line.u, inside)

    each = jax.vmap(lambda point, is_moved: _with_ties(program, [point, *jax.tree.leaves(y)], is_moved))
    (heights, slopes), ties = each(points, jnp.arange(len(points)) > 0)
    is_at_brink = (ties[:-AHEAD] & ~(ties[1 : 1 - AHEAD] & ties[AHEAD:])).any(axis=1)
    is_at_brink = is_at_brink.at[0].min((line.slope == slopes[0]).all())  # unless the slope was found another way
    lines = Line(points[:-AHEAD], heights[:-AHEAD].at[0].set(line.height), slopes[:-AHEAD].at[0].set(line.slope))
    is_known = ~is_at_brink & jax.vmap(_is_below, (0, None, None))(lines, points, heights)
    u, height, slope = (part[is_known.argmax()] for part in lines)
    return Line(jnp.where(is_known.any(), u, jnp.nan), height, slope), is_known.argmax() == 0
