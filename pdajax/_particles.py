"""Making particles, and predicting with them."""

from typing import Any

import jax
from jax import Array

from pdajax._checks import as_arrays, as_scalar, check_count, check_key, concrete
from pdajax._network import outputs
from pdajax._prepare import float_dtype, prepare_inputs, prepare_particles
from pdajax._problem import Problem, has_gaussian_prior
from pdajax._sharding import compiled
from pdajax._trees import PyTree, Scalar, cast_like, unflatten, widened, working_dtype


def init_particles(
    problem: Problem, *, like: PyTree, num_particles: int, key: Array, scale: Scalar | None = None
) -> PyTree:
    """Draw Gaussian particles, stacked on axis 0.

    Args:
        problem: Its two λ give the default scale.
        like: One particle. Only its structure, shapes and dtypes are used.
        num_particles: How many to draw.
        key: A JAX random key.
        scale: The standard deviation. The default is the prior's, `√(λ₂/2λ₁)`. It must be given when
            a λ is 0 or the regulariser is your own.
    """
    check_count("num_particles", num_particles)
    check_key(key)
    like = jax.tree.map(lambda a: jax.ShapeDtypeStruct((1, *a.shape), float_dtype(a)), as_arrays("like", like))
    size = sum(leaf.size for leaf in jax.tree.leaves(like))
    if size == 0:
        raise ValueError("like must be one particle, but holds no numbers.")
    dtype = working_dtype(like)
    scale = _prior_scale(problem, dtype) if scale is None else as_scalar("scale", scale, dtype, allow_zero=True)
    return cast_like(unflatten(scale * jax.random.normal(key, (num_particles, size), dtype), like), like)


def _prior_scale(problem: Problem, dtype: Any) -> Array:
    if not has_gaussian_prior(problem):
        raise ValueError("With your own regularizer there is no Gaussian prior to draw from: pass scale.")
    lambdas = {n: as_scalar(n, getattr(problem, n), dtype, allow_zero=True) for n in ("lambda1", "lambda2")}
    for name, value in lambdas.items():
        if concrete(value) == 0:
            raise ValueError(f"With {name} = 0 there is no Gaussian prior to draw from: pass scale.")
    return (lambdas["lambda2"] / (2 * lambdas["lambda1"])) ** 0.5


def predict(problem: Problem, particles: PyTree, x: PyTree) -> Array:
    """The network's outputs `(1/M) Σᵣ h(θᵣ, x)` for each row of `x`, in bounded memory."""
    return predict_with(problem.neuron, particles, x)


def predict_with(neuron: Any, particles: PyTree, x: PyTree) -> Array:
    particles = prepare_particles(particles)
    return _predict(neuron, particles, prepare_inputs(neuron, particles, x)[0])


@compiled()
def _predict(neuron: Any, particles: PyTree, x: PyTree) -> Array:
    return outputs(neuron, widened(particles), x)
