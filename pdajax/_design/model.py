"""What one run tells of the parameters: `J/√variance`, with `J` the derivative of the mean response in them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jax.tree_util import register_dataclass

from pdajax._base.arrays import Array
from pdajax._base.jaxprs import apply, called_by, equations, interpret
from pdajax._base.trees import STATIC, PyTree, flatten, length, take, unflatten
from pdajax._design.population import Variances

LEAST_VARIANCE = 1e-200  # in place of 0. Where a mean underflows, its derivative has too, and the run tells nothing
DIFFERENCE = 1e-5  # of a factor's range: about the cube root of rounding


def normal(mean: Array) -> Array:
    return jnp.ones_like(mean)


def binomial(mean: Array) -> Array:
    """A chance can round to 1 long before its derivative vanishes."""
    return mean * jnp.where(mean <= 1, jnp.maximum(1 - mean, jnp.finfo(mean.dtype).eps), 1 - mean)


def poisson(mean: Array) -> Array:
    return mean


FAMILIES = {family.__name__: family for family in (normal, binomial, poisson)}


@jax.custom_jvp
def _ratio(a: Array, b: Array) -> Array:
    """JAX's own derivative squares `b`, which is out of range for a Hill curve's 20th powers."""
    return jax.lax.div(a, b)


@_ratio.defjvp
def _ratio_slope(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (_, b), (da, db), ratio = primals, tangents, _ratio(*primals)
    root = _inverse_root(jnp.abs(b))
    return ratio, (da - ratio * db) * root * root * jnp.sign(b)


@jax.custom_jvp
def _inverse_root(x: Array) -> Array:
    """Its derivative multiplies a small change by one factor at a time, so that a chance of 1e-260 stays in range."""
    return jax.lax.rsqrt(x)


@_inverse_root.defjvp
def _inverse_root_slope(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    root = _inverse_root(*primals)
    return root, -tangents[0] * root * root * root / 2


def _with_ratios(function: Callable[..., Array], *arguments: PyTree) -> Array:
    def rule(equation: Any, operands: list[Any]) -> list[Any]:
        if equation.primitive.name == "div" and jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.floating):
            return [_ratio(*jnp.broadcast_arrays(*operands))]
        is_plain_call = equation.primitive.name == "jit"
        return interpret(called_by(equation), operands, rule) if is_plain_call else apply(equation, operands)

    return interpret(jax.make_jaxpr(lambda *given: function(*given))(*arguments), jax.tree.leaves(arguments), rule)[0]


class Linearised(NamedTuple):
    """At one point, for each draw."""

    rows: Array  # J/√variance, shaped draws × responses × parameters
    slopes: Array  # J
    mean: Array


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class ResponseModel:
    """
    Attributes:
        mean: The user's function of a point and the parameters.
        variance: From the mean to the response's variances, or its covariance matrix.
        draws: Of the parameters, on axis 0.
        variances: Of the random effects and the errors, in place of `variance`, if they are estimated too.
        estimated: The places of what is estimated, among the parameters and then those variances.
        names: Of the same.
        nudge: What stands in for a factor of exactly 0, where the derivative is only a limit.
        walls: The least and the most of each of a point's numbers, and the step for a difference in it.
        has_loop: Whether the model solves something, as an ODE's does. It may then have only a first derivative.
        is_backward: Whether that is to be taken in reverse.
        is_steep: Whether it takes powers that aren't whole, whose ratios may be of huge or tiny numbers.
    """

    mean: Callable[[PyTree, PyTree], Array]
    variance: Callable[[Array], Array]
    draws: PyTree
    variances: Variances | None
    estimated: tuple[int, ...] = field(metadata=STATIC)
    names: tuple[str, ...] = field(metadata=STATIC)
    nudge: Any = None
    walls: Any = None
    has_loop: bool = field(default=False, metadata=STATIC)
    is_backward: bool = field(default=False, metadata=STATIC)
    is_steep: bool = field(default=False, metadata=STATIC)

    @property
    def family(self) -> Any:
        return getattr(self.variance, "func", None)

    @property
    def is_binomial(self) -> bool:
        return self.family is binomial

    def names_of(self, draw: int, chosen: np.ndarray) -> str:
        return ", ".join(np.array(self.names)[chosen]) + f" at draw {draw}" * (length(self.draws) > 1)

    def _response(self, x: PyTree, draw: Array) -> Array:
        if self.nudge is not None:
            x = jax.tree.map(lambda leaf: leaf + self.nudge * (leaf == 0), x)
        parameters = take(unflatten(draw[None], self.draws), 0)
        mean = _with_ratios(self.mean, x, parameters) if self.is_steep else self.mean(x, parameters)
        return jnp.ravel(jnp.asarray(mean, draw.dtype))

    def _slopes(self, x: PyTree) -> tuple[Array, Array]:
        """`J` and the mean, for each draw."""

        def of_draw(draw: Array) -> tuple[Array, Array]:
            jacobian = jax.jacrev if self.is_backward else jax.jacfwd
            return jacobian(lambda at: (self._response(x, at),) * 2, has_aux=True)(draw)

        return jax.vmap(of_draw)(flatten(self.draws))

    def at(self, x: PyTree) -> Linearised:
        def standardised(slopes: Array, mean: Array) -> Array:
            variance = jnp.asarray(self.variance(mean), mean.dtype)
            if variance.ndim == 2:
                return solve_triangular(jnp.linalg.cholesky(variance), slopes, lower=True)
            variance = jnp.where(variance == 0, LEAST_VARIANCE, variance).reshape(-1, 1)
            return slopes * _inverse_root(variance)

        # Differentiating a solver's loop takes a second, and `jit` remembers the result.
        slopes, mean = (jax.jit(ResponseModel._slopes) if self.has_loop else ResponseModel._slopes)(self, x)
        if self.variances is None:
            rows = jax.vmap(standardised)(slopes, mean)
        else:
            rows = jax.vmap(self.variances.rows)(slopes, mean, flatten(self.draws))
            slopes = jnp.pad(slopes, ((0, 0), (0, rows.shape[1] - slopes.shape[1]), (0, len(self.variances.values))))
            mean = jnp.pad(mean, ((0, 0), (0, rows.shape[1] - mean.shape[1])))
        kept = np.array(self.estimated) if len(self.estimated) < rows.shape[2] else slice(None)
        return Linearised(rows[..., kept], slopes[..., kept], mean)

    def rows(self, x: PyTree) -> Array:
        """`J/√variance`, shaped draws × responses × parameters."""
        if not self.has_loop:
            return self.at(x).rows
        like = take(x, None)

        def at(point: Array) -> Array:
            return self.at(take(unflatten(point[None], like), 0)).rows

        return _by_differences(at, *self.walls)(flatten(like)[0])


def _by_differences(function: Callable[[Array], Array], lower: Array, upper: Array, steps: Array) -> Any:
    """The function, with derivatives that need none of its own."""
    smooth = jax.custom_jvp(function)

    @smooth.defjvp
    def differences(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        [point], [move], size = primals, tangents, len(steps)
        wanted = point[None] + jnp.concatenate([0 * steps[None], jnp.diag(steps), -jnp.diag(steps)])
        around = wanted + jax.lax.stop_gradient(jnp.clip(wanted, lower[None], upper[None]) - wanted)
        spans = jax.lax.stop_gradient(around[1 : size + 1] - around[size + 1 :]).sum(axis=1)
        values = jax.vmap(smooth)(around)
        changes = values[1 : size + 1] - values[size + 1 :]
        return values[0], jnp.tensordot(move / jnp.where(spans > 0, spans, 1), changes, 1)

    return smooth


def with_its_derivative(model: ResponseModel, x: PyTree, space: Any) -> ResponseModel:
    """Told how the model can be differentiated, from its trace at one point."""
    program = jax.make_jaxpr(model._response)(x, flatten(model.draws)[0])
    names = {equation.primitive.name for equation in equations(program)}
    steps = 4 * DIFFERENCE * ~space.discrete * np.asarray(space.extents()[0])
    walls = (*(wall[0] for wall in space.walls()), steps) if (has_loop := bool(names & {"while", "scan"})) else None
    kinds: dict[str, Any] = {
        "has_loop": has_loop,
        "is_backward": "custom_vjp_call" in names,
        "is_steep": "pow" in names and not has_loop,
    }
    return replace(model, walls=walls, **kinds)
