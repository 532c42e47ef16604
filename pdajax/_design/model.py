"""What one run tells of the parameters: `J/√variance`, with `J` the derivative of the mean response in them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.tree_util import register_dataclass

from pdajax._base.jaxprs import equations
from pdajax._base.trees import STATIC, PyTree, flatten, take, unflatten

LEAST_VARIANCE = 1e-200  # where a mean underflows, its derivative has too, and the run tells nothing
DIFFERENCE = 1e-5  # of a factor's range: about the cube root of rounding


def normal(mean: Array) -> Array:
    return jnp.ones_like(mean)


def binomial(mean: Array) -> Array:
    """A chance can round to 1 long before its derivative vanishes."""
    return mean * jnp.where(mean <= 1, jnp.maximum(1 - mean, jnp.finfo(mean.dtype).eps), 1 - mean)


def poisson(mean: Array) -> Array:
    return mean


FAMILIES = {family.__name__: family for family in (normal, binomial, poisson)}


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Model:
    """
    Attributes:
        mean: The user's function of a point and the parameters.
        variance: From the mean to the response's variances, or its covariance matrix.
        draws: Of the parameters, on axis 0.
        nudge: What stands in for a factor of exactly 0, where the derivative is only a limit.
        walls: The least and the most of each of a point's numbers, and the step for a difference in it.
        has_loop: Whether the model solves something, as an ODE's does. It may then have only a first derivative.
        is_backward: Whether that is to be taken in reverse.
    """

    mean: Callable[[PyTree, PyTree], Array]
    variance: Callable[[Array], Array]
    draws: PyTree
    nudge: Any = None
    walls: Any = None
    has_loop: bool = field(default=False, metadata=STATIC)
    is_backward: bool = field(default=False, metadata=STATIC)

    def _response(self, x: PyTree, draw: Array) -> Array:
        if self.nudge is not None:
            x = jax.tree.map(lambda leaf: leaf + self.nudge * (leaf == 0), x)
        return jnp.ravel(jnp.asarray(self.mean(x, take(unflatten(draw[None], self.draws), 0)), draw.dtype))

    def slopes(self, x: PyTree) -> tuple[Array, Array]:
        """`J` and the mean, for each draw."""

        def of_draw(draw: Array) -> tuple[Array, Array]:
            jacobian = jax.jacrev if self.is_backward else jax.jacfwd
            return jacobian(lambda at: (self._response(x, at),) * 2, has_aux=True)(draw)

        return jax.vmap(of_draw)(flatten(self.draws))

    def _rows(self, x: PyTree) -> Array:
        def standardised(slopes: Array, mean: Array) -> Array:
            variance = jnp.asarray(self.variance(mean), mean.dtype)
            if variance.ndim == 2:
                return solve_triangular(jnp.linalg.cholesky(variance), slopes, lower=True)
            return slopes * jax.lax.rsqrt(variance + LEAST_VARIANCE).reshape(-1, 1)

        return jax.vmap(standardised)(*self.slopes(x))

    def rows(self, x: PyTree) -> Array:
        """`J/√variance`, shaped draws × responses × parameters."""
        if not self.has_loop:
            return self._rows(x)
        like = take(x, None)

        def at(point: Array) -> Array:
            return self._rows(take(unflatten(point[None], like), 0))

        return _by_differences(at, *self.walls)(flatten(like)[0])


def _by_differences(function: Callable[[Array], Array], lower: Array, upper: Array, steps: Array) -> Any:
    """The function, with derivatives of every order that need none of its own. Each is one batch of its values."""

    @jax.custom_jvp
    def batch(points: Array) -> Array:
        return jax.vmap(function)(points)

    @batch.defjvp
    def differences(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        [points], [moves], size = primals, tangents, len(steps)
        shifts = jnp.concatenate([0 * steps[None], jnp.diag(steps), -jnp.diag(steps)])
        wanted = points[None] + shifts[:, None]
        around = wanted + jax.lax.stop_gradient(jnp.clip(wanted, lower[None, None], upper[None, None]) - wanted)
        values = batch(around.reshape(-1, size)).reshape(2 * size + 1, len(points), -1)
        spans = jax.lax.stop_gradient(around[1 : size + 1] - around[size + 1 :]).sum(axis=2, keepdims=True)
        slopes = (values[1 : size + 1] - values[size + 1 :]) / jnp.where(spans > 0, spans, 1)
        shape = jax.eval_shape(jax.vmap(function), points).shape
        return values[0].reshape(shape), jnp.einsum("jnv,nj->nv", slopes, moves).reshape(shape)

    return lambda point: batch(point[None])[0]


def with_its_derivative(model: Model, x: PyTree, space: Any) -> Model:
    """Told how the model can be differentiated, from its trace at one point."""
    program = jax.make_jaxpr(model._response)(x, flatten(model.draws)[0])
    names = {equation.primitive.name for equation in equations(program)}
    steps = 4 * DIFFERENCE * ~space.discrete * np.asarray(space.extents()[0])
    walls = (*(np.asarray(wall[0]) for wall in space.walls()), steps) if "while" in names else None
    return replace(model, walls=walls, has_loop="while" in names, is_backward="custom_vjp_call" in names)
