"""Making particles, and predicting with them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pdajax._base.checks import (
    as_arrays,
    as_scalar,
    cast,
    check_count,
    check_key,
    float_dtype,
    prepare_particles,
    prepare_weights,
    require,
    validating,
)
from pdajax._base.compile import compiled
from pdajax._base.limits import NUMBERS
from pdajax._base.random import normal_from, random_bits
from pdajax._base.trees import PyTree, Scalar, cast_like, length, unflatten, unwrap, widened, working_dtype
from pdajax._geometry.space import Space, prepare_domain
from pdajax._objectives.features import Features, Neurons
from pdajax._objectives.prepare import offers_of
from pdajax._objectives.prepare_examples import prepare_inputs
from pdajax._objectives.statement import Statement, squared_norm


def init_particles(
    problem: Statement, *, like: PyTree, num_particles: int, key: Array, scale: Scalar | None = None
) -> PyTree:
    """Draw particles, stacked on axis 0: Gaussian on free leaves, and uniform on those in a domain.

    Args:
        problem: Its two λ give the default scale.
        like: One particle. Only its structure, shapes and dtypes are used.
        num_particles: How many to draw.
        key: A JAX random key.
        scale: The standard deviation of the free leaves. The default is the prior's, `√(λ₂/2λ₁)`. It must be
            given when a λ is 0 or the regulariser is your own.

    Returns:
        The particles. They are NaN if a traced value would have been refused.

    Example:
        ```python
        particles = pdajax.init_particles(problem, like=jnp.zeros(2), num_particles=64, key=jax.random.key(1))
        assert particles.shape == (64, 2)
        ```
    """
    offers_of(problem)
    check_count("num_particles", num_particles)
    check_key(key)
    like = jax.tree.map(lambda a: cast(a[None], float_dtype(a)), as_arrays("like", like))
    if (size := sum(leaf.size for leaf in jax.tree.leaves(like))) == 0:
        raise ValueError("like must be one particle, but holds no numbers.")
    NUMBERS.check(f"num_particles × the {size:,} numbers in a particle", num_particles, size)
    with validating() as is_valid:
        dtype, (domain, any_free) = working_dtype(like), prepare_domain(problem.domain, like)
        if scale is None:
            scale = _prior_scale(problem, dtype) if any_free else 1.0
        scale = as_scalar("scale", scale, dtype, allow_zero=True)
    return _draw(like, domain, scale, key, is_valid(), count=int(num_particles))


def _prior_scale(problem: Statement, dtype: Any) -> Array:
    if unwrap(problem.regularizer) is not squared_norm:
        raise ValueError("With your own regularizer there is no Gaussian prior to draw from: pass scale.")
    lambdas = {n: as_scalar(n, getattr(problem, n), dtype, allow_zero=True) for n in ("lambda1", "lambda2")}
    for name, value in lambdas.items():
        message = f"With {name} = 0 there is no Gaussian prior to draw from: pass scale."
        require(lambda value: value != 0, value, message=lambda *_, message=message: message)
    return (lambdas["lambda2"] / (2 * lambdas["lambda1"])) ** 0.5


@compiled
def _draw(like: PyTree, domain: PyTree, scale: Array, key: Array, is_valid: Array, *, count: int) -> PyTree:
    space = Space(domain, like)
    normal = normal_from(random_bits(key, count * sum(space.sizes)), working_dtype(like)).reshape(count, -1)
    return cast_like(unflatten(jnp.where(is_valid, space.scatter(normal, scale), jnp.nan), like), like)


def prepare_prediction(predictor: Any, particles: PyTree, x: PyTree) -> tuple[PyTree, tuple[Features, PyTree]]:
    """The particles, and the rest of what `predicted` takes, all checked."""
    if predictor is None:
        raise TypeError("Only a Problem or a Mixture makes predictions. Here the particles themselves are the result.")
    particles = prepare_particles(particles)
    features: Any = predictor if isinstance(predictor, Features) else Neurons(predictor)
    [function] = vars(features).values()  # the user's
    function, x, _ = prepare_inputs(function, particles, x)
    return particles, (type(features)(function), x)


def masses(weights: Any, particles: PyTree) -> Any:
    """A user's weights for these particles, checked."""
    if weights is None:
        return None
    return cast(
        prepare_weights("weights", weights, length(particles), "particle", may_vanish=True), working_dtype(particles)
    )


@compiled
def predicted(particles: PyTree, weights: Array | None, inputs: tuple[Features, PyTree]) -> Array:
    features, x = inputs
    return features.outputs(widened(particles), x, weights)
